use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use relume_analytics::novelty::{Novelty, Score, average_precision};
use relume_analytics::recording::metrics::{Dropped, Reason, Tables};
use relume_protocol::event::json_line;
use relume_protocol::text::Plain;
use serde::Serialize;

use crate::daemon::Wrong;

/// Score each row of a table of metrics by how unlike a healthy table it is, from that row and earlier ones
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume novelty --baseline last-month.csv today.csv --out scores.csv")]
pub struct Args {
    /// The healthy table, plain or gzip: CSV with a header, or what sadf -d, vmstat, nvidia-smi and the like write
    #[arg(long, value_name = "A.csv")]
    baseline: PathBuf,
    /// The table to score, with the baseline's columns
    #[arg(value_name = "B.csv")]
    table: PathBuf,
    /// Write the column `score` here, with a row for each of the table's
    #[arg(long, value_name = "SCORES.csv")]
    out: PathBuf,
    /// Print the summary as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Summary {
    rows: usize,
    /// Fewer than the rows, if those are of several devices.
    moments: usize,
    metrics: usize,
    cycle_rows: Option<usize>,
    peak: Option<Peak>,
    /// Against the column `label`, if the table has one.
    auc_pr: Option<f64>,
    dropped: Vec<Dropped>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Peak {
    /// From 1.
    row: usize,
    score: f64,
    metric: Option<String>,
}

pub fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    crate::files::spare("--out", &args.out, [&args.baseline, &args.table])?;
    let tables = Tables::read(&args.baseline, &args.table)?;
    for warning in &tables.warnings {
        crate::files::warn(warning);
    }
    let mut novelty =
        Novelty::fit(&tables.baseline).map_err(|error| Wrong(format!("{:?}: {error}", args.baseline)))?;
    let counter = crate::progress::counter("Rows");
    let scores: Vec<Score> =
        tables.moments.iter().map(|values| novelty.score(values)).inspect(|_| counter.inc(1)).collect();
    drop(counter);

    let mut text = String::from(if tables.times.is_some() { "score,time\n" } else { "score\n" });
    let mut peak: Option<Peak> = None;
    for (at, row) in tables.rows.iter().enumerate() {
        let score = scores[row.moment];
        text += &match &tables.times {
            Some(times) => format!("{:.9},{}\n", score.value, times[at]),
            None => format!("{:.9}\n", score.value),
        };
        if peak.as_ref().is_none_or(|peak| score.value > peak.score) {
            let metric = score.column.map(|column| tables.metrics[column].clone());
            peak = Some(Peak { row: at + 1, score: score.value, metric });
        }
    }
    let labelled = tables.rows.iter().filter_map(|row| Some((scores[row.moment].value, row.label?)));
    let summary = Summary {
        rows: tables.rows.len(),
        moments: scores.len(),
        metrics: tables.metrics.len(),
        cycle_rows: novelty.cycle,
        peak,
        auc_pr: average_precision(labelled.collect()),
        dropped: tables.dropped,
        warnings: tables.warnings,
    };
    // Only now, so that a wrong table leaves earlier scores as they are.
    std::fs::write(&args.out, text).with_context(|| Wrong(format!("cannot write {:?}", args.out)))?;
    if args.json { Ok(out.write_all(&json_line(&summary))?) } else { describe(&summary, &args.out, out) }
}

fn describe(summary: &Summary, path: &Path, out: &mut impl Write) -> anyhow::Result<()> {
    let cycle =
        summary.cycle_rows.map_or_else(|| "no cycle".into(), |rows| format!("a cycle of {rows} rows"));
    writeln!(
        out,
        "Wrote {} scores to {path:?}. The baseline has {} metrics and {cycle}.",
        summary.rows, summary.metrics
    )?;
    if summary.moments < summary.rows {
        writeln!(
            out,
            "The rows are of {} moments, and those of one moment have the same score.",
            summary.moments
        )?;
    }
    if let Some(Peak { row, score, metric }) = &summary.peak {
        let metric = metric
            .as_ref()
            .map_or_else(String::new, |metric| format!(", where {} stands out most", Plain(metric)));
        writeln!(out, "The highest is {score:.2}, in row {row}{metric}.")?;
    }
    if let Some(area) = summary.auc_pr {
        writeln!(out, "Against the column `label`, the AUC-PR is {area:.3}.")?;
    }
    let mut by_reason = BTreeMap::<Reason, Vec<String>>::new();
    for Dropped { column, reason } in &summary.dropped {
        by_reason.entry(*reason).or_default().push(format!("`{}`", Plain(column)));
    }
    for (reason, columns) in by_reason {
        writeln!(out, "Left out as {}: {}.", reason.phrase(), columns.join(", "))?;
    }
    Ok(())
}
