//! Attempts that a node runs and the journal lacks, as after the loss of the events topic. Their agents are asked to record them.

use std::collections::HashMap;
use std::time::Duration;

use relume_protocol::command::AgentCommand;
use relume_protocol::id::{JobId, NodeName};

use crate::controller::context::Context;
use crate::health::Summary;

/// Until then the attempt's own `attempt_started` is most likely on its way.
const ASK_AFTER: Duration = Duration::from_secs(3);
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// When each node is asked next about each job.
#[derive(Default)]
pub struct Adoptions(HashMap<(JobId, NodeName), Duration>);

impl Adoptions {
    /// `summary` is live.
    pub fn weigh(&mut self, context: &mut Context, summary: &Summary) {
        let (cluster, now) = (context.cluster, context.now.monotonic);
        // A Slurm job that nobody wrapped has no runner.
        let wrapped = summary.jobs.iter().map(|part| &part.job).filter(|job| job.id.slurm_job().is_none());
        for job in wrapped.filter(|job| cluster.lacks_attempt(&job.id, job.attempt)) {
            let ask_at = self.0.entry((job.id.clone(), summary.node.clone())).or_insert(now + ASK_AFTER);
            if now >= *ask_at && context.can_order(&summary.node) {
                *ask_at = now + ASK_AGAIN_AFTER;
                context.order_agent(
                    &summary.node,
                    AgentCommand::Adopt { job_id: job.id.clone(), attempt: job.attempt },
                );
            }
        }
    }

    pub fn forget(&mut self, now: Duration) {
        self.0.retain(|_, ask_at| now < *ask_at + ASK_AGAIN_AFTER);
    }
}
