//! What a job takes on each of its nodes, and what a node has.

use relume_analytics::queue::Size;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub gpus: u32,
}

impl Resources {
    /// A slot is one CPU, and reserves no memory or GPU.
    pub fn of_slots(slots: u32) -> Self {
        Self { cpus: slots, ..Self::default() }
    }

    /// What is not asked for may be overdrawn, as when a card has failed beneath a job.
    pub fn fits_beside(self, used: Self, total: Self) -> bool {
        let free = total.minus(used);
        self.cpus <= free.cpus && self.memory_bytes <= free.memory_bytes && self.gpus <= free.gpus
    }

    pub fn fits_in(self, room: Self) -> bool {
        self.fits_beside(Self::default(), room)
    }

    /// How often it fits.
    pub fn times_in(self, room: Self) -> usize {
        let pairs = self.amounts().into_iter().zip(room.amounts());
        pairs.filter_map(|(needed, free)| free.checked_div(needed)).min().unwrap_or(1) as usize
    }

    pub fn amounts(self) -> [u64; 3] {
        [self.cpus.into(), self.memory_bytes, self.gpus.into()]
    }

    pub fn minus(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.saturating_sub(other.cpus),
            memory_bytes: self.memory_bytes.saturating_sub(other.memory_bytes),
            gpus: self.gpus.saturating_sub(other.gpus),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.saturating_add(other.cpus),
            memory_bytes: self.memory_bytes.saturating_add(other.memory_bytes),
            gpus: self.gpus.saturating_add(other.gpus),
        }
    }
}

impl From<Resources> for Size {
    fn from(resources: Resources) -> Self {
        Self(resources.amounts().map(|amount| amount.try_into().unwrap_or(i64::MAX)))
    }
}
