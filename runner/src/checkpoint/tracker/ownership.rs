//! Whether a set that the job's globs match is the job's own.
//!
//! Linux does not tell a user who wrote a file. So this goes by the files that the job was seen to have open, by the
//! bytes that it wrote meanwhile, by what the journals of the other jobs in its folder claim, and last by names.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};

use relume_host::process_tree::Writes;

use super::JobNames;
use crate::checkpoint::{Fingerprint, Set};

const MOST_SAMPLES: usize = 64;
/// A file's time may lie this far before its last write, and a whole second where times have no fraction.
const CLOCK_GRAIN_MICROS: i64 = 20_000;

/// A job that has run in the same folder.
#[derive(Clone, Debug, Default)]
pub struct OtherJob {
    pub names: JobNames,
    pub is_running: bool,
    pub saves: HashSet<Fingerprint>,
}

/// What has been seen of the saves at one path, less its last number.
#[derive(Default)]
struct Series {
    /// The job had one open, or announced one, or its user chose one.
    is_proven: bool,
    /// The job's journal has one.
    has_standing: bool,
    /// How often one appeared while the job wrote enough bytes for it, and while it did not.
    explained: u32,
    unexplained: u32,
    /// One appeared beside another series' while a rival ran, and the job wrote enough for only one of the two.
    is_contested: bool,
    /// The latest, if the job wrote enough bytes for it.
    latest: Option<Appearance>,
    /// That one is among those that count as explained.
    is_latest_counted: bool,
}

/// The stretch of samples in which a save was written.
#[derive(Clone, Copy)]
struct Appearance {
    bytes: u64,
    /// The job's count of written bytes at the first and at the last of them.
    written_before: u64,
    written_after: u64,
}

impl Appearance {
    fn is_explained(&self) -> bool {
        2 * (self.written_after - self.written_before) >= self.bytes
    }

    /// Whether the same writes of the job's have been taken to explain both.
    fn shares_writes_with(&self, earlier: &Self) -> bool {
        let written = self.written_after - self.written_before.min(earlier.written_before);
        earlier.written_after > self.written_before && 4 * written < 3 * (self.bytes + earlier.bytes)
    }
}

#[derive(Default)]
pub struct Ownership {
    names: JobNames,
    /// When its first attempt began, in microseconds.
    began_micros: Option<i64>,
    find_others: Option<Box<dyn Fn() -> Vec<OtherJob> + Send>>,
    /// `None` until they are needed, since a sweep's folder may have thousands.
    others: Option<Vec<OtherJob>>,
    series: HashMap<PathBuf, Series>,
    samples: VecDeque<(i64, Writes)>,
}

fn series_of(path: &Path) -> PathBuf {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let is_digit = |c: char| c.is_ascii_digit();
    match stem.rfind(is_digit) {
        Some(last) => path.with_file_name(stem[..=last].trim_end_matches(is_digit)),
        None => path.with_file_name(&*stem),
    }
}

impl Ownership {
    pub fn new(
        names: JobNames,
        began_micros: Option<i64>,
        find_others: impl Fn() -> Vec<OtherJob> + Send + 'static,
    ) -> Self {
        Self { names, began_micros, find_others: Some(Box::new(find_others)), ..Self::default() }
    }

    pub(super) fn remember(&mut self, save: &Fingerprint, is_proven: bool) {
        let series = self.series.entry(series_of(&save.path)).or_default();
        series.has_standing = true;
        series.is_proven |= is_proven;
    }

    /// An earlier run of the job took this save for its own to the end.
    pub(super) fn inherit(&mut self, save: &Fingerprint) {
        self.series.entry(series_of(&save.path)).or_default().explained = 1;
    }

    /// The other jobs may have saved since their journals were last read.
    pub(super) fn forget_others(&mut self) {
        self.others = None;
    }

    pub(super) fn attempt_starts(&mut self, now_micros: i64) {
        self.samples = [(now_micros, Writes { bytes: Some(0), ..Writes::default() })].into();
        for series in self.series.values_mut() {
            series.latest = None;
        }
    }

    pub(super) fn sample(&mut self, now_micros: i64, writes: Writes) {
        self.samples.push_back((now_micros, writes));
        self.samples.drain(..self.samples.len().saturating_sub(MOST_SAMPLES));
    }

