//! How jobs enter the cluster's state and leave it, and what one job's entries mean for others.

use std::borrow::Cow;

use jiff::Timestamp;
use relume_protocol::event::{Demands, Entry, Event, EventKind, Gang, JobRef, Submitted};
use relume_protocol::id::JobId;

use super::usage::held_for;
use super::{ClusterState, Job, JobState, Parts, Shape, remember};

/// Programs that strain a disk or a link.
const MOST_STRAINS: usize = 10_000;

/// Takes what an earlier entry has said of the job.
fn take<T: Default>(said: &mut std::collections::VecDeque<(JobId, T)>, job: &JobId) -> T {
    said.iter()
        .rposition(|(id, _)| id == job)
        .and_then(|at| said.remove(at))
        .map(|it| it.1)
        .unwrap_or_default()
}

impl ClusterState {
    /// The sweep or the replicated job that has a part of this id, and the part's index.
    pub fn whole_of(&self, id: &JobId) -> Option<(&Job, u32)> {
        let (whole, index) = id.whole()?;
        Some((self.jobs.get(&whole).filter(|whole| whole.parts.is_some())?, index))
    }

    /// Its tasks or copies that are jobs, and have not finished.
    pub fn open_parts<'a>(&'a self, whole: &'a Job) -> impl Iterator<Item = &'a Job> {
        whole
            .parts
            .iter()
            .flat_map(|parts| parts.open.iter())
            .filter_map(|index| self.jobs.get(&whole.about.job_id.part(index)))
    }

