//! The TERM with which Slurm ends a job.
//!
//! Invariants:
//! - relume sends no TERM to a process that has had Slurm's, and one at most to any other.
//! - A job that Slurm's TERM has not reached is first asked to save, unless it is being cancelled.
//! - No attempt begins between a TERM and Slurm's answer about it.

use std::time::Duration;

use relume_protocol::job_file::RequestBy;

use super::{Fate, Stage, Supervisor};

/// The processes of the job that get a TERM along with the runner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reached {
    Nobody,
    /// Those that `srun` has started, if the TERM is Slurm's.
    Tasks,
    Everyone,
}

impl Supervisor {
    pub(super) fn terminated(&mut self, now: Duration, reached: Reached, kill_wait: Duration) {
        self.allocation.is_asking_about_term = false;
        let is_slurms = !matches!(self.allocation.fate, None | Some(Fate::Runs(_) | Fate::Suspended));
        if !is_slurms {
            return self.signalled(now, libc::SIGTERM, reached == Reached::Everyone);
        }
        // It may come twice: from Slurm and from the batch script, or at both ends of a grace time.
        if self.allocation.halfway_to_kill.is_some() {
            return;
        }
        let deadline = now + kill_wait / 2;
        self.allocation.halfway_to_kill = Some(deadline);
        if reached != Reached::Nobody || !self.may_save_first(kill_wait) {
            return self.pass_term_on(now, reached == Reached::Everyone);
        }
        self.cancelled_by = Some(libc::SIGTERM);
        self.allocation.is_saving_last = true;
        match &mut self.save {
            Some(save) => save.deadline = save.deadline.min(deadline),
            None => self.await_save(now, deadline - now, None),
        }
    }

    fn may_save_first(&self, kill_wait: Duration) -> bool {
        // Whoever cancels a job may have seen it go wrong, and a save could replace its last good checkpoint.
        let is_cancelled = self.allocation.fate == Some(Fate::Ended) || self.is_cancel_meant;
        self.stage == Stage::Running
            && self.attempt.asked_to_stop.is_none()
            && self.settings.job.request().is_some()
            && self.save_time().is_none_or(|time| time < kill_wait)
            && !self.settings.observe
            && !is_cancelled
    }

    /// Ends the attempt once its last save is whole, or has failed.
    pub(super) fn reconcile_last_save(&mut self, now: Duration) {
        if self.save.is_none()
            && std::mem::take(&mut self.allocation.is_saving_last)
            && self.stage == Stage::Running
        {
            self.pass_term_on(now, false);
        }
    }

    fn pass_term_on(&mut self, now: Duration, has_had_it: bool) {
        let request = self.settings.job.request().map(|request| &request.by);
        let is_asked_by_term = matches!(request, Some(RequestBy::Signal { number: libc::SIGTERM, .. }));
        let stops_by_itself =
            self.attempt.asked_to_stop.is_some() && (is_asked_by_term || !self.attempt.is_stop_overdue);
        self.signalled(now, libc::SIGTERM, has_had_it || self.attempt.was_told || stops_by_itself);
    }
}
