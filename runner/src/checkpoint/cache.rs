//! Weighs the job's own files against the store's copies, and fetches a copy if it is the newer.
//!
//! A copy goes back to where the application wrote it if none of its files is there. Otherwise those are the
//! application's, which are never replaced, and the copy is resumed from the runner's own folder.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use relume_protocol::event::EventKind;
use relume_store::StoreError;
use relume_store::fence::StoredSet;

use super::copier::Copier;
use super::listing::gather;
use super::name::series;
use super::{Choice, ChoiceError, Ending, Report, Resume, Tracker, Whole, standing_of};
use crate::store_lease::StoreLease;

/// The folder in a state folder for a copy that cannot go back.
pub(super) const RESTORED: &str = "restored";

pub struct CheckpointCache {
    lease: Arc<StoreLease>,
    copier: Copier,
    folder: PathBuf,
    /// For copies that cannot go back.
    aside: PathBuf,
    /// The stored set that the last attempt resumed from, and the path that it was given.
    resumed: Option<(String, PathBuf)>,
    doubted: HashSet<String>,
    damaged: HashSet<String>,
    has_chosen: bool,
    /// The chosen set is on its way to the store, so its being opened says nothing of the job.
    pub(super) is_reading_choice: bool,
}

fn is_same(a: &StoredSet, b: &StoredSet) -> bool {
    standing_of(a).0 == standing_of(b).0
}

/// The log has the order in which the saves were seen. For one that it lacks, two nodes' clocks may differ, so steps
/// decide within a series of names.
fn is_older(own: &StoredSet, stored: &StoredSet, log: &[StoredSet]) -> bool {
    let place = |set: &StoredSet| log.iter().rposition(|logged| is_same(logged, set));
    let are_alike = series(Path::new(&own.path)) == series(Path::new(&stored.path));
    match (place(own).zip(place(stored)), own.step.zip(stored.step)) {
        (Some((own, stored)), _) => own < stored,
        (None, Some((own, stored))) if are_alike => own < stored,
        _ => own.modified_micros < stored.modified_micros,
    }
}

fn made_at(copy: &Path) -> StoredSet {
    let modified = copy
        .parent()
        .and_then(|folder| folder.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok());
    StoredSet {
        modified_micros: modified.map_or(0, |since| since.as_micros() as i64),
        ..StoredSet::default()
    }
}

impl CheckpointCache {
    pub fn new(lease: Arc<StoreLease>, copier: Copier, folder: &Path, state: &Path) -> Self {
        let (folder, aside) = (folder.to_owned(), state.join(RESTORED));
        Self {
            lease,
            copier,
            folder,
            aside,
            resumed: None,
            doubted: HashSet::new(),
            damaged: HashSet::new(),
            has_chosen: false,
            is_reading_choice: false,
        }
    }

    /// Has the newest set that these reports call complete copied. A copy on this node is then only the source, and is
    /// not reported as stored.
    pub(super) fn stock(&self, tracker: &Tracker, reports: &mut Vec<Report>) {
        let mut newest: Option<Whole> = None;
        reports.retain(|report| match report {
            Report::Event(EventKind::CheckpointCompleted { path, .. }) => {
                newest = tracker.whole_at(Path::new(path)).or(newest.take());
                true
            }
            Report::Event(EventKind::CheckpointStored { stored, .. }) => {
                if let Some(whole) = &mut newest {
                    whole.kept = Path::new(stored).parent().map(Path::to_owned);
                }
                false
            }
            _ => true,
        });
        if let Some(whole) = newest {
            self.copier.offer(whole);
        }
    }