    /// The job with this id. A task that is no job yet, or no longer, is made up from what its sweep knows.
    pub fn job(&self, id: &JobId) -> Option<Cow<'_, Job>> {
        if let Some(job) = self.jobs.get(id) {
            return Some(Cow::Borrowed(job));
        }
        let (whole, index) = self.whole_of(id)?;
        let parts = whole.parts.as_ref().filter(|parts| parts.sweep().is_some())?;
        let state = match self.outcome_of(id) {
            Some(outcome) => JobState::Finished { outcome, detail: String::new() },
            None if parts.pending.contains(index) => whole.state.clone(),
            None => return None,
        };
        let mut task = whole.part(index);
        task.state = state;
        Some(Cow::Owned(task))
    }

    pub fn knows(&self, id: &JobId) -> bool {
        self.job(id).is_some()
    }

    /// The one way in which a job changes, which keeps the index true.
    pub(super) fn change<T>(&mut self, id: &JobId, change: impl FnOnce(&mut Job) -> T) -> Option<T> {
        let job = self.jobs.get_mut(id)?;
        self.index.remove(job);
        let result = change(job);
        self.index.insert(job);
        Some(result)
    }

    pub(super) fn apply_to_job(&mut self, entry: &Entry, about: &JobRef) {
        let (id, Event { time, what, .. }) = (&about.job_id, &entry.event);
        match what {
            EventKind::FindingOpened(_) | EventKind::FindingClosed(_) => return,
            EventKind::NodesRequested(gang) => return drop(remember(&mut self.gangs, (id.clone(), *gang))),
            EventKind::DemandsNoted(demands) => {
                return drop(remember(&mut self.demands, (id.clone(), demands.clone())));
            }
            _ if self.jobs.contains_key(id) => {}
            _ if self.outcome_of(id).is_some() => return,
            _ => self.add(about, *time),
        }
        let job = &self.jobs[id];
        let was_wrapper = if job.is_running() { job.unwrapped_id() } else { None };
        let (was_open, is_first_placed) = (
            job.outcome().is_none(),
            job.placement().is_none() && matches!(what, EventKind::JobPlaced { .. }),
        );
        if matches!(what, EventKind::JobFinished { .. })
            && entry.in_term.is_some()
            && job.placement().is_some()
        {
            remember(&mut self.abandoned, id.clone());
        }
        if is_first_placed {
            self.move_up(id, *time);
        }
        let settled = self.change(id, |job| {
            job.apply(entry, about);
            job.work.apply(&entry.event)
        });
        self.balance.add(settled.unwrap_or_default());
        if let Some(unwrapped) = &was_wrapper {
            self.wrappers.remove(unwrapped);
        }
        let job = &self.jobs[id];
        if job.is_running()
            && let Some(unwrapped) = job.unwrapped_id()
        {
            self.wrappers.insert(unwrapped, id.clone());
        }
        match what {
            EventKind::JobSubmitted(submitted) => self.submitted(id, submitted, *time),
            EventKind::CancelRequested { .. } => self.cancel_parts(id, entry),
            EventKind::StrainMeasured { .. } => self.note_strain(id),
            EventKind::JobFinished { .. } if was_open => self.finished(id, entry),
            _ => {}
        }
    }

    fn add(&mut self, about: &JobRef, time: Timestamp) {
        let is_pending = |(whole, index): &(&Job, u32)| {
            whole.parts.as_ref().is_some_and(|parts| parts.pending.contains(*index))
        };
        let job = match self.whole_of(&about.job_id).filter(is_pending) {
            Some((whole, index)) => {
                let (part, whole) = (whole.part(index), whole.about.job_id.clone());
                self.change(&whole, |whole| whole.parts.iter_mut().for_each(|parts| parts.begin(index)));
                part
            }
            None => Job::new(about.clone()),
        };
        self.index.insert(&job);
        self.jobs.entry(about.job_id.clone()).or_insert(job).known_since = Some(time);
    }

    /// A job leaves the head of its line, so the wait of the next begins.
    fn move_up(&mut self, leaving: &JobId, time: Timestamp) {
        let whole = self.whole_of(leaving).map(|(whole, _)| whole);
        let job = whole.unwrap_or(&self.jobs[leaving]);
        let in_line = self.index.lines.get(&Shape::of(job)).into_iter().flat_map(|line| &line.by_position);
        let next = in_line.map(|(_, id)| id).find(|id| *id != leaving).and_then(|id| self.jobs.get(id));
        if let Some(next) = next
            .filter(|next| next.queue_position >= job.queue_position)
            .map(|next| next.about.job_id.clone())
        {
            self.change(&next, |next| next.waits_since = Some(time));
        }
    }

    fn submitted(&mut self, id: &JobId, Submitted { home, .. }: &Submitted, time: Timestamp) {
        let (gang, demands): (Gang, Demands) = (take(&mut self.gangs, id), take(&mut self.demands, id));
        self.submissions += 1;
        let (position, strain) = (self.submissions, self.strains.get(&self.jobs[id].program()).copied());
        self.change(id, |job| {
            job.queue_position = position;
            job.gang = gang;
            job.needs = demands.needs;
            job.parts = Parts::of(&demands);
            job.strain = strain.unwrap_or_default();
        });
        self.homes.insert(home.clone(), id.clone());
        self.block(id, demands.after, time);
        self.redirect(id, home, time);
        // A sweep is one row, however often it is submitted.
        if demands.sweep.is_some() {
            let is_earlier = |earlier: &mut JobId| {
                self.jobs.get(earlier).is_some_and(|job| job.is_sweep() && job.home() == Some(home))
            };
            if let Some(earlier) =
                self.finished.iter_mut().position(is_earlier).and_then(|at| self.finished.remove(at))
            {
                self.jobs.remove(&earlier);
            }
        }
    }

    /// Each gets the entry as if it had been about that part.
    fn cancel_parts(&mut self, whole: &JobId, cause: &Entry) {
        for about in Vec::from_iter(self.open_parts(&self.jobs[whole]).map(|part| part.about.clone())) {
            let entry =
                Entry { event: Event { about: Some(about.clone()), ..cause.event.clone() }, ..cause.clone() };
            self.change(&about.job_id, |part| part.apply(&entry, &about));
        }
    }

    fn note_strain(&mut self, id: &JobId) {
        let (program, strain) = (self.jobs[id].program(), self.jobs[id].strain);
        if strain == Default::default() {
            self.strains.remove(&program);
        } else if self.strains.insert(program, strain).is_none() && self.strains.len() > MOST_STRAINS {
            self.strains.pop_first();
        }
        if let Some((whole, _)) = id.whole() {
            self.change(&whole, |whole| whole.strain = strain);
        }
    }

    fn finished(&mut self, id: &JobId, entry: &Entry) {
        let (job, time) = (&self.jobs[id], entry.event.time);
        let ran_s = job.work.elapsed_s(time);
        if let Some(placement) = job.placement() {
            let used = held_for(job.resources(), ran_s).map(|each| each * job.node_count() as f64);
            // The runner's clock may be wrong, and the controller's is trusted.
            self.usage.charge(job.uid(), placement.time, used);
        }
        if let Some(home) = job.home() {
            if let Some((parts, sweep)) = job.parts.as_ref().and_then(|parts| Some((parts, parts.sweep()?))) {
                self.swept.note(home, sweep, &parts.succeeded);
            }
            if self.homes.get(home) == Some(id) {
                self.homes.remove(home);
            }
        }
        let (is_part, node) = (job.part_of.is_some(), job.node().cloned());
        self.change(id, |job| {
            job.submitted.iter_mut().for_each(|submitted| submitted.sealed = String::new())
        });
        if is_part
            && let (Some((whole, index)), EventKind::JobFinished { outcome, detail, .. }) =
                (id.whole(), &entry.event.what)
        {
            let end = |parts: &mut Parts| parts.end(index, *outcome, detail, ran_s, node.as_ref());
            self.change(&whole, |whole| whole.parts.as_mut().map(end));
            if self.jobs.get(&whole).and_then(Job::winner).is_some_and(|(winner, _)| *winner == index) {
                let what =
                    EventKind::CancelRequested { by: format!("copy {index}, which has finished first,") };
                self.cancel_parts(
                    &whole,
                    &Entry { event: Event { what, ..entry.event.clone() }, ..entry.clone() },
                );
            }
        }
        self.release(id, time);
        // A sweep's tasks would push every other job out.
        let finished = if is_part { &mut self.finished_parts } else { &mut self.finished };
        if let Some(oldest) = remember(finished, id.clone())
            && self.jobs.get(&oldest).is_some_and(|job| job.outcome().is_some())
        {
            self.jobs.remove(&oldest);
        }
    }
}
