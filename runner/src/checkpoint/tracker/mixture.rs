//! Sets of several files that a job overwrites. A kill between two of them leaves a mix of two saves, in which each
//! file is complete.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use crate::checkpoint::name::is_best;
use crate::checkpoint::{FileInfo, Fingerprint, Set};

/// What has been seen of the files that this job's saves rewrite. Files are known by their names.
#[derive(Default)]
pub(super) struct Overwrites {
    /// The last whole save at each path.
    last_whole: HashMap<PathBuf, Fingerprint>,
    /// Some save has rewritten these.
    rewritten: HashSet<OsString>,
    /// The job has gone on from a save without rewriting these, as it does with its settings.
    optional: HashSet<OsString>,
}

/// The files of a set that its latest save has not reached.
pub(super) struct Stale {
    pub names: Vec<OsString>,
    /// They are small, and no save is known to have rewritten them.
    pub may_be_constant: bool,
}

fn name(file: &FileInfo) -> &OsStr {
    file.path.file_name().unwrap_or_default()
}

fn times(set: &Set) -> (i64, i64) {
    let all = || set.files.iter().map(FileInfo::modified_micros);
    (all().min().unwrap_or(0), all().max().unwrap_or(0))
}

impl Overwrites {
    pub fn remember(&mut self, whole: &Fingerprint) {
        if whole.files > 1 {
            self.last_whole.insert(whole.path.clone(), whole.clone());
        }
    }

    pub fn forget_all_but(&mut self, present: &HashSet<&Fingerprint>) {
        let paths: HashSet<_> = present.iter().map(|fingerprint| &fingerprint.path).collect();
        self.last_whole.retain(|path, _| paths.contains(path));
    }

    /// Takes note of a set that has turned out whole, before it is remembered.
    pub fn learn_from(&mut self, set: &Set, now: &Fingerprint) {
        if let Some(before) = self.last_whole.get(&now.path).filter(|before| before.files == now.files) {
            let fresh = set.files.iter().filter(|file| file.modified_micros() > before.modified_micros);
            self.rewritten.extend(fresh.map(|file| name(file).to_owned()));
        }
    }

    pub fn excuse(&mut self, names: Vec<OsString>) {
        self.optional.extend(names);
    }

    pub fn stale_files<'a>(
        &self,
        set: &Set,
        now: &Fingerprint,
        others: impl Iterator<Item = &'a Set>,
    ) -> Option<Stale> {
        if set.files.len() < 2 {
            return None;
        }
        let before =
            self.last_whole.get(&now.path).filter(|it| it.files >= now.files).map(|it| it.modified_micros);
        let is_of_save_before = |file: &FileInfo| {
            before
                .filter(|&before| file.modified_micros() <= before && before < now.modified_micros)
                .is_some_and(|before| {
                    let was_in_its_burst =
                        2 * (before - file.modified_micros()) <= now.modified_micros - before;
                    was_in_its_burst || set.name.is_per_rank || self.rewritten.contains(name(file))
                })
        };
        let (oldest, newest) = times(set);
        let is_between = |other: &&Set| {
            let (first, last) = times(other);
            oldest < first && last < newest
        };
        let between: Vec<&Set> = others.filter(is_between).collect();
        // Another save has written a file of this name since.
        let is_overtaken = |file: &FileInfo| {
            let Ok(below) = file.path.strip_prefix(&set.path) else { return false };
            between.iter().any(|other| {
                let (first, last) = times(other);
                let namesake = other.path.join(below);
                first - file.modified_micros() > last - first
                    && other.files.iter().any(|it| it.path == namesake)
            })
        };
        let is_needed = |file: &&FileInfo| {
            set.name.is_per_rank || !(self.optional.contains(name(file)) || is_best(&file.path))
        };
        let stale: Vec<_> = set
            .files
            .iter()
            .filter(is_needed)
            .filter(|file| is_of_save_before(file) || is_overtaken(file))
            .collect();
        let are_small = 10 * stale.iter().map(|file| file.bytes).sum::<u64>() < now.bytes;
        let are_new_to_us = stale.iter().all(|file| !self.rewritten.contains(name(file)));
        (!stale.is_empty()).then(|| Stale {
            names: stale.iter().map(|file| name(file).to_owned()).collect(),
            may_be_constant: are_small && are_new_to_us && !set.name.is_per_rank,
        })
    }
}
