//! Submitted jobs: placement, migration, drains and takeovers.

use relume_protocol::event::{Action, Reason};
use relume_protocol::submission::{NewJob, Submission};

use super::*;
use crate::admission::Refusal;

const STOPPED: fn(Now) -> Option<Heartbeat> = |_| Some(Some(1));

pub(super) fn new_job(name: &str) -> ApiRequest {
    let submission =
        Submission { path: "/j.toml".into(), text: String::new(), environment: BTreeMap::new(), umask: 0 };
    ApiRequest::Submit(Box::new(NewJob {
        name: name.into(),
        uid: None,
        caller_uid: 1000,
        slots: 1,
        allows: ALL,
        submission,
        terms: Default::default(),
    }))
}

impl Site {
    /// With the job `j` on n1.
    pub(super) fn with_job(mode: Mode, nodes: usize) -> Self {
        let mut site = Self::of_nodes(mode, nodes);
        assert_eq!(site.ask(new_job("j")), "on:n1");
        site.job = assessment(site.named("j").about.job_id);
        site.pass(1);
        site
    }

    pub(super) fn named(&self, name: &str) -> crate::cluster::Job {
        self.controller.cluster.jobs.values().find(|job| job.about.job == name).unwrap().clone()
    }

    pub(super) fn host(&mut self, node: &str) -> &mut Host {
        self.hosts.get_mut(&name(node)).unwrap()
    }

    fn cut_power(&mut self, node: &str) {
        *self.host(node) =
            Host { is_heard: false, unreached_by: 8, placements: Vec::new(), ..self.host(node).clone() };
        self.heartbeat = STOPPED;
    }

    fn repair(&mut self, node: &str) {
        (self.host(node).is_heard, self.host(node).unreached_by) = (true, 0);
    }

    fn job_says(&mut self, job: &str, what: EventKind) -> String {
        let job = self.named(job);
        self.say(job.about.clone(), Some(job.placement_number()), what);
        self.read_back()
    }

    fn leave(&mut self, job: &str, reason: Departure) -> String {
        let placement = self.named(job).placement.unwrap();
        self.host(placement.node.as_str()).placements.clear();
        self.job_says(
            job,
            EventKind::PlacementEnded {
                node: placement.node,
                placement: placement.number,
                reason,
                detail: String::new(),
            },
        )
    }
}

#[test]
fn jobs_wait_in_order_for_a_free_slot() {
    let mut site = Site::with_job(Mode::Observe, 2);
    assert_eq!(["b", "c", "d"].map(|job| site.ask(new_job(job))), ["on:n2", "", ""]);
    assert_eq!(
        site.job_says(
            "b",
            EventKind::JobFinished { outcome: Outcome::Succeeded, attempts: 1, detail: String::new() }
        ),
        "job:succeeded on:n2"
    );
    assert!(site.named("c").is_running());
    assert_eq!(site.ask(ApiRequest::Cancel { job: "d".into() }), "job:cancelled");
}

#[test]
fn a_takeover_needs_all_three_witnesses() {
    type Spoil = fn(&mut Site);
    let cases: [(Spoil, &str); 7] = [
        (|_| (), "lagging:n1 lost:n1 restart:node_lost on:n2 succeeded"),
        (|site| site.heartbeat = |now| Some(Some(now.monotonic.as_secs())), "lagging:n1"),
        (|site| site.heartbeat = |_| None, "lagging:n1"),
        (|site| site.heartbeat = |_| Some(None), "lagging:n1"),
        (|site| site.host("n1").unreached_by = 2, ""),
        (|site| site.hosts.values_mut().for_each(|host| host.is_heard = false), ""),
        (
            |site| {
                (site.host("n1").is_heard, site.host("n1").placements) =
                    (true, vec![(site.job.job.id.clone(), 1)])
            },
            "lagging:n1 checkpoint:node_lagging failed",
        ),
    ];
    for (spoil, story) in cases {
        let mut site = Site::with_job(Mode::Auto, 5);
        site.cut_power("n1");
        spoil(&mut site);
        assert_eq!(site.pass(600), story);
    }
}

