//! The life of an action: past the guards, into the journal, out as an order, and to its end or its deadline.

use std::time::Duration;

use relume_analytics::diagnoser::{Assessment, Symptom};
use relume_protocol::command::{Command, Duty, Expiry, ToAgent};
use relume_protocol::event::{Action, ActionKind, Actor, Entry, JobRef, Outcome, Reason, What};
use relume_protocol::id::{ActionId, NodeName};

use super::guards::{self, Case};
use super::sight::ORDER_LIFE;
use super::{Controller, Effect};
use crate::roster::{Approval, is_counted};

/// Beyond its save, an action has this long for each sign that a runner is at work on it.
pub const ACTION_WITHIN: Duration = Duration::from_secs(30);

/// An action of the controller's on a job, that has not ended.
pub struct Open {
    pub about: JobRef,
    pub action: Action,
    pub deadline: Duration,
    /// Set until the order has left.
    unsent: Option<Expiry>,
    /// A person's order that has left, and until when it is repeated. No evidence can go stale beneath it, and its
    /// runner may be between two agents.
    repeated: Option<(Entry, Duration)>,
    /// Its `action_started` has come back from the journal.
    is_read: bool,
    /// In a row, in which a leak was not rising.
    pub calm_samples: u32,
}

/// How one kind of action has fared for one cause.
#[derive(Default)]
pub struct Handled {
    pub withheld: Vec<Reason>,
    pub tries: u32,
    pub retry_at: Duration,
}

impl Controller {
    pub(super) fn new_action(
        &mut self,
        kind: ActionKind,
        node: NodeName,
        reason: Reason,
        detail: String,
    ) -> Action {
        self.decisions += 1;
        Action::new(ActionId::new(self.random, self.decisions), kind, node, Actor::Controller, reason, detail)
    }

    pub(super) fn handled(&mut self, cause: &str, kind: ActionKind) -> &mut Handled {
        self.term.handled.entry((cause.to_owned(), kind)).or_default()
    }

    pub(super) fn forget_cause(&mut self, cause: &str) {
        ActionKind::ALL.iter().for_each(|&kind| drop(self.term.handled.remove(&(cause.to_owned(), kind))));
    }

    pub(super) fn is_busy(&self, about: &JobRef) -> bool {
        self.term.open.contains_key(&about.job_id)
            || self
                .roster
                .jobs
                .get(&about.job_id)
                .is_none_or(|job| !job.actions.is_empty() || job.cancel.is_some())
    }

    fn approval_of(&self, action: &Action, about: Option<&JobRef>) -> Option<&Approval> {
        self.roster.approvals.values().find(|it| {
            (it.action.action, &it.action.node, &it.action.finding, &it.action.alert, it.event.about.as_ref())
                == (action.action, &action.node, &action.finding, &action.alert, about)
        })
    }

    /// Starts an automatic action unless a guard objects, which is said once for each `cause` and reason.
    pub(super) fn decide(
        &mut self,
        cause: &str,
        about: Option<JobRef>,
        mut action: Action,
        evidence: Option<(&Symptom, &Assessment)>,
    ) -> bool {
        let approval =
            self.approval_of(&action, about.as_ref()).map(|it| (it.action.id.clone(), it.is_granted));
        let hour_ago = self.now.time - Duration::from_secs(3600);
        let unread = self.term.open.values().filter(|open| !open.is_read && is_counted(&open.action));
        let case = Case {
            action: &action,
            job: about.as_ref().and_then(|about| self.roster.jobs.get(&about.job_id)),
            evidence,
            roster: &self.roster,
            mode: self.rules.modes.of(action.action).unwrap_or(self.rules.mode),
            limits: &self.rules.guards,
            actions_this_hour: self.roster.counted_actions.iter().filter(|&&time| time > hour_ago).count()
                + unread.count(),
            is_incident: matches!(action.reason, Reason::Hang | Reason::Alert)
                && action.action != ActionKind::Checkpoint
                && (self.roster.incident.is_some() || self.are_many_stalled()),
            is_approved: approval.as_ref().is_some_and(|(_, is_granted)| *is_granted == Some(true)),
            now: self.now,
        };
        let Some((reason, detail)) = guards::objection(&case) else {
            action.id = approval.map_or(action.id, |(id, _)| id);
            self.begin(about, action);
            return true;
        };
        let is_said = match reason {
            Reason::ApprovalRequired if approval.is_some() => true,
            _ => self.handled(cause, action.action).withheld.contains(&reason),
        };
        if !is_said {
            self.handled(cause, action.action).withheld.push(reason);
            if reason == Reason::BreakerOpen && !self.roster.is_breaker_open {
                let detail = format!(
                    "{} automatic actions have started within an hour",
                    self.rules.guards.max_actions_per_hour
                );
                self.record(What::BreakerOpened { detail }, None);
            }
            self.record(What::withheld(action, reason, detail), about);
        }
        false
    }

    pub(super) fn begin(&mut self, about: Option<JobRef>, action: Action) {
        if let Some(about) = &about {
            let unsent =
                self.sight.expiry(self.now.monotonic, &action.node).filter(|_| !action.is_takeover());
            action.to.iter().for_each(|to| self.reserve(&about.job_id, to));
            self.open(about.clone(), action.clone(), unsent, false);
        }
        self.record(What::ActionStarted(action), about);
    }

    fn open(&mut self, about: JobRef, action: Action, unsent: Option<Expiry>, is_read: bool) {
        let deadline = self.now.monotonic + action.save_within().unwrap_or_default() + ACTION_WITHIN;
        self.term.open.insert(
            about.job_id.clone(),
            Open { about, action, deadline, unsent, repeated: None, is_read, calm_samples: 0 },
        );
    }

