//! The forests that name a cause, in a file format of our own.
//!
//! There is one regression forest for each [`View`], so that two faults can hold at once. smartcore fits them, and
//! they are kept as flat arrays, since smartcore's own serialised form changes between releases. The file is JSON:
//! a version, and for each forest its view, the names of its features and its trees. A tree is a list of nodes,
//! root first: a number is a leaf's score, and `[feature, threshold, at_most, above]` is a split.

mod train;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::features::{Row, View};
pub use train::{Example, TrainError, examples, train};

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    version: u32,
    forests: Vec<Forest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Forest {
    view: View,
    features: Vec<String>,
    trees: Vec<Vec<Node>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Node {
    Leaf(f64),
    Split(usize, f64, usize, usize),
}

#[derive(Debug, thiserror::Error)]
#[error("{path:?} cannot be used as a model: {cause}; make one with this release's `relume train`")]
pub struct ModelError {
    path: PathBuf,
    cause: String,
}

impl Model {
    /// The one that is built into the binary.
    pub fn shipped() -> Self {
        Self::parse(include_bytes!("../../model/shipped.json")).expect("a test loads the shipped model")
    }

    pub fn load(path: &Path) -> Result<Self, ModelError> {
        let bytes = match path.metadata() {
            Ok(file) if file.len() > MAX_BYTES => Err("it is larger than 64 MiB".to_owned()),
            _ => std::fs::read(path).map_err(|error| error.to_string()),
        };
        bytes
            .and_then(|bytes| Self::parse(&bytes))
            .map_err(|cause| ModelError { path: path.to_owned(), cause })
    }

    fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        if version != VERSION {
            return Err(format!("it has format {version}, and this release reads format {VERSION}"));
        }
        let model: Self = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        match model.forests.iter().find(|forest| !forest.is_sound()) {
            Some(forest) => {
                Err(format!("its {:?} forest is damaged, or was fitted to other features", forest.view))
            }
            None => Ok(model),
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        relume_protocol::event::json_line(self)
    }

    pub fn has(&self, view: View) -> bool {
        self.forests.iter().any(|forest| forest.view == view)
    }

    /// From 0 to 1. `None` if the model has no forest for the row's view.
    pub fn score(&self, row: &Row) -> Option<f64> {
        self.forests.iter().find(|forest| forest.view == row.view).map(|forest| forest.score(&row.values))
    }
}

impl Forest {
    /// Children that stand after their parents make every walk end.
    fn is_sound(&self) -> bool {
        let is_sound = |tree: &Vec<Node>| {
            !tree.is_empty()
                && tree.iter().enumerate().all(|(at, node)| match *node {
                    Node::Leaf(score) => (0.0..=1.0).contains(&score),
                    Node::Split(feature, _, at_most, above) => {
                        feature < self.features.len()
                            && [at_most, above].iter().all(|c| (at + 1..tree.len()).contains(c))
                    }
                })
        };
        self.features == self.view.features() && !self.trees.is_empty() && self.trees.iter().all(is_sound)
    }

    fn score(&self, values: &[f64]) -> f64 {
        let leaf = |tree: &Vec<Node>| {
            let mut at = 0;
            loop {
                match tree[at] {
                    Node::Leaf(score) => return score,
                    Node::Split(feature, threshold, at_most, above) => {
                        at = if values[feature] <= threshold { at_most } else { above };
                    }
                }
            }
        };
        self.trees.iter().map(leaf).sum::<f64>() / self.trees.len() as f64
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_shipped_model_has_every_forest() {
        let model = Model::shipped();
        assert!(View::ALL.iter().all(|&view| model.has(view)));
    }

    #[test]
    fn a_model_that_is_damaged_newer_or_for_other_features_is_refused() {
        let parse = |version, features: &[&str], tree| {
            let forest = json!({"view": "memory", "features": features, "trees": [tree]});
            Model::parse(json!({"version": version, "forests": [forest]}).to_string().as_bytes())
        };
        let (features, tree) = (View::Memory.features(), json!([[0, 0.5, 1, 2], 0.0, 1.0]));
        assert!(parse(1, &features, tree.clone()).is_ok());
        assert!(parse(2, &features, tree.clone()).unwrap_err().contains("format 2"));
        assert!(parse(1, &["a", "b", "c", "d"], tree).is_err());
        for tree in
            [json!([]), json!([[0, 0.5, 0, 0]]), json!([[0, 0.5, 1, 9], 0.0]), json!([[4, 0.5, 1, 1], 0.0])]
        {
            assert!(parse(1, &features, tree).is_err());
        }
    }
}
