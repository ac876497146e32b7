//! The promises, as checks on what the journal holds and on what really happens to the jobs.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use relume_control::cluster::ClusterState;
use relume_protocol::event::{Action, ActionKind, Actor, Departure, Entry, EventKind, Outcome, Reason};
use relume_protocol::id::{ActionId, JobId, NodeName};

#[derive(Default)]
pub struct Checks {
    pub broken: Option<String>,
    pub counts: BTreeMap<String, u64>,
    pub story: Vec<String>,
    /// For each job that has begun to migrate: the placement that it is leaving, and its step at the order.
    pub migrations: HashMap<JobId, (u32, u64)>,
    /// It tells which entries count.
    cluster: ClusterState,
    counted: HashSet<(String, u64)>,
    undelivered: BTreeSet<(String, u64)>,
    recorded_actions: HashSet<ActionId>,
    recorded_placements: HashSet<(JobId, u32)>,
    open_actions: BTreeMap<ActionId, JobId>,
    effective_actions: HashSet<ActionId>,
    attempts: BTreeMap<JobId, BTreeSet<u32>>,
    /// The step that a job which was handed over must not fall behind.
    owed_steps: HashMap<JobId, u64>,
    cancelled: HashSet<JobId>,
    finished: HashSet<JobId>,
}

impl Checks {
    pub fn fail(&mut self, promise: String) {
        self.story.push(format!("BROKEN {promise}"));
        self.broken.get_or_insert(promise);
    }

    fn require(&mut self, holds: bool, promise: impl FnOnce() -> String) {
        if !holds {
            self.fail(promise());
        }
    }

    pub fn count(&mut self, what: String) {
        *self.counts.entry(what).or_default() += 1;
    }

    pub fn struck(&mut self, now: Duration, kind: String, detail: String) {
        self.story.push(format!("{:7.2} {kind} {detail}", now.as_secs_f64()));
        self.count(format!("drawn: {kind}"));
    }

    pub fn has_job(&self, name: &str) -> bool {
        self.cluster.jobs.values().any(|job| job.about.job == name)
    }

    pub fn finished_jobs(&self) -> usize {
        self.finished.len()
    }

    pub fn drained_nodes(&self) -> impl Iterator<Item = NodeName> {
        self.cluster.nodes.iter().filter(|(_, node)| node.drain.is_some()).map(|(name, _)| name.clone())
    }

    pub fn spooled(&mut self, entry: &Entry) {
        self.undelivered.insert((entry.origin.clone(), entry.sequence));
    }

    pub fn appended(&mut self, now: Duration, entry: &Entry) {
        let key = (entry.origin.clone(), entry.sequence);
        let (is_current, is_first) =
            (self.cluster.is_of_current_placement(entry), !self.counted.contains(&key));
        let was_awaited = self.undelivered.remove(&key);
        let applied = self.cluster.apply(entry);
        self.counted.insert(key);
        if let Err(reason) = applied {
            let may_be_dropped = !was_awaited
                || !is_first
                || (!is_current && matches!(entry.event.what, EventKind::JobFinished { .. }));
            self.require(may_be_dropped, || {
                format!("nothing is lost quietly: {entry:?} was dropped as {reason}")
            });
            return self.count(format!("not counted: {reason}"));
        }
        self.require(is_first, || format!("at most once: {entry:?} counted twice"));
        let Some(about) = &entry.event.about else {
            return self.story.push(format!("{:7.2} {:?}", now.as_secs_f64(), entry.event.what));
        };
        if !matches!(entry.event.what, EventKind::CheckpointCompleted { .. }) {
            self.story.push(format!(
                "{:7.2} {} {:?} {:?}",
                now.as_secs_f64(),
                about.job,
                entry.in_placement,
                entry.event.what
            ));
        }
        self.follow(&about.job_id, &entry.event.what, is_current);
    }

