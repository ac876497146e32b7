//! Follows one job's checkpoints over time, and chooses the one to resume from.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use relume_protocol::event::What;
use relume_protocol::job_file::{Checkpoint, Format};

use super::files::{self, Evidence};
use super::kept::Kept;
use super::listing::{self, Glob, Unreadable};
use super::{FileId, Fingerprint, Set, Standing, Verdict, lammps};

/// A set that nobody here has open counts as being written for this long after it last changed.
const STILL_SAVING: Duration = Duration::from_secs(5);

/// How the last attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Clean,
    Abrupt,
    /// Before this run of relume.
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
    changed_at_last_look: bool,
    open_looks: u32,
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
    /// The job writes to a name twice, so numbers in names may be slots and not steps.
    overwrites: bool,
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
            overwrites: false,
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
        let unsettled: Vec<usize> = self.unsettled(now).collect();
        let written = if unsettled.is_empty() { HashSet::new() } else { written() };
        for &index in &unsettled {
            let tracked = &mut self.tracked[index];
            let is_open = tracked.set.files.iter().any(|file| written.contains(&file.id));
            tracked.open_looks = if is_open { tracked.open_looks + 1 } else { 0 };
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
        }
        let whole = || (0..self.tracked.len()).rev().filter(|&index| self.is_whole(&self.tracked[index]));
        let chosen = whole().find(|&index| !self.tracked[index].is_doubted).or_else(|| whole().next());

        let mut saw_torn = false;
        for index in chosen.map_or(0, |chosen| chosen + 1)..self.tracked.len() {
            saw_torn |= self.reject(index);
        }
        let resume = match chosen.map(|index| &self.tracked[index]) {
            Some(tracked) => Some(Resume {
                path: tracked.set.path.clone(),
                step: self.step(&tracked.set),
                is_new: tracked.is_new,
                is_proven: self.spec.format != Format::Files
                    || self.standings.contains_key(&tracked.fingerprint),
            }),
            None => self.kept.newest().map(|path| Resume {
                is_new: self.in_use.as_ref() != Some(&path),
                path,
                step: None,
                is_proven: true,
            }),
        };
        self.in_use = resume.as_ref().map(|resume| resume.path.clone());
        for tracked in &mut self.tracked {
            (tracked.is_new, tracked.open_looks) = (false, 0);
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
            self.overwrites |=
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
                changed_at_last_look: true,
                open_looks: old.map_or(0, |old| old.open_looks),
                is_new: true,
                verdict,
                rejection_reported: false,
                is_doubted: false,
            });
        }
        let mut tracked = std::mem::take(&mut self.tracked);
        tracked.retain(|old| unchanged.contains(&old.fingerprint));
        tracked.iter_mut().for_each(|old| old.changed_at_last_look = false);
        tracked.append(&mut changed);

        let counts =
            |tracked: &&Tracked| self.standings.get(&tracked.fingerprint) != Some(&Standing::Excluded);
        let by_step = self.spec.format != Format::Files
            || tracked.iter().filter(counts).all(|tracked| self.step(&tracked.set).is_some());
        tracked.sort_by_key(|tracked| {
            (by_step.then_some(tracked.set.step.unwrap_or(u64::MAX)), tracked.fingerprint.modified_micros)
        });
        self.tracked = tracked;
        Ok(())
    }

    fn step(&self, set: &Set) -> Option<u64> {
        set.step.filter(|_| self.spec.format != Format::Files || !self.overwrites)
    }

    /// The sets that this attempt may still be writing.
    fn unsettled(&self, now: Duration) -> impl Iterator<Item = usize> {
        (0..self.tracked.len()).filter(move |&index| {
            let Tracked { fingerprint, changed_at, open_looks, is_new, .. } = &self.tracked[index];
            let patience = if *open_looks > 0 { self.spec.save_within } else { STILL_SAVING };
            *is_new && !self.standings.contains_key(fingerprint) && now.saturating_sub(*changed_at) < patience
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
        let mut before = self.last_whole.clone();
        let mut completed = None;
        for index in 0..self.tracked.len() {
            let tracked = &self.tracked[index];
            let is_announced = announced.iter().any(|path| holds(&tracked.set, path));
            let standing = self.standings.get(&tracked.fingerprint).copied();
            if is_announced && standing == Some(Standing::Whole) {
                self.settle(index, Standing::Announced);
            } else if standing.is_none() && (tracked.is_new || is_announced) {
                if self.spec.format == Format::Files {
                    let evidence = Evidence {
                        now: &tracked.fingerprint,
                        before: before.as_ref(),
                        unannounced: self.announces,
                        renamed: self.is_renamed(&tracked.set),
                        superseded: Some(tracked.fingerprint.modified_micros) < last_written,
                        open_looks: tracked.open_looks,
                        changed: tracked.changed_at_last_look,
                        at_rest: now.saturating_sub(tracked.changed_at),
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
                before = Some(self.tracked[index].fingerprint.clone());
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
            let (path, step) = (set.path.display().to_string(), self.step(set));
            self.reports.push(Report::Event(What::CheckpointCompleted {
                path,
                bytes: fingerprint.bytes,
                step,
            }));
        }
        let saw_it_finish = matches!(ending, None | Some(Ending::Clean)) || self.is_renamed(set);
        if is_announced {
            self.settle(index, Standing::Announced);
        } else if saw_it_finish || self.spec.format != Format::Files {
            self.settle(index, Standing::Whole);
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
        let will_be_overwritten = self.overwrites || self.globs.iter().any(|glob| !glob.has_wildcard());
        if self.tracked.len() > 1 || !will_be_overwritten || self.is_renamed(set) {
            return;
        }
        match self.kept.keep(set, self.in_use.as_deref()) {
            Ok(Some(stored)) => {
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
