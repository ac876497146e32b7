//! The `checkpoint-<step>` folders of the Hugging Face Trainer.
//!
//! The first rank writes `trainer_state.json` after its own files, and does not wait for the other ranks'.

use std::collections::{BTreeSet, HashMap};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Check, torch};
use crate::checkpoint::Set;
use crate::checkpoint::listing::Unreadable;

const STATE: &str = "trainer_state.json";
const INCOMPLETE: &str = "checkpoint-is-incomplete.txt";

#[derive(Deserialize)]
struct State {
    #[serde(rename = "global_step")]
    _step: u64,
}

/// Of a model in several shards.
#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

pub fn inspect(set: &mut Set) -> Result<Check, Unreadable> {
    let lacks = |name: &str| Ok(Check::torn(format!("it lacks {name}")));
    if set.file(INCOMPLETE).is_some() {
        return Ok(Check::torn(format!("it holds {INCOMPLETE}")));
    }
    let Some(state) = set.file(STATE) else { return lacks(STATE) };
    if state.json::<State>()?.is_none() {
        return Ok(torch::cut_short(state));
    }
    let mut has_weights = false;
    for file in &set.files {
        if torch::is_complete(file)? == Some(false) {
            return Ok(torch::cut_short(file));
        }
        if file.name().ends_with(".index.json") {
            let Some(index) = file.json::<Index>()? else { return Ok(torch::cut_short(file)) };
            let shards: BTreeSet<_> = index.weight_map.into_values().collect();
            if let Some(shard) =
                shards.iter().find(|shard| set.file(file.path.with_file_name(shard)).is_none())
            {
                return lacks(shard);
            }
        }
        if file.name().ends_with("config.json") && file.json::<IgnoredAny>()?.is_none() {
            return Ok(torch::cut_short(file));
        }
        has_weights |=
            file.path.strip_prefix(&set.path).is_ok_and(|it| it.to_string_lossy().contains("model"));
    }
    let rank = |name: &str| name.strip_prefix("rng_state_")?.strip_suffix(".pth")?.parse::<usize>().ok();
    let ranks: BTreeSet<usize> = set.files.iter().filter_map(|file| rank(file.name())).collect();
    set.name.is_per_rank = !ranks.is_empty();
    // A single process leaves the number out, so there are at least two.
    match (0..ranks.len().max(2)).find(|rank| set.name.is_per_rank && !ranks.contains(rank)) {
        Some(rank) => lacks(&format!("the random state of rank {rank}")),
        None if has_weights => Ok(Check::Sealed),
        None => lacks("the model's weights"),
    }
}
