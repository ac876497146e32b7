//! Events in plain words.

use std::path::Path;

use super::{
    Action, ActionKind, Departure, Event, Finding, FindingKind, Outcome, Reason, ResumeVerdict, What,
};
use crate::text::Plain;
use crate::units::{seconds, size, span};

/// A line of the journal: when, about what, and what happened.
pub fn journal_line(event: &Event) -> String {
    let time = event.time.strftime("%Y-%m-%dT%H:%M:%SZ");
    Plain(format_args!("{time}  {}: {}", subject(event), sentence(event, None))).to_string()
}

/// The name of its job, or else of its node.
pub fn subject(event: &Event) -> &str {
    let job = event.about.as_ref().map(|about| about.job.as_str());
    job.or(event.what.node().map(|node| node.as_str())).unwrap_or("site")
}

/// Paths below `folder` are shown from there.
pub fn sentence(event: &Event, folder: Option<&Path>) -> String {
    let attempt = event.about.as_ref().map_or(0, |about| about.attempt);
    let short = |path: &str| {
        folder
            .and_then(|folder| Path::new(path).strip_prefix(folder).ok())
            .unwrap_or(Path::new(path))
            .display()
            .to_string()
    };
    match &event.what {
        What::AttemptStarted { checkpoint, node, pid, .. } => {
            let from = checkpoint.as_deref().map_or_else(|| "the beginning".into(), short);
            format!("attempt {attempt} starts from {from} (pid {pid} on {node})")
        }
        What::AttemptEnded { exit_code, signal, step } => {
            let how = match signal {
                Some(signal) => format!("was ended by {signal}"),
                None => format!("exited with status {}", exit_code.unwrap_or_default()),
            };
            format!(
                "attempt {attempt} {how}{}",
                step.map_or_else(String::new, |step| format!(" at step {step}"))
            )
        }
        What::ProgressResumed { step } => {
            format!(
                "attempt {attempt} is making progress{}",
                step.map_or_else(String::new, |step| format!(", at step {step}"))
            )
        }
        What::ResumeChecked { verdict, evidence } => match verdict {
            ResumeVerdict::Resumed => format!("attempt {attempt} has resumed: {evidence}"),
            ResumeVerdict::Ignored => format!("attempt {attempt} has ignored its checkpoint: {evidence}"),
            ResumeVerdict::Unknown => format!("whether attempt {attempt} has resumed is unknown: {evidence}"),
        },
        What::AlertReceived(alert) => {
            format!("the alert {} fires, and calls for a {}", alert.name, noun(alert.action))
        }
        What::AlertResolved { .. } => "the alert has stopped firing".into(),
        What::CheckpointRequested => "asked the job for a checkpoint".into(),
        What::CheckpointCompleted { path, bytes, .. } => {
            format!("checkpoint {} is whole ({})", short(path), size(*bytes))
        }
        What::CheckpointRejected { path, reason } if reason.ends_with("another copy serves") => {
            format!("checkpoint {}: {reason}", short(path))
        }
        What::CheckpointRejected { path, reason } => {
            format!("passing over checkpoint {}: {reason}", short(path))
        }
        What::CheckpointStored { path, stored, .. } => {
            format!("copied checkpoint {} to {}", short(path), short(stored))
        }
        What::IntervalChosen(cadence) => format!("choosing when to save: {}", cadence.detail),
        What::EndForecast { expected_end, latest_end } => {
            let until = |end: &jiff::Timestamp| span(seconds(end.duration_since(event.time).as_secs_f64()));
            format!(
                "it should end in {}, and nine times in ten within {}",
                until(expected_end),
                until(latest_end)
            )
        }
        What::DeadlineAtRisk { detail, .. } => format!("it will miss its deadline: {detail}"),
        What::FindingOpened(finding) => opened(finding),
        What::FindingClosed(Finding { kind: FindingKind::NodeLagging, .. }) => {
            "the node no longer counts as lagging".into()
        }
        What::FindingClosed(finding) => format!("the {} is no longer seen", kind(finding.kind)),
        What::ActionStarted(action) => format!("{}: {}", deed(action), action.detail),
        What::ActionFinished { action, outcome: Outcome::Cancelled } => {
            format!("the {} was cancelled: {}", noun(action.action), action.detail)
        }
        What::ActionFinished { action, outcome: Outcome::Unknown } => {
            format!("the {} is done, and its outcome is unknown: {}", noun(action.action), action.detail)
        }
        What::ActionFinished { action, outcome } => {
            format!("the {} {outcome}: {}", noun(action.action), action.detail)
        }
        What::ActionWithheld(action) => {
            format!("withholding a {} ({}): {}", noun(action.action), action.reason, action.detail)
        }
        What::ActionRecalled(action) => format!("calling off the {}: {}", action.action, action.detail),
        What::NodeJoined { .. } => "the node joined".into(),
        What::NodeLost { .. } => "the node is lost".into(),
        What::NodeUndrained { by, .. } => format!("{by} opened the node to jobs again"),
        What::JobSubmitted(submitted) => format!("submitted for user {}", submitted.uid),
        What::JobPlaced { node, .. } => format!("placed on {node}"),
        What::PlacementEnded { node, reason: Departure::NotStarted | Departure::NoStore, detail, .. } => {
            format!("cannot start on {node}: {detail}")
        }
        What::PlacementEnded { node, detail, .. } => format!("no longer on {node}: {detail}"),
        What::JobRequeued { slurm_job, detail, .. } => {
            format!("Slurm job {slurm_job} is queued again: {detail}")
        }
        What::CancelRequested { by } => format!("{by} cancelled the job"),
        What::ActionRequested { action, .. } => format!("{} for a {}", action.detail, noun(action.action)),
        What::ActionApproved { id, by } => format!("{by} approved {id}"),
        What::ActionRejected { id, by } => format!("{by} rejected {id}"),
        What::Paused { by } => format!("{by} paused automatic actions"),
        What::Unpaused { by } => format!("{by} resumed automatic actions"),
        What::BreakerOpened { detail } => format!("the breaker has opened: {detail}"),
        What::IncidentOpened { jobs } => format!("{jobs} jobs have stalled at once, which is one incident"),
        What::IncidentClosed => "the incident is over".into(),
        What::ControllerElected { term, collector } => {
            format!("{collector} is the controller for term {term}")
        }
        What::JobFinished { outcome, attempts, detail } => {
            let verb = if *outcome == Outcome::Cancelled { "was cancelled" } else { outcome.as_str() };
            let (plural, colon) =
                (if *attempts == 1 { "" } else { "s" }, if detail.is_empty() { "" } else { ": " });
            format!("the job {verb} after {attempts} attempt{plural}{colon}{detail}")
        }
        What::Unknown => "an event of a newer release".into(),
    }
}

