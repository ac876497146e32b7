//! `relume forecast`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use relume_analytics::forecast::{Forecaster, Score};
use relume_analytics::recording::JobLog;
use relume_protocol::event::json_line;

use crate::daemon::Wrong;
use crate::table::table;

/// Replay a job log, and forecast each job's runtime from what was known when it was submitted
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sacct -P -a -X -S now-90days \\\n    \
    -o JobID,User,JobName,Partition,ReqCPUS,Timelimit,Submit,Start,End,Elapsed,State > jobs.txt\n  \
    relume forecast jobs.txt --out forecasts.csv")]
pub struct Args {
    /// SWF or the output of `sacct -P`, plain or gzip
    #[arg(value_name = "LOG")]
    log: PathBuf,
    /// Write job,predicted_s,upper_s here, with a row for each job; nine in ten end within upper_s
    #[arg(long, value_name = "CSV")]
    out: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let JobLog { jobs, skipped, .. } = crate::files::job_log(&args.log)?;
    let forecasts = Forecaster::default().replay(&jobs);
    let rows = || {
        jobs.iter()
            .zip(&forecasts)
            .map(|(job, it)| (job, it.expected_s.round().max(1.0), it.upper_s.max(it.expected_s).ceil()))
    };
    if let Some(path) = &args.out {
        crate::files::spare("--out", path, [&args.log])?;
        // An id holds digits and punctuation, and no quote.
        let cell = |id: &str| if id.contains(',') { format!("\"{id}\"") } else { id.to_owned() };
        let lines: String =
            rows().map(|(job, expected, upper)| format!("{},{expected},{upper}\n", cell(&job.id))).collect();
        let written = std::fs::write(path, format!("job,predicted_s,upper_s\n{lines}"));
        written.with_context(|| Wrong(format!("cannot write {path:?}; choose another --out")))?;
    }
    let ours = Score::of(rows().filter_map(|(job, expected, upper)| Some((job.runtime_s?, expected, upper))));
    let requests = Score::of(
        jobs.iter().filter_map(|job| Some((job.runtime_s?, job.traits.request_s?, job.traits.request_s?))),
    );
    if args.json {
        return Ok(out.write_all(&json_line(
            &serde_json::json!({"jobs": jobs.len(), "forecast": ours, "requests": requests, "skipped": skipped}),
        ))?);
    } else if ours.is_none() {
        return Ok(writeln!(
            out,
            "None of the {} jobs has run to its end, so there is nothing to score.",
            jobs.len()
        )?);
    }
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let row = |(name, score): (&str, Option<Score>)| {
        score.map(|it| {
            [
                name.into(),
                it.jobs.to_string(),
                format!("{:.3}", it.accuracy),
                percent(it.median_error),
                percent(it.coverage),
            ]
        })
    };
    let rows = [("forecast", ours), ("users' requests", requests)].into_iter().filter_map(row);
    Ok(table(out, ["", "JOBS", "MEAN ACCURACY", "MEDIAN ERROR", "WITHIN BOUND"], rows)?)
}
