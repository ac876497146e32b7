//! The promises, as checks on what the journal holds and on what really happens to the jobs.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use relume_control::cluster::{ClusterState, Job};
use relume_control::controller::Effect;
use relume_protocol::event::{Action, ActionKind, Actor, Departure, Entry, EventKind, Outcome, Reason};
use relume_protocol::id::{ActionId, JobId, NodeName};

use super::SLOTS;
use super::workflows::Workflows;

#[derive(Default)]
pub struct Checks {
    pub broken: Option<String>,
    pub counts: BTreeMap<String, u64>,
    pub story: Vec<String>,
    pub workflows: Workflows,
    /// For each job that has begun to migrate: the placement that it is leaving, and its step at the order.
    pub migrations: HashMap<JobId, (u32, u64)>,
    /// It tells which entries count.
    cluster: ClusterState,
    counted: HashSet<(String, u64)>,
    undelivered: BTreeSet<(String, u64)>,
    recorded_actions: HashSet<ActionId>,
    recorded_placements: HashSet<(JobId, u32)>,
    helpers: HashSet<(JobId, u32, NodeName)>,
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

    /// Without their tasks and copies.
    pub fn finished_jobs(&self) -> usize {
        self.finished.iter().filter(|job| job.whole().is_none()).count()
    }

    /// By their names.
    pub fn held_jobs(&self) -> Vec<String> {
        self.cluster.held().keys().map(|id| self.cluster.jobs[*id].about.job.clone()).collect()
    }

    pub fn result_kept(&mut self, job: &JobId, winner: u32) {
        if let Some(promise) = self.workflows.keep(job, winner) {
            self.fail(promise.into());
        }
        self.count(format!("result kept: of copy {winner}"));
    }

    pub fn drained_nodes(&self) -> impl Iterator<Item = NodeName> {
        self.cluster.nodes.iter().filter(|(_, node)| node.drain.is_some()).map(|(name, _)| name.clone())
    }

    fn was_drawn(&self, faults: &[&str]) -> bool {
        faults.iter().any(|fault| self.counts.contains_key(&format!("drawn: {fault}")))
    }

    pub fn has_come(&self, entry: &Entry) -> bool {
        self.counted.contains(&(entry.origin.clone(), entry.sequence))
    }

    /// A collector has read the journal to its end.
    pub fn folded(&mut self, cluster: &ClusterState) {
        let ClusterState { jobs, findings, nodes, term, requests, approvals, .. } = &self.cluster;
        let agrees = (jobs, findings, nodes) == (&cluster.jobs, &cluster.findings, &cluster.nodes)
            && (term, requests, approvals) == (&cluster.term, &cluster.requests, &cluster.approvals);
        self.require(agrees, || "one owner: collectors differ on what the journal says".into());
    }

    /// No job gets its first node while one of its size and of a higher priority waits for its own.
    pub fn decided(&mut self, cluster: &ClusterState, effects: &[Effect]) {
        let placed = effects.iter().filter_map(|effect| match effect {
            Effect::Record(Entry { event, .. }) if matches!(event.what, EventKind::JobPlaced { .. }) => {
                cluster.jobs.get(&event.about.as_ref()?.job_id)
            }
            _ => None,
        });
        let is_new = |job: &&Job| job.is_in_line() && job.parts.is_none();
        for job in placed.clone().filter(is_new) {
            let is_passed = |other: &Job| {
                other.terms().priority > job.terms().priority
                    && (other.resources(), other.gang.nodes) == (job.resources(), job.gang.nodes)
                    && placed.clone().all(|it| it.about != other.about)
            };
            let is_in_turn = !cluster.jobs.values().filter(is_new).any(is_passed);
            self.require(is_in_turn, || {
                format!("priorities: {} has passed a more urgent job", job.about.job)
            });
        }
    }

