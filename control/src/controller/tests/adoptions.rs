use relume_protocol::event::Adoption;

use super::*;

/// What the agent would record for the job's current attempt.
fn adoption(site: &Site, job: &str) -> (EventKind, Option<JobRef>) {
    let job = site.named(job);
    let started =
        site.journal.iter().rfind(|entry| matches!(entry.event.what, EventKind::AttemptStarted { .. }));
    let (node, entries) = (job.node().unwrap().clone(), vec![started.unwrap().clone()]);
    let adoption = Adoption {
        node,
        entries,
        submitted: job.submitted,
        gang: job.gang,
        members: Vec::new(),
        needs: Default::default(),
    };
    (EventKind::JobAdopted(adoption), Some(job.about))
}

fn adopt(site: &mut Site, (what, about): &(EventKind, Option<JobRef>)) -> String {
    site.record(what.clone(), about.clone());
    site.read_back()
}

#[test]
fn a_job_that_a_backup_shows_as_queued_is_not_started_again_while_it_runs() {
    let mut site = Site::with_job(Mode::Auto, 2);
    let adoption = adoption(&site, "j");
    let placed =
        site.journal.iter().position(|entry| matches!(entry.event.what, EventKind::JobPlaced { .. }));
    site.journal.truncate(placed.unwrap());
    site.heartbeat = STOPPED;
    assert_eq!(site.fail_over() + &site.pass(40), "");
    assert!(site.named("j").is_queued());

    assert_eq!(adopt(&mut site, &adoption) + &site.pass(40), "");
    assert!(site.named("j").is_running());
    site.cut_power("n1");
    assert!(site.pass(15).contains("restart:node_lost on:n2"));
}

#[test]
fn no_runner_is_adopted_that_has_been_replaced_or_given_up() {
    let mut site = Site::with_job(Mode::Auto, 2);
    let stray = adoption(&site, "j");
    site.cut_power("n1");
    site.pass(15);
    adopt(&mut site, &stray);
    assert_eq!(site.named("j").node(), Some(&name("n2")));

    let stray = adoption(&site, "j");
    site.repair("n1");
    site.cut_power("n2");
    site.ask(ApiRequest::Cancel { job: "j".into() });
    assert!(site.pass(20).contains("job:cancelled"));
    site.controller.cluster.jobs.clear();
    adopt(&mut site, &stray);
    assert!(site.controller.cluster.jobs.is_empty());
}

#[test]
fn a_running_job_that_is_submitted_again_before_its_adoption_is_not_started_twice() {
    let mut site = Site::with_job(Mode::Auto, 2);
    let (adoption, running) = (adoption(&site, "j"), site.named("j").about.job_id);
    site.journal.clear();
    site.fail_over();
    // Here an id follows from the journal's length.
    site.ask(ApiRequest::Unpause);
    assert_eq!(site.ask(new_job("j")) + &site.pass(5), "");
    assert_eq!(adopt(&mut site, &adoption) + &site.pass(2), "job:failed");
    assert_eq!(site.controller.cluster.unfinished_submissions(), 1);
    assert!(site.controller.cluster.jobs[&running].is_running());
    assert!(Status::of_site(&site.controller, site.now).warnings[0].contains("lack entries"));
}

#[test]
fn a_node_whose_job_is_never_adopted_takes_no_other_and_holds_up_no_queue() {
    let mut site = Site::with_job(Mode::Auto, 2);
    site.journal.clear();
    site.fail_over();
    assert_eq!(site.ask(new_job("a")) + &site.ask(new_job("b")) + &site.pass(40), "on:n2");
}
