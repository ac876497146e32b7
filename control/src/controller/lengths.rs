//! How long jobs and sweeps will run: by their forecasts, corrected by the progress of like jobs that run now.

use std::collections::HashMap;

use relume_analytics::forecast::Remaining;

use crate::cluster::{ClusterState, Job};
use crate::controller::{Liveness, Now};
use crate::predictors::Predictors;

pub struct Lengths<'a> {
    cluster: &'a ClusterState,
    predictors: &'a Predictors,
    liveness: &'a Liveness,
    now: Now,
    /// For each [`Job::program`], the sum of the whole running times that its jobs' paces point to, and their number.
    paced: HashMap<String, (f64, usize)>,
}

impl<'a> Lengths<'a> {
    pub fn new(
        cluster: &'a ClusterState,
        predictors: &'a Predictors,
        liveness: &'a Liveness,
        now: Now,
    ) -> Self {
        let mut paced = HashMap::<_, (f64, usize)>::new();
        for job in cluster.active() {
            if let Some(left) = liveness.assessment(now.monotonic, job).and_then(|seen| seen.time_to_end) {
                let (sum_s, count) = paced.entry(job.program()).or_default();
                *sum_s += job.work.elapsed_s(now.time) + left.as_secs_f64();
                *count += 1;
            }
        }
        Self { cluster, predictors, liveness, now, paced }
    }

    /// From start to end, of a job or of one of a sweep's tasks.
    fn of_one(&self, job: &Job) -> Option<f64> {
        let (paced_s, paced) = self.paced.get(&job.program()).copied().unwrap_or_default();
        let (done_s, done) =
            job.parts.as_ref().map_or((0.0, 0), |parts| (parts.succeeded_s, parts.succeeded.len()));
        let measured = (paced + done > 0).then(|| (paced_s + done_s) / (paced + done) as f64);
        measured.or_else(|| Some(self.predictors.forecast(job)?.expected_s))
    }

    fn left_of(&self, job: &Job, length_s: f64) -> f64 {
        let paced = self.liveness.assessment(self.now.monotonic, job).and_then(|seen| seen.time_to_end);
        paced.map_or_else(
            || (length_s - job.work.elapsed_s(self.now.time)).max(0.0),
            |left| left.as_secs_f64(),
        )
    }

    /// The running time that is left. A sweep is taken to go on with as many tasks at once as it has now, or else
    /// with as many as `slots`.
    pub fn left(&self, job: &Job, slots: usize) -> Option<Remaining> {
        let length_s = self.of_one(job)?;
        let Some((parts, sweep)) = job.parts.as_ref().and_then(|parts| Some((parts, parts.sweep()?))) else {
            return Some(Remaining::paced(self.left_of(job, length_s)));
        };
        let mut ends: Vec<_> =
            self.cluster.open_parts(job).map(|task| self.left_of(task, length_s)).collect();
        if ends.is_empty() {
            ends = vec![
                0.0;
                slots
                    .min(sweep.max_running.map_or(usize::MAX, |most| most as usize))
                    .clamp(1, parts.pending.len().max(1))
            ];
        }
        ends.sort_by(f64::total_cmp);
        // The slots that are free first take the tasks that are left over from the last whole round.
        let pending = if parts.has_too_many_failures() { 0 } else { parts.pending.len() };
        let rounds = |slot: usize| pending / ends.len() + usize::from(slot < pending % ends.len());
        let last_s = ends
            .iter()
            .enumerate()
            .map(|(slot, end_s)| end_s + rounds(slot) as f64 * length_s)
            .fold(0.0, f64::max);
        Some(Remaining::paced(last_s))
    }
}
