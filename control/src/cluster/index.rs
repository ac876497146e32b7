//! Ways to the few jobs that matter to a decision, however many others wait. All of it follows from the jobs.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use relume_protocol::event::Priority;
use relume_protocol::id::JobId;

use super::{Job, JobState, Resources};

/// What jobs have in common if one of them could start wherever another could.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub uid: u32,
    pub priority: Priority,
    pub resources: Resources,
    nodes: u32,
    needs_offer: bool,
}

impl Shape {
    pub fn of(job: &Job) -> Self {
        Self {
            uid: job.uid(),
            priority: job.terms().priority,
            resources: job.resources(),
            nodes: job.gang.nodes.max(job.fixed_copies()),
            needs_offer: job.needs_offer(),
        }
    }
}

/// The jobs of one shape that wait for their first node.
#[derive(Debug, Default, PartialEq)]
pub struct Line {
    pub by_position: BTreeSet<(u64, JobId)>,
    pub by_deadline: BTreeSet<(Timestamp, JobId)>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Index {
    /// The unfinished jobs that are neither in a line nor blocked.
    pub active: BTreeSet<JobId>,
    pub lines: BTreeMap<Shape, Line>,
    /// The blocked jobs, by each job that they wait for.
    pub dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    /// Those of them that wait for a job which has finished and not succeeded.
    pub held: BTreeSet<JobId>,
    /// The number of each user's unfinished submissions.
    pub submissions: BTreeMap<u32, usize>,
}

impl Index {
    pub(super) fn insert(&mut self, job: &Job) {
        let id = || job.about.job_id.clone();
        if job.is_open_submission() {
            *self.submissions.entry(job.uid()).or_default() += 1;
        }
        if job.state == JobState::Blocked {
            for dependency in &job.after {
                self.dependents.entry(dependency.job_id.clone()).or_default().insert(id());
                self.held.extend(dependency.outcome.map(|_| id()));
            }
        } else if job.is_in_line() {
            let line = self.lines.entry(Shape::of(job)).or_default();
            line.by_position.insert((job.queue_position, id()));
            line.by_deadline.extend(job.terms().deadline.map(|deadline| (deadline, id())));
        } else if job.outcome().is_none() {
            self.active.insert(id());
        }
    }

    /// `job` is as it was when it was inserted.
    pub(super) fn remove(&mut self, job: &Job) {
        let id = &job.about.job_id;
        if job.is_open_submission() {
            take_from(&mut self.submissions, &job.uid(), |count| {
                *count -= 1;
                *count == 0
            });
        }
        if job.state == JobState::Blocked {
            self.held.remove(id);
            for dependency in &job.after {
                take_from(&mut self.dependents, &dependency.job_id, |jobs| {
                    jobs.remove(id) && jobs.is_empty()
                });
            }
        } else if job.is_in_line() {
            take_from(&mut self.lines, &Shape::of(job), |line| {
                line.by_position.remove(&(job.queue_position, id.clone()));
                if let Some(deadline) = job.terms().deadline {
                    line.by_deadline.remove(&(deadline, id.clone()));
                }
                line.by_position.is_empty()
            });
        } else {
            self.active.remove(id);
        }
    }
}

/// `take` returns whether it has left the value empty.
fn take_from<K: Ord, V>(map: &mut BTreeMap<K, V>, key: &K, take: impl FnOnce(&mut V) -> bool) {
    if map.get_mut(key).is_some_and(take) {
        map.remove(key);
    }
}
