//! Fits the forests to labelled runs.

use serde::Deserialize;
use smartcore::ensemble::random_forest_regressor::{RandomForestRegressor, RandomForestRegressorParameters};
use smartcore::linalg::basic::matrix::DenseMatrix;

use super::{Forest, Model, Node, VERSION};
use crate::features::{Observer, View};
use crate::recording::Run;

/// A label's edges are uncertain by this many samples.
const EDGE_SAMPLES: u32 = 3;
/// Neighbouring CPU windows share most of their samples, so only one in this many is kept.
const CPU_STRIDE: u64 = 3;
/// A forest is fitted only if it has this many examples of faults, and as many of health.
const FEWEST_EXAMPLES: usize = 10;

type Fitted = RandomForestRegressor<f64, f64, DenseMatrix<f64>, Vec<f64>>;

#[derive(Clone, Debug)]
pub struct Example {
    pub view: View,
    pub values: [f64; 4],
    pub is_fault: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum TrainError {
    #[error(
        "the recordings have too few windows with and without faults; record longer runs, and label them"
    )]
    TooFew,
    #[error("cannot fit a forest: {0}")]
    Fit(String),
}

/// A window inside a fault of its kind is an example of it, and one that is clear of all such faults is an example
/// of health. Windows across an edge are neither.
pub fn examples(run: &Run) -> Vec<Example> {
    let mut observer = Observer::<()>::default();
    let mut examples = Vec::new();
    for sample in &run.samples {
        observer.push(sample.clone(), |_, features, ()| {
            let is_kept = |view| view == View::Memory || sample.sequence.is_multiple_of(CPU_STRIDE);
            for row in features.rows().filter(|row| row.is_new && is_kept(row.view)) {
                let (from, to) = (sample.time - sample.interval * row.span as u32, sample.time);
                let edge = sample.interval * EDGE_SAMPLES;
                let faults = || run.faults.iter().filter(|fault| fault.kind == row.view.kind());
                let is_fault = faults().any(|fault| fault.start <= from && to + edge <= fault.end);
                if is_fault || faults().all(|fault| to + edge < fault.start || fault.end + edge < from) {
                    examples.push(Example { view: row.view, values: row.values, is_fault });
                }
            }
        });
    }
    examples
}

/// The same examples give the same model. A view with too few of them gets no forest.
pub fn train<'a>(examples: impl Iterator<Item = &'a Example> + Clone) -> Result<Model, TrainError> {
    let mut forests = Vec::new();
    for view in View::ALL {
        let examples: Vec<_> = examples.clone().filter(|example| example.view == view).collect();
        let faults = examples.iter().filter(|example| example.is_fault).count();
        if faults.min(examples.len() - faults) >= FEWEST_EXAMPLES {
            forests.push(export(view, &fit(&examples)?)?);
        }
    }
    if forests.is_empty() { Err(TrainError::TooFew) } else { Ok(Model { version: VERSION, forests }) }
}

fn failed(error: impl ToString) -> TrainError {
    TrainError::Fit(error.to_string())
}

fn matrix(examples: &[&Example]) -> Result<DenseMatrix<f64>, TrainError> {
    DenseMatrix::from_2d_vec(&examples.iter().map(|example| example.values.to_vec()).collect())
        .map_err(failed)
}

/// A regressor on 0 and 1, because smartcore's classifier gives no probabilities and can miss splits on ties.
fn fit(examples: &[&Example]) -> Result<Fitted, TrainError> {
    let targets = examples.iter().map(|example| f64::from(u8::from(example.is_fault))).collect();
    let parameters = RandomForestRegressorParameters::default()
        .with_n_trees(32)
        .with_max_depth(6)
        .with_min_samples_leaf(8)
        .with_m(2)
        .with_seed(1);
    Fitted::fit(&matrix(examples)?, &targets, parameters).map_err(failed)
}

/// smartcore shows its trees only through serde.
fn export(view: View, fitted: &Fitted) -> Result<Forest, TrainError> {
    #[derive(Deserialize)]
    struct TheirTree {
        nodes: Vec<TheirNode>,
    }
    #[derive(Deserialize)]
    struct TheirNode {
        output: f64,
        split_feature: usize,
        split_value: Option<f64>,
        true_child: Option<usize>,
        false_child: Option<usize>,
    }
    let node = |node: TheirNode| match (node.split_value, node.true_child, node.false_child) {
        (Some(threshold), Some(at_most), Some(above)) => {
            Node::Split(node.split_feature, threshold, at_most, above)
        }
        _ => Node::Leaf((node.output.clamp(0.0, 1.0) * 1e4).round() / 1e4),
    };
    let theirs = serde_json::to_value(fitted).map_err(failed)?;
    let trees = Vec::<TheirTree>::deserialize(&theirs["forest_regressor"]["trees"]).map_err(failed)?;
    Ok(Forest {
        view,
        features: view.features().map(String::from).into(),
        trees: trees.into_iter().map(|tree| tree.nodes.into_iter().map(node).collect()).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exported_forest_answers_as_smartcore_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        let example = |_| {
            let values = [rng.f64(), rng.f64(), rng.f64(), f64::from(rng.u8(..2))];
            Example {
                view: View::Memory,
                values,
                is_fault: (values[0] + values[3] > 1.2) != (rng.u8(..10) == 0),
            }
        };
        let examples: Vec<Example> = (0..400).map(example).collect();
        let rows: Vec<&Example> = examples.iter().collect();
        let theirs = fit(&rows).unwrap().predict(&matrix(&rows).unwrap()).unwrap();
        let model = Model::parse(&train(examples.iter()).unwrap().to_json()).unwrap();
        for (example, theirs) in examples.iter().zip(theirs) {
            assert!((model.forests[0].score(&example.values) - theirs).abs() < 1e-4);
        }
    }
}
