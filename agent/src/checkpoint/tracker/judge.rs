//! Verdicts on the sets that an attempt writes.

use std::collections::HashSet;
use std::time::Duration;

use relume_protocol::event::What;
use relume_protocol::job_file::Format;

use super::{Ending, Report, Tracked, Tracker, holds};
use crate::checkpoint::files::{self, Evidence, SeenOpen};
use crate::checkpoint::formats::{self, Check};
use crate::checkpoint::listing::is_as_listed;
use crate::checkpoint::{FileId, Set, Standing, Unreadable, Verdict};

/// A set that nobody here has open counts as being written for this long after it last changed.
const STILL_SAVING: Duration = Duration::from_secs(5);

impl Tracker {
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
            self.tracked[index].needs_evidence()
                || (*verdict != Some(Verdict::Whole) && now.saturating_sub(*changed_at) > STILL_SAVING / 2)
        };
        let unsettled: Vec<usize> = self.unsettled(now).filter(is_in_doubt).collect();
        let written = if unsettled.is_empty() { HashSet::new() } else { written() };
        for &index in &unsettled {
            let tracked = &mut self.tracked[index];
            // It was listed before the descriptors were, and may have been written to and closed in between.
            let is_open = tracked.set.files.iter().any(|file| written.contains(&file.id))
                || !is_as_listed(&tracked.set)?;
            tracked.was_seen_closed |= !is_open;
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

    /// Gives the new sets a verdict, and returns the newest that turned out whole.
    pub(super) fn judge(&mut self, now: Duration, ending: Option<Ending>) -> Option<usize> {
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
                if tracked.needs_evidence() {
                    let evidence = Evidence {
                        set: &tracked.set,
                        now: &tracked.fingerprint,
                        is_sealed: tracked.check == Check::Sealed,
                        before: before.as_ref(),
                        has_fallback: has_fallback || (ending.is_some() && self.kept.newest().is_some()),
                        unannounced: self.announces,
                        renamed: self.is_renamed(&tracked.set),
                        superseded: Some(tracked.fingerprint.modified_micros) < last_written,
                        is_open: tracked.is_open,
                        seen_open: tracked.seen_open,
                        earlier_bytes: tracked.earlier_bytes,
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
        if ending != Some(Ending::Unobserved) && !formats::is_backup(self.spec.format, set) {
            // A dump's number is no step of the job's.
            let (path, step) =
                (set.path.display().to_string(), set.step.filter(|_| self.spec.format != Format::Criu));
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
        } else if saw_it_finish || !self.tracked[index].needs_evidence() {
            self.settle(index, if self.has_slots { Standing::Slot } else { Standing::Whole });
        } else if ending == Some(Ending::Abrupt) && self.last_whole.is_none() {
            self.tracked[index].is_last_gasp = true;
        } else {
            self.last_whole = Some(fingerprint.clone());
        }
    }

    /// Copies a checkpoint that the next save will destroy, if there is no other to fall back on.
    fn keep_if_sole(&mut self, index: usize) {
        let set = &self.tracked[index].set;
        // GROMACS replaces its file by a rename.
        let will_be_overwritten =
            (self.has_slots || set.name.numbers.is_empty()) && self.spec.format != Format::Gromacs;
        let is_sole = self.tracked.iter().filter(|tracked| self.is_whole(tracked)).count() == 1;
        if !is_sole || !will_be_overwritten || self.is_renamed(set) {
            return;
        }
        match self.kept.keep(set, self.in_use.as_deref()) {
            Ok(Some(stored)) => {
                self.is_copy_doubted = false;
                let (path, stored) = (set.path.display().to_string(), stored.display().to_string());
                self.reports.push(Report::Event(What::CheckpointStored {
                    path,
                    stored,
                    replicas: Vec::new(),
                    copy_ms: None,
                }));
            }
            Ok(None) => {}
            Err(error) => tracing::warn!("cannot keep a copy of {:?}: {error}", set.path),
        }
    }
}
