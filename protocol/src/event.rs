//! What happened, as journals, `--events` and `relume events` hold it: one JSON object for each event.
//!
//! Readers ignore fields and events that they do not know, so both may be added and neither renamed.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::id::{ActionId, FindingId, JobId, NodeName};
use crate::text::word_enum;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    #[serde(flatten)]
    pub what: What,
    #[serde(flatten)]
    pub about: Option<JobRef>,
}

/// The attempt that an event is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRef {
    pub job: String,
    pub job_id: JobId,
    pub attempt: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum What {
    AttemptStarted {
        node: NodeName,
        pid: u32,
        checkpoint: Option<String>,
        #[serde(default)]
        allows: Allows,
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
    CheckpointRequested,
    CheckpointCompleted {
        path: String,
        bytes: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        step: Option<u64>,
    },
    CheckpointRejected {
        path: String,
        reason: String,
    },
    CheckpointStored {
        path: String,
        stored: String,
    },
    FindingOpened(Finding),
    FindingClosed(Finding),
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
    JobFinished {
        outcome: Outcome,
        attempts: u32,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        detail: String,
    },
    /// An event of a newer release.
    #[serde(other)]
    Unknown,
}

impl What {
    pub fn finished(action: Action, outcome: Outcome, detail: impl Into<String>) -> Self {
        Self::ActionFinished { action: Action { detail: detail.into(), ..action }, outcome }
    }

    pub fn withheld(action: Action, reason: Reason, detail: impl Into<String>) -> Self {
        Self::ActionWithheld(Action { reason, detail: detail.into(), ..action })
    }
}

/// What the job's owner has declared, and so what a controller may ask of it. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allows {
    /// False under `--observe`.
    pub actions: bool,
    pub restart: bool,
    /// It has checkpoints to resume from.
    pub resume: bool,
    /// It saves when asked, and carries on.
    pub checkpoint: bool,
}

word_enum! {
    FindingKind {
        CpuContention = "cpu_contention",
        MemoryLeak = "memory_leak",
        Hang = "hang",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub id: FindingId,
    pub kind: FindingKind,
    pub node: NodeName,
    /// From 0 to 1.
    pub confidence: f64,
    pub culprit: Option<Culprit>,
    /// A sentence that a person can check.
    pub evidence: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Culprit {
    pub pid: u32,
    pub name: String,
    pub rank: Option<u32>,
}

impl std::fmt::Display for Culprit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.rank {
            Some(rank) => write!(f, "{} (pid {}, rank {rank})", self.name, self.pid),
            None => write!(f, "{} (pid {})", self.name, self.pid),
        }
    }
}

word_enum! {
    ActionKind {
        Checkpoint = "checkpoint",
        Restart = "restart",
    }
}

word_enum! {
    Actor {
        Runner = "runner",
        Controller = "controller",
    }
}

word_enum! {
    Outcome {
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

word_enum! {
    /// Why an action started, or why it was withheld.
    Reason {
        Crash = "crash",
        /// The job passed its declared limit on time without progress, and no controller acted.
        Stall = "stall",
        /// The job stopped after a requested save, as it declared that it would.
        StoppedToSave = "stopped_to_save",
        Hang = "hang",
        MemoryLeak = "memory_leak",
        CpuContention = "cpu_contention",

        ObserveMode = "observe_mode",
        ApprovalRequired = "approval_required",
        NotRestartable = "not_restartable",
        NoCheckpoint = "no_checkpoint",
        NoRequest = "no_request",
        NoHandler = "no_handler",
        EndsBeforeLimit = "ends_before_limit",
        NotWorthIt = "not_worth_it",
        BudgetSpent = "budget_spent",
        /// A learned hang has come back at the same step.
        PausesHere = "pauses_here",
        NotRecorded = "not_recorded",
        StaleAttempt = "stale_attempt",
        Busy = "busy",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Action {
    pub id: ActionId,
    pub action: ActionKind,
    pub node: NodeName,
    pub finding: Option<FindingId>,
    pub actor: Actor,
    pub reason: Reason,
    pub detail: String,
    /// If given, a new checkpoint comes first, and the action fails unless one is whole in this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub save_within_ms: Option<u64>,
}

impl Action {
    pub fn save_within(&self) -> Option<Duration> {
        self.save_within_ms.map(Duration::from_millis)
    }
}

/// An event in a journal. Each writer numbers its own from 1, which lets a reader drop repeats.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub event: Event,
    /// One run of one writer. A runner's begins with its job's id.
    pub origin: String,
    pub sequence: u64,
}

/// Numbers one writer's events.
#[derive(Debug)]
pub struct Origin {
    name: String,
    sequence: u64,
}

impl Origin {
    pub fn new(writer: &str, run: u64) -> Self {
        Self { name: format!("{writer}/{run:016x}"), sequence: 0 }
    }

    /// Times are cut to microseconds, which is what most readers of RFC 3339 can take.
    pub fn stamp(&mut self, mut event: Event) -> Entry {
        event.time = Timestamp::from_microsecond(event.time.as_microsecond()).unwrap_or(event.time);
        self.sequence += 1;
        Entry { event, origin: self.name.clone(), sequence: self.sequence }
    }
}

impl Entry {
    /// Whether the job's own runner wrote it, about that job.
    pub fn is_from_runner(&self) -> bool {
        let writer = self.origin.split('/').next();
        self.event.about.as_ref().is_some_and(|about| writer == Some(about.job_id.as_str()))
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
        assert_eq!((event.what, event.about), (What::Unknown, None));
    }
}
