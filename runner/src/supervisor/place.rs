//! Where a job runs, which decides how it can outlive its node or its runner.

use std::time::Duration;

use relume_protocol::event::{Action, Outcome};

pub enum Place {
    /// Under `relume run`, outside Slurm.
    Local,
    Slurm(Batch),
    Site(Placed),
}

/// The Slurm job that the runner is in.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub slurm_job: u32,
    pub nodes: u32,
    pub may_requeue: bool,
    /// These two are as the last `job_requeued` gave them.
    pub futile: u32,
    pub save_time: Option<Duration>,
}

/// One stay of a submitted job on one node.
pub struct Placed {
    pub placement: u32,
    /// The migration or the takeover that has brought the job here.
    pub action: Option<Action>,
    /// How the job has ended, and why, if nothing is to run.
    pub finished: Option<(Outcome, String)>,
}

impl Place {
    pub(super) fn batch(&self) -> Option<&Batch> {
        if let Self::Slurm(batch) = self { Some(batch) } else { None }
    }

    pub(super) fn is_site(&self) -> bool {
        matches!(self, Self::Site(_))
    }
}