pub fn kind(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::CpuContention => "CPU contention",
        FindingKind::MemoryLeak => "memory leak",
        FindingKind::Hang => "hang",
        FindingKind::NodeLagging => "lagging node",
        FindingKind::CpuThrottling => "CPU throttling",
        FindingKind::MemoryPressure => "memory pressure",
        FindingKind::IoContention => "I/O contention",
        FindingKind::NetworkContention => "network contention",
        FindingKind::Straggler => "straggler",
        FindingKind::Slowdown => "slowdown",
        FindingKind::GpuFault => "GPU fault",
        FindingKind::ConfigDrift => "configuration drift",
        FindingKind::Unknown => "anomaly of unknown kind",
    }
}

fn opened(finding: &Finding) -> String {
    let culprit =
        finding.culprit.as_ref().map_or_else(String::new, |culprit| format!(", caused by {culprit}"));
    format!("{}{culprit}: {}", kind(finding.kind), finding.evidence)
}

pub fn noun(action: ActionKind) -> &'static str {
    if action == ActionKind::Migrate { "migration" } else { action.as_str() }
}

fn deed(action: &Action) -> String {
    if let Some(node) = &action.exclude {
        return format!("saving the job, then requeueing it without {node}");
    }
    match (action.action, action.save_within_ms, &action.to) {
        (ActionKind::Checkpoint, ..) => "saving the job".into(),
        (ActionKind::Drain, ..) => "draining the node".into(),
        (_, saves, _) if matches!(action.reason, Reason::TimeLimit | Reason::Preempted) => {
            if saves.is_some() { "saving the job, then requeueing it" } else { "requeueing the job" }.into()
        }
        _ if action.reason == Reason::GivingWay => "saving the job, then queueing it again".into(),
        (_, Some(_), Some(to)) => format!("saving the job, then moving it to {to}"),
        (_, Some(_), None) => "saving the job, then restarting it".into(),
        (_, None, Some(to)) => format!("restarting the job on {to}"),
        (_, None, None) => "restarting the job".into(),
    }
}

/// What would let an action through that was withheld for this reason.
pub fn remedy(reason: Reason) -> Option<&'static str> {
    Some(match reason {
        Reason::ObserveMode => "Set the site's mode to approve or auto, or run the job without --observe.",
        Reason::ApprovalRequired => "Answer with `relume approve` or `relume reject`, while its cause holds.",
        Reason::NotRestartable => "Give the job file a [checkpoint] table, or max_restarts.",
        Reason::NoCheckpoint => "Give the job file a [checkpoint] table.",
        Reason::NoRequest => "Give the job file a checkpoint.request.",
        Reason::NoHandler => "Have the job handle the signal in checkpoint.request.",
        Reason::BudgetSpent => "Read the job's output: its restarts have made no progress.",
        Reason::PausesHere => "Give the job file a progress.stall_after.",
        Reason::NotRecorded => "Make room on the disk that holds the journal.",
        Reason::Paused | Reason::BreakerOpen => "`relume unpause` resumes automatic actions.",
        Reason::Cooldown => "Wait for guards.cooldown, or move the job with `relume migrate`.",
        Reason::DrainLimit => "Undrain a node, or drain this one with `relume drain`.",
        Reason::Incident => {
            "Check shared storage and the network; `relume unpause` then lets the restarts go."
        }
        Reason::NoFreeNode => "Free a slot, or undrain a node.",
        Reason::NotSubmitted => {
            "Start the job with `relume submit`, or under Slurm with [slurm] requeue = true."
        }
        Reason::NoStore => "Check the store with `relume doctor`.",
        Reason::NodeSilent => "If the node is down, `relume migrate --force` moves the job without it.",
        _ => return None,
    })
}
