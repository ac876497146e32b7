//! LAMMPS. From a script that was written without a restart in mind, relume derives one that resumes.
//!
//! [`script`] reads the commands, and [`plan`] decides which of them an attempt that resumes must give again, or
//! refuses. [`derive`] writes each attempt's script, [`notes`] places a checkpoint in it, and [`continuation`] makes
//! the output files go on from there.

mod coefficients;
mod command;
mod continuation;
mod derive;
mod derived_job;
mod formula;
mod frames;
mod notes;
mod outputs;
mod plan;
mod run;
mod schedule;
mod script;
mod self_resuming;
mod state;
mod styles;
mod syntax;
#[cfg(test)]
mod tests;
mod unchanged_job;
mod variables;

use std::fmt::Display;
use std::io::Read;
use std::os::unix::fs::{FileExt, FileTypeExt};

use relume_protocol::job_file::Format;

use super::adapter::{Adapted, Application, Invocation, Refusal};
use super::command_line::environment_after;
use command::CommandLine;
use derived_job::DerivedJob;
use plan::Plan;
use self_resuming::SelfResuming;
use unchanged_job::UnchangedJob;
use variables::Variables;

pub(super) const APPLICATION: Application = Application { format: Format::Lammps, recognise, adapt };

/// The name of an attempt's script in the workspace.
const SCRIPT: &str = "in.lammps";

fn refusal(problem: impl Display, edit: &str) -> Refusal {
    Refusal(format!(
        "{problem}. {edit}. Or make the script read its checkpoint from ${{from}}, or leave out the format so that \
         relume only watches the job"
    ))
}

/// The glob for the restart files that LAMMPS writes under a name.
fn glob_of(name: &str) -> String {
    let pieces: Vec<_> = name.replace('%', "base").split('*').map(glob::Pattern::escape).collect();
    pieces.join("[0-9]*")
}

fn recognise(invocation: &Invocation) -> bool {
    let command = &invocation.written.command;
    CommandLine::parse(command).is_some() || command::is_wrapped(command, invocation.folder)
}

struct Input {
    /// What messages call it.
    name: String,
    text: String,
    /// It came through a pipe, so the job cannot read it there.
    is_consumed: bool,
}

/// `None` if standard input is neither a file nor a pipe.
fn standard_input() -> std::io::Result<Option<Input>> {
    let mut file = std::fs::File::from(rustix::stdio::stdin().try_clone_to_owned()?);
    let metadata = file.metadata()?;
    let mut bytes = Vec::new();
    if metadata.is_file() {
        // This leaves the offset, which the job shares, where it is.
        bytes.resize(metadata.len() as usize, 0);
        file.read_exact_at(&mut bytes, 0)?;
    } else if metadata.file_type().is_fifo() {
        file.read_to_end(&mut bytes)?;
    }
    let text = String::from_utf8_lossy(&bytes).into_owned();
    Ok((!text.is_empty()).then(|| Input {
        name: "standard input".into(),
        text,
        is_consumed: !metadata.is_file(),
    }))
}

fn adapt(invocation: &Invocation) -> Result<Adapted, Refusal> {
    let (written, folder) = (invocation.written, invocation.folder);
    if written.resume.is_some() || written.resume_args.is_some() {
        return Ok(None);
    }
    // Where the format is named, a script that relume cannot see is taken to read `${from}`.
    let unseen = |problem: &str, edit: &str| match invocation.is_auto {
        true => Err(Refusal(format!(
            "{problem}. {edit}, or name the format \"lammps\" if the script reads its checkpoint from ${{from}}"
        ))),
        false => Ok(None),
    };
    let Some(line) = CommandLine::parse(&written.command) else {
        let edit = "Put `relume run --format auto --` before the LAMMPS command itself";
        return unseen("the command starts LAMMPS from a script, where relume cannot change its input", edit);
    };
    let input = match &line.input {
        Some(name) => script::read_text(&folder.join(name))
            .map(|text| Some(Input { name: name.clone(), text, is_consumed: false })),
        None => standard_input(),
    };
    let input = match input {
        Ok(Some(input)) => input,
        Ok(None) => return unseen("LAMMPS is given no script", "Add -in FILE"),
        Err(cause) => {
            let name = line.input.as_deref().unwrap_or("standard input");
            return unseen(&format!("cannot read {name:?}: {cause}"), "Check the name after -in");
        }
    };

    let environment = environment_after(&line.words[..line.program_at], invocation.environment);
    let variables = Variables::new(&line.variables, &environment);
    let mut identity = written.command.clone();
    identity.extend(line.input.is_none().then(|| input.text.clone()));
    let identity = identity.join("\0");
    match self_resuming::find(&input.text, folder, variables.clone()) {
        Some(SelfResuming::FromVariable) if !input.is_consumed => Ok(None),
        Some(how) => Ok(Some(Box::new(UnchangedJob {
            how,
            identity,
            script: input.is_consumed.then_some(input.text),
        }))),
        None => {
            line.check()?;
            let plan = Plan::new(script::commands(&input.name, &input.text, folder, variables)?)?;
            let has_path = written.checkpoint.as_ref().is_some_and(|table| table.path.is_some());
            if has_path && plan.runs.iter().all(|run| run.restart_files.is_empty()) {
                let problem =
                    format!("{} has no `restart` command that would write to checkpoint.path", input.name);
                return Err(refusal(problem, "Leave that path out, so that relume saves the job itself"));
            }
            Ok(Some(Box::new(DerivedJob { plan, line, name: input.name, identity })))
        }
    }
}
