//! What each part of the controller reads, and the one way in which it writes.

use std::time::Duration;

use jiff::Timestamp;
use relume_protocol::command::{AgentCommand, Command, ToAgent};

use relume_protocol::event::{
    Action, Actor, Entry, Event, EventKind, JobRef, Origin, Outcome, Plan, Trigger,
};
use relume_protocol::id::{ActionId, FindingId, NodeName};

use super::{Beater, Draws, Liveness, Rules};
use crate::cluster::{ClusterState, Job};
use crate::predictors::Predictors;

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub monotonic: Duration,
    /// To stamp events with, and for the guards that must outlast a collector. No node's clock takes part.
    pub time: Timestamp,
}

impl Now {
    /// Another collector's clock may be ahead of ours, so a time just ahead is recent too.
    pub fn is_within(&self, span: Duration, of: Timestamp) -> bool {
        self.time.duration_since(of).unsigned_abs() < span
    }
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    /// In order, and however long it takes.
    Record(Entry),
    Send {
        node: NodeName,
        message: ToAgent,
    },
    /// Answer with [`super::Input::Heartbeat`] if the store can be read.
    Probe(Beater),
}

/// What the controller has decided and not yet handed to its caller.
pub(super) struct Output {
    pub origin: Origin,
    pub effects: Vec<Effect>,
    /// The number of the controller's last entry, until that has come back. Only then does the cluster's state show it.
    pub unread: Option<u64>,
    pub wants_reconcile: bool,
    pub random: u64,
    ids_made: u64,
}

impl Output {
    pub fn new(random: u64) -> Self {
        let origin = Origin::new("controller", random);
        Self { origin, effects: Vec::new(), unread: None, wants_reconcile: false, random, ids_made: 0 }
    }

    pub fn record(&mut self, event: Event, in_term: Option<u64>) {
        let entry = self.origin.stamp(event);
        self.unread = Some(entry.sequence);
        self.effects.push(Effect::Record(Entry { in_term, ..entry }));
    }
}

/// One step of a leading controller. Nothing that is recorded changes `cluster` within the step.
pub(super) struct Context<'a> {
    pub cluster: &'a ClusterState,
    pub predictors: &'a Predictors,
    pub liveness: &'a Liveness,
    pub rules: &'a Rules,
    pub draws: &'a Draws,
    pub now: Now,
    pub term: u64,
    /// The local copy of the journal is taking entries.
    pub is_storing: bool,
    /// True once in each tick, when orders that have had no effect yet are sent again.
    pub is_repeat_due: bool,
    pub output: &'a mut Output,
}

impl Context<'_> {
    pub fn record(&mut self, what: EventKind, about: Option<&JobRef>) {
        self.output.record(Event { time: self.now.time, what, about: about.cloned() }, Some(self.term));
    }

    /// Ends the job's actions, but for one that is `spared`.
    pub fn end_actions(&mut self, job: &Job, spared: Option<&ActionId>, outcome: Outcome, why: &str) {
        for action in job.actions.iter().chain(&job.resuming).filter(|action| Some(&action.id) != spared) {
            self.record(EventKind::finished(action.clone(), outcome, why), Some(&job.about));
        }
    }

    pub fn finish_job(&mut self, job: &Job, outcome: Outcome, detail: String) {
        self.end_actions(job, None, outcome, "the job ended first");
        let attempts = if job.has_run { job.about.attempt } else { 0 };
        self.record(EventKind::JobFinished { outcome, attempts, detail }, Some(&job.about));
    }

    /// Whether the cluster's state shows all that has been recorded.
    pub fn is_up_to_date(&self) -> bool {
        self.output.unread.is_none()
    }

    pub fn new_action(&mut self, plan: Plan, node: &NodeName, trigger: Trigger, detail: String) -> Action {
        self.output.ids_made += 1;
        let id = ActionId::new(self.output.random, self.output.ids_made);
        Action::new(id, plan.kind(), node.clone(), Actor::Controller, trigger.into(), detail).with_plan(plan)
    }

    pub fn new_finding_id(&mut self, node: &NodeName) -> FindingId {
        self.output.ids_made += 1;
        FindingId::derive(&format!("{} {} {node}", self.output.random, self.output.ids_made))
    }

    /// An order needs an expiry on the node's own clock, so that clock must be known.
    pub fn can_order(&self, node: &NodeName) -> bool {
        self.liveness.expiry(self.now.monotonic, node).is_some()
    }

    pub fn send(&mut self, node: &NodeName, message: ToAgent) {
        self.output.effects.push(Effect::Send { node: node.clone(), message });
    }

    /// Sends nothing unless [`Self::can_order`].
    pub fn order_agent(&mut self, node: &NodeName, command: AgentCommand) {
        if let Some(expires) = self.liveness.expiry(self.now.monotonic, node) {
            self.send(node, ToAgent::Duty { duty: command, expires });
        }
    }

    /// Sends nothing unless [`Self::can_order`].
    pub fn order_runner(&mut self, node: &NodeName, entry: &Entry) {
        if let expires @ Some(_) = self.liveness.expiry(self.now.monotonic, node) {
            self.send(node, ToAgent::Command(Command { entry: entry.clone(), expires }));
        }
    }
}
