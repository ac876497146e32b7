//! Intervals, forecasts, and the order of the queue.

use relume_protocol::event::{Priority, Terms};
use relume_protocol::submission::NewJob;

use super::nodes::new_job;
use super::*;
use crate::status::Status;

impl Site {
    fn interval(&mut self) -> f64 {
        self.pass(2);
        self.named("j").prospects.cadence.unwrap().interval_s
    }

    fn submit(
        &mut self,
        name: &str,
        slots: u32,
        priority: Priority,
        deadline_s: Option<u32>,
        time_s: u32,
    ) -> String {
        let ApiRequest::Submit(job) = new_job(name) else { unreachable!() };
        let terms = Terms {
            priority,
            deadline: deadline_s.map(|it| self.now.time + it * SECOND),
            preemptible: priority == Priority::Low,
            time_s: Some(time_s),
        };
        self.ask(ApiRequest::Submit(Box::new(NewJob { slots, terms, ..*job })))
    }

    fn finish(&mut self, name: &str) {
        let job = self.named(name);
        let finished =
            EventKind::JobFinished { outcome: Outcome::Succeeded, attempts: 1, detail: String::new() };
        self.say(job.about.clone(), job.placement.map(|it| it.number), finished);
        self.read_back();
    }
}

fn auto(mode: Mode) -> Site {
    Site::new(mode, Allows { auto_interval: true, ..ALL })
}

fn lagging_gpu(site: &mut Site) {
    let about = site.named("j").about;
    let finding = Finding {
        id: FindingId::derive("g"),
        kind: FindingKind::GpuFault,
        node: name("n1"),
        confidence: 1.0,
        culprit: None,
        evidence: String::new(),
        harm: None,
    };
    site.record(EventKind::FindingOpened(finding), Some(about));
}

#[test]
fn the_interval_follows_the_cost_the_node_and_open_findings_and_is_said_only_when_it_changes() {
    let mut site = auto(Mode::Auto);
    // Ten seconds, against a crash in a week and a failure in half a year.
    assert_eq!(site.pass(100), "every:3406/1");
    site.job.job.save_time = Some(40 * SECOND);
    assert!((6700.0..6900.0).contains(&site.interval()));
    site.record(EventKind::NodeLost { node: name("n1") }, None);
    assert!((800.0..2000.0).contains(&site.interval()));
    lagging_gpu(&mut site);
    assert!(site.interval() < 520.0);
    assert_eq!(site.fail_over(), "");

    let mut site = auto(Mode::Observe);
    lagging_gpu(&mut site);
    assert_eq!(site.interval(), 3406.0);
}

#[test]
fn the_first_save_comes_early_to_be_measured_and_the_last_is_skipped_if_it_cannot_pay() {
    let mut site = auto(Mode::Auto);
    site.job.job.save_time = None;
    assert_eq!(site.interval(), 600.0);
    site.job.job.save_time = Some(10 * SECOND);
    site.job.time_to_end = Some(3500 * SECOND);
    assert!(site.interval() > 1.25 * 3500.0);
    site.job.time_to_end = Some(9000 * SECOND);
    assert_eq!(site.interval(), 3406.0);
}

#[test]
fn like_jobs_give_an_end_and_spare_a_leaking_job_a_restart_that_it_does_not_need() {
    let mut site = Site::new(Mode::Auto, ALL);
    let leak = Harm::NearingLimit { time_left: 25 * SECOND, used_share: 0.8, is_rising: true };
    for number in 2..30 {
        site.pass(100);
        site.runner_says(
            1,
            EventKind::JobFinished { outcome: Outcome::Succeeded, attempts: 1, detail: String::new() },
        );
        site.job = assessment(JobId::new(1, number << 16));
        site.runner_says(
            1,
            EventKind::AttemptStarted {
                node: name("n1"),
                pid: 7,
                checkpoint: None,
                allows: ALL,
                slurm_job: None,
                slurm_nodes: None,
            },
        );
    }
    let began = site.now.time;
    site.pass(90);
    let jobs = Status::of_site(&site.controller, site.now).jobs;
    assert_eq!(
        jobs.iter().find_map(|job| job.expected_end).unwrap().duration_since(began).as_secs_f64().round(),
        100.0
    );
    assert_eq!(site.endure(leak, 2), "withheld:ends_before_limit");
    site.pass(60);
    assert_eq!(site.endure(leak, 2), "restart:memory_leak");
}

#[test]
fn the_queue_goes_by_latest_safe_start_and_low_work_delays_nothing() {
    let mut site = Site::of_nodes(Mode::Auto, 1);
    site.host("n1").slots = 2;
    site.pass(1);
    assert_eq!(site.submit("first", 1, Priority::Normal, None, 1000), "on:n1");
    let queued = [
        site.submit("soon", 2, Priority::Normal, Some(5000), 10),
        site.submit("long", 2, Priority::Normal, Some(90_000), 89_000),
        site.submit("filler", 1, Priority::Low, None, 80_000),
    ];
    assert_eq!(queued, [""; 3]);
    assert_eq!(site.submit("brief", 1, Priority::Low, None, 1), "on:n1");
    // It is 5,000 s early, since the one before it will take longer than that.
    assert_eq!(site.pass(5), "late");
    assert!(site.named("soon").prospects.lateness.is_some());

    ["first", "brief"].iter().for_each(|name| site.finish(name));
    for next in ["long", "soon", "filler"] {
        let running = site.controller.cluster.jobs.values().filter(|job| job.is_running());
        assert_eq!(running.map(|job| job.about.job.as_str()).collect::<Vec<_>>(), [next]);
        site.finish(next);
    }
}

#[test]
fn only_a_preemptible_job_gives_way_and_only_as_the_sites_mode_allows() {
    for (mode, priority, expected) in [
        (Mode::Auto, Priority::Low, "migrate:giving_way"),
        (Mode::Observe, Priority::Low, "withheld:observe_mode"),
        (Mode::Auto, Priority::Normal, ""),
    ] {
        let mut site = Site::of_nodes(mode, 1);
        site.host("n1").slots = 1;
        site.pass(1);
        site.submit("j", 1, priority, None, 50_000);
        site.job = assessment(site.named("j").about.job_id);
        site.pass(20);
        assert_eq!(site.submit("patient", 1, Priority::Normal, Some(900_000), 100), "");
        assert_eq!(site.submit("urgent", 1, Priority::Normal, Some(200), 100), expected);
    }
}

#[test]
fn a_preemption_that_has_failed_does_not_delay_a_drain() {
    let mut site = Site::of_nodes(Mode::Auto, 2);
    site.host("n2").slots = 0;
    site.pass(1);
    site.submit("j", 1, Priority::Low, None, 50_000);
    site.job = assessment(site.named("j").about.job_id);
    site.pass(20);
    assert_eq!(site.submit("urgent", 1, Priority::Normal, Some(200), 100), "migrate:giving_way");
    let job = site.named("j");
    site.say(job.about, Some(1), EventKind::finished(job.actions[0].clone(), Outcome::Failed, "no save"));
    assert_eq!(site.read_back(), "failed");

    site.host("n2").slots = 2;
    assert_eq!(site.pass(1), "on:n2");
    assert_eq!(
        site.ask(ApiRequest::Drain(name("n1"))) + " " + &site.pass(1),
        "drain:requested migrate:drain"
    );
}
