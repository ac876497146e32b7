//! The simulators that replay a site's own records.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use relume_analytics::cadence::SAME_INCIDENT_S;
use relume_analytics::recording;
use relume_lab::traces::{Workload, checkpoints, deadlines, replication};
use relume_protocol::event::json_line;
use relume_protocol::units::{parse_duration, seconds, span};
use serde_json::json;

use super::chart::{self, Panel};
use crate::commands::parse_share;
use crate::daemon::Wrong;
use crate::narrate;
use crate::table::table;

/// A job on all nodes feels every failure, so their number shapes only the first guess at the rate. Counting those in
/// the trace would look ahead.
const ASSUMED_NODES: u32 = 500;
/// Drawn times between failures, which are gone through again and again.
const DRAWN_GAPS: usize = 100_000;

fn count() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=100_000_000)
}

#[derive(clap::Args)]
struct Common {
    /// Write the chart here, as SVG [default: SUBJECT.svg, or none with --json]
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// The same seed gives the same draws
    #[arg(long, value_name = "N", default_value = "1")]
    seed: u64,
}

#[derive(clap::Args)]
struct Costs {
    /// How long a save takes
    #[arg(long, value_name = "D", default_value = "5m", value_parser = parse_duration)]
    checkpoint_cost: Duration,
    /// How long a restart takes
    #[arg(long, value_name = "D", default_value = "10m", value_parser = parse_cost)]
    restart_cost: Duration,
}

pub fn parse_cost(text: &str) -> Result<Duration, Wrong> {
    if text.trim().trim_end_matches(char::is_alphabetic) == "0" {
        Ok(Duration::ZERO)
    } else {
        parse_duration(text).map_err(Wrong)
    }
}

#[derive(clap::Args)]
pub struct Jobs {
    /// SWF or the output of `sacct -P`, plain or gzip
    #[arg(value_name = "LOG")]
    log: PathBuf,
    /// The machine's size [default: as the log says, or else the most that it shows in use]
    #[arg(long, value_name = "N", value_parser = count())]
    processors: Option<u32>,
}

impl Jobs {
    /// With a sentence about it.
    pub fn load(&self) -> anyhow::Result<(Workload, String)> {
        let it = Workload::of(&crate::files::job_log(&self.log)?, self.processors);
        anyhow::ensure!(
            it.jobs() > 0,
            Wrong(format!(
                "no job in {:?} has run to its end on {} processors or fewer",
                self.log, it.processors
            ))
        );
        let words = format!(
            "{} jobs on {} processors; {} that never ran to an end, or are too large, are left out.",
            it.jobs(),
            it.processors,
            it.left_out
        );
        Ok((it, words))
    }
}

/// A figure's title, and its value with its words.
type Figure<S> = (&'static str, fn(&S) -> (f64, String));

fn share(value: f64) -> (f64, String) {
    (value, format!("{:.2}%", 100.0 * value))
}

fn time(value_s: f64) -> (f64, String) {
    (value_s, span(seconds(value_s)))
}

fn number(value: usize) -> (f64, String) {
    (value as f64, value.to_string())
}

struct Report<'a, S> {
    subject: &'a str,
    scores: &'a [S],
    name: fn(&S) -> &'static str,
    marked: &'a str,
    figures: &'a [Figure<S>],
    /// Said above the table, and below it.
    words: [String; 2],
    json: Option<serde_json::Value>,
}

