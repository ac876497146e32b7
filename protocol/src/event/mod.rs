//! What happened, as journals, `--events` and `relume events` hold it: one JSON object for each event.
//!
//! Readers ignore fields and events that they do not know, so both may be added and neither renamed.

mod action;
mod adoption;
mod allows;
mod demands;
mod entry;
mod failure;
mod finding;
mod gang;
mod phase_use;
mod plan;
mod silence;
mod terms;
mod usage;
pub mod words;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::id::{ActionId, AlertId, FindingId, JobId, NodeName, TokenId};
use crate::sample::JobSample;
use crate::text::word_enum;
pub use action::{Action, ActionKind, Actor, Outcome, Reason, Refusal, Trigger};
pub use adoption::Adoption;
pub use allows::{Allows, Capability};
pub use demands::{Demands, Dependency, Needs, Replicas, Strain, Sweep};
pub use entry::{Entry, Origin};
pub use failure::{Failure, FailureCause, FailureDetails};
pub use finding::{Culprit, Finding, FindingKind, Loss, Wait};
pub use gang::Gang;
pub use phase_use::PhaseUse;
pub use plan::{Destination, Plan};
pub use silence::Silence;
pub use terms::{Cadence, Priority, Terms};
pub use usage::AttemptUsage;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Event {
    pub time: Timestamp,
    #[serde(flatten)]
    pub what: EventKind,
    #[serde(flatten)]
    #[schema(value_type = About)]
    pub about: Option<JobRef>,
}

/// An event about a job has all three.
#[derive(utoipa::ToSchema)]
#[expect(dead_code, reason = "it describes a flattened `Option<JobRef>`, whose fields utoipa would require")]
struct About {
    job: Option<String>,
    job_id: Option<JobId>,
    attempt: Option<u32>,
}

/// The attempt that an event is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRef {
    pub job: String,
    pub job_id: JobId,
    pub attempt: u32,
}

impl From<&JobSample> for JobRef {
    fn from(job: &JobSample) -> Self {
        Self { job: job.name.clone(), job_id: job.id.clone(), attempt: job.attempt }
    }
}

