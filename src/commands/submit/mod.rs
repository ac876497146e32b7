//! `relume submit`.

pub mod site;
mod slurm;
pub mod work;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use relume_protocol::event::{Priority, Terms, json_line, words};
use relume_protocol::indices::Indices;
use relume_protocol::job_file::JobFile;
use relume_protocol::units::parse_duration;

use super::keys::parse_user;
use super::run::JobFlags;
use crate::daemon::Wrong;
use crate::source::Source;
use work::Work;

/// Queue a job or a sweep of many tasks, and print its id. It gets your environment, and its folder must be on every node
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  relume submit job.toml --config /etc/relume/relume.toml\n  sweep=$(relume submit --each runs.csv -- ./solve --temp {temp} --out {task}.dat)\n  relume submit --after $sweep -- python3 analyse.py"
)]
pub struct Args {
    /// The job file
    #[arg(value_name = "JOB.toml", required_unless_present_any = ["command", "after"])]
    job_file: Option<PathBuf>,
    /// The command, in place of the job file's
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
    /// Start only once these jobs, sweeps or tasks have succeeded. If one fails, this is held until that is submitted again
    #[arg(long, value_name = "ID", num_args = 1.., value_delimiter = ',')]
    after: Vec<String>,
    /// How many slots it takes on each of its nodes. They are counted, and no limit [default: its CPUs, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    slots: Option<u32>,
    /// When it should have ended: in a time such as 12h, or at one such as "2027-01-31 09:00". Nothing is killed for it
    #[arg(long, value_name = "WHEN", value_parser = parse_deadline)]
    deadline: Option<Timestamp>,
    /// low, normal, or with an operator's token high. Low work starts only where it delays no other job
    #[arg(long, value_name = "P", default_value = "normal")]
    priority: Priority,
    /// The longest that you expect it, or each task, to run, which helps the forecast. Only under --slurm is it a limit
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    time: Option<Duration>,
    /// Let it be saved and queued again for a more urgent job, as long as it can still meet its own deadline
    #[arg(long)]
    preemptible: bool,
    /// With an operator's token, run it as this user, by name or uid. It then gets only PATH and LANG
    #[arg(long, value_parser = parse_user)]
    user: Option<u32>,
    /// Hand it to Slurm, and not to a site
    #[arg(long, conflicts_with_all = ["deadline", "priority", "preemptible", "user", "replicas", "json", "Source"])]
    slurm: bool,
    /// A further option for sbatch, as in --sbatch=--partition=gpu. Repeat it for more
    #[arg(long, value_name = "OPTION", requires = "slurm", allow_hyphen_values = true)]
    sbatch: Vec<String>,
    #[command(flatten)]
    source: Source,
    /// Print the job_submitted event
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sweep: SweepFlags,
    #[command(flatten)]
    resources: ResourceFlags,
    #[command(flatten)]
    flags: JobFlags,
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Sweeps", group = clap::ArgGroup::new("tasks").args(["array", "each"]))]
pub struct SweepFlags {
    /// Make a task of each index, as in 1-100, 0-90:10 or 1,5,9. {task} stands for the index
    #[arg(long, value_name = "RANGE", value_parser = parse_array)]
    array: Option<(Indices, Option<u32>)>,
    /// Make a task of each row of this table. {column} stands for the row's value in that column
    #[arg(long, value_name = "FILE.csv")]
    each: Option<PathBuf>,
    /// Run no more tasks at once
    #[arg(long, value_name = "N", requires = "tasks", value_parser = clap::value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    /// Start no further task once so many have failed
    #[arg(long, value_name = "N", requires = "tasks", value_parser = clap::value_parser!(u32).range(1..))]
    max_failures: Option<u32>,
    /// Run also the tasks that have succeeded in an earlier submission of this sweep
    #[arg(long, requires = "tasks")]
    rerun: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Resources on each node, which are also limits")]
struct ResourceFlags {
    /// Its CPUs
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Its memory, as in 8GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Its GPUs, which it gets in CUDA_VISIBLE_DEVICES
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Run so many copies on as many nodes, or with auto a second one while a node is idle. The first to finish wins
    #[arg(long, value_name = "N|auto")]
    replicas: Option<String>,
}

impl ResourceFlags {
    fn apply_to(self, file: &mut JobFile) {
        let written = &mut file.written_needs;
        written.replicas = self.replicas.map(Into::into).or(written.replicas.take());
        let resources = written.resources.get_or_insert_default();
        resources.cpus = self.cpus.or(resources.cpus);
        resources.memory = self.memory.or(resources.memory.take());
        resources.gpus = self.gpus.or(resources.gpus);
    }
}

/// With the most tasks at once, which Slurm writes after a `%`.
fn parse_array(text: &str) -> anyhow::Result<(Indices, Option<u32>)> {
    let (ranges, most) = text.split_once('%').map_or((text, None), |(ranges, most)| (ranges, Some(most)));
    let (indices, most): (Indices, _) =
        (ranges.parse()?, most.map(str::parse::<std::num::NonZeroU32>).transpose()?);
    anyhow::ensure!(!indices.is_empty(), "give a range such as 1-100");
    Ok((indices, most.map(Into::into)))
}

/// A time without an offset is this host's local time.
fn parse_deadline(text: &str) -> anyhow::Result<Timestamp> {
    let (now, text) = (Timestamp::now(), text.trim());
    let local = || TimeZone::system().to_timestamp(text.parse().ok()?).ok();
    match parse_duration(text).ok().map(|left| now + left).or_else(|| text.parse().ok()).or_else(local) {
        Some(deadline) if deadline > now => Ok(deadline),
        Some(deadline) => anyhow::bail!("{deadline} has passed"),
        None => anyhow::bail!("give a duration such as 12h, or a time such as \"2027-01-31 09:00\""),
    }
}

pub fn run(mut args: Args, out: &mut impl Write) -> anyhow::Result<()> {
    // `--after` takes all the words that follow it.
    let is_file = |word: &String| word.ends_with(".toml") || word.contains('/');
    let swallowed = args.after.iter().rposition(is_file).filter(|_| args.job_file.is_none());
    let job_file = swallowed.map(|at| args.after.remove(at).into()).or(args.job_file);
    anyhow::ensure!(
        job_file.is_some() || !args.command.is_empty(),
        Wrong("give a job file, or a command after --".into())
    );
    anyhow::ensure!(
        args.after.iter().all(|id| !id.is_empty()),
        Wrong("an id after --after is empty; has its `relume submit` failed?".into())
    );
    let mut file = JobFile::read(job_file.as_deref())?;
    args.flags.apply_to(&mut file, args.command);
    args.resources.apply_to(&mut file);
    let work = Work::new(file, job_file.as_deref(), &args.sweep, args.slots)?;
    if args.slurm {
        return Ok(writeln!(out, "{}", slurm::submit(&work, &args.after, args.time, &args.sbatch)?)?);
    }
    let needs_request = "--preemptible needs a job that saves when asked; give it a checkpoint.request";
    anyhow::ensure!(!args.preemptible || work.job.request().is_some(), Wrong(needs_request.into()));
    let time_s = args.time.map(|time| time.as_secs_f64().ceil() as u32);
    let terms =
        Terms { priority: args.priority, preemptible: args.preemptible, deadline: args.deadline, time_s };
    let client = args.source.site()?;
    let (id, event) = site::send(&client, &site::request(&work, terms, args.user, args.after))?;
    if args.json {
        return Ok(out.write_all(&json_line(&event))?);
    }
    site::tell(&client, &work, &id);
    Ok(writeln!(out, "{id}")?)
}

fn tasks_in_words(name: &str, tasks: usize, skipped: usize) -> String {
    match tasks - skipped {
        0 => format!("each task of {name} has succeeded before, so none is queued; --rerun runs them again"),
        _ if skipped == 0 => format!("{name} is queued, with {}", words::count(tasks, "task")),
        left => format!("{name} is queued, with {left} of its {tasks} tasks; the rest have succeeded before"),
    }
}
