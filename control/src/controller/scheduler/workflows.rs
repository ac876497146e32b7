//! The order within workflows: the job with the longest way to its workflow's end goes first. Workflows keep the order
//! in which they were submitted.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use relume_analytics::queue::critical_path::{Step, path_lengths, workflows};
use relume_protocol::id::JobId;

use crate::cluster::{Job, Shape};
use crate::controller::Lengths;
use crate::controller::context::Context;

/// Large workflows are gone through less often.
const REST_PER_JOB: Duration = Duration::from_micros(200);
/// Without any forecast, the number of jobs on a path is what counts.
const UNKNOWN_LENGTH_S: f64 = 1.0;

/// The lower, the sooner.
pub type Place = (u64, Reverse<u64>, u64);

#[derive(Default)]
pub struct Workflows {
    places: HashMap<JobId, Place>,
    /// Those of the jobs that were in a line, in the order of their places.
    in_line: BTreeMap<Shape, Vec<JobId>>,
    next_at: Duration,
}

impl Workflows {
    pub fn place_of(&self, job: &Job) -> Place {
        self.places.get(&job.about.job_id).copied().unwrap_or((
            job.queue_position,
            Reverse(0),
            job.queue_position,
        ))
    }

    pub fn first_in(&self, shape: &Shape) -> impl Iterator<Item = &JobId> {
        self.in_line.get(shape).into_iter().flatten()
    }

    /// `slots` is how many tasks of a sweep could run at once.
    pub fn update(&mut self, &Context { cluster, predictors, liveness, now, .. }: &Context, slots: usize) {
        let is_small = REST_PER_JOB * (self.places.len() as u32) < Duration::from_millis(50);
        if now.monotonic < self.next_at && !is_small {
            return;
        }
        let earlier = std::mem::take(self).places;
        if cluster.index.dependents.is_empty() && earlier.is_empty() {
            return;
        }
        let job_of =
            |id: &JobId| cluster.whole_of(id).map(|(whole, _)| whole).or_else(|| cluster.jobs.get(id));
        let edges = cluster.index.dependents.iter().flat_map(|(awaited, dependents)| {
            dependents.iter().filter_map(move |it| job_of(awaited).zip(job_of(it)))
        });
        let edges: Vec<_> = edges.filter(|(awaited, _)| awaited.outcome().is_none()).collect();
        let mut jobs: Vec<&Job> =
            edges.iter().flat_map(|&(awaited, dependent)| [awaited, dependent]).collect();
        // A job stays in its workflow when all that it waited for has finished.
        jobs.extend(
            earlier.keys().filter_map(|id| cluster.jobs.get(id)).filter(|job| job.outcome().is_none()),
        );
        let key = |job: &&Job| (job.queue_position, job.about.job_id.clone());
        jobs.sort_by_cached_key(key);
        jobs.dedup_by_key(|job| key(job));
        let lengths = Lengths::new(cluster, predictors, liveness, now);
        let length_s = |job| lengths.left(job, slots).map_or(UNKNOWN_LENGTH_S, |left| left.expected_s);
        let mut steps: Vec<_> =
            jobs.iter().map(|job| Step { length_s: length_s(job), dependents: Vec::new() }).collect();
        let number = |job: &Job| jobs.partition_point(|other| key(other) < key(&job));
        edges
            .iter()
            .for_each(|(awaited, dependent)| steps[number(awaited)].dependents.push(number(dependent)));
        for ((job, path_s), first) in jobs.iter().zip(path_lengths(&steps)).zip(workflows(&steps)) {
            let begun = [job, &jobs[first]].into_iter().filter_map(|it| earlier.get(&it.about.job_id));
            let begun = begun.map(|place| place.0).fold(jobs[first].queue_position, u64::min);
            let place = (begun, Reverse((1000.0 * path_s) as u64), job.queue_position);
            self.places.insert(job.about.job_id.clone(), place);
            if job.is_in_line() {
                self.in_line.entry(Shape::of(job)).or_default().push(job.about.job_id.clone());
            }
        }
        self.in_line.values_mut().for_each(|ids| ids.sort_by_key(|id| self.places[id]));
        self.next_at = now.monotonic + REST_PER_JOB * jobs.len() as u32;
    }
}
