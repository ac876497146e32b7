//! Jobs that wait for others to succeed. One whose dependency has failed is held, until that is submitted again.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use relume_protocol::event::{Dependency, Outcome};
use relume_protocol::id::JobId;

use super::{ClusterState, Job, JobState};

impl Job {
    pub fn as_dependency(&self) -> Dependency {
        Dependency {
            job_id: self.about.job_id.clone(),
            job: self.about.job.clone(),
            home: self.home().cloned().unwrap_or_default(),
            outcome: self.outcome(),
        }
    }

    fn wait_for(&mut self, mut after: Vec<Dependency>, time: Timestamp) {
        after.retain(|dependency| dependency.outcome != Some(Outcome::Succeeded));
        self.state = if after.is_empty() { JobState::Queued } else { JobState::Blocked };
        self.after = after;
        self.waits_since = Some(time);
    }
}

impl ClusterState {
    /// Of a job, a sweep or a task, as far as it is remembered. A task that its sweep never started counts as cancelled.
    pub fn outcome_of(&self, id: &JobId) -> Option<Outcome> {
        if let Some(job) = self.jobs.get(id) {
            return job.outcome();
        }
        let (whole, index) = self.whole_of(id)?;
        let parts = whole.parts.as_ref()?;
        let is_left_out = whole.outcome().is_some() && parts.pending.contains(index);
        parts.outcome_of(index).or(is_left_out.then_some(Outcome::Cancelled))
    }

    /// Each held job, with the dependency that has failed: its own, or that of a job which it waits for.
    pub fn held(&self) -> BTreeMap<&JobId, &Dependency> {
        let failure = |id| Some((id, self.jobs.get(id)?.after.iter().find(|it| it.outcome.is_some())?));
        let (mut held, mut next) =
            (BTreeMap::new(), Vec::from_iter(self.index.held.iter().filter_map(failure)));
        held.extend(next.iter().copied());
        while let Some((id, cause)) = next.pop() {
            for dependent in self.dependents_of(id) {
                if !held.contains_key(dependent) {
                    held.insert(dependent, cause);
                    next.push((dependent, cause));
                }
            }
        }
        held
    }

    /// The jobs that wait for this one, or for one of its tasks.
    pub fn dependents_of<'a>(&'a self, id: &'a JobId) -> impl Iterator<Item = &'a JobId> {
        let is_it = move |(awaited, _): &(&JobId, _)| {
            *awaited == id || awaited.whole().is_some_and(|(whole, _)| whole == *id)
        };
        self.index.dependents.range(id.clone()..).take_while(is_it).flat_map(|(_, dependents)| dependents)
    }

    /// Gives a job that has just been submitted its dependencies. Some may have finished since they were looked up.
    pub(super) fn block(&mut self, id: &JobId, mut after: Vec<Dependency>, time: Timestamp) {
        for dependency in &mut after {
            dependency.outcome = dependency.outcome.or_else(|| self.outcome_of(&dependency.job_id));
        }
        self.change(id, |job| job.wait_for(after, time));
    }

    /// Tells the jobs that wait for this one, or for one of its tasks, that it has finished.
    pub(super) fn release(&mut self, finished: &JobId, time: Timestamp) {
        for id in Vec::from_iter(self.dependents_of(finished).cloned()) {
            self.block(&id, self.jobs[&id].after.clone(), time);
        }
    }

    /// Has the jobs that are held for an earlier submission of this job wait for the new one.
    pub(super) fn redirect(&mut self, new: &JobId, home: &str, time: Timestamp) {
        if self.index.held.is_empty() {
            return;
        }
        let ancestors = self.awaited_by(new);
        let is_replaced = |it: &Dependency| it.outcome.is_some() && it.home == home;
        let is_affected = |id: &&JobId| {
            *id != new && !ancestors.contains(*id) && self.jobs[*id].after.iter().any(is_replaced)
        };
        for id in Vec::from_iter(self.index.held.iter().filter(is_affected).cloned()) {
            let mut after = self.jobs[&id].after.clone();
            for dependency in after.iter_mut().filter(|it| is_replaced(it)) {
                let successor =
                    dependency.job_id.whole().map_or_else(|| new.clone(), |(_, index)| new.part(index));
                if self.knows(&successor) {
                    dependency.job_id = successor;
                    dependency.outcome = None;
                }
            }
            self.block(&id, after, time);
        }
    }

    /// All that the job waits for, directly or not. Were one of those to wait for it in turn, neither would ever start.
    fn awaited_by(&self, id: &JobId) -> BTreeSet<JobId> {
        let (mut found, mut next) = (BTreeSet::new(), vec![id.clone()]);
        while let Some(id) = next.pop() {
            for Dependency { job_id, .. } in self.jobs.get(&id).into_iter().flat_map(|job| &job.after) {
                let awaited = job_id.whole().map_or_else(|| job_id.clone(), |(whole, _)| whole);
                if found.insert(awaited.clone()) {
                    next.push(awaited);
                }
            }
        }
        found
    }
}
