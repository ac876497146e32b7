use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use relume_collector::{Progress, Wanted};
use relume_protocol::event::words;

use crate::narrate;
use crate::progress_of::{self, Follower};
use crate::source::Source;

/// Print a job's output, or that of each of a sweep's tasks. Its folder must be on this host too
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relume logs melt -f\n  relume logs u1000-5c1e0b7d92f4_17")]
pub struct Args {
    /// Its id or its name. A task's id is its sweep's, an underscore, and its index
    #[arg(value_name = "ID")]
    job: String,
    /// Go on until the job has finished
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    source: Source,
}

/// The files `INDEX.out` in a folder, in order.
fn of_parts(folder: &Path) -> Vec<(Option<u32>, PathBuf)> {
    let index = |path: PathBuf| Some((Some(path.file_stem()?.to_str()?.parse().ok()?), path));
    let mut files: Vec<_> = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter_map(index)
        .collect();
    files.sort();
    files
}

/// Each with the index of its task. A replicated job has that of its first copy that runs, until it has its own.
fn files(progress: &Progress, output: &Path) -> Vec<(Option<u32>, PathBuf)> {
    let parts = progress.output_of_parts.as_deref().map(of_parts).unwrap_or_default();
    let copy =
        progress.parts.first().filter(|_| progress.job.sweep.is_none()).and_then(|copy| copy.job_id.whole());
    match copy {
        _ if output.exists() => vec![(None, output.to_owned())],
        Some((_, copy)) => parts
            .into_iter()
            .filter(|(index, _)| *index == Some(copy))
            .map(|(_, path)| (None, path))
            .collect(),
        None => parts,
    }
}

#[derive(Default)]
struct Printer {
    /// By inode, since a copy's output is renamed when it becomes its job's.
    printed: HashMap<u64, u64>,
    last_task: Option<u32>,
}

impl Printer {
    fn print(&mut self, task: Option<u32>, path: &Path, out: &mut impl Write) -> anyhow::Result<()> {
        let mut file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened.with_context(|| format!("cannot read {path:?}"))?,
        };
        let metadata = file.metadata()?;
        let printed = self.printed.entry(metadata.ino()).or_default();
        if metadata.len() <= *printed {
            return Ok(());
        }
        if let Some(task) = task
            && self.last_task != Some(task)
        {
            writeln!(
                out,
                "{}==> task {task} <==",
                if self.last_task.replace(task).is_some() { "\n" } else { "" }
            )?;
        }
        file.seek(SeekFrom::Start(*printed))?;
        *printed += io::copy(&mut file, out)?;
        Ok(out.flush()?)
    }
}

pub fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let reach = args.source.reach()?;
    let mut progress = progress_of::find(&reach, &args.job, Wanted { parts: true, output: true })?;
    let id = progress.job.job_id.clone();
    let unknown = format!(
        "relume knows no output file of {id}; it keeps one for a submitted job, and for `relume run --detach`"
    );
    let (output, of_parts) = (progress.output.clone().context(unknown)?, progress.output_of_parts.clone());
    if let Some(tasks) = progress.tasks.as_ref().filter(|tasks| !tasks.skipped.is_empty()) {
        narrate::say(format_args!(
            "the output of task {} is under the id of the earlier submission that ran it",
            words::indices(&tasks.skipped)
        ));
    }
    let (mut printer, mut follower) = (Printer::default(), Follower::new(&reach));
    loop {
        files(&progress, &output).iter().try_for_each(|(task, path)| printer.print(*task, path, out))?;
        if !args.follow || progress.job.finished || progress.job.state == "held" {
            break;
        }
        progress = Progress {
            output_of_parts: of_parts.clone(),
            ..follower.next(&progress, Wanted { parts: true, output: false })?
        };
    }
    match &progress.job.node {
        _ if !printer.printed.is_empty() => {}
        Some(node) if progress.job.state != "starting" => {
            anyhow::bail!("{output:?} is not on this host; look on {node}")
        }
        None if id.whole().is_some() && progress.job.state == "succeeded" && !output.exists() => {
            narrate::say(format_args!(
                "{output:?} is not there; a task that an earlier submission ran has its output under that one's id"
            ))
        }
        _ => narrate::say(format_args!("{id} has no output; its state is {}", progress.job.state)),
    }
    Ok(())
}