#[test]
fn two_nodes_are_enough_and_a_takeover_follows_the_mode() {
    for (mode, story) in [
        (Mode::Auto, "restart:node_lost on:n2 succeeded"),
        (Mode::Observe, "withheld:observe_mode"),
        (Mode::Approve, "withheld:approval_required"),
    ] {
        let mut site = Site::with_job(mode, 2);
        site.cut_power("n1");
        assert_eq!(site.pass(600), format!("lagging:n1 lost:n1 {story}"));
        if let Some(id) = site.controller.cluster.approvals.keys().next().cloned() {
            site.ask(ApiRequest::Approve(id));
            assert_eq!(site.pass(2), "restart:node_lost on:n2 succeeded");
        }
    }
}

#[test]
fn with_no_node_to_go_to_the_job_stays_its_old_runners() {
    let mut site = Site::with_job(Mode::Auto, 2);
    site.ask(new_job("b"));
    let before = site.host("n1").clone();
    site.cut_power("n1");
    assert_eq!(site.pass(60), "lagging:n1 lost:n1 withheld:no_free_node");
    *site.host("n1") = before;
    assert_eq!((site.pass(60).as_str(), site.named("j").placement_number()), ("", 1));
}

#[test]
fn a_persons_word_needs_no_witness() {
    let mut site = Site::with_job(Mode::Observe, 2);
    site.cut_power("n1");
    site.heartbeat = |_| None;
    site.pass(10);
    assert_eq!(site.ask(act("j", ActionKind::Migrate)), "withheld:node_silent");
    assert_eq!(
        site.ask(ApiRequest::Act { job: "j".into(), action: ActionKind::Migrate, to: None, force: true }),
        "migrate:requested on:n2 succeeded lost:n1"
    );
}

#[test]
fn a_successor_completes_a_migration_and_its_slot_is_kept_meanwhile() {
    let mut site = Site::with_job(Mode::Observe, 2);
    assert_eq!(site.ask(act("j", ActionKind::Migrate)), "migrate:requested");
    assert_eq!(site.fail_over(), "");
    assert_eq!(site.ask(new_job("b")), "");
    assert_eq!(site.leave("j", Departure::HandedOver), "on:n2 on:n1 succeeded");
    assert_eq!(site.named("j").node, Some(name("n2")));
}

#[test]
fn the_old_copys_word_moves_nothing() {
    let mut site = Site::with_job(Mode::Auto, 2);
    site.cut_power("n1");
    site.pass(20);
    let before = site.named("j");
    let ended = EventKind::AttemptEnded { exit_code: Some(0), signal: None, step: None };
    for what in
        [ended, EventKind::JobFinished { outcome: Outcome::Succeeded, attempts: 1, detail: String::new() }]
    {
        site.say(before.about.clone(), Some(1), what);
    }
    assert_eq!((site.read_back().as_str(), site.named("j")), ("", before));
}

#[test]
fn a_drain_moves_the_job_when_there_is_room_and_ends_when_the_node_is_empty() {
    let mut site = Site::with_job(Mode::Observe, 2);
    site.host("n2").slots = 0;
    site.pass(1);
    assert_eq!(
        site.ask(ApiRequest::Drain(name("n1"))) + " " + &site.pass(5),
        "drain:requested withheld:no_free_node"
    );
    site.host("n2").slots = 1;
    assert_eq!(site.pass(5), "migrate:drain");
    assert_eq!(site.leave("j", Departure::HandedOver), "on:n2 succeeded");
    assert_eq!(site.pass(1), "succeeded");
    assert_eq!(site.ask(new_job("b")) + &site.pass(5), "");
    assert_eq!(site.ask(ApiRequest::Undrain(name("n1"))) + &site.pass(1), "on:n1");
}

#[test]
fn a_repaired_node_is_the_last_choice_until_its_probation_is_over() {
    for (wait, placed) in [(10, "on:n2"), (1801, "on:n1")] {
        let mut site = Site::of_nodes(Mode::Auto, 2);
        site.cut_power("n1");
        site.pass(10);
        site.repair("n1");
        site.pass(wait);
        assert_eq!(site.ask(new_job("j")), placed);
    }
}

