//! Findings that come from comparing nodes, which only the controller sees all of. A new term makes them afresh.

use std::time::Duration;

use relume_analytics::site::{Drift, Heard, Worlds};

use super::FindingAges;
use crate::controller::context::{Context, Now};
use crate::health::Summary;

const DRIFT_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Comparisons {
    worlds: Worlds,
    drift: Drift,
    drift_at: Duration,
}

impl Comparisons {
    pub fn compare_ranks(&mut self, context: &mut Context, summary: &Summary) {
        let heard = Heard { node: &summary.node, interval: summary.period(), cohorts: &summary.cohorts };
        for event in self.worlds.step(context.now.monotonic, context.now.time, &heard) {
            context.record(event.what, event.about.as_ref());
        }
    }

    pub fn compare_nodes(&mut self, context: &mut Context, ages: &mut FindingAges) {
        let &mut Context { cluster, liveness, now: Now { monotonic: now, time }, .. } = context;
        for event in self.worlds.forget(now, time) {
            context.record(event.what, event.about.as_ref());
        }
        if now >= self.drift_at {
            self.drift_at = now + DRIFT_EVERY;
            let present = cluster.nodes.iter().filter(|(_, node)| !node.is_lost);
            let facts = present.filter_map(|(name, _)| Some((name, &liveness.last_report(name)?.facts)));
            for what in self.drift.step(time, facts) {
                context.record(what, None);
            }
        }
        ages.uphold(
            now,
            self.worlds.open().chain(self.drift.open()).map(|finding| &finding.id),
            Duration::ZERO,
        );
    }
}
