//! Reads a host's raw counters from /proc.
//!
//! Invariants:
//! - What cannot be read is absent, never zero.
//! - No read here takes a process's memory lock. Those that do run in [`environ`]'s pool.

pub mod cgroup;
mod discovery;
pub(crate) mod environ;
pub mod gaps;
mod node;
mod processes;
pub mod procfs;
#[cfg(test)]
mod tests;
mod threads;

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use relume_protocol::frame::FULL_EVERY;
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::sample::{JobSample, Sample};

use processes::Processes;
pub use processes::Scope;
use procfs::Proc;

/// The jobs on a node, by their runner's pid. A job is its runner's descendants.
pub type Runners = HashMap<u32, JobId>;

pub struct Sampler {
    proc: Proc,
    processes: Processes,
    /// The next sample's header.
    next: Sample,
}

impl Sampler {
    pub fn new(proc: Proc, scope: Scope, node: NodeName, agent_run: u64, interval: Duration) -> Self {
        Self { processes: Processes::new(&proc, scope), proc, next: Sample::empty(node, agent_run, interval) }
    }

    pub fn sample(
        &mut self,
        time: Timestamp,
        monotonic: Duration,
        runners: &Runners,
        jobs: Vec<JobSample>,
    ) -> Sample {
        let thorough = self.next.sequence.is_multiple_of(FULL_EVERY);
        let sample = Sample {
            time,
            monotonic,
            counters: node::read(&mut self.proc),
            processes: self.processes.read(&mut self.proc, runners, self.next.interval, thorough),
            jobs,
            ..self.next.clone()
        };
        self.next.sequence += 1;
        sample
    }
}
