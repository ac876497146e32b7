use std::io::Write;

use jiff::Timestamp;
use relume_analytics::processes::{Grouping, MOST_ROWS, Order, Row, Wanted};
use relume_collector::Processes;
use relume_control::status::words::or_dash;
use relume_protocol::event::{json_line, words};
use relume_protocol::id::NodeName;
use relume_protocol::text::Plain;
use relume_protocol::units::size;

use super::events::parse_time;
use super::keys::parse_user;
use crate::client::{Client, segment};
use crate::narrate;
use crate::source::Source;
use crate::table::table;

/// List a site's heaviest processes, now or at a time in history
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  relume ps n17 --at '2027-01-31 03:10'\n  relume ps --by user --sort memory"
)]
pub struct Args {
    /// Only this node's
    node: Option<NodeName>,
    /// A duration before now such as 2h, or a time, which is in UTC unless it has an offset
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    at: Option<Timestamp>,
    /// Only those of the job or sweep with this id, or of the jobs with this name
    #[arg(long)]
    job: Option<String>,
    /// Only this user's, by name or uid
    #[arg(long, value_parser = parse_user)]
    user: Option<u32>,
    /// Only those in this systemd unit
    #[arg(long, value_name = "UNIT")]
    service: Option<String>,
    /// Print sums instead: by node, job, user or service
    #[arg(long, value_name = "WHAT")]
    by: Option<Grouping>,
    /// The order: cpu, memory or io
    #[arg(long, value_name = "WHAT", default_value = "cpu")]
    sort: Order,
    /// The most rows
    #[arg(long, value_name = "N", default_value = "30", value_parser = clap::value_parser!(u16).range(1..=MOST_ROWS as i64))]
    limit: u16,
    #[command(flatten)]
    source: Source,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn fetch(client: &Client, wanted: &Wanted) -> anyhow::Result<Processes> {
    let serde_json::Value::Object(fields) = serde_json::to_value(wanted)? else {
        unreachable!("it is a struct")
    };
    let given = fields.iter().filter(|(_, value)| !value.is_null());
    let pairs = given.map(|(name, value)| {
        format!("{name}={}", segment(&value.as_str().map_or_else(|| value.to_string(), String::from)))
    });
    client.get(&format!("processes?{}", Vec::from_iter(pairs).join("&")))
}

pub fn header(by: Option<Grouping>) -> Vec<&'static str> {
    let names: &[_] = match by {
        None => &["NODE", "PID", "NAME", "STATE", "USER", "SERVICE", "JOB"],
        Some(Grouping::Node) => &["NODE", "PROCESSES"],
        Some(Grouping::Job) => &["JOB", "ID", "PROCESSES"],
        Some(Grouping::User) => &["USER", "PROCESSES"],
        Some(Grouping::Service) => &["SERVICE", "PROCESSES"],
    };
    [names, &["CPUS", "MEMORY", "I/O", "THREADS", "FILES"]].concat()
}

/// In the order of the [`header`].
pub fn cells(by: Option<Grouping>, row: &Row) -> Vec<String> {
    fn text(value: &Option<impl std::fmt::Display>) -> String {
        or_dash(value.as_ref(), |value| Plain(value).to_string())
    }
    let rank = row.rank.map_or_else(String::new, |rank| format!(" (rank {rank})"));
    let count = row.processes.to_string();
    let names = match by {
        None => vec![
            text(&row.node),
            text(&row.pid),
            text(&row.name),
            text(&row.state),
            text(&row.user),
            text(&row.service),
            text(&row.job) + &rank,
        ],
        Some(Grouping::Node) => vec![text(&row.node), count],
        Some(Grouping::Job) => vec![text(&row.job), text(&row.job_id), count],
        Some(Grouping::User) => vec![text(&row.user), count],
        Some(Grouping::Service) => vec![text(&row.service), count],
    };
    let amounts = [
        or_dash(row.cpu_cores, |cores| format!("{cores:.2}")),
        or_dash(row.memory_bytes, size),
        or_dash(row.io_bytes_per_second, |rate| format!("{}/s", size(rate as u64))),
        text(&row.threads),
        text(&row.descriptors),
    ];
    names.into_iter().chain(amounts).collect()
}

pub fn run(args: Args, out: &mut impl Write) -> anyhow::Result<()> {
    let Args { node, at, job, user, service, by, sort, limit, source, json } = args;
    let wanted = Wanted { node, job, uid: user, service, at, by, sort, limit: Some(limit.into()) };
    let found = fetch(&source.site()?, &wanted)?;
    found.gaps.iter().for_each(|gap| narrate::say(Plain(gap)));
    let of = wanted.node.as_ref().map_or("any node".into(), |node| format!("a node {node}"));
    match at {
        _ if found.nodes > 0 => {}
        Some(time) if time > Timestamp::now() => anyhow::bail!("{time:.0} is in the future"),
        Some(time) => anyhow::bail!(
            "history has no sample of {of} at {time:.0}; it is written every 60 samples, and its oldest part goes"
        ),
        None => anyhow::bail!(
            "no sample of {of} is arriving; `relume status` lists the nodes, and --at looks back"
        ),
    }
    if json {
        return Ok(out.write_all(&json_line(&found))?);
    }
    if let (Some(job), 0) = (&wanted.job, found.processes) {
        narrate::say(format_args!("no process is of a job {job:?}; `relume status` lists the jobs"));
    }
    table(out, header(by), found.rows.iter().map(|row| cells(by, row)))?;
    let time = found
        .rows
        .iter()
        .map(|row| row.time)
        .max()
        .map(|time| format!(", as of {}", time.strftime("%Y-%m-%d %H:%M:%S UTC")));
    let shown: u64 = found.rows.iter().map(|row| row.processes).sum();
    Ok(writeln!(
        out,
        "\n{shown} of {} processes on {}{}.",
        found.processes,
        words::count(found.nodes, "node"),
        time.unwrap_or_default()
    )?)
}
