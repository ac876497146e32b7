//! Slurm, through its own commands.
//!
//! Invariants:
//! - A job is requeued only just after Slurm has said that it runs or was preempted: a requeue revives a cancelled job.
//! - A job is named to Slurm as Slurm's own record names it, so that no other task of an array is touched.
//! - Only a step whose `srun` ran on this node is signalled, and only one whose `srun` is gone is ended.
//! - A node's drain is changed only if its reason is relume's.

mod allocation;
pub(crate) mod client;
mod commands;
pub mod drain;
mod error;
mod fate;
pub(crate) mod helpers;
pub mod nodes;
mod script;
pub(crate) mod steps;
pub mod succession;
mod suitability;
mod term_probe;
mod view;
pub(crate) mod working;

pub use allocation::{Allocation, array_task};
pub use commands::Commands;
pub use error::SlurmError;
pub use script::BatchScript;
pub use view::setting;
