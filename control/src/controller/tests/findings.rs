//! From symptoms to actions, for one job of `relume run`.

use super::*;

fn leak(seconds_left: u32, used_share: f64) -> Harm {
    Harm::NearingLimit { time_left: seconds_left * SECOND, used_share, is_rising: true }
}

#[test]
fn an_order_leaves_once_and_only_after_its_decision_is_read_back() {
    let mut site = Site::new(Mode::Auto, ALL);
    let shown_at = site.now.monotonic + SECOND;
    (0..3).for_each(|_| site.show(Harm::Stalled));
    assert!(site.orders.is_empty());
    assert_eq!(site.read_back(), "restart:hang");
    let [Command { entry, expires: Some(expiry) }] = &site.orders[..] else { panic!("{:?}", site.orders) };
    assert_eq!((expiry.agent_run, expiry.monotonic.as_secs()), (5, (shown_at + ORDER_LIFE).as_secs()));
    assert_eq!(site.controller.restore(entry), Err(Skipped::Repeated));
}

#[test]
fn a_leaking_job_is_left_alone_until_its_limit_is_two_saves_away() {
    let mut site = Site::new(Mode::Auto, ALL);
    assert_eq!(site.endure(leak(27, 0.8), 100), "");
    assert_eq!(
        site.endure(Harm::NearingLimit { time_left: SECOND, used_share: 0.99, is_rising: false }, 5),
        ""
    );
    assert_eq!(site.endure(leak(26, 0.8), 5), "restart:memory_leak");
    let EventKind::ActionStarted(action) = &site.orders[0].entry.event.what else { panic!() };
    assert_eq!(action.save_within(), Some(40 * SECOND));
}

#[test]
fn each_guard_says_why_once_and_sends_nothing() {
    let cases = [
        (Mode::Observe, ALL, Harm::Stalled, "observe_mode"),
        (Mode::Approve, ALL, Harm::Stalled, "approval_required"),
        (Mode::Auto, Allows { actions: false, ..ALL }, leak(5, 0.9), "observe_mode"),
        (Mode::Auto, Allows { restart: false, ..ALL }, Harm::Stalled, "not_restartable"),
        (Mode::Auto, Allows { resume: false, ..ALL }, leak(5, 0.9), "no_checkpoint"),
        (Mode::Auto, Allows { checkpoint: false, ..ALL }, Harm::Waiting { share: 0.5 }, "no_request"),
        (Mode::Auto, ALL, Harm::Waiting { share: 0.03 }, "not_worth_it"),
        (Mode::Auto, ALL, leak(20, 0.9), "ends_before_limit"),
    ];
    for (mode, allows, harm, reason) in cases {
        let mut site = Site::new(mode, allows);
        site.job.time_to_end = Some(10 * SECOND);
        assert_eq!(site.endure(harm, 100), format!("withheld:{reason}"));
        assert!(site.orders.is_empty());
    }
}

#[test]
fn a_decision_that_cannot_be_stored_is_withheld() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.feed(Input::Storing(false));
    assert_eq!(site.endure(Harm::Stalled, 1), "restart:hang withheld:not_recorded");
    assert!(site.orders.is_empty());
}

#[test]
fn evidence_about_an_earlier_attempt_decides_nothing() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.runner_says(
        2,
        EventKind::AttemptStarted {
            node: "n1".parse().unwrap(),
            pid: 8,
            slurm_job: None,
            slurm_nodes: None,
            checkpoint: None,
            allows: ALL,
        },
    );
    assert_eq!(site.endure(Harm::Stalled, 100), "");
}

#[test]
fn an_order_that_is_lost_fails_at_its_deadline_and_is_decided_again() {
    let mut site = Site::new(Mode::Auto, ALL);
    assert_eq!(site.endure(Harm::Stalled, 40), "restart:hang failed restart:hang");
    site.job.job.phase = Phase::Stopping;
    assert_eq!(site.endure(Harm::Stalled, 400), "");
}

#[test]
fn contention_gets_one_checkpoint() {
    let mut site = Site::new(Mode::Auto, ALL);
    assert_eq!(site.endure(Harm::Waiting { share: 0.5 }, 5), "checkpoint:cpu_contention");
    let EventKind::ActionStarted(action) = site.orders[0].entry.event.what.clone() else { panic!() };
    site.runner_says(1, EventKind::finished(action, Outcome::Succeeded, ""));
    assert_eq!(site.endure(Harm::Waiting { share: 0.5 }, 5000), "");
}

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
fn a_restart_that_a_killed_runner_left_open_does_not_block_the_next_run() {
    let mut site = Site::new(Mode::Auto, ALL);
    let node: NodeName = "n1".parse().unwrap();
    site.runner_says(1, EventKind::AttemptEnded { exit_code: Some(1), signal: None, step: None });
    let restart = r#"{"id": "a", "action": "restart", "node": "n1", "actor": "runner", "reason": "crash", "detail": ""}"#;
    site.runner_says(1, EventKind::ActionStarted(serde_json::from_str(restart).unwrap()));
    site.runners.insert(site.job.job.id.clone(), Origin::new(site.job.job.id.as_str(), 2));
    site.runner_says(
        2,
        EventKind::AttemptStarted {
            node,
            pid: 8,
            slurm_job: None,
            slurm_nodes: None,
            checkpoint: None,
            allows: ALL,
        },
    );
    site.job.job.attempt = 2;
    assert_eq!(site.endure(Harm::Stalled, 1), "restart:hang");
}

