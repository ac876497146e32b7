//! Follows one job's checkpoints over time, and chooses the one to resume from.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use relume_protocol::event::What;
use relume_protocol::job_file::{Checkpoint, Format};

use super::files::{self, Evidence, SeenOpen};
use super::kept::Kept;
use super::listing::{self, Glob, Unreadable};
use super::name::step_position;
use super::{FileId, Fingerprint, Set, Standing, Verdict, lammps};

/// A set that nobody here has open counts as being written for this long after it last changed.
const STILL_SAVING: Duration = Duration::from_secs(5);

/// How the last attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// By itself, with status 0.
    Clean,
    /// It exited when it was told to, and may or may not have finished a save.
    Stopped,
    Abrupt,
    /// Before this run of relume, and not by a crash of relume's.
    Unobserved,
}

/// Something for the runner to record.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Standing(Fingerprint, Standing),
    Event(What),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Resume {
    pub path: PathBuf,
    pub step: Option<u64>,
    /// It appeared since the last choice.
    pub is_new: bool,
    /// More than its looks speak for it: the format's own check, or having seen its writer finish.
    pub is_proven: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub resume: Option<Resume>,
    /// Some set is torn.
    pub saw_torn: bool,
    /// The job has had a whole checkpoint at some time.
    pub ever_whole: bool,
}

struct Tracked {
    set: Set,
    fingerprint: Fingerprint,
    changed_at: Duration,
    is_open: bool,
    /// It outlasts the closing of the file, which may have been the death of its writer.
    seen_open: Option<SeenOpen>,
    /// It is listed before the job's descriptors are, so only a later look shows what it was when closed.
    closed_at: Duration,
    /// It looks whole, but the job died just after writing it.
    is_last_gasp: bool,
    /// It has changed since the last choice.
    is_new: bool,
    verdict: Option<Verdict>,
    rejection_reported: bool,
    /// Resuming from it failed at once. This is not stored: the fault may have been elsewhere.
    is_doubted: bool,
}

pub struct Tracker {
    spec: Checkpoint,
    folder: PathBuf,
    globs: Vec<Glob>,
    kept: Kept,
    standings: HashMap<Fingerprint, Standing>,
    /// Paths that the job or the user named, which no glob need match.
    named: BTreeSet<PathBuf>,
    just_announced: HashSet<PathBuf>,
    announces: bool,
    /// Paths whose last change was a rename onto them.
    pub(super) renamed: HashSet<PathBuf>,
    /// Oldest first.
    tracked: Vec<Tracked>,
    last_whole: Option<Fingerprint>,
    /// See [`Standing::Slot`].
    has_slots: bool,
    /// Resuming from the newest copy failed at once.
    is_copy_doubted: bool,
    in_use: Option<PathBuf>,
    reports: Vec<Report>,
}

impl Tracker {
    /// `past` is what earlier runs settled, oldest first. Copies go below `state`.
    pub fn new(spec: &Checkpoint, folder: &Path, state: &Path, past: &[(Fingerprint, Standing)]) -> Self {
        let glob = |path: &String| match spec.format {
            Format::Lammps => Glob::new(folder, &path.replace('%', "base")),
            Format::Files => Glob::new(folder, path),
        };
        let mut tracker = Self {
            spec: spec.clone(),
            folder: folder.to_owned(),
            globs: spec.paths.iter().map(glob).collect(),
            kept: Kept::new(state.join("kept")),
            standings: HashMap::new(),
            named: BTreeSet::new(),
            just_announced: HashSet::new(),
            announces: false,
            renamed: HashSet::new(),
            tracked: Vec::new(),
            last_whole: None,
            has_slots: false,
            is_copy_doubted: false,
            in_use: None,
            reports: Vec::new(),
        };
        for (fingerprint, standing) in past {
            tracker.remember(fingerprint, *standing);
        }
        tracker
    }

    pub(super) fn folders(&self) -> impl Iterator<Item = &Path> {
        self.globs.iter().map(|glob| glob.base.as_path())
    }

