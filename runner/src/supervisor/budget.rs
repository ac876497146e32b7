//! When a job that keeps failing is tried again, and when it is not.

use std::collections::HashSet;
use std::time::Duration;

use crate::checkpoint::Resume;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Budget {
    /// Restarts since the job last got further.
    spent: u32,
    /// The steps that attempts resumed from. A later save may have a lower one, as after a reset of the count.
    resumed_from: HashSet<u64>,
    /// The furthest step that a job without checkpoints has reached.
    furthest: Option<u64>,
    /// Where the attempt before ended.
    last_step: Option<u64>,
}

impl Budget {
    pub fn start_from(&mut self, resume: Option<&Resume>) {
        self.resumed_from.extend(resume.and_then(|resume| resume.step));
    }

    /// Takes note of an attempt that ended at `step` and left `resume`, and says whether it made progress.
    /// Only work that the next attempt keeps is progress, and none is if the job failed just where it did before.
    pub fn account(&mut self, has_checkpoints: bool, step: Option<u64>, resume: Option<&Resume>) -> bool {
        let failed_as_before =
            std::mem::replace(&mut self.last_step, step).is_some_and(|last| Some(last) == step);
        let is_further =
            |it: &Resume| it.is_new && it.step.is_none_or(|step| !self.resumed_from.contains(&step));
        let got_further = if has_checkpoints { resume.is_some_and(is_further) } else { step > self.furthest };
        self.furthest = self.furthest.max(step);
        let is_progress = got_further && !failed_as_before;
        if is_progress {
            self.spent = 0;
        }
        is_progress
    }

    /// The wait before the next restart, or `None` if `limit` restarts in a row have made no progress.
    pub fn spend(&mut self, limit: u32) -> Option<Duration> {
        let backoff = match self.spent {
            spent if spent >= limit => return None,
            0 => Duration::ZERO,
            spent => FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(spent - 1)).min(LONGEST_BACKOFF),
        };
        self.spent += 1;
        Some(backoff)
    }
}