#[test]
fn a_node_that_loses_a_job_twice_is_drained_up_to_the_cap() {
    for (cap, story) in [(1, "drain:repeated_loss"), (0, "withheld:drain_limit")] {
        let mut site = Site::with_job(Mode::Auto, 2);
        site.controller.rules.guards.max_drained_nodes = cap;
        let mut told = String::new();
        for node in ["n1", "n2", "n1"] {
            site.cut_power(node);
            told = site.pass(20);
            site.repair(node);
            site.pass(5);
        }
        let drains: Vec<_> = told.split(' ').filter(|word| word.contains("drain")).collect();
        assert_eq!(drains, [story], "{told}");
        assert_eq!(site.controller.cluster.nodes.get(&name("n1")).unwrap().drain.is_some(), cap == 1);
    }
}

#[test]
fn a_job_that_keeps_losing_its_runner_waits_out_the_cooldown() {
    let mut site = Site::with_job(Mode::Auto, 2);
    let stories = [(); 4].map(|()| site.leave("j", Departure::RunnerLost));
    assert_eq!(stories[2..], ["restart:runner_lost on:n2 succeeded", "withheld:cooldown"]);
    assert_eq!(site.pass(601), "restart:runner_lost on:n1 succeeded");
}

#[test]
fn lasting_contention_leads_to_a_migration_only_if_it_pays_and_another_node_is_quiet() {
    for (minutes_left, busy, story) in
        [(60, 0.1, "migrate:cpu_contention"), (1, 0.1, ""), (60, 0.9, "withheld:no_free_node")]
    {
        let mut site = Site::with_job(Mode::Auto, 2);
        site.job.time_to_end = Some(minutes_left * 60 * SECOND);
        site.host("n2").cpu_busy_share = busy;
        assert_eq!(site.endure(Harm::Waiting { share: 0.5 }, 1), "checkpoint:cpu_contention");
        let EventKind::ActionStarted(action) = site.orders[0].entry.event.what.clone() else { panic!() };
        site.job_says("j", EventKind::finished(action, Outcome::Succeeded, ""));
        assert_eq!(site.endure(Harm::Waiting { share: 0.5 }, 58), "");
        assert_eq!(site.endure(Harm::Waiting { share: 0.5 }, 5), story);
    }
}

#[test]
fn a_user_acts_on_their_own_jobs_and_on_nothing_else() {
    let site = Site::with_job(Mode::Auto, 1);
    let admission = Admission {
        cluster: &site.controller.cluster,
        encrypt: &|_, _| String::new(),
        allow_root_jobs: false,
    };
    let refusal = |uid, ask| {
        admission
            .admit(&Caller { uid: Some(uid), is_operator: false }, ask, 1)
            .err()
            .map(|(refusal, _)| refusal)
    };
    let as_user = |uid| match new_job("b") {
        ApiRequest::Submit(job) => ApiRequest::Submit(Box::new(NewJob { uid: Some(uid), ..*job })),
        other => other,
    };
    let id = site.job.job.id.as_str();
    for ask in [
        act("j", ActionKind::Restart),
        act(id, ActionKind::Migrate),
        ApiRequest::Cancel { job: id.into() },
        as_user(1000),
    ] {
        assert_eq!([refusal(1000, ask.clone()), refusal(100, ask)], [None, Some(Refusal::Forbidden)]);
    }
    for ask in [
        ApiRequest::Pause,
        ApiRequest::Unpause,
        ApiRequest::Drain(name("n1")),
        ApiRequest::Approve("a".parse().unwrap()),
    ] {
        assert_eq!(refusal(1000, ask), Some(Refusal::Forbidden));
    }
    assert_eq!(
        [refusal(0, as_user(0)), refusal(1000, new_job("j"))],
        [Some(Refusal::Forbidden), Some(Refusal::Conflict)]
    );
}