    pub fn take_reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }

    /// The job says that the checkpoint at `path` is complete.
    pub fn announce(&mut self, path: &Path) {
        let path = self.name(path);
        self.just_announced.insert(path);
    }

    /// Why a user cannot resume from `path`, if there is a reason.
    pub fn objection_to(&mut self, path: &Path) -> Result<Option<String>, Unreadable> {
        let path = self.name(path);
        self.refresh(Duration::ZERO)?;
        Ok(match self.tracked.iter().find(|tracked| holds(&tracked.set, &path)) {
            None => Some("there is no such checkpoint".into()),
            Some(Tracked { verdict: Some(Verdict::Torn(reason) | Verdict::Foreign(reason)), .. }) => {
                Some(reason.clone())
            }
            Some(tracked) => (tracked.fingerprint.bytes == 0).then(|| "it is empty".into()),
        })
    }

    /// Sets aside every checkpoint that exists now, but for `from`.
    pub fn start_over(&mut self, from: Option<&Path>) -> Result<(), Unreadable> {
        let from = from.map(|path| self.name(path));
        self.refresh(Duration::ZERO)?;
        self.kept.disown().map_err(Unreadable::at(&self.folder))?;
        for index in 0..self.tracked.len() {
            let is_from = from.as_ref().is_some_and(|path| holds(&self.tracked[index].set, path));
            self.settle(index, if is_from { Standing::Chosen } else { Standing::Excluded });
        }
        Ok(())
    }

    /// Looks at the folder while the job runs, and says whether a save is under way. `written` gives the files that
    /// the job has open for writing.
    pub fn poll(
        &mut self,
        now: Duration,
        written: impl FnOnce() -> HashSet<FileId>,
    ) -> Result<bool, Unreadable> {
        self.refresh(now)?;
        // Finding out who has what open takes a walk through /proc. Where the format gives the verdict, that is
        // needed only to tell a save that pauses from one that was given up.
        let is_in_doubt = |&index: &usize| {
            let Tracked { verdict, changed_at, .. } = &self.tracked[index];
            self.spec.format == Format::Files
                || (*verdict != Some(Verdict::Whole) && now.saturating_sub(*changed_at) > STILL_SAVING / 2)
        };
        let unsettled: Vec<usize> = self.unsettled(now).filter(is_in_doubt).collect();
        let written = if unsettled.is_empty() { HashSet::new() } else { written() };
        for &index in &unsettled {
            let tracked = &mut self.tracked[index];
            let is_open = tracked.set.files.iter().any(|file| written.contains(&file.id));
            if is_open || tracked.is_open {
                tracked.closed_at = now;
            }
            tracked.is_open = is_open;
            if is_open {
                let looks = tracked.seen_open.map_or(1, |seen| seen.looks + 1);
                tracked.seen_open = Some(SeenOpen { looks, bytes: tracked.fingerprint.bytes });
            }
        }
        if let Some(newest) = self.judge(now, None) {
            self.keep_if_sole(newest);
        }
        Ok(self.unsettled(now).next().is_some())
    }

    /// The newest whole checkpoint, once no process of the job is left. With `doubt_last`, the one that was chosen
    /// last is passed over for as long as there is another.
    pub fn choose(&mut self, now: Duration, ending: Ending, doubt_last: bool) -> Result<Choice, Unreadable> {
        self.refresh(now)?;
        self.judge(now, Some(ending));
        for tracked in self.tracked.iter_mut().filter(|tracked| !tracked.is_new) {
            tracked.is_doubted |= doubt_last && self.in_use.as_ref() == Some(&tracked.set.path);
            // With no checkpoint before it, what it falls back to is the beginning.
            if tracked.is_doubted && tracked.is_last_gasp {
                tracked.verdict =
                    Some(Verdict::Torn("the job died while writing it, and cannot resume from it".into()));
            }
        }
        let whole = || (0..self.tracked.len()).rev().filter(|&index| self.is_whole(&self.tracked[index]));
        let copy = self.kept.newest();
        let is_copy_doubted = self.is_copy_doubted || (doubt_last && copy == self.in_use);
        let has_good_copy = copy.is_some() && !is_copy_doubted;
        let undoubted = whole().find(|&index| !self.tracked[index].is_doubted);
        let chosen = undoubted.or_else(|| whole().next().filter(|_| !has_good_copy));
        self.is_copy_doubted = is_copy_doubted;

        let mut saw_torn = false;
        for index in chosen.map_or(0, |chosen| chosen + 1)..self.tracked.len() {
            saw_torn |= self.reject(index);
        }
        let resume = match chosen.map(|index| &self.tracked[index]) {
            Some(tracked) => Some(Resume {
                path: tracked.set.path.clone(),
                step: tracked.set.step,
                is_new: tracked.is_new,
                is_proven: self.spec.format != Format::Files
                    || self.standings.contains_key(&tracked.fingerprint),
            }),
            None => copy.map(|path| Resume {
                is_new: self.in_use.as_ref() != Some(&path),
                path,
                step: None,
                is_proven: true,
            }),
        };
        self.in_use = resume.as_ref().map(|resume| resume.path.clone());
        for tracked in &mut self.tracked {
            (tracked.is_new, tracked.is_open, tracked.seen_open) = (false, false, None);
        }
        Ok(Choice { resume, saw_torn, ever_whole: self.last_whole.is_some() })
    }

    /// Adds a path to those that are listed.
    fn name(&mut self, path: &Path) -> PathBuf {
        let path: PathBuf = self.folder.join(path).components().collect();
        let path = if self.spec.format == Format::Lammps { lammps::base_of(&path) } else { path };
        self.named.insert(path.clone());
        path
    }

    fn remember(&mut self, fingerprint: &Fingerprint, standing: Standing) {
        if matches!(standing, Standing::Announced | Standing::Chosen) {
            self.name(&fingerprint.path);
        }
        self.announces |= standing == Standing::Announced;
        self.has_slots |= standing == Standing::Slot;
        if !matches!(standing, Standing::Torn | Standing::Excluded) {
            self.last_whole = Some(fingerprint.clone());
        }
        self.standings.insert(fingerprint.clone(), standing);
    }

    fn settle(&mut self, index: usize, standing: Standing) {
        let fingerprint = self.tracked[index].fingerprint.clone();
        self.remember(&fingerprint, standing);
        self.reports.push(Report::Standing(fingerprint, standing));
    }

    /// Lists the sets, has the format check those that changed, and puts them in order.
    fn refresh(&mut self, now: Duration) -> Result<(), Unreadable> {
        let matches = listing::list(&self.globs, self.named.iter())?;
        let present: HashSet<&PathBuf> = matches.iter().map(|found| &found.path).collect();
        self.named.retain(|path| present.contains(path));
        self.renamed.retain(|path| present.contains(path));
        let sets = match self.spec.format {
            Format::Files => files::group(matches),
            Format::Lammps => lammps::group(matches)?,
        };

        let known: HashMap<&Path, usize> =
            (self.tracked.iter().map(|old| old.set.path.as_path())).zip(0..).collect();
        let mut unchanged = HashSet::new();
        let mut changed = Vec::new();
        for mut set in sets {
            let fingerprint = set.fingerprint(&self.folder);
            let old = known.get(set.path.as_path()).map(|&index| &self.tracked[index]);
            if old.is_some_and(|old| old.fingerprint == fingerprint) {
                unchanged.insert(fingerprint);
                continue;
            }
            self.has_slots |=
                old.is_some_and(|old| old.is_new && self.standings.contains_key(&old.fingerprint));
            let verdict = match self.spec.format {
                Format::Files => None,
                Format::Lammps => {
                    let (verdict, step) = lammps::inspect(&set)?;
                    set.step = step.or(set.step);
                    Some(verdict)
                }
            };
            changed.push(Tracked {
                set,
                fingerprint,
                changed_at: now,
                is_open: false,
                seen_open: old
                    .filter(|old| !self.standings.contains_key(&old.fingerprint))
                    .and_then(|old| old.seen_open),
                closed_at: now,
                is_last_gasp: false,
                is_new: true,
                verdict,
                rejection_reported: false,
                is_doubted: false,
            });
        }
        let mut tracked = std::mem::take(&mut self.tracked);
        tracked.retain(|old| unchanged.contains(&old.fingerprint));
        tracked.append(&mut changed);

        self.tracked = tracked;
        self.put_in_order();
        self.forget_deleted();
        Ok(())
    }

    /// By step where that is known, else by time.
    fn put_in_order(&mut self) {
        if self.spec.format == Format::Files {
            let counts = |it: &&Tracked| self.standings.get(&it.fingerprint) != Some(&Standing::Excluded);
            let names = self.tracked.iter().filter(counts).map(|tracked| &tracked.set.name);
            let position = step_position(names).filter(|_| !self.has_slots);
            for Tracked { set, .. } in &mut self.tracked {
                set.step = position.and_then(|at| set.name.numbers.get(at).copied());
            }
        }
        self.tracked.sort_by_key(|it| (it.set.step.unwrap_or(u64::MAX), it.fingerprint.modified_micros));
    }

    /// What speaks against a set is kept, in case its folder is only away for a while.
    fn forget_deleted(&mut self) {
        if self.standings.len() > 2 * self.tracked.len() + 100 {
            let present: HashSet<_> = self.tracked.iter().map(|tracked| &tracked.fingerprint).collect();
            let is_against = |standing| matches!(standing, Standing::Torn | Standing::Excluded);
            self.standings.retain(|set, standing| is_against(*standing) || present.contains(set));
        }
    }

    /// The sets that this attempt may still be writing.
    fn unsettled(&self, now: Duration) -> impl Iterator<Item = usize> {
        (0..self.tracked.len()).filter(move |&index| {
            let Tracked { fingerprint, changed_at, is_open, is_new, verdict, .. } = &self.tracked[index];
            let is_undecided =
                !self.standings.contains_key(fingerprint) && !matches!(verdict, Some(Verdict::Foreign(_)));
            let patience = if *is_open { self.spec.save_within } else { STILL_SAVING };
            *is_new && is_undecided && now.saturating_sub(*changed_at) < patience
        })
    }

    fn is_whole(&self, tracked: &Tracked) -> bool {
        match self.standings.get(&tracked.fingerprint) {
            Some(Standing::Torn | Standing::Excluded) => false,
            Some(_) => tracked.verdict.as_ref().is_none_or(|verdict| *verdict == Verdict::Whole),
            None => tracked.verdict == Some(Verdict::Whole),
        }
    }

    /// Gives the new sets a verdict, and returns the newest that turned out whole.
    fn judge(&mut self, now: Duration, ending: Option<Ending>) -> Option<usize> {
        let announced = std::mem::take(&mut self.just_announced);
        let last_written = self.tracked.iter().map(|tracked| tracked.fingerprint.modified_micros).max();
        for path in announced.iter().filter(|path| !self.named.contains(*path)) {
            tracing::warn!(
                "the job announced {path:?}, which is not there; a relative path starts from the job's folder"
            );
        }
        let mut before = self.last_whole.clone();
        let (mut completed, mut has_fallback) = (None, false);
        for index in 0..self.tracked.len() {
            let tracked = &self.tracked[index];
            let is_announced = announced.iter().any(|path| holds(&tracked.set, path));
            let standing = self.standings.get(&tracked.fingerprint).copied();
            if is_announced && matches!(standing, Some(Standing::Whole | Standing::Slot)) {
                self.settle(index, Standing::Announced);
            } else if standing.is_none() && (tracked.is_new || is_announced) {
                if self.spec.format == Format::Files {
                    let evidence = Evidence {
                        now: &tracked.fingerprint,
                        before: before.as_ref(),
                        has_fallback: has_fallback || (ending.is_some() && self.kept.newest().is_some()),
                        oldest_micros: tracked
                            .set
                            .files
                            .iter()
                            .map(|file| (file.modified_nanos / 1000) as i64)
                            .min()
                            .unwrap_or(0),
                        holds_temporary: tracked.set.files.iter().any(|file| {
                            file.path
                                .strip_prefix(&tracked.set.path)
                                .is_ok_and(|below| listing::is_temporary(&below.to_string_lossy()))
                        }),
                        is_per_rank: tracked.set.name.is_per_rank,
                        unannounced: self.announces,
                        renamed: self.is_renamed(&tracked.set),
                        superseded: Some(tracked.fingerprint.modified_micros) < last_written,
                        is_open: tracked.is_open,
                        seen_open: tracked.seen_open,
                        at_rest: now.saturating_sub(tracked.closed_at),
                    };
                    let verdict = files::inspect(&evidence, self.spec.settle, ending);
                    self.tracked[index].verdict = Some(if is_announced { Verdict::Whole } else { verdict });
                }
                if self.tracked[index].verdict == Some(Verdict::Whole) {
                    self.complete(index, is_announced, ending);
                    completed = Some(index);
                }
            }
            if self.is_whole(&self.tracked[index]) {
                (before, has_fallback) = (Some(self.tracked[index].fingerprint.clone()), true);
            }
        }
        completed
    }

    fn is_renamed(&self, set: &Set) -> bool {
        self.renamed.contains(&set.path) || set.files.iter().all(|file| file.touched_since)
    }

    fn complete(&mut self, index: usize, is_announced: bool, ending: Option<Ending>) {
        let Tracked { set, fingerprint, .. } = &self.tracked[index];
        if ending != Some(Ending::Unobserved) {
            let (path, step) = (set.path.display().to_string(), set.step);
            self.reports.push(Report::Event(What::CheckpointCompleted {
                path,
                bytes: fingerprint.bytes,
                step,
            }));
        }
        let saw_it_finish = matches!(ending, None | Some(Ending::Clean)) || self.is_renamed(set);
        // Within one attempt, steps only rise: a number such as a loss does not.
        self.has_slots |= self.tracked[index + 1..].iter().any(|higher| {
            higher.is_new
                && self.standings.contains_key(&higher.fingerprint)
                && higher.fingerprint.modified_micros < fingerprint.modified_micros
        });
        if is_announced {
            self.settle(index, Standing::Announced);
        } else if saw_it_finish || self.spec.format != Format::Files {
            self.settle(index, if self.has_slots { Standing::Slot } else { Standing::Whole });
        } else if ending == Some(Ending::Abrupt) && self.last_whole.is_none() {
            self.tracked[index].is_last_gasp = true;
        } else {
            self.last_whole = Some(fingerprint.clone());
        }
    }

    /// Says once why a set is passed over, and returns whether it is torn.
    fn reject(&mut self, index: usize) -> bool {
        let tracked = &self.tracked[index];
        let (reason, is_torn) = match (self.standings.get(&tracked.fingerprint), &tracked.verdict) {
            (Some(Standing::Excluded), _) => return false,
            (_, Some(Verdict::Torn(reason))) => (reason.as_str(), true),
            (_, Some(Verdict::Foreign(reason))) => (reason.as_str(), false),
            (Some(Standing::Torn), _) => ("an earlier run found it torn", true),
            _ => ("resuming from it failed at once", false),
        };
        if !tracked.rejection_reported {
            let (path, reason) = (tracked.set.path.display().to_string(), reason.to_owned());
            self.reports.push(Report::Event(What::CheckpointRejected { path, reason }));
            self.tracked[index].rejection_reported = true;
            if is_torn && self.spec.format == Format::Files {
                self.settle(index, Standing::Torn);
            }
        }
        is_torn
    }

    /// Copies a checkpoint that the next save will destroy, if there is no other to fall back on.
    fn keep_if_sole(&mut self, index: usize) {
        let set = &self.tracked[index].set;
        let will_be_overwritten = self.has_slots || set.name.numbers.is_empty();
        let is_sole = self.tracked.iter().filter(|tracked| self.is_whole(tracked)).count() == 1;
        if !is_sole || !will_be_overwritten || self.is_renamed(set) {
            return;
        }
        match self.kept.keep(set, self.in_use.as_deref()) {
            Ok(Some(stored)) => {
                self.is_copy_doubted = false;
                let (path, stored) = (set.path.display().to_string(), stored.display().to_string());
                self.reports.push(Report::Event(What::CheckpointStored { path, stored }));
            }
            Ok(None) => {}
            Err(error) => tracing::warn!("cannot keep a copy of {:?}: {error}", set.path),
        }
    }
}

fn holds(set: &Set, path: &Path) -> bool {
    set.path == path || set.files.iter().any(|file| file.path == path)
}
