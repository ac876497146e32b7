//! Decides on the actions that follow from findings. It is a pure state machine: time and input go in, and
//! [`Effect`]s come out.
//!
//! Invariants:
//! - An order leaves only after its `action_started` has come back from the journal, and has been stored.
//! - Only live evidence leads to a decision. Reading the journal rebuilds state and sends no order.
//! - A job has one action at a time, and each action has a deadline.

mod guards;
mod policy;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use relume_analytics::diagnoser::{Assessment, Harm, Symptom};
use relume_protocol::command::{Command, Expiry};
use relume_protocol::config::Mode;
use relume_protocol::event::{Action, ActionKind, Actor, Entry, Event, JobRef, Outcome, Reason, What};
use relume_protocol::frame::Skipped;
use relume_protocol::id::{ActionId, FindingId, JobId, NodeName};
use relume_protocol::sample::Phase;

use crate::roster::Roster;

/// An order is void this long after the sample that it rests on.
const ORDER_LIFE: Duration = Duration::from_secs(20);
/// Beyond its save, an action has this long for each sign that the runner is at work on it.
const ACTION_WITHIN: Duration = Duration::from_secs(30);
/// After an action that did not cure a finding; it doubles with each further one.
const RETRY_SAMPLES: u32 = 30;
/// A restart that waits for its save is called off once its leak has not been rising for this many samples.
const RECALL_SAMPLES: u32 = 4;
/// Between two precautionary checkpoints of one job.
const CHECKPOINT_COOLDOWN: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub monotonic: Duration,
    /// Only to stamp events with.
    pub time: Timestamp,
}

/// A job in a live sample.
#[derive(Clone, Debug)]
pub struct Evidence {
    pub node: NodeName,
    /// When the sample was made, on its agent's clock.
    pub made: Expiry,
    pub interval: Duration,
    pub job: Assessment,
}

#[derive(Debug)]
pub enum Input {
    /// An entry that [`Controller::restore`] accepted, and whether it is in the local journal now.
    Recorded {
        entry: Entry,
        is_stored: bool,
    },
    /// The bus did not confirm an `action_started`.
    NotRecorded(Event),
    CaughtUp,
    Heard(NodeName),
    Evidence(Evidence),
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Record(Event),
    Send { node: NodeName, command: Command },
}

/// An action of the controller's that has not ended.
struct Open {
    about: JobRef,
    action: Action,
    deadline: Duration,
    /// Set until the order has left.
    unsent: Option<Expiry>,
    /// In a row, in which a leak was not rising.
    calm_samples: u32,
}

/// How one kind of action has fared for one finding.
#[derive(Default)]
struct Handled {
    withheld: Vec<Reason>,
    tries: u32,
    retry_at: Duration,
}

pub struct Controller {
    pub roster: Roster,
    mode: Mode,
    random: u64,
    decisions: u64,
    is_caught_up: bool,
    open: HashMap<JobId, Open>,
    handled: HashMap<(FindingId, ActionKind), Handled>,
    checkpoint_again_at: HashMap<JobId, Duration>,
    effects: Vec<Effect>,
}

impl Controller {
    pub fn new(mode: Mode, random: u64) -> Self {
        Self {
            roster: Roster::default(),
            mode,
            random,
            decisions: 0,
            is_caught_up: false,
            open: HashMap::new(),
            handled: HashMap::new(),
            checkpoint_again_at: HashMap::new(),
            effects: Vec::new(),
        }
    }

    /// Folds in a journal entry. By itself that has no effect.
    pub fn restore(&mut self, entry: &Entry) -> Result<(), Skipped> {
        self.roster.apply(entry)
    }

    pub fn step(&mut self, now: Now, input: Input) -> Vec<Effect> {
        match input {
            Input::CaughtUp => self.caught_up(now),
            _ if !self.is_caught_up => {}
            Input::Recorded { entry, is_stored } => self.recorded(now, entry, is_stored),
            Input::NotRecorded(event) => self.withhold_unrecorded(now, &event),
            Input::Heard(node) if !self.roster.nodes.contains(&node) => {
                self.record(now, What::NodeJoined { node }, None)
            }
            Input::Heard(_) => {}
            Input::Evidence(evidence) => self.weigh(now, &evidence),
            Input::Tick => self.expire(now),
        }
        std::mem::take(&mut self.effects)
    }