// A type alias would not let a program import the variants.
#[deprecated(note = "its name is `EventKind`")]
pub use EventKind as What;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
#[schema(as = What)]
pub enum EventKind {
    AttemptStarted {
        node: NodeName,
        pid: u32,
        checkpoint: Option<String>,
        #[serde(default)]
        allows: Allows,
        /// The Slurm job that it runs in.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        slurm_job: Option<u32>,
        /// How many that has.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        slurm_nodes: Option<u32>,
        /// Those that it works on, by node rank. An earlier release's runner gives none.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        nodes: Vec<NodeName>,
    },
    AttemptEnded {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        exit_code: Option<i32>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        signal: Option<String>,
        /// The last step that it reported.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        step: Option<u64>,
    },
    /// An attempt after the first has shown its first progress.
    ProgressResumed {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        step: Option<u64>,
    },
    /// Whether an attempt that was given a checkpoint went on from it. It comes once for each such attempt.
    ResumeChecked {
        verdict: ResumeVerdict,
        evidence: String,
    },
    CheckpointRequested,
    CheckpointCompleted {
        path: String,
        bytes: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        step: Option<u64>,
    },
    /// A save was asked for and did not come, or the job has left one of its own unfinished.
    CheckpointFailed {
        reason: String,
    },
    /// What was taken for a slowdown used the node in a way of its own, and has passed by itself.
    PhaseLearned(PhaseUse),
    /// The job is about to be restarted for a hang.
    WaitsRecorded {
        waits: Vec<Wait>,
    },
    CheckpointRejected {
        path: String,
        reason: String,
    },
    CheckpointStored {
        path: String,
        stored: String,
        /// Further verified copies.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        replicas: Vec<String>,
        /// How long the copy to the store took.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        copy_ms: Option<u64>,
    },
    /// For a job with `interval = "auto"`, until the next or the end of the attempt.
    IntervalChosen(Cadence),
    /// When the job should end, for its own record. It is said again when it has moved.
    EndForecast {
        expected_end: Timestamp,
        /// Nine jobs in ten end by then.
        latest_end: Timestamp,
    },
    DeadlineAtRisk {
        deadline: Timestamp,
        detail: String,
    },
    FindingOpened(Finding),
    FindingClosed(Finding),
    AlertReceived(Alert),
    /// It has stopped firing before all that it called for was done.
    AlertResolved {
        id: AlertId,
    },
    ActionStarted(Action),
    ActionFinished {
        #[serde(flatten)]
        action: Action,
        outcome: Outcome,
    },
    ActionWithheld(Action),
    /// The controller asks that an action be dropped, if it is still waiting for its save.
    ActionRecalled(Action),
    NodeJoined {
        node: NodeName,
    },
    NodeLost {
        node: NodeName,
    },
    NodeUndrained {
        node: NodeName,
        by: String,
    },
    /// It comes just before the `job_submitted` of a job that needs several nodes.
    NodesRequested(Gang),
    JobSubmitted(Submitted),
    /// The controller gives a submitted job to a node. Placements count from 1, and each ends the one before.
    JobPlaced {
        node: NodeName,
        placement: u32,
    },
    /// A placement's nodes, by node rank. It comes just before the `job_placed` of a job that needs several, and again
    /// when one is replaced while the others run on.
    MembersChosen {
        placement: u32,
        nodes: Vec<NodeName>,
    },
    /// A job with `on_lagging = "continue"` has been told that this node's ranks lag.
    MemberLagging {
        node: NodeName,
        ranks: Vec<u32>,
        detail: String,
    },
    /// It has been told that these ranks no longer lag.
    MemberBack {
        node: NodeName,
        ranks: Vec<u32>,
    },
    PlacementEnded {
        node: NodeName,
        placement: u32,
        reason: Departure,
        detail: String,
    },
    /// The job's allocation ends, and Slurm has it in its queue again.
    JobRequeued {
        slurm_job: u32,
        detail: String,
        /// Allocations in a row that have left the job no further.
        #[serde(default)]
        futile: u32,
        /// The measured wait for a checkpoint.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        save_ms: Option<u64>,
    },
    CancelRequested {
        by: String,
    },
    /// A person asks for an action, which the controller starts or withholds under the same id.
    ActionRequested {
        #[serde(flatten)]
        action: Action,
        /// No save comes first.
        #[serde(default)]
        force: bool,
    },
    ActionApproved {
        id: ActionId,
        by: String,
    },
    ActionRejected {
        id: ActionId,
        by: String,
    },
    Paused {
        by: String,
    },
    Silenced(Silence),
    /// A person has said whether a finding was right.
    FindingLabelled {
        id: FindingId,
        is_true: bool,
        by: String,
    },
    /// It also resets the breaker.
    Unpaused {
        by: String,
    },
    BreakerOpened {
        detail: String,
    },
    IncidentOpened {
        jobs: usize,
    },
    IncidentClosed,
    ControllerElected {
        term: u64,
        collector: String,
    },
    JobFinished {
        outcome: Outcome,
        attempts: u32,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        detail: String,
    },
    /// The Slurm partition that the job runs in. It follows the first `attempt_started` of each allocation.
    PartitionNoted {
        partition: String,
    },
    /// The node is no longer one of the site's.
    NodeForgotten {
        node: NodeName,
        by: String,
    },
    TokenRevoked {
        token: TokenId,
        by: String,
    },
    JobAdopted(Adoption),
    /// It comes just before the `job_submitted` of a job that asks for more than slots.
    DemandsNoted(Demands),
    /// The job strains other devices than its earlier runs did. The rates are its means so far.
    StrainMeasured {
        #[serde(flatten)]
        strain: Strain,
        disk_bytes_per_second: u64,
        network_bytes_per_second: u64,
    },
    /// It follows an `attempt_ended`, but for that of a task which has succeeded within a second.
    UsageMeasured(AttemptUsage),
    /// It follows the `attempt_ended` of an attempt that has crashed or hung.
    FailureNoted(Failure),
    /// An event of a newer release.
    #[serde(other)]
    Unknown,
}

impl EventKind {
    pub fn action(&self) -> Option<&Action> {
        match self {
            Self::ActionStarted(action)
            | Self::ActionWithheld(action)
            | Self::ActionRecalled(action)
            | Self::ActionFinished { action, .. }
            | Self::ActionRequested { action, .. } => Some(action),
            _ => None,
        }
    }

    /// That of the finding, the alert or the action that it tells of.
    pub fn id(&self) -> Option<&str> {
        match self {
            Self::FindingOpened(finding) | Self::FindingClosed(finding) => Some(finding.id.as_str()),
            Self::FindingLabelled { id, .. } => Some(id.as_str()),
            Self::AlertReceived(Alert { id, .. }) | Self::AlertResolved { id } => Some(id.as_str()),
            Self::ActionApproved { id, .. } | Self::ActionRejected { id, .. } => Some(id.as_str()),
            _ => self.action().map(|action| action.id.as_str()),
        }
    }

