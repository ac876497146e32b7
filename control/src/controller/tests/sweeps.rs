//! A sweep's tasks, its limits, and its next submission.

use super::*;
use Outcome::{Failed, Succeeded};

fn limited(max_running: Option<u32>, max_failures: Option<u32>) -> NewSubmission {
    let mut new = sweep("s", "1-5");
    new.sweep = new.sweep.map(|sweep| NewSweep { max_running, max_failures, ..sweep });
    new
}

#[test]
fn a_sweep_is_one_job_until_its_tasks_are_placed_and_survives_its_controller() {
    let mut site = Site::of_nodes(Mode::Auto, 2);
    assert_eq!(site.send(sweep("s", "1-100000"), &[]), "on:n1 on:n2");
    assert_eq!(site.controller.cluster.jobs.len(), 3);
    site.end("s-1", Succeeded);
    assert_eq!(site.fail_over(), "");
    site.end("s-2", Failed);
    assert_eq!(site.running(), "s-3 s-4");
    let status = Status::of_site(&site.controller, site.now);
    assert_eq!((status.jobs.len(), status.tasks.len()), (1, 2));
    assert_eq!(status.jobs[0].progress_with_bar(), "[x>--------] 1 of 100000 succeeded, 1 failed, 2 running");
}

#[test]
fn limits_hold_and_the_next_submission_runs_only_what_has_not_succeeded() {
    let mut site = Site::of_nodes(Mode::Auto, 4);
    site.send(limited(Some(2), Some(1)), &[]);
    site.end("s-1", Succeeded);
    assert_eq!(site.running(), "s-2 s-3");
    assert_eq!(site.end("s-2", Failed), "job:failed");
    assert_eq!(site.end("s-3", Succeeded), "job:succeeded job:failed");
    assert!(
        site.shown("s").note.unwrap().starts_with("2 of 5 tasks succeeded; task 2 failed; 2 did not start")
    );

    site.send(limited(None, None), &[]);
    assert_eq!(site.running(), "s-2 s-4 s-5");
    for task in ["s-2", "s-4", "s-5"] {
        site.end(task, Succeeded);
    }
    assert_eq!(site.send(sweep("s", "2-4"), &[]), "job:succeeded");
    site.send(sweep("s", "1-6"), &[]);
    assert_eq!(site.running(), "s-6");
    assert_eq!(Status::of_site(&site.controller, site.now).jobs.len(), 1);
}

#[test]
fn a_row_is_known_by_its_values_and_its_command_wherever_it_stands() {
    let table = |values: &[&str], command: &str| {
        let rows = values.iter().map(|&value| vec![value.to_owned()]).collect();
        NewSubmission {
            sweep: Some(NewSweep {
                columns: vec!["x".into()],
                rows,
                command: vec![command.into()],
                ..NewSweep::default()
            }),
            ..submission("s")
        }
    };
    let mut site = Site::of_nodes(Mode::Auto, 4);
    for (values, command, expected) in
        [(&["a", "b"][..], "p", "s-1 s-2"), (&["c", "b", "a", "a"], "p", "s-1 s-4"), (&["a"], "q", "s-1")]
    {
        site.send(table(values, command), &[]);
        assert_eq!(site.running(), expected);
        expected.split(' ').for_each(|task| _ = site.end(task, Succeeded));
    }
}

#[test]
fn one_task_is_cancelled_before_its_start_or_all_of_them_at_once() {
    let mut site = Site::of_nodes(Mode::Auto, 1);
    site.send(sweep("s", "1-4"), &[]);
    let second = site.named("s").about.job_id.part(2).to_string();
    assert_eq!(site.ask(ApiRequest::Cancel { job: second }), "job:cancelled");
    site.end("s-1", Succeeded);
    site.ask(ApiRequest::Cancel { job: "s".into() });
    assert_eq!(site.orders.pop().unwrap().entry.event.about.unwrap().job, "s-3");
    assert_eq!(site.end("s-3", Outcome::Cancelled), "job:cancelled job:cancelled");
    assert_eq!(site.shown("s").progress(), "1 of 4 succeeded, 2 cancelled");
}

#[test]
fn all_tasks_of_a_lost_node_are_taken_over_however_many_it_had() {
    let mut site = Site::of_nodes(Mode::Auto, 3);
    site.host("n1").slots = 40;
    site.pass(1);
    site.send(sweep("s", "1-42"), &[]);
    site.host("n2").slots = 41;
    site.cut_power("n1");
    assert_eq!(site.pass(20).matches("restart:node_lost").count(), 40);
}

#[test]
fn no_task_follows_one_that_a_node_has_turned_away_and_an_earlier_agent_gets_none() {
    let mut site = Site::of_nodes(Mode::Auto, 1);
    site.host("n1").offer = None;
    site.pass(1);
    assert_eq!(site.send(sweep("s", "1-1000"), &[]), "");
    assert!(site.shown("s").note.unwrap().contains("upgrade them"));
    site.host("n1").offer = Some(Offer::default());
    site.refusal = Some(Departure::NoStore);
    site.pass(100);
    assert_eq!(site.controller.cluster.jobs.len(), 2);
}

#[test]
fn a_request_that_is_repeated_makes_no_second_job() {
    let mut site = Site::of_nodes(Mode::Auto, 2);
    let request =
        || NewSubmission { request_id: Some("r".into()), variant: Some(String::new()), ..submission("j") };
    assert_eq!([site.send(request(), &[]), site.send(request(), &[])], ["on:n1", ""]);
    site.end("j", Succeeded);
    assert_eq!(site.send(request(), &[]), "");
}