impl Common {
    fn spare<'a>(&self, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<(), Wrong> {
        self.chart.as_ref().map_or(Ok(()), |chart| crate::files::spare("--chart", chart, inputs))
    }

    fn report<S>(&self, report: Report<S>, out: &mut impl Write) -> anyhow::Result<()> {
        let names: Vec<_> = report.scores.iter().map(report.name).collect();
        let panel =
            |(title, value): &Figure<S>| Panel { title, bars: report.scores.iter().map(value).collect() };
        let panels: Vec<_> = report.figures.iter().map(panel).collect();
        if let Some(json) = &report.json {
            out.write_all(&json_line(json))?;
        } else {
            writeln!(out, "{}\n", report.words[0])?;
            let header =
                std::iter::once("POLICY".to_owned()).chain(panels.iter().map(|it| it.title.to_uppercase()));
            let row = |(at, name): (usize, &&str)| {
                std::iter::once(name.to_string())
                    .chain(panels.iter().map(|it| it.bars[at].1.clone()))
                    .collect::<Vec<_>>()
            };
            table(out, header, names.iter().enumerate().map(row))?;
            writeln!(out, "\n{}", report.words[1])?;
        }
        let Some(path) = self
            .chart
            .clone()
            .or_else(|| report.json.is_none().then(|| format!("{}.svg", report.subject).into()))
        else {
            return Ok(());
        };
        let written = std::fs::write(&path, chart::svg(&names, report.marked, &panels));
        written.with_context(|| Wrong(format!("cannot write the chart {path:?}; choose another --chart")))?;
        narrate::say(format_args!("the chart is in {}", path.display()));
        Ok(())
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  relume simulate checkpoints --failures failures.csv --nodes 400 --job-nodes 64 --warned 0.2"
)]
pub struct Checkpoints {
    /// With the columns time and node, and perhaps repaired
    #[arg(long, value_name = "CSV")]
    failures: PathBuf,
    #[command(flatten)]
    costs: Costs,
    /// The fixed interval to compare with
    #[arg(long, value_name = "D", default_value = "1h", value_parser = parse_duration)]
    interval: Duration,
    /// The machine's nodes, with those that never fail [default: those in the trace, or 500 for a job on all]
    #[arg(long, value_name = "N", value_parser = count())]
    nodes: Option<u32>,
    /// The job's size; its nodes are drawn at random [default: all]
    #[arg(long, value_name = "N", value_parser = count())]
    job_nodes: Option<u32>,
    /// How often to draw them
    #[arg(long, value_name = "N", default_value = "30", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    draws: u32,
    /// Run jobs of this length, one after another [default: one endless job]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    job_length: Option<Duration>,
    /// The share of failures that give warning in time for one save
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = parse_share)]
    warned: f64,
    #[command(flatten)]
    common: Common,
}

