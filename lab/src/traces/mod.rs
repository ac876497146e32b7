//! The controller's own policies, and their rivals, on recorded failures and job logs. Times are in seconds.
//!
//! Invariant: a policy is told of each event when it happens, and of none before. Only rivals that are named for it use
//! hindsight.

pub mod checkpoints;
pub mod deadlines;
mod pool;
pub mod power;
pub mod replication;
mod rules;
#[cfg(test)]
mod tests;
pub mod workflows;
mod workload;

pub use workload::Workload;