    /// Only a cancel, or a runner that could not act, keeps a batch job from outliving its allocations.
    pub fn batch_job_ended(&mut self, job: &JobId, has_succeeded: bool) {
        let is_excused = self.cancelled.contains(job)
            || self.was_drawn(&[
                "Scancel",
                "SlurmDown",
                "NodeFrozen",
                "RunnerDiskFull",
                "PowerCut",
                "RunnerKilled",
            ]);
        self.require(has_succeeded || is_excused, || "a job finishes: the batch job was not requeued".into());
        self.count(format!("batch job {}", if has_succeeded { "succeeded" } else { "ended unfinished" }));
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
        let is_submitted = self.cluster.jobs.get(job).is_some_and(|job| job.submitted.is_some());
        if let Some(promise) =
            self.cluster.jobs.get(job).and_then(|job| self.workflows.follow(&self.cluster, job, what))
        {
            self.fail(promise.into());
        }
        match what {
            EventKind::ActionStarted(action) if action.actor != Actor::Runner => {
                let is_allowed =
                    action.reason != Reason::GivingWay || self.cluster.jobs[job].terms().preemptible;
                self.require(is_allowed, || {
                    "do no harm: a job was preempted without its owner's leave".into()
                });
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
            EventKind::MembersChosen { placement, nodes } => self.members_chosen(job, *placement, nodes),
            EventKind::JobPlaced { placement, .. } => {
                self.check_room(job);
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
            // The batch job's runner may be killed with its actions open, and may end without a word.
            EventKind::AttemptStarted { .. }
            | EventKind::JobRequeued { .. }
            | EventKind::JobFinished { .. }
                if !is_submitted =>
            {
                self.open_actions.retain(|_, open| open != job)
            }
            // A restart that only awaits its verdict keeps no other action out.
            EventKind::AttemptStarted { .. } => {
                if let Some(restart) = &self.cluster.jobs[job].resuming {
                    self.open_actions.remove(&restart.id);
                }
            }
            EventKind::JobFinished { outcome, detail, .. } => {
                let is_first = self.finished.insert(job.clone());
                self.require(is_first, || "one owner: a job finished twice".into());
                // A successor knows from the store only that the job has failed.
                let is_for_its_journal = ["cannot be recorded", "had ended so", " failed"]
                    .iter()
                    .any(|words| detail.contains(words));
                let (is_copy, whole) =
                    (self.cluster.jobs[job].is_copy(), job.whole().map_or_else(|| job.clone(), |it| it.0));
                if let Some(cause) =
                    ["gives way", "carries on"].into_iter().find(|cause| is_copy && detail.contains(cause))
                {
                    self.count(format!("copy ended: {cause}"));
                }
                let is_right = *outcome == Outcome::Succeeded
                    || (*outcome == Outcome::Cancelled && (is_copy || self.cancelled.contains(&whole)))
                    || (is_for_its_journal && self.was_drawn(&["RunnerDiskFull"]));
                self.require(is_right, || format!("a job finishes: one {outcome}, since {detail}"));
                self.open_actions.retain(|_, open| open != job);
                self.count(format!("job {outcome}"));
            }
            _ => {}
        }
    }

    fn check_room(&mut self, job: &JobId) {
        for node in self.cluster.jobs[job].members().iter().map(|it| it.node.clone()).collect::<Vec<_>>() {
            let members = self.cluster.jobs.values().flat_map(Job::placed_members);
            let used: u32 = members.filter(|it| it.node == node).map(|it| it.resources.cpus).sum();
            self.require(used <= SLOTS, || format!("do no harm: {node} has jobs for {used} slots"));
        }
    }

    fn members_chosen(&mut self, id: &JobId, placement: u32, nodes: &[NodeName]) {
        let job = &self.cluster.jobs[id];
        let (gang, is_in_place) = (job.gang, placement == job.placement_number());
        let fewest = if job.has_run { gang.min_nodes } else { gang.nodes };
        let distinct = nodes.iter().collect::<BTreeSet<_>>().len();
        self.require(distinct == nodes.len() && (fewest..=gang.nodes).contains(&(distinct as u32)), || {
            format!("all or none: a job of {} nodes was given {nodes:?}", gang.nodes)
        });
        if is_in_place {
            self.check_room(id);
            self.count("member replaced in its placement".into());
        }
    }

    pub fn helper_started(&mut self, job: JobId, placement: u32, node: NodeName) {
        self.placed(&job, placement);
        self.helpers.insert((job, placement, node));
    }

    pub fn has_helped(&self, job: &JobId, placement: Option<u32>, node: &NodeName) -> bool {
        placement.is_some_and(|placement| self.helpers.contains(&(job.clone(), placement, node.clone())))
    }

    pub fn placed(&mut self, job: &JobId, placement: u32) {
        let is_recorded = self.recorded_placements.contains(&(job.clone(), placement));
        self.require(is_recorded, || format!("record, then act: placement {placement} started unrecorded"));
    }

    pub fn took_effect(&mut self, action: &Action, is_in_runners_journal: bool, is_hung: bool) {
        let (is_recorded, is_first) =
            (self.recorded_actions.contains(&action.id), self.effective_actions.insert(action.id.clone()));
        self.require(is_recorded && is_in_runners_journal, || {
            format!("record, then act: {} took effect unrecorded", action.id)
        });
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
        let owed = if self.was_drawn(&["SetDamaged"]) { None } else { owed };
        self.require(step >= owed.unwrap_or(0), || {
            format!("a migration loses no work: ordered at {owed:?}, resumed from {step}")
        });
    }

    pub fn conclude(mut self, jobs: usize, is_harmless: bool) -> Self {
        let (finished, undelivered) = (self.finished_jobs(), self.undelivered.len());
        self.require(finished == jobs, || format!("a job finishes: only {finished} of {jobs} did"));
        self.require(undelivered == 0, || {
            format!("nothing is lost quietly: {undelivered} events never came")
        });
        let stays = |job: &&Job| job.submitted.is_some() && !job.terms().preemptible;
        let attempts =
            self.cluster.jobs.values().filter(stays).filter_map(|job| self.attempts.get(&job.about.job_id));
        let most = attempts.map(BTreeSet::len).max().unwrap_or(0);
        self.require(!is_harmless || most <= 1, || format!("do no harm: a healthy job had {most} attempts"));
        let copy =
            serde_json::to_vec(&self.cluster).and_then(|json| serde_json::from_slice::<ClusterState>(&json));
        self.require(copy.is_ok_and(|copy| copy == self.cluster), || {
            "the cluster's state does not survive JSON".into()
        });
        self
    }
}
