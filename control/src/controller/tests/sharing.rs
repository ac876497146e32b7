//! Resources, users' shares, ageing, and jobs that strain the same device.

use relume_protocol::event::Needs;

use super::*;
use Outcome::Succeeded;

fn of_user(uid: u32, mut new: NewSubmission) -> NewSubmission {
    new.job.uid = Some(uid);
    new
}

fn needing(name: &str, memory_bytes: u64, gpus: u32) -> NewSubmission {
    NewSubmission {
        needs: Needs { memory_bytes: Some(memory_bytes), gpus: Some(gpus), ..Needs::default() },
        ..submission(name)
    }
}

fn one_node(slots: u32, memory_bytes: u64, gpus: u32) -> Site {
    let mut site = Site::of_nodes(Mode::Auto, 1);
    site.host("n1").slots = slots;
    site.host("n1").offer = Some(Offer { memory_bytes, gpus });
    site.pass(1);
    site
}

#[test]
fn memory_and_gpus_are_counted_as_slots_are() {
    let mut site = one_node(8, 100, 2);
    for (name, memory, gpus) in [("a", 60, 1), ("b", 60, 0), ("c", 10, 2), ("d", 10, 1), ("e", 10, 3)] {
        site.send(needing(name, memory, gpus), &[]);
    }
    assert_eq!(site.running(), "a d");
    assert_eq!(site.shown("e").note.unwrap(), "it takes 3 GPUs, and no node has more than 2 without a fault");
    // A card fails beneath a job, which keeps no job without cards out.
    site.host("n1").offer = Some(Offer { memory_bytes: 100, gpus: 0 });
    site.pass(1);
    site.end("a", Succeeded);
    assert_eq!(site.running(), "b d");
}

#[test]
fn neither_a_backlog_nor_a_deadline_takes_another_users_turn() {
    let mut site = one_node(1, 0, 0);
    let mut hurried = sweep("a", "1-100");
    hurried.job.terms.deadline = Some(site.now.time + 60 * SECOND);
    site.send(of_user(1, hurried), &[]);
    site.send(of_user(2, sweep("b", "1-100")), &[]);
    let turns = [20, 5, 5, 15, 1].map(|seconds| {
        let name = site.running();
        site.pass(seconds);
        site.end(&name, Succeeded);
        name
    });
    assert_eq!(turns, ["a-1", "b-1", "b-2", "b-3", "a-2"]);
}

#[test]
fn a_job_that_needs_all_cards_is_passed_only_until_it_has_aged() {
    let mut site = one_node(8, 100, 2);
    site.controller.rules.users.age_after = 60 * SECOND;
    site.send(NewSubmission { needs: needing("", 1, 1).needs, ..sweep("small", "1-100") }, &[]);
    site.send(of_user(2, needing("wide", 1, 2)), &[]);
    for (task, seconds, expected) in [(1, 10, "small-2 small-3"), (2, 55, "small-3"), (3, 1, "wide")] {
        site.pass(seconds);
        site.end(&format!("small-{task}"), Succeeded);
        assert_eq!(site.running(), expected);
    }
}

#[test]
fn a_deadline_takes_no_room_from_a_user_who_has_had_less() {
    for (needy_has_run, expected) in [(false, "migrate:giving_way"), (true, "")] {
        let mut site = one_node(1, 0, 0);
        if needy_has_run {
            site.send(of_user(2, submission("earlier")), &[]);
            site.pass(1000);
            site.end("earlier", Succeeded);
        }
        let mut patient = submission("j");
        patient.job.terms = Terms { preemptible: true, time_s: Some(50_000), ..Terms::default() };
        site.send(patient, &[]);
        site.job = assessment(site.named("j").about.job_id);
        site.pass(20);
        let mut urgent = of_user(2, submission("urgent"));
        urgent.job.terms =
            Terms { deadline: Some(site.now.time + 200 * SECOND), time_s: Some(100), ..Terms::default() };
        assert_eq!(site.send(urgent, &[]), expected);
    }
}

#[test]
fn jobs_whose_earlier_runs_strained_the_same_device_are_kept_apart() {
    for (disk, network, expected) in [(0.0, 0.0, "on:n1"), (5e7, 0.0, "on:n2"), (0.0, 5e7, "on:n2")] {
        let mut site = Site::of_nodes(Mode::Auto, 2);
        site.hosts.values_mut().for_each(|host| host.slots = 2);
        site.pass(1);
        site.send(submission("io"), &[]);
        site.job = Assessment {
            io_bytes_per_second: Some(disk),
            network_bytes_per_second: Some(network),
            ..assessment(site.named("io").about.job_id)
        };
        site.pass(5);
        site.end("io", Succeeded);
        site.fail_over();
        site.send(submission("io"), &[]);
        site.send(submission("cpu"), &[]);
        assert_eq!(
            site.send(NewSubmission { variant: Some("other".into()), ..submission("io") }, &[]),
            expected
        );
    }
}