#[test]
fn a_save_is_measured_before_a_restart_rests_on_its_time() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.job.job.save_time = None;
    assert_eq!(site.endure(leak(8, 0.7), 2), "checkpoint:memory_leak");
    let EventKind::ActionStarted(action) = site.orders[0].entry.event.what.clone() else { panic!() };
    site.runner_says(1, EventKind::finished(action, Outcome::Succeeded, ""));
    site.job.job.save_time = Some(SECOND / 10);
    assert_eq!(site.endure(leak(7, 0.7), 2), "");
    assert_eq!(site.endure(leak(6, 0.8), 2), "restart:memory_leak");
}

#[test]
fn a_slow_leak_is_restarted_at_the_brink_which_is_lower_under_a_small_limit() {
    for (used_bytes, used_share, story) in
        [(9e9, 0.9, ""), (9e9, 0.95, "restart:memory_leak"), (2e8, 0.9, "restart:memory_leak")]
    {
        let mut site = Site::new(Mode::Auto, ALL);
        site.job.memory_bytes = Some(used_bytes as u64);
        assert_eq!(site.endure(leak(9000, used_share), 2), story);
    }
}

#[test]
fn an_approved_action_starts_under_its_id_if_its_cause_still_holds_and_a_rejected_one_never() {
    for (ask, story) in [(ApiRequest::Approve as fn(_) -> _, "restart:hang"), (ApiRequest::Reject, "")] {
        let mut site = Site::new(Mode::Approve, ALL);
        site.endure(Harm::Stalled, 1);
        let id = site.controller.cluster.approvals.keys().next().unwrap().clone();
        site.ask(ask(id.clone()));
        assert_eq!(site.pass(60), "");
        site.fail_over();
        assert_eq!(site.endure(Harm::Stalled, 5), story);
        assert!(
            site.orders
                .iter()
                .all(|order| matches!(&order.entry.event.what, EventKind::ActionStarted(it) if it.id == id))
        );
    }
}

#[test]
fn a_mode_can_differ_by_action() {
    let mut site = Site::new(Mode::Observe, ALL);
    site.controller.rules.modes.checkpoint = Some(Mode::Auto);
    assert_eq!(site.endure(Harm::Stalled, 2), "withheld:observe_mode");
    assert_eq!(site.endure(Harm::Waiting { share: 0.5 }, 2), "checkpoint:cpu_contention");
}

#[test]
fn a_pause_holds_the_controller_back_and_no_person() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.ask(ApiRequest::Pause);
    site.fail_over();
    assert_eq!(site.endure(Harm::Stalled, 100), "withheld:paused");
    assert_eq!(site.ask(act("j", ActionKind::Checkpoint)), "checkpoint:requested");
    site.finish_order();
    site.ask(ApiRequest::Unpause);
    assert_eq!(site.endure(Harm::Stalled, 1), "restart:hang");
}

#[test]
fn the_breaker_outlasts_its_collector_and_the_hour_until_it_is_reset() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.controller.rules.guards.max_actions_per_hour = 2;
    assert_eq!(site.endure(Harm::Stalled, 32), "restart:hang failed restart:hang");
    site.fail_over();
    assert_eq!(site.endure(Harm::Stalled, 4000), "failed breaker withheld:breaker_open");
    site.ask(ApiRequest::Unpause);
    assert_eq!(site.pass(10), "");
    assert_eq!(site.endure(Harm::Stalled, 1), "restart:hang");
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
fn forty_stalls_are_one_incident_and_a_job_that_outlasts_it_is_restarted() {
    let mut site = Site::new(Mode::Auto, ALL);
    let jobs: Vec<_> = (0..40).map(|number| site.start_stalled(number)).collect();
    let story = site.pass(100);
    assert_eq!(story, format!("incident{}", " withheld:incident".repeat(40)));
    jobs[1..].iter().for_each(|finding| site.recover(finding));
    assert_eq!(site.pass(3), "calm restart:hang");
}

#[test]
fn a_finding_that_no_diagnoser_upholds_is_closed() {
    let mut site = Site::new(Mode::Observe, ALL);
    site.start_stalled(1);
    site.pass(100);
    assert_eq!(site.controller.cluster.findings.len(), 1);
    site.others.clear();
    site.pass(40);
    assert!(site.controller.cluster.findings.is_empty());
}

#[test]
fn an_incident_that_does_not_pass_ends_and_old_hangs_make_no_new_one() {
    let mut site = Site::new(Mode::Auto, ALL);
    (0..5).for_each(|number| drop(site.start_stalled(number)));
    assert!(!site.pass(1790).contains("restart"));
    assert_eq!(site.pass(20), format!("calm{}", " restart:hang".repeat(5)));
    assert!(!(site.fail_over() + &site.pass(100)).contains("incident"));
}

#[test]
fn a_cancelled_job_that_has_no_runner_is_finished_for_it() {
    let mut site = Site::new(Mode::Observe, ALL);
    assert_eq!(site.ask(ApiRequest::Cancel { job: "j".into() }) + &site.pass(60), "");
    assert!(site.orders.len() > 1);
    site.job.job.id = JobId::new(9, 9);
    assert_eq!(site.pass(60), "job:cancelled");
}

#[test]
fn a_fault_that_costs_enough_gets_one_save_from_a_runner_that_knows_its_reason() {
    let hindered = |share| Harm::Hindered { kind: FindingKind::IoContention, share };
    for (allows, harm, story) in [
        (ALL, hindered(0.5), "checkpoint:io_contention"),
        (ALL, hindered(0.1), "withheld:not_worth_it"),
        (ALL, Harm::Reported { share: Some(0.9) }, ""),
        (Allows { by_hand: false, ..ALL }, hindered(0.5), ""),
    ] {
        assert_eq!(Site::new(Mode::Auto, allows).endure(harm, 5), story);
    }
}
