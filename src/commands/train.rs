use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use relume_analytics::features::View;
use relume_analytics::model::{self, Examples};
use relume_analytics::recording::labelled_runs;
use relume_protocol::event::json_line;
use serde_json::json;

use crate::daemon::Wrong;
use crate::table::table;

/// Fit a model to labelled recordings
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume train analytics/model/campaign.csv.gz incidents --out model.json")]
pub struct Args {
    /// Folders that each hold runs/NAME recordings, and labels.csv beside or inside them; or tables from --table
    #[arg(required = true, value_name = "DATA")]
    data: Vec<PathBuf>,
    /// The model file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Also write the examples to this CSV file, from which the same model can be fitted; .gz compresses it
    #[arg(long, value_name = "FILE")]
    table: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    crate::files::spare("--out", &args.out, args.data.iter().chain(&args.table))?;
    let replace = |path: &Path, bytes: &[u8]| {
        crate::files::replace(path, 0o666, None, bytes)
            .with_context(|| Wrong(format!("cannot write {path:?}")))
    };
    let mut runs = Vec::new();
    let bar = crate::progress::bar("Reading and fitting", args.data.len() as u64 + 1);
    for path in &args.data {
        if path.is_file() {
            runs.extend(model::table::read(path)?);
        } else {
            runs.extend(labelled_runs(path)?.iter().map(Examples::of));
        }
        bar.inc(1);
    }
    let model = model::train(&runs.iter().collect::<Vec<_>>())?;
    drop(bar);
    if let Some(path) = &args.table {
        replace(path, &model::table::to_bytes(&runs, path)?)?;
    }
    replace(&args.out, &model.to_json())?;

    let windows = || runs.iter().flat_map(|run| &run.windows);
    let count = |view, is_fault| windows().filter(|it| it.view == view && it.is_fault == is_fault).count();
    let forests = View::ALL.map(|view| (view, count(view, true), count(view, false), model.has(view)));
    if args.json {
        let forests = forests
            .map(|(view, faults, healthy, fitted)| json!({"view": view, "faults": faults, "healthy": healthy, "fitted": fitted}));
        return Ok(out.write_all(&json_line(&json!({"forests": forests})))?);
    }
    let rows = forests.into_iter().map(|(view, faults, healthy, is_fitted)| {
        let fitted = if is_fitted { "yes" } else { "no: too few windows, so the built-in forest serves" };
        [
            format!("{view:?}"),
            view.kind().to_string(),
            faults.to_string(),
            healthy.to_string(),
            fitted.to_owned(),
        ]
    });
    Ok(table(out, ["FOREST", "FINDS", "FAULT WINDOWS", "HEALTHY WINDOWS", "FITTED"], rows)?)
}