    fn follow(&mut self, job: &JobId, what: &EventKind, is_current: bool) {
        match what {
            EventKind::ActionStarted(action) if action.actor != Actor::Runner => {
                let other = self.open_actions.iter().find(|(_, open)| *open == job).map(|(id, _)| id.clone());
                self.require(other.is_none(), || {
                    format!("one action at a time: {} began beside {other:?}", action.id)
                });
                self.recorded_actions.insert(action.id.clone());
                self.open_actions.insert(action.id.clone(), job.clone());
            }
            EventKind::ActionFinished { action, outcome } => {
                self.open_actions.remove(&action.id);
                self.count(format!("{} for {}: {outcome}", action.action, action.reason));
            }
            EventKind::ActionWithheld(action) => {
                self.open_actions.remove(&action.id);
                self.count(format!("withheld: {}", action.reason));
            }
            EventKind::JobPlaced { placement, .. } => {
                let is_new = self.recorded_placements.insert((job.clone(), *placement));
                self.require(is_new, || format!("one owner: placement {placement} was given out twice"));
            }
            EventKind::PlacementEnded { reason, placement, .. } => {
                let ordered_at = self
                    .migrations
                    .get(job)
                    .filter(|(from, _)| from == placement && *reason == Departure::HandedOver && is_current);
                self.owed_steps.extend(ordered_at.map(|&(_, step)| (job.clone(), step)));
                self.count(format!("left: {reason}"));
            }
            EventKind::CancelRequested { .. } => drop(self.cancelled.insert(job.clone())),
            EventKind::JobFinished { outcome, detail, .. } => {
                let is_first = self.finished.insert(job.clone());
                self.require(is_first, || "one owner: a job finished twice".into());
                let is_right = *outcome == Outcome::Succeeded
                    || (*outcome == Outcome::Cancelled && self.cancelled.contains(job));
                self.require(is_right, || format!("a job finishes: one {outcome}, since {detail}"));
                self.open_actions.retain(|_, open| open != job);
                self.count(format!("job {outcome}"));
            }
            _ => {}
        }
    }

    pub fn placed(&mut self, job: &JobId, placement: u32) {
        let is_recorded = self.recorded_placements.contains(&(job.clone(), placement));
        self.require(is_recorded, || format!("record, then act: placement {placement} started unrecorded"));
    }

    pub fn took_effect(&mut self, action: &Action, is_hung: bool) {
        let (is_recorded, is_first) =
            (self.recorded_actions.contains(&action.id), self.effective_actions.insert(action.id.clone()));
        self.require(is_recorded, || format!("record, then act: {} took effect unrecorded", action.id));
        self.require(is_first, || format!("at most once: {} took effect again", action.id));
        let is_for_a_hang = (action.action, action.reason) == (ActionKind::Restart, Reason::Hang);
        self.require(is_hung || !is_for_a_hang, || {
            format!("do no harm: {} restarted a healthy attempt", action.id)
        });
    }

    /// `newest` is the step of the newest set in the store that is not damaged.
    pub fn spawned(&mut self, job: &JobId, attempt: u32, step: u64, newest: Option<u64>) {
        let is_first = self.attempts.entry(job.clone()).or_default().insert(attempt);
        self.require(is_first, || format!("one owner: attempt {attempt} started twice"));
        self.require(step >= newest.unwrap_or(0), || {
            format!("the newest whole checkpoint: resumed from {step}, and not from {newest:?}")
        });
        let owed = self.owed_steps.remove(job);
        let owed = if self.counts.contains_key("drawn: SetDamaged") { None } else { owed };
        self.require(step >= owed.unwrap_or(0), || {
            format!("a migration loses no work: ordered at {owed:?}, resumed from {step}")
        });
    }

    pub fn conclude(mut self, jobs: usize, is_harmless: bool) -> Self {
        let (finished, undelivered) = (self.finished.len(), self.undelivered.len());
        self.require(finished == jobs, || format!("a job finishes: only {finished} of {jobs} did"));
        self.require(undelivered == 0, || {
            format!("nothing is lost quietly: {undelivered} events never came")
        });
        let most = self.attempts.values().map(BTreeSet::len).max().unwrap_or(0);
        self.require(!is_harmless || most == 1, || format!("do no harm: a healthy job had {most} attempts"));
        self
    }
}
