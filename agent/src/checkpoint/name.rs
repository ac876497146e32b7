//! What the numbers in a checkpoint's name say.

/// A number after one of these is a rank's, and no part of the step.
const RANK_WORDS: [&str; 5] = ["rank", "proc", "shard", "part", "worker"];

/// Files with equal names, in this sense, are one set.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub numbers: Vec<u64>,
    /// It is one rank's share of a checkpoint.
    pub is_per_rank: bool,
}

impl Name {
    pub fn read(text: &str) -> Self {
        let text = text.to_ascii_lowercase();
        let mut rest = text.strip_suffix(".h5").or(text.strip_suffix(".hdf5")).unwrap_or(&text);
        let mut name = Self::default();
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
    positions.next().filter(|_| positions.next().is_none())
}
