//! What the site draws beside its power budget, and what a job would add.

use relume_analytics::queue::power::Headroom;
use serde::{Deserialize, Serialize};

use super::{Liveness, Now, Rules};
use crate::cluster::{ClusterState, Job};
use crate::hash::QuickMap;
use crate::health::Summary;

const MOST_PROGRAMS: usize = 10_000;

/// What jobs have been seen to draw. Every collector learns it, so a new controller need not.
#[derive(Default)]
pub struct Draws {
    /// By [`Job::program`], for each CPU or slot that it takes.
    of_programs: QuickMap<String, f64>,
    per_core: Option<f64>,
    per_gpu: Option<f64>,
}

/// It rises fast and falls slowly, so that a start or a save does not pass for a job's usual draw.
fn follow(level: &mut f64, watts: f64) {
    *level += (watts - *level) * if watts > *level { 0.5 } else { 0.02 };
}

impl Draws {
    pub(super) fn learn(&mut self, cluster: &ClusterState, summary: &Summary) {
        if let Some(watts) = summary.load.watts_per_core {
            let mean = self.per_core.get_or_insert(watts);
            *mean += (watts - *mean) * 0.05;
        }
        for watts in
            summary.gpus.iter().filter(|card| card.busy_share > Some(0.5)).filter_map(|card| card.power_watts)
        {
            follow(self.per_gpu.get_or_insert(watts), watts);
        }
        if self.of_programs.len() > MOST_PROGRAMS {
            self.of_programs.clear();
        }
        for (job, watts) in
            summary.jobs.iter().filter_map(|seen| cluster.jobs.get(&seen.job.id).zip(seen.watts))
        {
            let cpus = f64::from(job.resources().cpus.max(1));
            // A new program is taken to use all that it has asked for, until it has shown otherwise for a while.
            let guess = self.guess(job).map_or(watts, |guess| guess.max(watts)) / cpus;
            follow(self.of_programs.entry(job.program()).or_insert(guess), watts / cpus);
        }
    }

    fn guess(&self, job: &Job) -> Option<f64> {
        let resources = job.resources();
        let of_gpus = if resources.gpus > 0 { f64::from(resources.gpus) * self.per_gpu? } else { 0.0 };
        Some(f64::from(resources.cpus) * self.per_core? + of_gpus)
    }

    /// On each of its nodes: by the jobs of its name, or else by its CPUs and GPUs.
    pub fn forecast(&self, job: &Job) -> Option<f64> {
        let learned =
            self.of_programs.get(&job.program()).map(|watts| watts * f64::from(job.resources().cpus.max(1)));
        learned.or_else(|| self.guess(job))
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct SitePower {
    /// For this hour.
    pub budget_watts: f64,
    /// Of the nodes that have a figure. `None` if none has.
    pub draw_watts: Option<f64>,
    pub is_estimate: bool,
    pub nodes_without_figure: usize,
}

/// `None` in an hour without a budget. Without any figure there is no headroom either, and the queue is not held.
pub fn assess(
    cluster: &ClusterState,
    liveness: &Liveness,
    rules: &Rules,
    draws: &Draws,
    now: Now,
) -> Option<(SitePower, Option<Headroom>)> {
    let budget_watts =
        rules.power.as_ref().map(|budget| budget.at(now.time)).filter(|watts| watts.is_finite())?;
    let mut site = SitePower { budget_watts, draw_watts: None, is_estimate: false, nodes_without_figure: 0 };
    let mut of_placed = 0.0;
    for summary in liveness.nodes().filter_map(|node| liveness.summary(now.monotonic, node)) {
        let Some(mut watts) = summary.load.power_watts else {
            site.nodes_without_figure += 1;
            continue;
        };
        for (job, own) in
            summary.jobs.iter().filter_map(|seen| cluster.jobs.get(&seen.job.id).zip(seen.watts))
        {
            // One that has left since the sample draws nothing any more.
            match job.live_placement() {
                Some(_) => of_placed += own,
                None if job.submitted.is_some() => watts -= own,
                None => {}
            }
        }
        *site.draw_watts.get_or_insert(0.0) += watts.max(0.0);
        site.is_estimate |= summary.load.is_power_estimate;
    }
    let Some(draw_watts) = site.draw_watts else { return Some((site, None)) };
    let (assessments, mut promised, mut has_unknown_job) = (liveness.assessments(now.monotonic), 0.0, false);
    for job in cluster.active() {
        let is_counted =
            |node| liveness.summary(now.monotonic, node).is_some_and(|it| it.load.power_watts.is_some());
        for member in job.placed_members().iter().filter(|member| is_counted(&member.node)) {
            let measured = assessments
                .get(&(&job.about.job_id, &member.node))
                .and_then(|seen| seen.watts)
                .unwrap_or(0.0);
            let forecast = draws.forecast(job);
            has_unknown_job |= forecast.is_none();
            promised += (forecast.unwrap_or(0.0) - measured).max(0.0);
        }
    }
    let left_watts = budget_watts - draw_watts;
    Some((site, Some(Headroom::new(left_watts - promised, left_watts + of_placed, has_unknown_job))))
}
