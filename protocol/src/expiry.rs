//! When an order or a report stops being current.

use std::time::Duration;

use serde::{Deserialize, Serialize};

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
