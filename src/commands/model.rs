//! `relume train` and `relume evaluate`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use relume_analytics::evaluation::{Score, cross_validate};
use relume_analytics::features::View;
use relume_analytics::model::{self, Model};
use relume_analytics::recording::{Run, labelled_runs};
use relume_protocol::event::json_line;
use relume_protocol::text::Plain;
use serde_json::json;

use super::status::table;
use crate::daemon::Wrong;

#[derive(clap::Args)]
pub struct ModelChoice {
    /// A model from `relume train` [default: the one built in]
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
}

impl ModelChoice {
    pub fn load(&self) -> anyhow::Result<Model> {
        Ok(self.model.as_deref().map_or_else(|| Ok(Model::shipped()), Model::load)?)
    }
}

#[derive(clap::Args)]
struct DataSets {
    /// Folders that each hold runs/NAME recordings, and labels.csv beside or inside them
    #[arg(required = true, value_name = "DATA")]
    folders: Vec<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl DataSets {
    fn read(&self) -> anyhow::Result<Vec<Vec<Run>>> {
        Ok(self.folders.iter().map(|folder| labelled_runs(folder)).collect::<Result<_, _>>()?)
    }
}

/// Fit a model to labelled recordings
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume train campaign hpas-ldms --out model.json")]
pub struct TrainArgs {
    #[command(flatten)]
    data: DataSets,
    /// The model file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

/// Score a model on labelled recordings that it was not fitted to
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume evaluate campaign hpas-ldms --folds 5")]
pub struct EvaluateArgs {
    #[command(flatten)]
    data: DataSets,
    #[command(flatten)]
    model: ModelChoice,
    /// Cross-validate by run instead: score each of N parts with a model that is fitted to the others
    #[arg(long, value_name = "N", conflicts_with = "model", value_parser = clap::value_parser!(u8).range(2..))]
    folds: Option<u8>,
}

pub fn train(args: &TrainArgs, out: &mut impl Write) -> anyhow::Result<()> {
    let examples: Vec<_> = args.data.read()?.iter().flatten().flat_map(model::examples).collect();
    let model = model::train(examples.iter())?;
    replace(&args.out, &model.to_json()).with_context(|| Wrong(format!("cannot write {:?}", args.out)))?;

    let count =
        |view, is_fault| examples.iter().filter(|it| it.view == view && it.is_fault == is_fault).count();
    let forests = View::ALL.map(|view| (view, count(view, true), count(view, false), model.has(view)));
    if args.data.json {
        let forests = forests
            .map(|(view, faults, healthy, fitted)| json!({"view": view, "faults": faults, "healthy": healthy, "fitted": fitted}));
        return Ok(out.write_all(&json_line(&json!({"forests": forests})))?);
    }
    let rows = forests.into_iter().map(|(view, faults, healthy, is_fitted)| {
        let fitted = if is_fitted { "yes" } else { "no: too few windows, so this model finds nothing there" };
        [format!("{view:?}"), faults.to_string(), healthy.to_string(), fitted.to_owned()]
    });
    Ok(table(out, ["FOREST", "FAULT WINDOWS", "HEALTHY WINDOWS", "FITTED"], rows)?)
}

/// The old file stays until the new one is whole.
fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let draft = path.with_added_extension("draft");
    std::fs::write(&draft, bytes).and_then(|()| std::fs::rename(draft, path))
}

pub fn evaluate(args: &EvaluateArgs, out: &mut impl Write) -> anyhow::Result<()> {
    let model = Arc::new(args.model.load()?);
    let data_sets = args.data.read()?;
    let score = |runs: &Vec<Run>| {
        let mut score = Score::default();
        runs.iter().for_each(|run| score.add(&model, run));
        score
    };
    let scores = match args.folds {
        Some(folds) => cross_validate(&data_sets, folds.into())?,
        None => data_sets.iter().map(score).collect(),
    };
    for (folder, score) in args.data.folders.iter().zip(scores) {
        if args.data.json {
            out.write_all(&json_line(&json!({"data": folder.display().to_string(), "score": score})))?;
            continue;
        }
        writeln!(out, "{}: {} runs, {} samples", Plain(folder.display()), score.runs, score.samples)?;
        let rows = score.kinds.iter().map(|(kind, score)| {
            let delay = score.median_delay().map_or_else(|| "-".into(), |delay| format!("{delay} samples"));
            [
                kind.to_string(),
                format!("{} of {}", score.found, score.faults),
                delay,
                score.false_findings_in.len().to_string(),
            ]
        });
        table(out, ["KIND", "FOUND", "MEDIAN DELAY", "FALSE FINDINGS"], rows)?;
        for (kind, score) in &score.kinds {
            score.missed_in.iter().try_for_each(|run| writeln!(out, "missed {kind} in {}", Plain(run)))?;
            score
                .false_findings_in
                .iter()
                .try_for_each(|run| writeln!(out, "false {kind} in {}", Plain(run)))?;
        }
        writeln!(out)?;
    }
    Ok(())
}
