//! What a job's user sees of its runner, in a terminal or in a submitted job's output file.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use relume_protocol::event::{Event, EventKind, FindingKind, Outcome, json_line, words};

use crate::narrate;

pub struct EventPrinter {
    events: Option<File>,
    is_failing: bool,
}

impl EventPrinter {
    pub fn new(events: Option<File>) -> Self {
        Self { events, is_failing: false }
    }

    /// Paths are shown from the job's `folder`.
    pub fn see(&mut self, event: &Event, folder: &Path) {
        let written = self.events.as_mut().map_or(Ok(()), |file| file.write_all(&json_line(event)));
        if let Err(error) = &written
            && !self.is_failing
        {
            narrate::say(format_args!(
                "cannot write to the --events file: {error}; `relume events` has them all"
            ));
        }
        self.is_failing = written.is_err();
        if !is_routine(&event.what) && !is_plain_course_of_task(event) {
            narrate::say(words::sentence(event, Some(folder)));
        }
    }
}

/// What is not worth a line among the job's own output, or follows from the line beside it.
fn is_routine(what: &EventKind) -> bool {
    match what {
        EventKind::ProgressResumed { .. }
        | EventKind::PartitionNoted { .. }
        | EventKind::UsageMeasured(_) => true,
        // Its last lines stand just above.
        EventKind::FailureNoted(_) => true,
        // The check of the resume has said it.
        EventKind::ActionFinished { action, outcome } => {
            matches!(outcome, Outcome::Succeeded | Outcome::Unknown) && action.is_restart_in_place()
        }
        // Most close because their attempt has been ended.
        EventKind::FindingClosed(finding) => {
            matches!(finding.kind, FindingKind::Hang | FindingKind::MemoryLeak)
        }
        EventKind::AttemptEnded { exit_code, .. } => *exit_code == Some(0),
        other => other.is_routine(),
    }
}

/// A task that prints nothing and succeeds leaves an empty file, which takes no room.
fn is_plain_course_of_task(Event { what, about, .. }: &Event) -> bool {
    let is_plain = matches!(
        what,
        EventKind::AttemptStarted { checkpoint: None, .. }
            | EventKind::JobFinished { outcome: Outcome::Succeeded, .. }
    );
    is_plain && about.as_ref().is_some_and(|about| about.attempt == 1 && about.job_id.whole().is_some())
}
