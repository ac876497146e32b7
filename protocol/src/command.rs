//! What a collector sends to an agent, and what an agent and a runner say to each other. All of it is JSON.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::event::Entry;
use crate::id::{JobId, NodeName};
use crate::sample::JobSample;

/// A journal entry for the runner of the job that it is about. An `action_started` entry is an order, and names
/// its action and the attempt that it expects; any other is news for the job's own record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub entry: Entry,
    /// Every order has one.
    pub expires: Option<Expiry>,
}

/// A moment on one agent's monotonic clock, so that no wall clock can revive an order or void it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expiry {
    pub agent_run: u64,
    pub monotonic: Duration,
}

impl Expiry {
    pub fn has_passed(&self, agent_run: u64, monotonic: Duration) -> bool {
        agent_run != self.agent_run || monotonic > self.monotonic
    }
}

/// The longest line on the socket between runner and agent.
pub const MAX_LINE_BYTES: u64 = 256 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromRunner {
    /// Always first.
    Hello {
        job_id: JobId,
    },
    Status(JobSample),
    Entry(Entry),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromAgent {
    Welcome { node: NodeName, interval: Duration },
    Refused { cause: String },
    Confirmed(Confirmed),
    Entry(Entry),
}

/// A writer's entries, up to this one, are on the bus.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Confirmed {
    pub origin: String,
    pub sequence: u64,
}

impl Confirmed {
    pub fn covers(&self, entry: &Entry) -> bool {
        entry.origin == self.origin && entry.sequence <= self.sequence
    }
}
