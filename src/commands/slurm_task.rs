//! One task of `relume submit --slurm`, in its Slurm job.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use relume_protocol::event::{Event, EventKind, Outcome};
use relume_protocol::job_file::{JobFile, Row, Task};
use relume_runner::applications::AdaptedJob;

use super::run;
use crate::in_slurm::Record;
use crate::narrate;

#[derive(clap::Args)]
pub struct Args {
    /// The folder of the submission's record
    record: PathBuf,
    task: u32,
}

pub fn run(Args { record, task }: Args) -> anyhow::Result<ExitCode> {
    let record = Record::read(&record)?;
    let mut file = JobFile::from_text(&record.path, &record.text)?;
    if let Some(sweep) = &record.sweep {
        if let Some(most) = sweep.max_failures {
            let marks = record.marks();
            let count = |word: &str| marks.get(word).cloned().unwrap_or_default();
            anyhow::ensure!(
                count("failed").len() < most as usize || count("started").contains(task),
                "this task is not run, since --max-failures is reached"
            );
        }
        let values = record.rows.get((task as usize).wrapping_sub(1)).map_or(&[][..], Vec::as_slice);
        let row = Row { task: Task(task), columns: &record.columns, values };
        file.assign_row(&record.name, row);
        for (name, value) in row.variables() {
            // SAFETY: this process has started no thread yet.
            unsafe { std::env::set_var(name, value) };
        }
    }
    record.mark(task, "started")?;
    file.written.slurm.requeue |= file.written.checkpoint.is_some();
    let (state, success) = (
        record.home().join("tasks").join(record.key(task)),
        record.home().join("succeeded").join(record.key(task)),
    );
    let note = |outcome: Outcome| {
        std::fs::create_dir_all(record.home().join("succeeded"))?;
        if outcome == Outcome::Succeeded {
            std::fs::write(&success, "")?
        } else {
            _ = std::fs::remove_file(&success)
        }
        record.mark(task, outcome.as_str())
    };
    let on_event = |event: &Event| {
        if let EventKind::JobFinished { outcome, .. } = event.what
            && let Err(error) = note(outcome)
        {
            narrate::say(format_args!("cannot note the task's end in {:?}: {error}", record.folder));
        }
    };
    let protect = || {
        let adapted = AdaptedJob::new(file, None)?.in_workspace(state.join(relume_runner::WORKSPACE))?;
        run::protect(run::Options::parse_from(["run"]), adapted, state.clone(), on_event)
    };
    protect().inspect_err(|_| _ = note(Outcome::Failed))
}
