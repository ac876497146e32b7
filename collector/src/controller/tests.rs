use relume_protocol::event::{Allows, Origin};
use relume_protocol::sample::JobSample;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const ALL: Allows = Allows { actions: true, restart: true, resume: true, checkpoint: true };

/// A controller with one running job, and a journal that hands entries back when told to.
struct Site {
    controller: Controller,
    now: Now,
    origins: [Origin; 2],
    in_flight: Vec<Entry>,
    journal: Vec<Entry>,
    orders: Vec<Command>,
    job: Assessment,
}

impl Site {
    fn new(mode: Mode, allows: Allows) -> Self {
        let id = JobId::new(1, 1);
        let sample =
            JobSample { save_time: Some(10 * SECOND), ..JobSample::starting(id.clone(), "j".into(), 1) };
        let mut site = Self {
            controller: Controller::new(mode, 1),
            now: Now { monotonic: Duration::ZERO, time: Timestamp::UNIX_EPOCH },
            origins: [Origin::new("collector", 1), Origin::new(id.as_str(), 1)],
            in_flight: Vec::new(),
            journal: Vec::new(),
            orders: Vec::new(),
            job: Assessment {
                job: sample,
                cpu_cores: 1.0,
                wait_share: None,
                io_bytes_per_second: None,
                memory_bytes: None,
                time_to_end: None,
                has_findings: true,
                symptoms: Vec::new(),
            },
        };
        site.feed(Input::CaughtUp);
        site.runner_says(
            1,
            What::AttemptStarted { node: "n1".parse().unwrap(), pid: 7, checkpoint: None, allows },
        );
        site
    }

    fn feed(&mut self, input: Input) {
        for effect in self.controller.step(self.now, input) {
            match effect {
                Effect::Record(event) => self.in_flight.push(self.origins[0].stamp(event)),
                Effect::Send { command, .. } if command.expires.is_some() => self.orders.push(command),
                Effect::Send { command, .. } => {
                    assert!(!matches!(command.entry.event.what, What::ActionStarted(_)))
                }
            }
        }
    }

    /// Hands back what is in flight, and tells it in short.
    fn read_back(&mut self, is_stored: bool) -> String {
        let mut words = Vec::new();
        for entry in std::mem::take(&mut self.in_flight) {
            words.extend(match &entry.event.what {
                What::ActionStarted(action) => Some(format!("{}:{}", action.action, action.reason)),
                What::ActionWithheld(action) => Some(format!("withheld:{}", action.reason)),
                What::ActionFinished { outcome, .. } => Some(outcome.to_string()),
                _ => None,
            });
            self.controller.restore(&entry).unwrap();
            self.journal.push(entry.clone());
            self.feed(Input::Recorded { entry, is_stored });
        }
        words.join(" ")
    }

    fn runner_says(&mut self, attempt: u32, what: What) {
        let about = Some(JobRef { job: "j".into(), job_id: self.job.job.id.clone(), attempt });
        self.in_flight.push(self.origins[1].stamp(Event { time: self.now.time, what, about }));
        self.read_back(true);
    }

    fn show(&mut self, harm: Harm) {
        self.now.monotonic += SECOND;
        self.job.symptoms = vec![Symptom { finding: FindingId::derive("f"), confidence: 0.9, harm }];
        let made = Expiry { agent_run: 5, monotonic: self.now.monotonic };
        self.feed(Input::Evidence(Evidence {
            node: "n1".parse().unwrap(),
            made,
            interval: SECOND,
            job: self.job.clone(),
        }));
        self.feed(Input::Tick);
    }

    /// What is recorded while the harm shows for some seconds.
    fn endure(&mut self, harm: Harm, seconds: u32) -> String {
        let told = (0..seconds).map(|_| (self.show(harm), self.read_back(true)).1);
        told.filter(|words| !words.is_empty()).collect::<Vec<_>>().join(" ")
    }
}