    /// An earlier term's actions are not ordered again, and get a deadline.
    pub(super) fn inherit_actions(&mut self) {
        let jobs = self.roster.jobs.values();
        let of_controller = |action: &&Action| action.actor != Actor::Runner;
        let inherited: Vec<_> = jobs
            .filter_map(|job| Some((job.about.clone(), job.actions.iter().find(of_controller)?.clone())))
            .collect();
        inherited.into_iter().for_each(|(about, action)| self.open(about, action, None, true));
    }

    /// Takes note of an entry, and passes it on: the job's own record gets all that is said about it.
    pub(super) fn follow(&mut self, entry: Entry) {
        if let What::FindingClosed(finding) = &entry.event.what {
            self.forget_cause(finding.id.as_str());
        }
        // From here on the roster remembers that approval was asked for, and it is asked again if that lapses.
        if let What::ActionWithheld(action @ Action { reason: Reason::ApprovalRequired, .. }) =
            &entry.event.what
        {
            let of_job =
                entry.event.about.as_ref().map_or(action.node.as_str(), |about| about.job_id.as_str());
            let cause = match (&action.finding, &action.alert) {
                (Some(finding), _) => finding.to_string(),
                (None, Some(alert)) => super::alerts::cause(alert, of_job),
                (None, None) => of_job.to_owned(),
            };
            if let Some(handled) = self.term.handled.get_mut(&(cause, action.action)) {
                handled.withheld.retain(|reason| *reason != Reason::ApprovalRequired);
            }
        }
        let Some(about) = entry.event.about.clone() else { return };
        let job_id = &about.job_id;
        let mut expires = None;
        match &entry.event.what {
            What::ActionStarted(action) => {
                let Some(open) = self.term.open.get_mut(job_id).filter(|open| open.action.id == action.id)
                else {
                    return;
                };
                (expires, open.is_read) = (open.unsent.take(), true);
                let is_repeated = expires.is_some() && action.actor.is_person();
                open.repeated = is_repeated.then(|| (entry.clone(), self.now.monotonic + ORDER_LIFE));
                if !self.is_storing {
                    self.term.open.remove(job_id);
                    return self.record(
                        What::withheld(action.clone(), Reason::NotRecorded, "the journal cannot be written"),
                        Some(about),
                    );
                } else if expires.is_none() {
                    return;
                }
            }
            What::ActionFinished { action, .. } | What::ActionWithheld(action)
                if self.term.open.get(job_id).is_some_and(|open| open.action.id == action.id) =>
            {
                self.term.open.remove(job_id);
            }
            // The runner has its own deadline for seeing the job resume.
            What::AttemptStarted { .. }
                if self.term.open.get(job_id).is_some_and(|open| {
                    open.action.is_restart_in_place() && open.about.attempt < about.attempt
                }) =>
            {
                self.term.open.remove(job_id);
            }
            What::JobRequeued { .. } => {
                self.term.open.remove(job_id);
                self.forget_cause(job_id.as_str());
            }
            What::JobPlaced { .. } | What::JobFinished { .. } => {
                self.term.absent_since.remove(job_id);
                self.forget_cause(job_id.as_str());
                if matches!(entry.event.what, What::JobFinished { .. }) {
                    self.term.open.remove(job_id);
                    self.term.checkpoint_again_at.remove(job_id);
                }
                return;
            }
            _ => {}
        }
        let node = self.roster.jobs.get(job_id).and_then(|job| job.node.clone());
        if let Some(node) = node.filter(|_| !entry.is_from_runner()) {
            self.effects.push(Effect::Send { node, message: ToAgent::Command(Command { entry, expires }) });
        }
    }

    pub(super) fn send_duty(&mut self, node: &NodeName, duty: Duty) {
        if let Some(expires) = self.sight.expiry(self.now.monotonic, node) {
            self.effects.push(Effect::Send { node: node.clone(), message: ToAgent::Duty { duty, expires } });
        }
    }

    /// Ends the job's open actions, but for one that is `spared`.
    pub(super) fn end_actions(
        &mut self,
        about: &JobRef,
        spared: Option<&ActionId>,
        outcome: Outcome,
        why: &str,
    ) {
        let job = self.roster.jobs.get(&about.job_id);
        let mut actions: Vec<_> =
            job.iter().flat_map(|job| job.actions.iter().chain(&job.resuming)).cloned().collect();
        actions.retain(|action| Some(&action.id) != spared);
        for action in actions {
            self.record(What::finished(action, outcome, why), Some(about.clone()));
        }
    }

    pub(super) fn repeat_orders(&mut self) {
        let now = self.now.monotonic;
        for Open { action, repeated, .. } in self.term.open.values() {
            if let Some((entry, _)) = repeated.as_ref().filter(|(_, until)| now < *until)
                && let expires @ Some(_) = self.sight.expiry(now, &action.node)
            {
                let message = ToAgent::Command(Command { entry: entry.clone(), expires });
                self.effects.push(Effect::Send { node: action.node.clone(), message });
            }
        }
    }

    pub(super) fn expire_actions(&mut self) {
        let now = self.now.monotonic;
        let overdue: Vec<_> = self.term.open.extract_if(.., |_, open| now >= open.deadline).collect();
        for (_, Open { about, action, .. }) in overdue {
            self.record(
                What::finished(action, Outcome::Failed, "the runner did not report in time"),
                Some(about),
            );
        }
    }
}