    fn record(&mut self, now: Now, what: What, about: Option<JobRef>) {
        self.effects.push(Effect::Record(Event { time: now.time, what, about }));
    }

    /// Findings of an earlier collector are closed, and a fault that still holds is judged afresh. Its actions are
    /// not ordered again, and get a deadline.
    fn caught_up(&mut self, now: Now) {
        self.is_caught_up = true;
        for event in self.roster.findings.values().cloned().collect::<Vec<_>>() {
            if let What::FindingOpened(finding) = event.what {
                self.record(now, What::FindingClosed(finding), event.about);
            }
        }
        for (id, job) in &self.roster.jobs {
            if let Some(action) = job.actions.iter().find(|action| action.actor == Actor::Controller) {
                self.open.insert(id.clone(), Open::new(now, job.about.clone(), action.clone(), None));
            }
        }
    }

    fn recorded(&mut self, now: Now, entry: Entry, is_stored: bool) {
        if let What::FindingClosed(finding) = &entry.event.what {
            self.handled.retain(|(id, _), _| *id != finding.id);
        }
        let Some(job_id) = entry.event.about.as_ref().map(|about| about.job_id.clone()) else { return };
        let open = self.open.get_mut(&job_id);
        let mut expires = None;
        match &entry.event.what {
            What::ActionStarted(_) if !is_stored => return self.withhold_unrecorded(now, &entry.event),
            What::ActionStarted(action) => {
                expires = open.filter(|open| open.action.id == action.id).and_then(|open| open.unsent.take());
                if expires.is_none() {
                    return;
                }
            }
            What::ActionFinished { action, .. } | What::ActionWithheld(action)
                if open.as_ref().is_some_and(|open| open.action.id == action.id) =>
            {
                self.open.remove(&job_id);
            }
            What::JobFinished { .. } => {
                self.open.remove(&job_id);
                self.checkpoint_again_at.remove(&job_id);
            }
            _ => {}
        }
        // The job's own record gets all that is said about it.
        let node = self.roster.jobs.get(&job_id).and_then(|job| job.node.clone());
        if let Some(node) = node.filter(|_| !entry.is_from_runner()) {
            self.effects.push(Effect::Send { node, command: Command { entry, expires } });
        }
    }

    fn withhold_unrecorded(&mut self, now: Now, started: &Event) {
        let (What::ActionStarted(action), Some(about)) = (&started.what, &started.about) else { return };
        if self
            .open
            .get(&about.job_id)
            .is_some_and(|open| open.action.id == action.id && open.unsent.is_some())
        {
            self.open.remove(&about.job_id);
            let withheld =
                What::withheld(action.clone(), Reason::NotRecorded, "the journal cannot be written");
            self.record(now, withheld, Some(about.clone()));
        }
    }

    fn weigh(&mut self, now: Now, evidence: &Evidence) {
        let sample = &evidence.job.job;
        if let Some(open) = self.open.get_mut(&sample.id)
            && matches!(sample.phase, Phase::Saving | Phase::Stopping)
        {
            open.deadline = open.deadline.max(now.monotonic + ACTION_WITHIN);
        }
        self.recall_if_cured(now, evidence);
        // The gravest symptom comes last in a diagnosis.
        for symptom in evidence.job.symptoms.iter().rev() {
            self.consider(now, evidence, symptom);
        }
    }

