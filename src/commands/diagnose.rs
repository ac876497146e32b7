use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use relume_analytics::diagnoser::{Diagnoser, Diagnosis};
use relume_analytics::model::Model;
use relume_analytics::recording;
use relume_analytics::site::{Heard, Worlds};
use relume_protocol::event::EventKind;
use relume_protocol::id::NodeName;
use relume_protocol::sample::Sample;
use relume_protocol::text::Plain;

use super::events::print;
use crate::model_choice::ModelChoice;

/// One thread reads the files, and cannot feed more.
const MOST_THREADS: usize = 4;

/// Find faults in recorded telemetry, as a live collector would have
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume diagnose .relume/melt")]
pub struct Args {
    /// A state folder with relume's history, or a folder of LDMS CSV files (plain or gzip)
    path: PathBuf,
    /// Print the finding_opened and finding_closed events as JSON lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelChoice,
}

pub fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let model = Arc::new(args.model.load()?);
    let (mut nodes, mut worlds) = (HashSet::new(), Worlds::default());
    let (mut samples, mut findings, mut printed) = (0u64, 0, Ok(()));
    let counter = crate::progress::counter("Samples");
    relume_host::keep_freed_memory();
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let mut workers = Vec::from_iter((0..threads).map(|_| diagnose_nodes(model.clone())));
    let damaged = recording::replay_shared(
        &args.path,
        &mut workers,
        |Diagnosed { node, time, interval, diagnosis }| {
            samples += 1;
            counter.inc(1);
            let Diagnosis { mut events, cohorts, .. } = diagnosis;
            // Only their wall clocks relate the nodes of a recording.
            let now = time.as_duration().unsigned_abs();
            events.extend(worlds.step(now, time, &Heard { node: &node, interval, cohorts: &cohorts }));
            events.extend(worlds.forget(now, time));
            nodes.insert(node);
            for event in events {
                findings += u64::from(matches!(event.what, EventKind::FindingOpened(_)));
                if printed.is_ok() {
                    printed = counter.suspend(|| print(&event, args.json, out));
                }
            }
        },
    )?;
    drop(counter);
    for damage in damaged {
        crate::files::warn(&format!("{}; its samples are left out", Plain(damage)));
    }
    printed?;
    if !args.json {
        writeln!(out, "Findings: {findings}. Samples: {samples}. Nodes: {}.", nodes.len())?;
    }
    Ok(())
}

/// What is kept of a sample once it has been diagnosed.
struct Diagnosed {
    node: NodeName,
    time: Timestamp,
    interval: Duration,
    diagnosis: Diagnosis,
}

/// For one thread's share of the nodes.
fn diagnose_nodes(model: Arc<Model>) -> impl FnMut(Arc<Sample>) -> Diagnosed + Send {
    let mut nodes = HashMap::new();
    move |sample| {
        let diagnoser = nodes.entry(sample.node.clone()).or_insert_with(|| Diagnoser::new(model.clone()));
        Diagnosed {
            node: sample.node.clone(),
            time: sample.time,
            interval: sample.interval,
            diagnosis: diagnoser.step(sample),
        }
    }
}
