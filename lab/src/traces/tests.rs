use relume_analytics::forecast::Traits;
use relume_analytics::recording::Failure;

use super::workload::Task;
use super::*;

const HOUR: f64 = 3600.0;
const SAVES: checkpoints::Setup = checkpoints::Setup {
    save_s: 300.0,
    restart_s: 600.0,
    interval_s: HOUR,
    nodes: 50,
    job_nodes: None,
    draws: 1,
    length_s: None,
    warned: 0.0,
    seed: 1,
};

fn at_hours(hours: &[f64]) -> Vec<Failure> {
    hours.iter().map(|hour| Failure { time: hour * HOUR, node: 0, repaired: None }).collect()
}

/// Every other failure is the same node's again, soon after.
fn clustered(seed: u64, from: f64) -> Vec<Failure> {
    let (mut rng, mut time, mut node) = (fastrand::Rng::with_seed(seed), from, 0);
    let next = |_| {
        let is_relapse = rng.bool();
        time -= rng.f64().ln() * HOUR * if is_relapse { 2.0 } else { 60.0 };
        node = if is_relapse { node } else { rng.u32(..50) };
        Failure { time, node, repaired: Some(time + 600.0) }
    };
    (0..600).map(next).collect()
}

fn waste(failures: &[Failure], setup: checkpoints::Setup, name: &str) -> f64 {
    checkpoints::compare(failures, setup).into_iter().find(|score| score.name == name).unwrap().waste
}

#[test]
fn waste_is_what_a_count_by_hand_gives() {
    let useful_minutes = |hours: &[f64], setup, name| {
        (hours[hours.len() - 1] * 60.0 * (1.0 - waste(&at_hours(hours), setup, name))).round()
    };
    // A restart, then 65 minutes for each hour of work. A failure within a minute does not count, and one in a save does.
    assert_eq!(useful_minutes(&[0.0, 0.01, 10.0], SAVES, "fixed"), 540.0);
    assert_eq!(useful_minutes(&[0.0, 1.2, 2.5], SAVES, "fixed"), 60.0);
    assert_eq!(
        useful_minutes(&[0.0, 1.2, 2.2], checkpoints::Setup { warned: 1.0, ..SAVES }, "fixed"),
        57.0 + 45.0
    );
    // Jobs of 90 minutes: one save in each, until the nodes have been up for that long.
    let short = checkpoints::Setup { length_s: Some(1.5 * HOUR), ..SAVES };
    assert_eq!(
        [useful_minutes(&[0.0, 4.8], short, "fixed"), useful_minutes(&[0.0, 4.8], short, "last-failure")],
        [240.0, 270.0]
    );
}

#[test]
fn where_failures_cluster_the_adaptive_rule_beats_those_without_hindsight_and_dalys() {
    for job_nodes in [None, Some(10)] {
        let scores =
            checkpoints::compare(&clustered(1, 0.0), checkpoints::Setup { job_nodes, draws: 3, ..SAVES });
        assert!(
            scores[1..].iter().all(|rival| scores[0].waste < rival.waste || rival.name == "best-fixed"),
            "{scores:?}"
        );
    }
}

#[test]
fn changing_future_failures_moves_no_earlier_save() {
    let failures = clustered(1, 0.0);
    let now = failures[300].time;
    let mut other = [&failures[..300], &clustered(2, now)].concat();
    other
        .iter_mut()
        .for_each(|it| it.repaired = it.repaired.map(|time| if time >= now { time + HOUR } else { time }));
    for job_nodes in [None, Some(10)] {
        let [first, second] = [&failures, &other].map(|failures| {
            let (trace, mut saves) = (
                checkpoints::Trace::draw(failures, checkpoints::Setup { job_nodes, warned: 0.3, ..SAVES }, 0),
                Vec::new(),
            );
            trace.replay(trace.adaptive(), |time| saves.push(time));
            saves
        });
        let earlier = first.partition_point(|&time| time < now);
        assert!(earlier > 500 && first[..earlier] == second[..earlier] && first != second);
    }
}

/// Users with short and long jobs, who all ask for a day, at this share of 32 processors.
fn workload(load: f64) -> Workload {
    let (mut rng, mut submit) = (fastrand::Rng::with_seed(3), 0.0);
    let next = |_| {
        let (user, size) = (rng.u64(..4), 1 << rng.u32(..4));
        let runtime_s = (200.0 * 6f64.powi(user as i32) * (0.8 + 0.4 * rng.f64())).round();
        submit += (-rng.f64().ln() * 1520.0 / load).round();
        Task {
            submit,
            runtime_s,
            size,
            traits: Traits { user, processors: size, request_s: Some(24.0 * HOUR), ..Traits::default() },
        }
    };
    Workload { tasks: (0..3000).map(next).collect(), processors: 32, left_out: 0 }
}