    fn recall_if_cured(&mut self, now: Now, evidence: &Evidence) {
        let Some(open) = self.open.get_mut(&evidence.job.job.id) else { return };
        let is_rising =
            |symptom: &Symptom| matches!(symptom.harm, Harm::NearingLimit { is_rising: true, .. });
        open.calm_samples =
            if evidence.job.symptoms.iter().any(is_rising) { 0 } else { open.calm_samples + 1 };
        let Action {
            action: ActionKind::Restart, reason: Reason::MemoryLeak, finding: Some(finding), ..
        } = &open.action
        else {
            return;
        };
        if open.calm_samples == RECALL_SAMPLES && evidence.job.job.phase != Phase::Stopping {
            // Should it rise again, it is judged afresh.
            self.handled.remove(&(finding.clone(), ActionKind::Restart));
            let recall = Action { detail: "its memory has stopped growing".into(), ..open.action.clone() };
            let about = open.about.clone();
            self.record(now, What::ActionRecalled(recall), Some(about));
        }
    }

    fn consider(&mut self, now: Now, evidence: &Evidence, symptom: &Symptom) {
        let sample = &evidence.job.job;
        let Some(job) = self.roster.jobs.get(&sample.id) else { return };
        let is_current = job.is_running
            && job.about.attempt == sample.attempt
            && job.node.as_ref() == Some(&evidence.node)
            && matches!(sample.phase, Phase::Starting | Phase::Running | Phase::Saving);
        let is_busy = !job.actions.is_empty() || self.open.contains_key(&sample.id);
        let Some(proposal) = policy::propose(symptom, &evidence.job, job.allows, evidence.interval) else {
            return;
        };
        let is_cooling = proposal.reason == Reason::CpuContention
            && self.checkpoint_again_at.get(&sample.id).is_some_and(|&at| now.monotonic < at);
        let handled = self.handled.entry((symptom.finding.clone(), proposal.action)).or_default();
        if !is_current || is_busy || is_cooling || now.monotonic < handled.retry_at {
            return;
        }

        let case = guards::Case {
            proposal: &proposal,
            symptom,
            job: &evidence.job,
            allows: job.allows,
            mode: self.mode,
        };
        let objection = guards::objection(&case);
        match &objection {
            Some((reason, _)) if handled.withheld.contains(reason) => return,
            Some((reason, _)) => handled.withheld.push(*reason),
            None if proposal.reason == Reason::CpuContention => {
                handled.retry_at = Duration::MAX;
                self.checkpoint_again_at.insert(sample.id.clone(), now.monotonic + CHECKPOINT_COOLDOWN);
            }
            None => {
                handled.retry_at =
                    now.monotonic + evidence.interval * (RETRY_SAMPLES << handled.tries.min(10));
                handled.tries += 1;
            }
        }
        self.decisions += 1;
        let about = job.about.clone();
        let action = Action {
            id: ActionId::new(self.random, self.decisions),
            action: proposal.action,
            node: evidence.node.clone(),
            finding: Some(symptom.finding.clone()),
            actor: Actor::Controller,
            reason: proposal.reason,
            detail: proposal.detail,
            save_within_ms: proposal.save_within.map(|within| within.as_millis() as u64),
        };
        let what = match objection {
            Some((reason, detail)) => What::withheld(action, reason, detail),
            None => {
                let expiry = Expiry { monotonic: evidence.made.monotonic + ORDER_LIFE, ..evidence.made };
                self.open
                    .insert(sample.id.clone(), Open::new(now, about.clone(), action.clone(), Some(expiry)));
                What::ActionStarted(action)
            }
        };
        self.record(now, what, Some(about));
    }

    fn expire(&mut self, now: Now) {
        let overdue: Vec<_> = self.open.extract_if(|_, open| now.monotonic >= open.deadline).collect();
        for (_, Open { about, action, .. }) in overdue {
            self.record(
                now,
                What::finished(action, Outcome::Failed, "the runner did not report in time"),
                Some(about),
            );
        }
    }
}

impl Open {
    fn new(now: Now, about: JobRef, action: Action, unsent: Option<Expiry>) -> Self {
        let deadline = now.monotonic + action.save_within().unwrap_or_default() + ACTION_WITHIN;
        Self { about, action, deadline, unsent, calm_samples: 0 }
    }
}