fn leak(seconds_left: u32, used_share: f64) -> Harm {
    Harm::NearingLimit { time_left: seconds_left * SECOND, used_share, is_rising: true }
}

#[test]
fn an_order_leaves_once_and_only_after_its_decision_is_read_back() {
    let mut site = Site::new(Mode::Auto, ALL);
    (0..3).for_each(|_| site.show(Harm::Stalled));
    assert!(site.orders.is_empty());
    assert_eq!(site.read_back(true), "restart:hang");
    let [Command { entry, expires }] = &site.orders[..] else { panic!("{:?}", site.orders) };
    assert_eq!(*expires, Some(Expiry { agent_run: 5, monotonic: SECOND + ORDER_LIFE }));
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
    let What::ActionStarted(action) = &site.orders[0].entry.event.what else { panic!() };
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
fn a_decision_that_cannot_be_recorded_is_withheld() {
    let mut unstored = Site::new(Mode::Auto, ALL);
    unstored.show(Harm::Stalled);
    unstored.read_back(false);
    assert_eq!(unstored.read_back(false), "withheld:not_recorded");
    assert!(unstored.orders.is_empty());

    // A write that timed out may arrive all the same.
    let mut unconfirmed = Site::new(Mode::Auto, ALL);
    unconfirmed.show(Harm::Stalled);
    unconfirmed.feed(Input::NotRecorded(unconfirmed.in_flight[0].event.clone()));
    assert_eq!(unconfirmed.read_back(true), "restart:hang withheld:not_recorded");
    assert!(unconfirmed.orders.is_empty());
}

#[test]
fn evidence_about_an_earlier_attempt_decides_nothing() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.runner_says(
        2,
        What::AttemptStarted { node: "n1".parse().unwrap(), pid: 8, checkpoint: None, allows: ALL },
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
    let What::ActionStarted(action) = site.orders[0].entry.event.what.clone() else { panic!() };
    site.runner_says(1, What::finished(action, Outcome::Succeeded, ""));
    assert_eq!(site.endure(Harm::Waiting { share: 0.5 }, 5000), "");
}

#[test]
fn replaying_the_journal_rebuilds_state_and_starts_nothing() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.endure(Harm::Stalled, 1);
    let before = site.controller.roster.jobs.clone();
    (site.controller, site.orders) = (Controller::new(Mode::Auto, 2), Vec::new());
    site.in_flight = site.journal.clone();
    site.read_back(true);
    site.feed(Input::CaughtUp);
    assert_eq!(site.controller.roster.jobs, before);
    assert_eq!(site.endure(Harm::Stalled, 20), "");
    assert!(site.orders.is_empty());
    assert_eq!(site.endure(Harm::Stalled, 10), "failed");
}

#[test]
fn a_restart_that_a_killed_runner_left_open_does_not_block_the_next_run() {
    let mut site = Site::new(Mode::Auto, ALL);
    let node: NodeName = "n1".parse().unwrap();
    site.runner_says(1, What::AttemptEnded { exit_code: Some(1), signal: None, step: None });
    let restart = r#"{"id": "a", "action": "restart", "node": "n1", "actor": "runner", "reason": "crash", "detail": ""}"#;
    site.runner_says(1, What::ActionStarted(serde_json::from_str(restart).unwrap()));
    site.origins[1] = Origin::new(site.job.job.id.as_str(), 2);
    site.runner_says(2, What::AttemptStarted { node, pid: 8, checkpoint: None, allows: ALL });
    site.job.job.attempt = 2;
    assert_eq!(site.endure(Harm::Stalled, 1), "restart:hang");
}

#[test]
fn a_save_is_measured_before_a_restart_rests_on_its_time() {
    let mut site = Site::new(Mode::Auto, ALL);
    site.job.job.save_time = None;
    assert_eq!(site.endure(leak(8, 0.7), 2), "checkpoint:memory_leak");
    let What::ActionStarted(action) = site.orders[0].entry.event.what.clone() else { panic!() };
    site.runner_says(1, What::finished(action, Outcome::Succeeded, ""));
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
