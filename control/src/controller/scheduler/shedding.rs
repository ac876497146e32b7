//! Preemptible jobs save and wait while the site draws more than its budget.

use std::cmp::Reverse;
use std::time::Duration;

use relume_analytics::queue::power::shed;
use relume_protocol::event::Reason;
use relume_protocol::power::watts;

use super::preemption::{candidates, give_way};
use crate::cluster::Job;
use crate::controller::actions::ActionTracker;
use crate::controller::capacity::Capacity;
use crate::controller::context::Context;
use crate::controller::power::SitePower;

/// A shorter peak is not worth a save.
const OVER_FOR: Duration = Duration::from_secs(5);
/// Under the same budget, a job that has just gone would soon have to go again.
const STAYS_AWAY_FOR: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Shedding {
    over_since: Option<Duration>,
    /// When jobs last had to go, and the budget then.
    last: Option<(Duration, f64)>,
}

impl Shedding {
    pub fn keeps_away(&self, now: Duration, budget_watts: f64) -> bool {
        self.last.is_some_and(|(at, then)| now < at + STAYS_AWAY_FOR && budget_watts <= then)
    }

    pub fn reconcile(
        &mut self,
        context: &mut Context,
        actions: &mut ActionTracker,
        capacity: &mut Capacity,
        site: Option<SitePower>,
    ) {
        let (now, liveness) = (context.now.monotonic, context.liveness);
        let over = site
            .and_then(|site| Some((site.draw_watts?, site.budget_watts)))
            .filter(|(draw, budget)| draw > budget);
        self.over_since = over.and(self.over_since.or(Some(now)));
        let Some((draw, budget)) =
            over.filter(|_| self.over_since.is_some_and(|since| now >= since + OVER_FOR))
        else {
            return;
        };

        let assessments = liveness.assessments(now);
        let watts_of = |job: &Job| -> f64 {
            job.placed_members()
                .iter()
                .filter_map(|it| assessments.get(&(&job.about.job_id, &it.node))?.watts)
                .sum()
        };
        let is_leaving = |job: &&Job| job.actions.iter().any(|action| action.reason == Reason::GivingWay);
        let leaving: f64 = context.cluster.active().filter(is_leaving).map(watts_of).sum();
        let mut running = Vec::from_iter(candidates(context, actions).into_values().flatten());
        running.sort_by_key(|it| (Reverse(it.job.urgency()), Reverse(it.job.job.queue_position)));
        for job in shed(running.iter().map(|it| (it.job.job, watts_of(it.job.job))), draw - leaving - budget)
        {
            let detail = format!("the site draws {}, and its budget is {}", watts(draw), watts(budget));
            if job.node().is_some_and(|node| give_way(context, actions, capacity, &job.about, node, detail)) {
                self.last = Some((now, budget));
            }
        }
    }
}
