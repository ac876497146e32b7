//! What a controller takes over from the journal and from its predecessor.

use super::*;

#[test]
fn replaying_the_journal_rebuilds_state_and_starts_nothing() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.endure(Harm::Stalled, 1);
    let before = site.controller.cluster.jobs.clone();
    site.orders.clear();
    site.fail_over();
    assert_eq!(site.controller.cluster.jobs, before);
    assert_eq!(site.endure(Harm::Stalled, 20), "");
    assert!(site.orders.is_empty());
    assert_eq!(site.endure(Harm::Stalled, 10), "failed restart:hang");
}

#[test]
fn a_decision_of_an_older_term_counts_for_nothing() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.show(Harm::Stalled);
    let elected = EventKind::ControllerElected { term: 2, collector: "other".into() };
    let rival = Origin::new("controller", 9).stamp(Event { time: site.now.time, what: elected, about: None });
    site.in_flight.insert(0, rival);
    assert_eq!(site.read_back(), "");
    assert!(site.orders.is_empty() && !site.controller.is_leading());
    assert!(site.controller.cluster.jobs.values().all(|job| job.actions.is_empty()));
}

#[test]
fn a_request_from_before_the_term_is_answered_and_not_carried_out() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.feed(Input::Leadership(false));
    assert_eq!(site.ask(act("j", ActionKind::Restart)), "");
    assert_eq!(site.fail_over(), "withheld:expired");
    assert!(site.orders.is_empty());
}

#[test]
fn a_journal_without_terms_is_taken_whole_and_its_runner_is_asked_for_nothing() {
    let lines = r#"
        {"event": "node_joined", "node": "n1", "origin": "collector/1", "sequence": 1}
        {"event": "node_joined", "node": "n1", "origin": "collector/2", "sequence": 1}
        {"event": "attempt_started", "node": "n1", "pid": 7, "checkpoint": null, "job": "j", "job_id": "u1-1", "attempt": 1,
         "allows": {"actions": true, "restart": true, "resume": true, "checkpoint": true}, "origin": "u1-1/1", "sequence": 1}"#;
    let mut cluster = ClusterState::default();
    for entry in serde_json::Deserializer::from_str(
        &lines.replace(r#"{"event""#, r#"{"time": "2026-01-01T00:00:00Z", "event""#),
    )
    .into_iter()
    {
        assert_eq!(cluster.apply(&entry.unwrap()), Ok(()));
    }
    let mut controller = Controller::new("c".into(), Rules::of_mode(Mode::Auto), 1);
    controller.start_from(cluster, Predictors::default());
    let admission = Admission {
        controller: &controller,
        now: Now::default(),
        encrypt: &|_, _| String::new(),
        allow_root_jobs: false,
    };
    let (_, cause) =
        admission.admit(&Caller::OPERATOR, ApiRequest::Cancel { job: "j".into() }, 1).unwrap_err();
    assert!(cause.contains("earlier relume") && controller.cluster.jobs.values().all(|job| job.is_running()));
}

#[test]
fn a_controller_that_is_cut_off_stops_speaking_for_the_site() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.feed(Input::Leadership(false));
    assert!(site.controller.speaks_for_site(site.now));
    site.host("n1").is_heard = false;
    site.pass(5);
    assert!(!site.controller.speaks_for_site(site.now));
}

#[test]
fn a_controller_is_named_only_while_it_is_heard_at_work() {
    let mut site = Site::new(Mode::Observe, ALL);
    let status = |site: &Site| Status::of_site(&site.controller, site.now);
    assert!(status(&site).is_controller);
    site.controller.impediment = Some("the journal has no leader".into());
    assert_eq!(
        (status(&site).controller, status(&site).no_controller),
        (None, Some("c cannot act: the journal has no leader".into()))
    );
    site.controller.impediment = None;

    site.feed(Input::Leadership(false));
    site.record(EventKind::ControllerElected { term: 2, collector: "other".into() }, None);
    site.read_back();
    let report = CollectorReport {
        collector: "other".into(),
        run: 9,
        term: Some(2),
        mode: Mode::Auto,
        settings_hash: 7,
        impediment: None,
    };
    site.feed(Input::Health(Health::Collector(report)));
    let heard = status(&site);
    assert_eq!(
        (heard.controller.as_deref(), heard.mode, heard.warnings.len()),
        (Some("other"), Some(Mode::Auto), 1)
    );
    site.pass(6);
    assert_eq!(status(&site).controller, None);
    assert!(status(&site).notices()[0].contains("other has left term 2"));
}

#[test]
fn an_agents_word_ends_only_the_run_that_it_saw_die() {
    for (agent, attempt, requeue, story) in
        [("n1", 2, false, "job:failed"), ("n2", 2, false, ""), ("n1", 1, false, ""), ("n1", 2, true, "")]
    {
        let mut site = Site::new(Mode::Auto, ALL);
        let mut started = crate::testing::started(None);
        if let EventKind::AttemptStarted { allows, .. } = &mut started {
            allows.requeue = requeue;
        }
        site.runner_says(2, started);
        let about = Some(JobRef { job: "j".into(), job_id: site.job.job.id.clone(), attempt });
        let what =
            EventKind::JobFinished { outcome: Outcome::Failed, attempts: attempt, detail: String::new() };
        site.in_flight.push(Origin::new(&format!("agent:{agent}"), 1).stamp(Event {
            time: site.now.time,
            what,
            about,
        }));
        assert_eq!(site.read_back(), story);
    }
}