    /// Weighs a set that has changed just before the latest sample.
    pub(super) fn weigh(&mut self, set: &Set, save: &Fingerprint) {
        let Some(last_written) = set.files.iter().max_by_key(|file| file.modified_nanos) else { return };
        let grain = if save.modified_micros % 1_000_000 == 0 { 1_000_000 } else { CLOCK_GRAIN_MICROS };
        let before_it =
            self.samples.iter().rposition(|(time, _)| *time + grain < save.modified_micros).unwrap_or(0);
        let meanwhile =
            || self.samples.iter().skip(before_it.min(self.samples.len().saturating_sub(2))).map(|it| &it.1);
        // A write that began before these samples was still open at the first of them.
        let was_open = meanwhile().any(|writes| set.files.iter().any(|file| writes.open.contains(&file.id)));
        let counts: Option<Vec<u64>> = meanwhile().map(|writes| writes.bytes).collect();
        let counts = counts.filter(|counts| counts.len() > 1 && counts.is_sorted() && last_written.bytes > 0);
        let key = series_of(&save.path);
        if !self.series.contains_key(&key) {
            self.forget_others();
        }
        self.series.entry(key.clone()).or_default().is_proven |= was_open;
        if let Some(&[written_before, .., written_after]) = counts.as_deref() {
            self.count(key, Appearance { bytes: last_written.bytes, written_before, written_after });
        }
    }

    fn count(&mut self, key: PathBuf, appearance: Appearance) {
        let is_explained = appearance.is_explained();
        let shares_writes = |(other, series): &(&PathBuf, &Series)| {
            **other != key && series.latest.is_some_and(|latest| appearance.shares_writes_with(&latest))
        };
        let sharers: Vec<PathBuf> =
            self.series.iter().filter(shares_writes).map(|(it, _)| it.clone()).collect();
        let is_contested = is_explained && !sharers.is_empty() && {
            self.find_others();
            self.others().any(|other| other.is_running)
        };
        let series = self.series.entry(key.clone()).or_default();
        series.latest = is_explained.then_some(appearance);
        series.unexplained += u32::from(!is_explained);
        series.explained += u32::from(is_explained);
        series.is_latest_counted = is_explained;
        if is_contested {
            for key in sharers.into_iter().chain([key]) {
                let series = self.series.entry(key).or_default();
                series.is_contested = true;
                series.explained -= u32::from(std::mem::take(&mut series.is_latest_counted));
            }
        }
    }

    /// Reads the other jobs' journals, unless that has been done.
    pub(super) fn find_others(&mut self) {
        if self.others.is_none() {
            self.others = Some(self.find_others.as_ref().map(|find| find()).unwrap_or_default());
        }
    }

    fn others(&self) -> impl Iterator<Item = &OtherJob> + Clone {
        self.others.iter().flatten()
    }

    fn is_named_for_us(&self, path: &Path) -> bool {
        self.names.distinguish(path, &JobNames::default())
            && self.others().all(|other| self.names.distinguish(path, &other.names))
    }

    fn is_numbered_for_us(&self, path: &Path) -> bool {
        self.others().all(|other| self.names.distinguish_by_number(path, &other.names))
    }

    /// Such a file is no part of a save of this job's, though both may have the same step.
    pub(super) fn is_named_for_another(&self, path: &Path) -> bool {
        self.objection_by_name(path).is_some() && !self.is_named_for_us(path)
    }

    /// Why a set that appeared while no runner watched the job is not its own.
    pub(super) fn objection_to_found(&self, save: &Fingerprint, is_guessed: bool) -> Option<String> {
        let (key, path) = (series_of(&save.path), &save.path);
        let is_in_own_series = self.series.get(&key).is_some_and(|series| series.has_standing);
        let claims = |other: &&OtherJob| {
            let continues_its_series = || other.saves.iter().any(|it| series_of(&it.path) == key);
            other.saves.contains(save) || (!is_in_own_series && continues_its_series())
        };
        if let Some(other) = self.others().find(claims) {
            return Some(format!("it is a save of the job {}", other.names.name));
        } else if !is_guessed || is_in_own_series || self.is_named_for_us(path) {
            return None;
        }
        self.objection_by_name(path).or_else(|| {
            let is_later = self.began_micros.is_some_and(|began| save.modified_micros > began);
            is_later.then(|| "the job was not seen to write it".into())
        })
    }

    fn objection_by_name(&self, path: &Path) -> Option<String> {
        let other = self.others().find(|other| other.names.distinguish(path, &self.names))?;
        Some(format!("it is named for the job {}", other.names.name))
    }

    /// Why a set that appeared during an attempt, at a path that was only guessed, is not the job's own.
    pub(super) fn objection_to_seen(&self, save: &Fingerprint) -> Option<String> {
        let unseen = Series::default();
        let series = self.series.get(&series_of(&save.path)).unwrap_or(&unseen);
        if series.is_proven || self.is_named_for_us(&save.path) {
            return None;
        } else if let Some(objection) = self.objection_by_name(&save.path) {
            return Some(objection);
        } else if series.unexplained > 0 && 3 * series.unexplained >= series.explained {
            return Some("it appeared while the job wrote nothing of its size".into());
        } else if self.is_numbered_for_us(&save.path) {
            return None;
        } else if series.is_contested && series.explained == 0 {
            return Some("it appeared together with another job's, and nothing shows which is whose".into());
        }
        let is_unexplained = series.explained == 0 && !series.has_standing;
        let rival =
            self.others().find(|other| other.saves.contains(save) || (is_unexplained && other.is_running))?;
        Some(format!("it may be a save of the job {}", rival.names.name))
    }
}
