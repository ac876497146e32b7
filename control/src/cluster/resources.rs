//! What a job takes on each of its nodes, and what a node has.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub gpus: u32,
}

impl Resources {
    /// Submissions and nodes' reports count in slots. A slot is one CPU, and reserves no memory or GPU.
    pub fn of_slots(slots: u32) -> Self {
        Self { cpus: slots, ..Self::default() }
    }

    pub fn fits_in(self, room: Self) -> bool {
        self.cpus <= room.cpus && self.memory_bytes <= room.memory_bytes && self.gpus <= room.gpus
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.saturating_add(other.cpus),
            memory_bytes: self.memory_bytes.saturating_add(other.memory_bytes),
            gpus: self.gpus.saturating_add(other.gpus),
        }
    }
}
