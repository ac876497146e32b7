//! What a collector sends to an agent, and what an agent and a runner say to each other. All of it is JSON.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::event::{Action, ActionKind, Entry, EventKind, JobRef};
pub use crate::expiry::Expiry;
use crate::facts::JobFacts;
use crate::health::Peer;
use crate::id::{ActionId, JobId, NodeName};
use crate::sample::JobSample;

// Type aliases would not let a program import the variants.
#[deprecated(note = "its name is `AgentCommand`")]
pub use AgentCommand as Duty;
#[deprecated(note = "its name is `LocalRequest`")]
pub use LocalRequest as Wish;

/// A message on the commands topic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ToAgent {
    Command(Command),
    Duty { duty: AgentCommand, expires: Expiry },
}

impl ToAgent {
    /// What has an effect is void after its expiry. News for a job's record is not.
    pub fn is_current(&self, agent_run: u64, now: Duration) -> bool {
        let holds = |expiry: Expiry| !expiry.has_passed(agent_run, now);
        match self {
            Self::Duty { expires, .. } => holds(*expires),
            Self::Command(command) => {
                !is_order(&command.entry.event.what) || command.expires.is_some_and(holds)
            }
        }
    }
}

pub fn is_order(what: &EventKind) -> bool {
    matches!(what, EventKind::ActionStarted(_) | EventKind::CancelRequested { .. })
}

/// What the controller wants of an agent. It is repeated until the agent's report shows it done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentCommand {
    Start(Box<Start>),
    /// Start this node's part of a job of several nodes: its runner on the first, and a helper on any other. Or keep the
    /// result of a replicated job.
    Join(Box<Join>),
    /// End a runner whose job has been placed again, or is over.
    Evict {
        job_id: JobId,
        placement: u32,
    },
    Watch(Vec<Peer>),
    /// Have Slurm drain the node for this reason, or with `None` take that back.
    Drain(Option<String>),
    /// Record a `job_adopted` for this attempt, if its runner is here.
    Adopt {
        job_id: JobId,
        attempt: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub about: JobRef,
    pub uid: u32,
    pub placement: u32,
    /// The job has run before, so the store must know it.
    pub has_run: bool,
    /// The migration or restart that this start completes.
    pub action: Option<Action>,
    pub sealed: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub start: Start,
    /// By node rank. A job of one node names none.
    pub nodes: Vec<NodeName>,
    /// The job's, on each node.
    pub slots: u32,
    /// The copy that has finished first. Its files are to be moved into the job's folder, and nothing is to run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub winner: Option<u32>,
}

impl From<Start> for Join {
    fn from(start: Start) -> Self {
        Self { start, nodes: Vec::new(), slots: 0, winner: None }
    }
}

/// A journal entry for the runner of the job that it is about. `action_started` and `cancel_requested` are orders;
/// any other is news for the job's own record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub entry: Entry,
    /// Every order has one.
    pub expires: Option<Expiry>,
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
    Facts(JobFacts),
    /// The pids of the job's tasks on this node that `slurmstepd` started.
    Tasks(Vec<u32>),
    Entry(Entry),
    /// The entries with which the running attempt began. They follow the unconfirmed ones on each new connection.
    Attempt(Vec<Entry>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromAgent {
    Welcome {
        node: NodeName,
        interval: Duration,
    },
    Refused {
        cause: String,
    },
    Confirmed(Confirmed),
    Entry(Entry),
    Evict {
        placement: u32,
    },
    /// Kafka has just taken a report that lists this job's placement, and the node's watchers answer it.
    Heard,
}

/// What a job's owner asks of its runner directly, on the same host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LocalRequest {
    Act { id: ActionId, action: ActionKind, force: bool },
    Cancel,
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
