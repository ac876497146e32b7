//! Sweeps, dependencies and replicas in a schedule, and what must hold for those.

use std::collections::HashMap;

use relume_control::admission::{NewSubmission, NewSweep};
use relume_control::cluster::{ClusterState, Job};
use relume_protocol::event::{Dependency, EventKind, Outcome, Replicas};
use relume_protocol::id::JobId;

/// Makes a sweep or a replicated job of some submissions, and has some wait for the one before.
pub fn draw(random: &mut fastrand::Rng, number: usize, new: &mut NewSubmission) {
    match random.u8(..4) {
        _ if new.gang.nodes > 1 => {}
        0 => {
            new.sweep = Some(NewSweep {
                tasks: (1..=2).collect(),
                max_running: random.bool().then_some(1),
                ..NewSweep::default()
            })
        }
        1 => new.replicas = Some(Replicas::Count(2)),
        2 => new.replicas = Some(Replicas::Auto),
        _ => {}
    }
    if number == 1 || (number > 1 && random.u8(..4) == 0) {
        new.after.push(format!("j{}", number - 1));
    }
}

#[derive(Default)]
pub struct Workflows {
    /// By the name of the job that waits.
    awaited: HashMap<String, Vec<JobId>>,
    /// Of jobs, tasks and copies, as their own entries give them.
    outcomes: HashMap<JobId, Outcome>,
    /// The copy whose result has been moved into each job's folder.
    kept: HashMap<JobId, u32>,
}

impl Workflows {
    pub fn expect(&mut self, name: &str, after: &[Dependency]) {
        self.awaited.insert(name.into(), after.iter().map(|it| it.job_id.clone()).collect());
    }

    fn has_succeeded(&self, job: &JobId) -> bool {
        self.outcomes.get(job) == Some(&Outcome::Succeeded)
    }

    /// Gives the promise that this breaks, if any.
    pub fn keep(&mut self, job: &JobId, winner: u32) -> Option<&'static str> {
        let is_only = *self.kept.entry(job.clone()).or_insert(winner) == winner;
        (!is_only || !self.has_succeeded(&job.part(winner)))
            .then_some("one result: that of a second copy was kept, or of one that had not succeeded")
    }

    /// The same for an entry that `cluster` has just taken.
    pub fn follow(&mut self, cluster: &ClusterState, job: &Job, what: &EventKind) -> Option<&'static str> {
        let id = &job.about.job_id;
        let whole = cluster.whole_of(id).map_or(job, |(whole, _)| whole);
        let sweep = whole.parts.as_ref().and_then(|parts| parts.sweep());
        match what {
            EventKind::JobPlaced { node, placement } => {
                let is_auto = whole.parts.as_ref().and_then(|parts| parts.replicas()) == Some(Replicas::Auto);
                let is_replica = is_auto && *id == whole.about.job_id.part(2) && *placement == 1;
                let is_beside = |other: &Job| {
                    other.about != job.about && other.live_placement().is_some() && other.is_on(node)
                };
                if !self.awaited.get(&whole.about.job).into_iter().flatten().all(|it| self.has_succeeded(it))
                {
                    Some("dependencies: a job was placed before those that it waits for had succeeded")
                } else if sweep
                    .and_then(|it| it.max_running)
                    .is_some_and(|most| cluster.open_parts(whole).count() > most as usize)
                {
                    Some("limits: a sweep has more tasks at once than it allows")
                } else {
                    (is_replica && cluster.jobs.values().any(is_beside))
                        .then_some("do no harm: a replica was placed on a node that is not idle")
                }
            }
            EventKind::JobFinished { outcome, .. } => {
                self.outcomes.insert(id.clone(), *outcome);
                let is_earned = match sweep {
                    _ if job.parts.is_none() || *outcome != Outcome::Succeeded => true,
                    Some(sweep) => sweep.tasks.iter().all(|task| self.has_succeeded(&id.part(task))),
                    None => self.kept.contains_key(id),
                };
                (!is_earned).then_some(
                    "say only what was seen: a job has succeeded without all its tasks, or without a result",
                )
            }
            _ => None,
        }
    }
}