    /// The id of what set it off, which names its incident.
    pub fn cause(&self) -> Option<&str> {
        self.action().map(Action::cause).or_else(|| self.id())
    }

    pub fn node(&self) -> Option<&NodeName> {
        match self {
            Self::FindingOpened(Finding { node, .. })
            | Self::FindingClosed(Finding { node, .. })
            | Self::AlertReceived(Alert { node, .. })
            | Self::JobAdopted(Adoption { node, .. })
            | Self::AttemptStarted { node, .. }
            | Self::JobPlaced { node, .. }
            | Self::PlacementEnded { node, .. }
            | Self::MemberLagging { node, .. }
            | Self::MemberBack { node, .. }
            | Self::NodeJoined { node }
            | Self::NodeLost { node }
            | Self::NodeForgotten { node, .. }
            | Self::NodeUndrained { node, .. } => Some(node),
            _ => self.action().map(|action| &action.node),
        }
    }

    /// The submission that it holds, which has the job's encrypted file and environment.
    pub fn submitted_mut(&mut self) -> Option<&mut Submitted> {
        match self {
            Self::JobSubmitted(submitted) => Some(submitted),
            Self::JobAdopted(adoption) => adoption.submitted.as_mut(),
            _ => None,
        }
    }

    /// Whether it comes again and again in the life of a healthy job.
    pub fn is_routine(&self) -> bool {
        matches!(
            self,
            Self::CheckpointRequested
                | Self::CheckpointCompleted { .. }
                | Self::CheckpointStored { .. }
                | Self::IntervalChosen(_)
                | Self::EndForecast { .. }
        )
    }

    pub fn finished(action: Action, outcome: Outcome, detail: impl Into<String>) -> Self {
        Self::ActionFinished { action: Action { detail: detail.into(), ..action }, outcome }
    }

    pub fn withheld(action: Action, reason: Reason, detail: impl Into<String>) -> Self {
        Self::ActionWithheld(Action { reason, detail: detail.into(), ..action })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Submitted {
    pub uid: u32,
    pub slots: u32,
    pub allows: Allows,
    /// A hash of the job's owner, folder and name. Two such jobs at once would write the same files.
    pub home: String,
    /// The [`crate::submission::Submission`], encrypted under the cluster key. The API leaves it out.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub sealed: String,
    #[serde(flatten)]
    pub terms: Terms,
}

/// An alert that the site's settings map to an action: on the event's job, or else on the node and its jobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Alert {
    pub id: AlertId,
    /// Its `alertname`.
    pub name: String,
    pub action: ActionKind,
    pub node: NodeName,
}

word_enum! {
    /// Why a job that has not finished left a node.
    Departure {
        /// Its newest checkpoint is in the store, and it has been stopped.
        HandedOver = "handed_over",
        /// A later placement has claimed it.
        Fenced = "fenced",
        NotStarted = "not_started",
        /// Not started either, through no fault of the job's.
        NoStore = "no_store",
        /// Its agent knows that its runner and its processes are gone, or its runner or a helper never came up.
        RunnerLost = "runner_lost",
    }
}

word_enum! {
    ResumeVerdict {
        Resumed = "resumed",
        /// The checkpoint was not opened, and the steps began again.
        Ignored = "ignored",
        Unknown = "unknown",
    }
}

/// One line of JSON, with its newline.
pub fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("our types have string keys and plain values");
    line.push(b'\n');
    line
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn events_have_their_documented_shape() {
        let line = json!({
            "time": "2026-01-02T03:04:05.5Z", "event": "action_finished", "job": "melt", "job_id": "u1-2",
            "attempt": 2, "id": "a-1", "action": "restart", "node": "n1", "finding": null, "actor": "runner",
            "reason": "crash", "detail": "", "outcome": "succeeded",
        });
        let event: Event = serde_json::from_value(line.clone()).unwrap();
        assert_eq!(event.about.as_ref().unwrap().attempt, 2);
        assert_eq!(serde_json::to_value(event).unwrap(), line);
    }

    #[test]
    fn unknown_events_and_fields_are_tolerated() {
        let line = json!({"time": "2026-01-02T03:04:05Z", "event": "comet_seen", "tail": 3});
        let event: Event = serde_json::from_value(line).unwrap();
        assert_eq!((event.what, event.about), (EventKind::Unknown, None));
    }
}