#[test]
fn a_job_that_hangs_before_it_has_resumed_is_not_kept_waiting_by_its_move() {
    let mut site = Site::with_job(Mode::Auto, 1);
    let job = site.named("j");
    let action = Action {
        to: Some(name("n1")),
        ..Action::new(
            ActionId::new(9, 1),
            ActionKind::Restart,
            name("n2"),
            Actor::Controller,
            Reason::NodeLost,
            String::new(),
        )
    };
    site.record(EventKind::ActionStarted(action), Some(job.about.clone()));
    site.record(EventKind::JobPlaced { node: name("n1"), placement: 2 }, Some(job.about));
    site.host("n1").placements = vec![(site.job.job.id.clone(), 2)];
    site.read_back();
    site.job_says(
        "j",
        EventKind::AttemptStarted {
            node: name("n1"),
            pid: 7,
            slurm_job: None,
            slurm_nodes: None,
            checkpoint: None,
            allows: ALL,
        },
    );
    assert_eq!(site.endure(Harm::Stalled, 2), "failed restart:hang");
}

#[test]
fn a_job_whose_runner_is_gone_can_be_approved_or_restarted_by_hand_on_its_own_node() {
    let mut site = Site::with_job(Mode::Observe, 1);
    assert_eq!(site.leave("j", Departure::RunnerLost), "withheld:observe_mode");
    assert_eq!(site.ask(act("j", ActionKind::Restart)), "restart:requested on:n1 succeeded");

    let mut site = Site::with_job(Mode::Approve, 2);
    site.cut_power("n1");
    site.pass(20);
    site.repair("n1");
    assert_eq!(site.pass(30), "withheld:approval_required");
    let id = site.controller.cluster.approvals.keys().next().unwrap().clone();
    assert_eq!(site.ask(ApiRequest::Approve(id)) + &site.pass(1), "restart:runner_lost on:n2 succeeded");
}

#[test]
fn jobs_that_fit_nowhere_hold_up_no_other() {
    let mut site = Site::of_nodes(Mode::Auto, 1);
    for number in 0..600 {
        let ApiRequest::Submit(job) = new_job(&number.to_string()) else { panic!() };
        site.ask(ApiRequest::Submit(Box::new(NewJob { slots: 99, ..*job })));
    }
    assert_eq!(site.ask(new_job("j")) + &site.pass(1), "on:n1");
}

#[test]
fn a_job_that_cannot_start_is_tried_ever_more_slowly_whatever_time_its_node_claims() {
    let mut site = Site::of_nodes(Mode::Auto, 40);
    site.refusal = Some(Departure::NoStore);
    let tries = (site.ask(new_job("j")) + &site.pass(600)).matches("on:").count();
    assert!((10..25).contains(&tries), "{tries}");
    site.refusal = None;
    site.pass(90);
    assert!(site.named("j").is_running());
}

#[test]
fn a_job_is_given_up_only_once_every_node_that_could_run_it_has_refused() {
    let mut site = Site::with_job(Mode::Auto, 2);
    site.refusal = Some(Departure::NotStarted);
    assert_eq!(site.ask(new_job("b")), "on:n2");
    site.hosts.values_mut().for_each(|host| host.is_heard = false);
    assert_eq!(site.pass(60), "");
    site.hosts.values_mut().for_each(|host| host.is_heard = true);
    assert_eq!(site.pass(60), "on:n2 on:n2 job:failed");
}

#[test]
fn two_agents_of_one_name_are_told_from_a_restart() {
    let mut site = Site::of_nodes(Mode::Auto, 1);
    let report = site.controller.liveness.last_report(&name("n1")).unwrap().clone();
    let has_twin = [6, 6, 5].map(|agent_run| {
        site.feed(Input::Health(Health::Report(NodeReport {
            made: Expiry { agent_run, ..report.made },
            ..report.clone()
        })));
        site.controller.liveness.has_twin(site.now.monotonic, &name("n1"))
    });
    assert_eq!(has_twin, [false, false, true]);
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
    let admission = Admission { cluster: &cluster, encrypt: &|_, _| String::new(), allow_root_jobs: false };
    let (_, cause) =
        admission.admit(&Caller::OPERATOR, ApiRequest::Cancel { job: "j".into() }, 1).unwrap_err();
    assert!(cause.contains("earlier relume") && cluster.jobs.values().all(|job| job.is_running()));
}