    /// Improves on the tracker's choice. Nothing is fetched unless an attempt `follows` on this node.
    pub(super) fn choose(
        &mut self,
        tracker: &mut Tracker,
        mut choice: Choice,
        (ending, doubt_last, follows): (Ending, bool, bool),
        reports: &mut Vec<Report>,
    ) -> Result<Choice, ChoiceError> {
        self.is_reading_choice = false;
        // What a runner finds when it arrives is no news, and would pass for the job's latest save.
        reports.retain(|report| {
            self.has_chosen || !matches!(report, Report::Event(EventKind::CheckpointCompleted { .. }))
        });
        if let Some((name, _)) = self.resumed.as_ref()
            && doubt_last
        {
            self.doubted.insert(name.clone());
        }
        let own = choice.resume.as_ref().and_then(|resume| tracker.whole_at(&resume.path));
        let log = self.lease.sets();
        let mut candidates = log.clone();
        choice.ever_whole |= !candidates.is_empty();
        let is_doubted = |own: &StoredSet| {
            candidates.iter().any(|set| self.doubted.contains(&set.name) && is_same(own, set))
        };
        // What no glob matches is the tracker's copy, which is as old as its making.
        let rival = own
            .as_ref()
            .map(|own| own.entry.clone())
            .or_else(|| choice.resume.as_ref().map(|copy| made_at(&copy.path)));
        let rival = rival.filter(|rival| !is_doubted(rival));
        // What this runner's last attempt wrote is the newest, whatever another node's clock said of an earlier one.
        let is_newest =
            self.has_chosen && own.is_some() && choice.resume.as_ref().is_some_and(|resume| resume.is_new);
        candidates.retain(|set| {
            !self.damaged.contains(&set.name)
                && (choice.resume.is_none() || !self.doubted.contains(&set.name))
        });
        candidates.sort_by_key(|set| !self.doubted.contains(&set.name));
        let is_better = |stored: &&StoredSet| {
            !is_newest && rival.as_ref().is_none_or(|rival| is_older(rival, stored, &log))
        };

        for stored in candidates.iter().rev().take_while(is_better) {
            if !follows {
                return Ok(choice);
            }
            self.lease.set_in_use(Some(&stored.name));
            let path = self.folder.join(&stored.path).display().to_string();
            let mut reject = |reason: String| {
                reports.push(Report::Event(EventKind::CheckpointRejected { path: path.clone(), reason }))
            };
            let is_new = self.resumed.as_ref().is_none_or(|(name, _)| *name != stored.name);
            match self
                .fetch(tracker, stored, |error| reject(format!("its copy {error}, and another copy serves")))
            {
                Ok(path) => {
                    self.resumed = Some((stored.name.clone(), path.clone()));
                    self.has_chosen = true;
                    return Ok(Choice {
                        resume: Some(Resume { path, step: stored.step, is_new, is_proven: true }),
                        ..choice
                    });
                }
                Err(error @ StoreError::Damaged { .. }) => {
                    reject(format!("no store has a good copy; for one, {error}"));
                    self.damaged.insert(stored.name.clone());
                }
                Err(error) => return Err(error.into()),
            }
        }

        let copy = own.as_ref().and_then(|own| candidates.iter().find(|stored| is_same(&own.entry, stored)));
        self.lease.set_in_use(copy.map(|stored| stored.name.as_str()));
        self.resumed =
            copy.zip(own.as_ref()).map(|(stored, own)| (stored.name.clone(), own.set.path.clone()));
        self.has_chosen = true;
        // A set in doubt is tried here first, unless the job goes on elsewhere.
        let is_worth_a_copy = choice
            .resume
            .as_ref()
            .is_some_and(|it| it.is_new && (it.is_proven || !ending.is_abrupt() || !follows));
        self.is_reading_choice = is_worth_a_copy && copy.is_none();
        if is_worth_a_copy && let Some(own) = own {
            self.copier.offer(own);
        }
        Ok(choice)
    }

    /// Returns the path to resume from.
    fn fetch(
        &self,
        tracker: &mut Tracker,
        stored: &StoredSet,
        passed_over: impl FnMut(&StoreError),
    ) -> Result<PathBuf, StoreError> {
        let local =
            |cause: io::Error| StoreError::Local(format!("cannot restore {:?}: {cause}", stored.path));
        let own_path = self.folder.join(&stored.path);
        let parent = own_path.ancestors().nth(stored.depth.max(1)).unwrap_or(&self.folder);
        let name = own_path.strip_prefix(parent).unwrap_or(&own_path);
        // Beside the target, so that its files can be linked into place, and hidden, so that no glob matches it.
        let beside = parent.join(format!(".relume-restored-{}", self.lease.placement));
        let is_free = own_path.symlink_metadata().is_err() && fs::create_dir_all(parent).is_ok();
        let draft = if is_free { &beside } else { &self.aside };
        [&beside, &self.aside].into_iter().for_each(|earlier| drop(fs::remove_dir_all(earlier)));
        self.lease
            .store
            .restore(stored, draft, passed_over)
            .inspect_err(|_| drop(fs::remove_dir_all(draft)))?;
        if !is_free || !put_back(draft, parent).map_err(local)? {
            return Ok(draft.join(name));
        }
        let (fingerprint, standing) = standing_of(stored);
        tracker.remember(&fingerprint, standing);
        // So that the tracker takes it for the set in use, and not for one that the next attempt wrote.
        tracker
            .choose(Duration::ZERO, Ending::Unobserved, false)
            .map_err(|error| local(io::Error::other(error)))?;
        Ok(own_path)
    }
}

/// Moves the files below `draft` to the same places below `parent`, unless one of those is taken.
fn put_back(draft: &Path, parent: &Path) -> io::Result<bool> {
    let mut files = Vec::new();
    gather(draft, &mut files).map_err(io::Error::other)?;
    let target = |path: &Path| parent.join(path.strip_prefix(draft).unwrap_or(path));
    if files.iter().any(|file| target(&file.path).symlink_metadata().is_ok()) {
        return Ok(false);
    }
    for file in &files {
        let target = target(&file.path);
        // Unlike a rename, a link replaces nothing. Where there are no links, the draft serves.
        if fs::create_dir_all(target.parent().unwrap_or(parent))
            .and_then(|()| fs::hard_link(&file.path, &target))
            .is_err()
        {
            return Ok(false);
        }
    }
    fs::remove_dir_all(draft).map(|()| true)
}
