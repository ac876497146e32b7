//! Why Slurm did not do, or could not say, what was asked.

use std::io;
use std::path::PathBuf;

use relume_protocol::id::NodeName;

#[derive(Debug, thiserror::Error)]
pub enum SlurmError {
    #[error("{program}: {cause}")]
    NotStarted { program: String, cause: io::Error },
    #[error("{program} is not on the PATH")]
    NotInstalled { program: String },
    #[error("{program}: {said}")]
    Failed { program: String, said: String },
    #[error("scontrol shows no state for job {0}")]
    NoState(u32),
    #[error("Slurm has not given the job a node named {0}")]
    NotAllocated(String),
    #[error("Slurm may not requeue it; submit it with --requeue, or give `relume run` that flag")]
    NoRequeue,
    #[error("the job was submitted for {0} by name")]
    RequiredNode(String),
    #[error(
        "without {node}, the partition {partition} has too few nodes for the job, with its features and GPUs"
    )]
    TooFewNodes { node: String, partition: String },
    #[error("the other nodes of the partition {0} are full")]
    PartitionFull(String),
    #[error("{0}")]
    NoHelpers(&'static str),
    #[error("Slurm has no node {0}; give the agent Slurm's name with --node")]
    UnknownNode(NodeName),
    #[error("cannot write {path:?}: {cause}")]
    DrainMark { path: PathBuf, cause: io::Error },
}
