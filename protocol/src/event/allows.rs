//! What may be asked of a job, and what its runner understands.

use serde::{Deserialize, Serialize};

/// What the job's owner has declared, and so what a controller may ask of it. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Allows {
    /// False under `--observe`.
    pub actions: bool,
    pub restart: bool,
    /// It has checkpoints to resume from.
    pub resume: bool,
    /// It saves when asked, and carries on.
    pub checkpoint: bool,
    /// It saves when asked, and exits.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stop_to_save: bool,
    /// Its runner understands what people ask for. Read it through [`Allows::has`].
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub by_hand: bool,
    /// It leaves a node by way of Slurm's queue.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub requeue: bool,
    /// Its runner knows the words for a GPU's fault, and for preemption. Read it through [`Allows::has`].
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub gpu_fault: bool,
    /// It leaves the time between its saves to the controller.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub auto_interval: bool,
}

/// A kind of order that a runner understands. Runners outlive upgrades, so a controller asks before it gives one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capability {
    /// Actions and cancels that people ask for.
    Requests,
    Alerts,
    /// Saves and moves for throttling, memory pressure, stragglers, and contention for storage or the network.
    Contention,
    LaggingNodes,
    GpuFaults,
    Preemption,
}

impl Allows {
    /// Capabilities that came in one release share a flag.
    pub fn has(&self, capability: Capability) -> bool {
        use Capability::*;
        match capability {
            Requests | Alerts | Contention | LaggingNodes => self.by_hand,
            GpuFaults | Preemption => self.gpu_fault,
        }
    }
}