impl Checkpoints {
    pub fn run(&self, json: bool, out: &mut impl Write) -> anyhow::Result<()> {
        self.common.spare([&self.failures])?;
        let failures = recording::failures(&self.failures)?;
        let named = failures.iter().map(|failure| failure.node + 1).max().unwrap_or(0);
        let nodes = self.nodes.unwrap_or(if self.job_nodes.is_some() { named } else { ASSUMED_NODES });
        anyhow::ensure!(
            self.nodes.is_none_or(|nodes| nodes >= named),
            Wrong(format!("the trace names {named} nodes, which is more than --nodes"))
        );
        anyhow::ensure!(
            self.job_nodes <= Some(nodes),
            Wrong(format!("--job-nodes is more than the machine's {nodes}; give its size with --nodes"))
        );
        let setup = checkpoints::Setup {
            save_s: self.costs.checkpoint_cost.as_secs_f64(),
            restart_s: self.costs.restart_cost.as_secs_f64(),
            interval_s: self.interval.as_secs_f64(),
            nodes,
            job_nodes: self.job_nodes,
            draws: if self.job_nodes.is_some() { self.draws } else { 1 },
            length_s: self.job_length.map(|length| length.as_secs_f64()),
            warned: self.warned,
            seed: self.common.seed,
        };
        let scores = checkpoints::compare(&failures, setup);
        let job = self.job_nodes.map_or("all nodes".into(), |count| {
            format!("{count} of {nodes} nodes, as the mean of {} draws", setup.draws)
        });
        let length = span(seconds(failures[failures.len() - 1].time - failures[0].time));
        let report = Report {
            subject: "checkpoints",
            scores: &scores,
            name: |it| it.name,
            marked: "adaptive",
            figures: &[
                ("Waste", |it| share(it.waste)),
                ("In saves", |it| share(it.saving)),
                ("Mean interval", |it| it.mean_interval_s.map_or((0.0, "-".into()), time)),
            ],
            words: [
                format!("{} failures in {length}, against a job on {job}.", failures.len()),
                "adaptive is `interval = \"auto\"`. daly and best-fixed know the whole trace beforehand."
                    .into(),
            ],
            json: json.then(|| json!({"policies": scores})),
        };
        self.common.report(report, out)
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume simulate replication jobs.swf.gz --failures failures.csv")]
pub struct Replication {
    #[command(flatten)]
    jobs: Jobs,
    /// The machine fails at the times in this trace, which is repeated as needed
    #[arg(long, value_name = "CSV")]
    failures: Option<PathBuf>,
    /// Without a trace, it fails at random, with this mean time between two failures
    #[arg(long, value_name = "D", default_value = "24h", conflicts_with = "failures", value_parser = parse_duration)]
    mtbf: Duration,
    #[command(flatten)]
    costs: Costs,
    #[command(flatten)]
    common: Common,
}

impl Replication {
    fn gaps_s(&self) -> anyhow::Result<Vec<f64>> {
        let Some(path) = &self.failures else {
            anyhow::ensure!(
                self.mtbf.as_secs_f64() >= 10.0 * SAME_INCIDENT_S,
                Wrong("--mtbf must be 10m or more".into())
            );
            return Ok(replication::random_gaps(self.mtbf.as_secs_f64(), self.common.seed)
                .take(DRAWN_GAPS)
                .collect());
        };
        let mut failures = recording::failures(path)?;
        failures.dedup_by(|next, counted| next.time - counted.time <= SAME_INCIDENT_S);
        anyhow::ensure!(failures.len() > 1, Wrong(format!("the failures in {path:?} are all one incident")));
        Ok(failures.windows(2).map(|pair| pair[1].time - pair[0].time).collect())
    }

    pub fn run(&self, json: bool, out: &mut impl Write) -> anyhow::Result<()> {
        self.common.spare(self.failures.iter().chain([&self.jobs.log]))?;
        let (gaps_s, (workload, words)) = (self.gaps_s()?, self.jobs.load()?);
        let mtbf = span(seconds(gaps_s.iter().sum::<f64>() / gaps_s.len() as f64));
        let (save_s, restart_s) =
            (self.costs.checkpoint_cost.as_secs_f64(), self.costs.restart_cost.as_secs_f64());
        let scores = replication::compare(
            &workload,
            &replication::Setup { save_s, restart_s, gaps_s, seed: self.common.seed },
        );
        let best = replication::best(&scores).map_or("", |score| score.name);
        let report = Report {
            subject: "replication",
            scores: &scores,
            name: |it| it.name,
            marked: best,
            figures: &[
                ("Jobs lost", |it| number(it.jobs_lost)),
                ("Fresh starts", |it| number(it.fresh_starts)),
                ("Waste", |it| share(it.waste)),
                ("Jobs a day", |it| (it.jobs_per_day, format!("{:.1}", it.jobs_per_day))),
                ("Turnaround", |it| time(it.mean_turnaround_s)),
            ],
            words: [
                format!("{words} The machine fails every {mtbf}."),
                format!(
                    "{best} pays best: of the policies that lose fewest jobs and give results soonest, it wastes least."
                ),
            ],
            json: json.then(|| json!({"policies": scores, "best": best})),
        };
        self.common.report(report, out)
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume simulate deadlines jobs.swf.gz --low 0.2")]
pub struct Deadlines {
    #[command(flatten)]
    jobs: Jobs,
    /// A deadline is drawn between these many runtimes after the job's submission
    #[arg(long, value_name = "LEAST-MOST", default_value = "2-10", value_parser = parse_slack)]
    slack: (f64, f64),
    /// And comes no sooner than this
    #[arg(long, value_name = "D", default_value = "10m", value_parser = parse_duration)]
    shortest: Duration,
    /// The share of jobs that have low priority, and no deadline
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = parse_share)]
    low: f64,
    /// How long a preempted job takes to save and stop, and again to resume
    #[arg(long, value_name = "D", default_value = "1m", value_parser = parse_duration)]
    checkpoint_cost: Duration,
    #[command(flatten)]
    common: Common,
}

fn parse_slack(text: &str) -> anyhow::Result<(f64, f64)> {
    let pair = text
        .split_once('-')
        .and_then(|(least, most)| least.trim().parse().ok().zip(most.trim().parse().ok()));
    pair.filter(|&(least, most)| 1.0 <= least && least <= most && most <= 1e6)
        .context("give two numbers from 1 on, as in 2-10")
}

impl Deadlines {
    pub fn run(&self, json: bool, out: &mut impl Write) -> anyhow::Result<()> {
        self.common.spare([&self.jobs.log])?;
        let (workload, words) = self.jobs.load()?;
        let setup = deadlines::Setup {
            slack: self.slack,
            shortest_s: self.shortest.as_secs_f64(),
            low: self.low,
            preemption_s: self.checkpoint_cost.as_secs_f64(),
            seed: self.common.seed,
        };
        let scores = deadlines::compare(&workload, setup);
        let report = Report {
            subject: "deadlines",
            scores: &scores,
            name: |it| it.name,
            marked: "latest-start",
            figures: &[
                ("Mean overrun", |it| time(it.mean_overrun_s)),
                ("Missed", |it| share(it.missed)),
                ("Mean wait", |it| time(it.mean_wait_s)),
                ("Preemptions", |it| number(it.preemptions)),
            ],
            words: [
                words,
                "latest-start is the order of `relume submit`, and preempting the same with every job --preemptible.\nThe other two backfill by the users' requests."
                    .into(),
            ],
            json: json.then(|| json!({"policies": scores})),
        };
        self.common.report(report, out)
    }
}
