//! What a checkpoint's name hints at.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

/// A number after one of these is a rank's, and no part of the step.
const RANK_WORDS: [&str; 5] = ["rank", "proc", "shard", "part", "worker"];

/// As in `data-00003-of-00008` and `shard_3_of_8`, but not `epoch_3_of_8`.
static SHARD: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?i)([a-z]*)[-_.]?([0-9]+)[-_]of[-_]([0-9]+)";
    Regex::new(pattern).expect("the pattern is sound")
});

/// As in `ckpt_prev.pt`, `state.pkl.bak` and `old-model.pt`.
static BACKUP_WORD: LazyLock<Regex> = LazyLock::new(|| {
    let words = "previous|prev|old|backup|bak";
    Regex::new(&format!(r"(?i)[-_.](?:{words})(\.|$)|^(?:{words})[-_.]")).expect("the pattern is sound")
});

/// Files with equal names, in this sense, are one set.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub numbers: Vec<u64>,
    /// It is one rank's share of a checkpoint.
    pub is_per_rank: bool,
}

impl Name {
    pub fn read(text: &str) -> Self {
        let shard = Shard::read(text);
        let text = shard.as_ref().map_or(text, |shard| &shard.rest).to_ascii_lowercase();
        let mut rest = text.strip_suffix(".h5").or(text.strip_suffix(".hdf5")).unwrap_or(&text);
        let mut name = Self { numbers: Vec::new(), is_per_rank: shard.is_some() };
        while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
            let (word, tail) = rest.split_at(start);
            let (digits, tail) =
                tail.split_at(tail.find(|c: char| !c.is_ascii_digit()).unwrap_or(tail.len()));
            if RANK_WORDS.iter().any(|rank| word.trim_end_matches(['_', '-', '.', '=']).ends_with(rank)) {
                name.is_per_rank = true;
            } else {
                name.numbers.push(digits.parse().unwrap_or(u64::MAX));
            }
            rest = tail;
        }
        name
    }
}

/// Which of their numbers is the step: the only one, or the only one in which the names differ.
pub fn step_position<'a>(mut names: impl Iterator<Item = &'a Name> + Clone) -> Option<usize> {
    let first = &names.next()?.numbers;
    if names.clone().any(|name| name.numbers.len() != first.len()) {
        return None;
    }
    let differs = |&at: &usize| first.len() == 1 || names.clone().any(|name| name.numbers[at] != first[at]);
    let mut positions = (0..first.len()).filter(differs);
    let first = positions.next();
    if positions.next().is_none() { first } else { None }
}

/// One of a number of files, by its own name.
pub struct Shard {
    /// The name without "K of N", which all of them share.
    pub rest: String,
    pub count: usize,
}

impl Shard {
    pub fn read(name: &str) -> Option<Self> {
        let found = SHARD.captures(name)?;
        let word = found[1].to_ascii_lowercase();
        let is_padded = found[3].starts_with('0') && found[2].len() == found[3].len();
        let is_progress = ["epoch", "step", "iter"].iter().any(|unit| word.contains(unit));
        let is_shard = RANK_WORDS.contains(&word.as_str()) || word == "data" || (is_padded && !is_progress);
        let rest = [&name[..found.get(2)?.start()], &name[found.get(3)?.end()..]].concat();
        is_shard.then_some(Self { rest, count: found[3].parse().ok()? })
    }
}

/// The path without its numbers and single letters. The saves of one series differ in nothing else.
pub fn series(path: &Path) -> Vec<String> {
    let text = path.to_string_lossy();
    text.split(|c: char| !c.is_alphabetic()).filter(|word| word.len() > 1).map(String::from).collect()
}

/// A job writes its best model so far only now and then, so that file is no part of its regular saves.
pub fn is_best(path: &Path) -> bool {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase().contains("best")
}

/// The path of which this one's name says that it is an earlier copy.
pub fn original_of_backup(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.to_str()?;
    BACKUP_WORD.is_match(name).then(|| path.with_file_name(&*BACKUP_WORD.replace(name, "$1")))
}
