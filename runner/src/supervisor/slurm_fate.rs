//! What the supervisor is told of its Slurm job.

use std::time::Duration;

/// What has become of a job's allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// With the time left and the whole limit, if there is one.
    Runs(Option<(Duration, Duration)>),
    /// Its end is not known until it is resumed.
    Suspended,
    /// Another job gets its nodes after this long. With no time left Slurm is ending it, and does not bring it back.
    Preempted(Duration),
    /// It is in the queue again, by whoever's doing.
    Requeued,
    TimedOut,
    /// It was cancelled, or may have been.
    Ended,
}

impl Fate {
    /// Whether Slurm is ending the job's processes: with TERM, and with KILL after `KillWait`.
    pub fn is_ending(self) -> bool {
        matches!(self, Self::Preempted(Duration::ZERO) | Self::Requeued | Self::TimedOut | Self::Ended)
    }
}
