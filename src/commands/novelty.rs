use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use relume_analytics::novelty::{Novelty, average_precision};
use relume_analytics::recording::metrics::{read_baseline, read_like};
use relume_protocol::event::json_line;
use relume_protocol::text::Plain;
use serde::Serialize;

use crate::daemon::Wrong;

/// Score each row of a table of metrics by how unlike a healthy table it is, from that row and earlier ones
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume novelty --baseline last-month.csv today.csv --out scores.csv")]
pub struct Args {
    /// The healthy table: CSV, plain or gzip, with a header and a row for each moment in order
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

#[derive(Default, Serialize)]
struct Summary {
    rows: usize,
    metrics: usize,
    cycle_rows: Option<usize>,
    peak: Option<Peak>,
    /// Against the column `label`, if the table has one.
    auc_pr: Option<f64>,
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
    let baseline = read_baseline(&args.baseline)?;
    let mut novelty =
        Novelty::fit(&baseline.rows).map_err(|error| Wrong(format!("{:?}: {error}", args.baseline)))?;
    let mut summary =
        Summary { metrics: baseline.columns.len(), cycle_rows: novelty.cycle, ..Summary::default() };
    let (mut scores, mut labelled) = (String::from("score\n"), Vec::new());
    let counter = crate::progress::counter("Rows");
    read_like(&baseline.columns, &args.table, |row, label| {
        let score = novelty.score(row);
        summary.rows += 1;
        counter.inc(1);
        scores += &format!("{:.9}\n", score.value);
        labelled.extend(label.map(|label| (score.value, label)));
        if summary.peak.as_ref().is_none_or(|peak| score.value > peak.score) {
            let metric = score.column.map(|column| baseline.columns[column].0.clone());
            summary.peak = Some(Peak { row: summary.rows, score: score.value, metric });
        }
    })?;
    drop(counter);
    summary.auc_pr = average_precision(labelled);
    // Only now, so that a wrong table leaves earlier scores as they are.
    std::fs::write(&args.out, scores).with_context(|| Wrong(format!("cannot write {:?}", args.out)))?;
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
    if let Some(Peak { row, score, metric }) = &summary.peak {
        let metric = metric
            .as_ref()
            .map_or_else(String::new, |metric| format!(", where {} stands out most", Plain(metric)));
        writeln!(out, "The highest is {score:.2}, in row {row}{metric}.")?;
    }
    Ok(summary
        .auc_pr
        .iter()
        .try_for_each(|area| writeln!(out, "Against the column `label`, the AUC-PR is {area:.3}."))?)
}
