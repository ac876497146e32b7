use std::io::Write;

use jiff::Timestamp;
use relume_collector::roster::Roster;
use relume_collector::status::{JobStatus, NodeStatus, Status};
use relume_protocol::event::json_line;
use relume_protocol::text::Plain;
use relume_protocol::units::{seconds, size, span};

use crate::source::Source;
use crate::{local_jobs, narrate};

/// Show what is running and what is at risk: a collector's view, or this user's local jobs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume status --config /etc/relume/relume.toml")]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let status = args.source.client()?.map_or_else(|| Ok(local()), |client| client.get("status"))?;
    if args.json {
        return Ok(out.write_all(&json_line(&status))?);
    }
    if let Some(mode) = status.mode {
        writeln!(out, "The controller is in {mode} mode.\n")?;
        table(out, ["NODE", "STATE", "PROCESSES", "CPU", "FREE MEMORY"], status.nodes.iter().map(node_row))?;
        writeln!(out)?;
    }
    if status.jobs.is_empty() {
        writeln!(out, "No jobs. Start one with `relume run`.")?;
    } else {
        let header = ["JOB", "ID", "NODE", "STATE", "ATTEMPT", "STEP", "MEMORY", "LAST CHECKPOINT"];
        table(out, header, status.jobs.iter().map(job_row))?;
    }
    if !status.findings.is_empty() {
        writeln!(out, "\nOpen findings:")?;
    }
    Ok(status.findings.iter().try_for_each(|event| writeln!(out, "{}", narrate::journal_line(event)))?)
}

fn local() -> Status {
    let mut status = Status::default();
    for job in local_jobs::all() {
        let mut roster = Roster::default();
        let applied = job.entries.iter().filter(|entry| roster.apply(entry).is_ok());
        if let Some(about) = applied.filter_map(|entry| entry.event.about.clone()).last() {
            status.add_local(&about.job_id, &roster, job.is_live);
        }
    }
    status
}

fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "-".into(), show)
}

fn node_row(node: &NodeStatus) -> [String; 5] {
    [
        node.node.to_string(),
        if node.live {
            "up"
        } else if node.load.processes.is_some() {
            "catching up"
        } else {
            "silent"
        }
        .into(),
        or_dash(node.load.processes, |count| count.to_string()),
        or_dash(node.load.cpu_busy_share, |share| format!("{:.0}%", 100.0 * share)),
        or_dash(node.load.memory_available_bytes, size),
    ]
}

fn job_row(job: &JobStatus) -> [String; 8] {
    let of = |limit: Option<String>| limit.map_or_else(String::new, |limit| format!(" of {limit}"));
    let age = |time| span(seconds(Timestamp::now().duration_since(time).as_secs_f64()));
    [
        Plain(&job.job).to_string(),
        job.job_id.to_string(),
        or_dash(job.node.as_ref(), ToString::to_string),
        Plain(&job.state).to_string(),
        job.attempt.to_string(),
        or_dash(job.step, |step| format!("{step}{}", of(job.total.map(|total| total.to_string())))),
        or_dash(job.memory_bytes, |bytes| size(bytes) + &of(job.memory_limit_bytes.map(size))),
        or_dash(job.checkpoint_time.zip(job.checkpoint.as_ref()), |(time, path)| {
            format!("{} ago, {}", age(time), Plain(path))
        }),
    ]
}

pub fn table<const N: usize>(
    out: &mut impl Write,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> std::io::Result<()> {
    let rows: Vec<[String; N]> = std::iter::once(header.map(String::from)).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        writeln!(out, "{}", line.trim_end())
    })
}
