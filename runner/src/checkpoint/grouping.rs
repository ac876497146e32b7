//! Which files are one save, where no format says so.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use super::listing::Match;
use super::name::{Shard, is_best, original_of_backup};
use super::{Fingerprint, Set};

/// The files of one save are written this many times closer together than two saves are.
const BURST: i128 = 4;

/// Matches with the same numbers are one set, such as a model and its optimiser, or one file for each rank.
pub fn by_name(mut matches: Vec<Match>) -> Vec<Set> {
    mark_ranks_without_a_word(&mut matches);
    let mut sets = Vec::new();
    let mut by_numbers: BTreeMap<(Vec<u64>, bool), Set> = BTreeMap::new();
    for Match { path, name, mut files } in matches {
        let key = (name.numbers.clone(), is_best(&path));
        let empty = Set { path, name: name.clone(), step: None, files: Vec::new() };
        if name.numbers.is_empty() && !name.is_per_rank {
            sets.push(Set { files, ..empty });
        } else {
            let set = by_numbers.entry(key).or_insert(empty);
            set.name.is_per_rank |= name.is_per_rank;
            set.files.append(&mut files);
        }
    }
    sets.extend(by_numbers.into_values());
    sets
}

/// In names such as `state.300.0`, the last number is a rank if it counts from 0 within one burst of writing.
fn mark_ranks_without_a_word(matches: &mut [Match]) {
    let mut saves: BTreeMap<&[u64], Vec<(u64, i128)>> = BTreeMap::new();
    for found in matches.iter().filter(|found| found.name.numbers.len() > 1) {
        if let (Some((&last, others)), Some(file)) = (found.name.numbers.split_last(), found.files.first()) {
            saves.entry(others).or_default().push((last, file.modified_nanos));
        }
    }
    let span = |save: &[(u64, i128)]| {
        let times = || save.iter().map(|&(_, time)| time);
        (times().min().unwrap_or(0), times().max().unwrap_or(0))
    };
    let is_burst = |(save, next): (&Vec<_>, &Vec<_>)| {
        let (first, last) = span(save);
        let counts_ranks = save.len() > 1 && save.iter().all(|&(rank, _)| rank < save.len() as u64);
        counts_ranks && BURST * (last - first) < span(next).0 - first
    };
    if saves.values().zip(saves.values().skip(1)).any(is_burst) {
        for found in matches.iter_mut().filter(|found| found.name.numbers.len() > 1) {
            found.name.numbers.pop();
            found.name.is_per_rank = true;
        }
    }
}

/// What is wrong with a set whose files are named "K of N", if some are missing.
pub fn missing_shards(set: &Set) -> Option<String> {
    let mut present: BTreeMap<(Option<&Path>, String, usize), usize> = BTreeMap::new();
    for file in &set.files {
        if let Some(Shard { rest, count }) = Shard::read(&file.path.file_name()?.to_string_lossy()) {
            *present.entry((file.path.parent(), rest, count)).or_default() += 1;
        }
    }
    let ((_, _, count), found) = present.into_iter().find(|((_, _, count), found)| found < count)?;
    Some(format!("it has {found} of its {count} shards"))
}

/// Files without a number in their names, which the job has been seen to rewrite together.
#[derive(Default)]
pub struct Companions {
    /// When each such file's last two saves were written, in microseconds.
    saves: HashMap<PathBuf, (Option<i64>, i64)>,
    /// The one that is written last comes first, and names the set.
    joined: Vec<PathBuf>,
}

impl Companions {
    /// Takes note of a whole save.
    pub fn learn(&mut self, save: &Fingerprint) {
        let has_number =
            save.path.file_stem().unwrap_or_default().as_encoded_bytes().iter().any(u8::is_ascii_digit);
        if save.files > 1 || has_number || is_best(&save.path) || original_of_backup(&save.path).is_some() {
            return;
        }
        let latest = save.modified_micros;
        let earlier = self.saves.get(&save.path).map(|&(_, earlier)| earlier);
        if earlier == Some(latest) {
            return;
        }
        self.saves.insert(save.path.clone(), (earlier, latest));
        let Some(earlier) = earlier else { return };
        let is_close =
            |a: i64, b: i64| BURST * i128::from(a.abs_diff(b)) < i128::from(latest) - i128::from(earlier);
        let mut together: Vec<_> = (self.saves.iter())
            .filter(|(path, (its_earlier, its_latest))| {
                path.parent() == save.path.parent()
                    && is_close(*its_latest, latest)
                    && its_earlier.is_some_and(|its_earlier| is_close(its_earlier, earlier))
            })
            .map(|(path, &(_, latest))| (std::cmp::Reverse(latest), path.clone()))
            .collect();
        together.sort();
        if together.len() > 1 {
            for (_, path) in together {
                if !self.joined.contains(&path) {
                    self.joined.push(path);
                }
            }
        }
    }

    /// Makes one set of those that are companions. Their paths start from `folder`.
    pub fn join(&self, folder: &Path, sets: &mut Vec<Set>) {
        let mut members = Vec::new();
        for path in self.joined.iter().map(|path| folder.join(path)) {
            members.extend(sets.extract_if(.., |set| set.path == path));
        }
        sets.extend(members.into_iter().reduce(|mut joined, mut next| {
            joined.files.append(&mut next.files);
            joined
        }));
    }
}
