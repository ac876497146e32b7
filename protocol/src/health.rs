//! What an agent tells the controller of its node, once a second: a report, or word that nothing has changed. Unlike a
//! frame, neither is ever spooled.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::expiry::Expiry;
use crate::id::{JobId, NodeName};
use crate::text::word_enum;

pub const REPORT_EVERY: Duration = Duration::from_secs(1);
/// A report is sent in full this often even if nothing has changed, for collectors that have just started.
pub const FULL_REPORT_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub node: NodeName,
    pub made: Expiry,
    /// Where it answers its watchers.
    pub peer_address: Option<SocketAddr>,
    pub slots: u32,
    pub hosts: Hosts,
    /// Submitted jobs that have a runner here, each with its placement.
    pub placements: Vec<(JobId, u32)>,
    pub peers: Vec<(Peer, Reach)>,
    pub counts: Counts,
    #[serde(default)]
    pub facts: Facts,
    /// `None` from an agent that knows no [`crate::command::AgentCommand::Drain`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm_drain: Option<SlurmDrain>,
}

/// What a node has for submitted jobs beside its slots. An agent that gives none knows no sweeps, replicas or limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    pub memory_bytes: u64,
    /// Those that show no fault.
    pub gpus: u32,
}

/// A report as it is sent. Other programs build a [`NodeReport`] field by field, so that type takes no new ones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FullReport {
    #[serde(flatten)]
    pub report: NodeReport,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offer: Option<Offer>,
}

impl From<NodeReport> for FullReport {
    fn from(report: NodeReport) -> Self {
        Self { report, offer: None }
    }
}

impl FullReport {
    /// As [`NodeReport::abridged`].
    pub fn abridged(&self, earlier: &Self) -> Option<Unchanged> {
        if self.offer == earlier.offer { self.report.abridged(&earlier.report) } else { None }
    }
}

/// It stands for a report that would say the same as an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unchanged {
    pub node: NodeName,
    pub made: Expiry,
    /// When that one was made, on the same clock.
    pub since: Duration,
}

impl NodeReport {
    /// What may be sent in its place, to readers that have the `earlier` one. The spool's size changes with every frame,
    /// so it waits for the next full report.
    pub fn abridged(&self, earlier: &Self) -> Option<Unchanged> {
        let counts = Counts { spool_bytes: self.counts.spool_bytes, ..earlier.counts.clone() };
        let is_same = *self == Self { made: self.made, counts, ..earlier.clone() };
        let since = earlier.made.monotonic;
        (is_same && self.made.monotonic + REPORT_EVERY / 2 < since + FULL_REPORT_EVERY).then(|| Unchanged {
            node: self.node.clone(),
            made: self.made,
            since,
        })
    }
}

/// What has come of the request that Slurm drain a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SlurmDrain {
    NotAsked,
    /// The agent's last run was asked.
    Unsure,
    NoSlurm,
    Ours,
    /// It was closed already, for this reason.
    Others(String),
    Failed(String),
}

pub type Facts = BTreeMap<Fact, String>;

word_enum! {
    /// A setting in which a node should be like its peers.
    Fact {
        Kernel = "kernel",
        Governor = "governor",
        HugePages = "huge_pages",
        Cpus = "cpus",
        /// In bytes.
        Memory = "memory",
        Mtu = "mtu",
    }
}

/// Since the agent started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Counts {
    pub refused: BTreeMap<Refusal, u64>,
    pub spool_bytes: u64,
    pub spool_dropped: u64,
}

/// Whose jobs an agent can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hosts {
    Everyone,
    AllButRoot,
    /// An agent without root cannot become another user.
    Only(u32),
}

impl Hosts {
    pub fn includes(self, uid: u32) -> bool {
        match self {
            Self::Everyone => true,
            Self::AllButRoot => uid != 0,
            Self::Only(own) => uid == own,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub node: NodeName,
    /// `None` if the controller has not heard from it since it started.
    pub address: Option<SocketAddr>,
}

word_enum! {
    /// One watcher's view of one peer.
    Reach {
        /// It has not had time to answer.
        Untried = "untried",
        Answers = "answers",
        /// It used to answer.
        Silent = "silent",
        /// It has never answered, which a firewall would explain too.
        Unreached = "unreached",
    }
}

word_enum! {
    /// Why an agent dropped a command.
    Refusal {
        Forged = "forged",
        Corrupt = "corrupt",
        Replayed = "replayed",
        Expired = "expired",
    }
}
