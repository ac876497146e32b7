//! A sweep's tasks, and a replicated job's copies. Each becomes a job of its own once it is placed or cancelled. Until
//! then it is an index, so that a sweep of any size costs the controller what one job does.

use relume_protocol::event::words::{count, ended, indices};
use relume_protocol::event::{Demands, Outcome, Replicas, Sweep};
use relume_protocol::id::NodeName;
use relume_protocol::indices::Indices;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PartsKind {
    Tasks(Sweep),
    Copies(Replicas),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parts {
    pub kind: PartsKind,
    /// Those that are no jobs yet.
    pub pending: Indices,
    /// Those that are, and have not finished.
    pub open: Indices,
    pub succeeded: Indices,
    pub failed: Indices,
    pub cancelled: Indices,
    /// The running time of those that have succeeded.
    pub succeeded_s: f64,
    /// The first that has failed, and why.
    pub first_failure: Option<(u32, String)>,
    /// The copy that has succeeded first, and its node.
    pub winner: Option<(u32, NodeName)>,
}

/// What a task or a copy knows of the job that it is a part of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PartOf {
    /// With its name.
    Sweep(String),
    ReplicatedJob,
}

impl Parts {
    /// `None` for a job that runs as itself.
    pub fn of(demands: &Demands) -> Option<Self> {
        let (kind, pending) = match (&demands.sweep, demands.replicas) {
            (Some(sweep), _) => (
                PartsKind::Tasks(sweep.clone()),
                sweep.tasks.iter().filter(|&task| !sweep.skipped.contains(task)).collect(),
            ),
            (None, Some(replicas @ Replicas::Auto)) => (PartsKind::Copies(replicas), (1..=2).collect()),
            (None, Some(replicas @ Replicas::Count(copies))) => {
                (PartsKind::Copies(replicas), (1..=copies).collect())
            }
            (None, None) => return None,
        };
        let none = Indices::default;
        Some(Self {
            kind,
            pending,
            open: none(),
            succeeded: none(),
            failed: none(),
            cancelled: none(),
            succeeded_s: 0.0,
            first_failure: None,
            winner: None,
        })
    }

    pub fn sweep(&self) -> Option<&Sweep> {
        if let PartsKind::Tasks(sweep) = &self.kind { Some(sweep) } else { None }
    }

    pub fn replicas(&self) -> Option<Replicas> {
        if let PartsKind::Copies(replicas) = self.kind { Some(replicas) } else { None }
    }

    pub fn has_begun(&self) -> bool {
        [&self.open, &self.succeeded, &self.failed, &self.cancelled].iter().any(|it| !it.is_empty())
    }

    pub fn has_too_many_failures(&self) -> bool {
        self.sweep()
            .and_then(|sweep| sweep.max_failures)
            .is_some_and(|most| self.failed.len() >= most as usize)
    }

    /// How many tasks may start now. A replicated job's copies start together, and count as one.
    pub fn startable(&self) -> usize {
        match self.sweep() {
            _ if self.has_too_many_failures() => 0,
            Some(Sweep { max_running: Some(most), .. }) => {
                (*most as usize).saturating_sub(self.open.len()).min(self.pending.len())
            }
            Some(_) => self.pending.len(),
            None => usize::from(!self.has_begun()),
        }
    }

    pub(super) fn begin(&mut self, index: u32) {
        self.pending.remove(index);
        self.open.insert(index);
    }

    pub(super) fn end(
        &mut self,
        index: u32,
        outcome: Outcome,
        detail: &str,
        ran_s: f64,
        node: Option<&NodeName>,
    ) {
        self.open.remove(index);
        match outcome {
            Outcome::Succeeded => {
                self.succeeded.insert(index);
                self.succeeded_s += ran_s;
                if self.replicas().is_some() && self.winner.is_none() {
                    self.winner = node.map(|node| (index, node.clone()));
                }
            }
            Outcome::Cancelled => self.cancelled.insert(index),
            Outcome::Failed | Outcome::Unknown => {
                self.failed.insert(index);
                self.first_failure.get_or_insert_with(|| (index, detail.into()));
            }
        }
    }

    /// `None` for one that has not finished, or that there is not.
    pub fn outcome_of(&self, index: u32) -> Option<Outcome> {
        let sets = [
            (&self.succeeded, Outcome::Succeeded),
            (&self.failed, Outcome::Failed),
            (&self.cancelled, Outcome::Cancelled),
        ];
        let skipped = self.sweep().map(|sweep| (&sweep.skipped, Outcome::Succeeded));
        sets.into_iter().chain(skipped).find(|(set, _)| set.contains(index)).map(|(_, outcome)| outcome)
    }

    /// How the whole ends, once no part is open and none will start.
    pub fn ending(&self, is_cancelled: bool) -> Option<(Outcome, String)> {
        if !self.open.is_empty() || (self.startable() > 0 && !is_cancelled) {
            return None;
        }
        let is_whole = self.pending.is_empty() && self.failed.is_empty() && self.cancelled.is_empty();
        let outcome = match self.sweep() {
            Some(_) if is_whole => Outcome::Succeeded,
            _ if is_cancelled || self.failed.is_empty() => Outcome::Cancelled,
            _ => Outcome::Failed,
        };
        let detail = match (self.sweep(), &self.first_failure) {
            (Some(sweep), _) => self.account(sweep),
            (None, Some((copy, cause))) if !is_cancelled => {
                format!("no copy has succeeded; of copy {copy}: {cause}")
            }
            (None, _) => "it was told to stop".into(),
        };
        Some((outcome, detail))
    }

    fn account(&self, sweep: &Sweep) -> String {
        let succeeded = self.succeeded.len() + sweep.skipped.len();
        let listed = |set: &Indices, outcome| {
            (!set.is_empty()).then(|| format!("task {} {}", indices(set), ended(outcome)))
        };
        let parts = [
            Some(format!("{succeeded} of {} succeeded", count(sweep.tasks.len(), "task"))),
            listed(&self.failed, Outcome::Failed),
            listed(&self.cancelled, Outcome::Cancelled),
            (!self.pending.is_empty()).then(|| {
                let cause = if self.has_too_many_failures() { " after so many failures" } else { "" };
                format!("{} did not start{cause}", self.pending.len())
            }),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join("; ")
    }
}