/// The same, but that the jobs which have not ended by `now` run for twice as long.
fn with_another_future(load: f64, now: f64, ends: impl Iterator<Item = f64>) -> Workload {
    let mut other = workload(load);
    other
        .tasks
        .iter_mut()
        .zip(ends)
        .filter(|(_, end)| *end > now)
        .for_each(|(task, _)| task.runtime_s *= 2.0);
    other
}

const DEADLINES: deadlines::Setup =
    deadlines::Setup { slack: (2.0, 10.0), shortest_s: 600.0, low: 0.1, preemption_s: 60.0, seed: 1 };

#[test]
fn the_latest_safe_start_overruns_least_and_never_overfills_the_machine() {
    let workload = workload(0.8);
    let overruns: Vec<_> =
        deadlines::compare(&workload, DEADLINES).iter().map(|score| score.mean_overrun_s).collect();
    assert!(2.0 * overruns[0] < overruns[2] && 10.0 * overruns[1] < overruns[2], "{overruns:?}");
    let jobs = deadlines::replay(
        &workload,
        &deadlines::draw(&workload.tasks, DEADLINES),
        deadlines::Policy::LatestStart,
        0.0,
    );
    for (task, job) in workload.tasks.iter().zip(&jobs) {
        let now = job.first_start.unwrap();
        let running = workload
            .tasks
            .iter()
            .zip(&jobs)
            .filter(|(_, job)| (job.first_start.unwrap()..job.end).contains(&now));
        assert!(
            now >= task.submit
                && job.end == now + task.runtime_s
                && running.map(|(task, _)| task.size).sum::<u32>() <= 32
        );
    }
}

#[test]
fn changing_future_runtimes_moves_no_earlier_start() {
    let workload = workload(0.8);
    let (now, deadlines) = (workload.tasks[1500].submit, deadlines::draw(&workload.tasks, DEADLINES));
    for policy in [deadlines::Policy::LatestStart, deadlines::Policy::Preempting] {
        let first = deadlines::replay(&workload, &deadlines, policy, 60.0);
        let second = deadlines::replay(
            &with_another_future(0.8, now, first.iter().map(|job| job.end)),
            &deadlines,
            policy,
            60.0,
        );
        let mut moved = first.iter().zip(&second).filter(|(a, b)| a.first_start != b.first_start).peekable();
        assert!(
            moved.peek().is_some()
                && moved.all(|(a, b)| a.first_start > Some(now) && b.first_start > Some(now))
        );
    }
}

fn failing(gap_hours: f64) -> replication::Setup {
    replication::Setup { save_s: 300.0, restart_s: 600.0, gaps_s: vec![gap_hours * HOUR], seed: 1 }
}

#[test]
fn replicas_pay_on_an_idle_machine_and_checkpoints_on_a_busy_one() {
    let calm = replication::compare(&workload(0.1), &failing(1e9));
    assert_eq!([calm[0].waste, calm[2].waste].map(|waste| (100.0 * waste).round()), [0.0, 50.0]);
    assert_eq!(replication::best(&calm).unwrap().name, "unprotected");

    let dear = replication::Setup { save_s: 2.0 * HOUR, ..failing(12.0) };
    let idle = replication::compare(&workload(0.05), &dear);
    assert!(
        ["replicas", "idle-replicas", "combined"].contains(&replication::best(&idle).unwrap().name),
        "{idle:#?}"
    );
    let busy = replication::compare(&workload(0.7), &failing(3.0));
    assert!(
        busy[0].jobs_lost > 0 && busy[1].jobs_lost == 0 && busy[2].jobs_per_day < 0.9 * busy[1].jobs_per_day,
        "{busy:#?}"
    );
    assert!(["checkpoints", "combined"].contains(&replication::best(&busy).unwrap().name));
}

#[test]
fn changing_later_failures_moves_no_earlier_end() {
    let ends = |later_hours: f64| {
        let setup = replication::Setup {
            gaps_s: [vec![5.0 * HOUR; 100], vec![later_hours * HOUR; 9000]].concat(),
            ..failing(1.0)
        };
        replication::replay(&workload(0.5), &setup, replication::Policy::Combined).1
    };
    let (first, second) = (ends(5.0), ends(1.0));
    let is_later = |end: &Option<f64>| end.is_none_or(|end| end > 500.0 * HOUR);
    assert!(
        first != second && first.iter().zip(&second).all(|(a, b)| a == b || (is_later(a) && is_later(b)))
    );
}
