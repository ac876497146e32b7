//! Whether an attempt went on from its checkpoint: was that opened, and did the steps carry on?
//!
//! Invariants:
//! - `ignored` takes both: no checkpoint of the job's was opened, and its steps are those of a start.
//! - A count that has been seen to fall, as one does in each epoch, never shows a start. The numbers of saves still do.
//! - What was not seen is `unknown`.

pub(crate) mod check;
mod opens;
#[cfg(test)]
mod tests;

use std::time::Duration;

use relume_protocol::event::ResumeVerdict;
use serde::{Deserialize, Serialize};

use crate::progress::Trail;
pub use opens::{Opened, Opens};

/// A job that shows no steps has accepted its checkpoint if it still runs this long after opening it.
const ACCEPTED_AFTER: Duration = Duration::from_secs(2);

/// The checkpoint that the next attempt is given.
pub struct ChosenFiles {
    /// `None` where they cannot be watched.
    pub opens: Option<Opens>,
    pub step: Option<u64>,
    /// The step is read from the file, and so is one that the job counts. A number in a name may be anything.
    pub is_step_exact: bool,
}

/// What earlier attempts have shown of the job's steps. The runner's journal keeps it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepHistory {
    /// The first two steps of an attempt that started from the beginning, and its epoch if it named one.
    pub start: Option<[u64; 2]>,
    pub start_epoch: Option<u64>,
    /// The job's step when its latest save was seen.
    pub at_save: Option<u64>,
    pub has_fallen: bool,
}

impl StepHistory {
    pub fn learn(&mut self, trail: &Trail, is_from_start: bool) {
        self.has_fallen |= trail.has_fallen;
        if is_from_start && let Some(start) = trail.first_rise() {
            self.start = Some(start);
            self.start_epoch = trail.first_epoch;
        }
    }
}

/// What has been seen of an attempt that was given a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// `None` if a read could have gone unseen.
    pub opened: Option<Opened>,
    pub since_opened: Duration,
    pub trail: Trail,
    /// The steps of the checkpoint, and whether the job counts in them.
    pub checkpoint_step: Option<u64>,
    pub is_step_exact: bool,
    /// The attempt's first save, with its step if that is known.
    pub first_save: Option<Option<u64>>,
    /// Once it has ended: whether that was with status 0.
    pub has_succeeded: Option<bool>,
}

#[derive(Debug, PartialEq)]
enum Steps {
    CarriedOn(String),
    BeganAgain(String),
    /// They could be either.
    Ambiguous,
    NotYet,
}

fn printed_steps(it: &Evidence, history: &StepHistory, has_saved: bool) -> Steps {
    let exact = if it.is_step_exact { it.checkpoint_step } else { None };
    let carried_on = |step| Steps::CarriedOn(format!("its steps carried on at {step}"));
    let Some(&first) = it.trail.first.first() else { return Steps::NotYet };
    if let Some((epoch, _)) = it.trail.first_epoch.zip(history.start_epoch).filter(|(now, start)| now > start)
    {
        return Steps::CarriedOn(format!("it carried on in epoch {epoch}"));
    } else if exact == Some(first) && first > 0 {
        return carried_on(first);
    }
    // One step may be no more than a line that names the checkpoint, or the 0 of a bar that is about to skip ahead.
    let is_final = has_saved || it.has_succeeded.is_some();
    let Some([first, second]) = it.trail.first_rise().or(is_final.then_some([first; 2])) else {
        return Steps::NotYet;
    };
    // Without a start to compare with, a count begins at 0 or at its stride.
    let [start, next] = history.start.unwrap_or([second - first, 2 * (second - first)]);
    let saved = exact.or(history.at_save).or(it.checkpoint_step).unwrap_or(0);
    let is_beyond_start = |step: u64| step > next + (next - start);
    match history.start {
        None if first == second => Steps::Ambiguous,
        None if first == 0 && second > saved / 2 => Steps::Ambiguous,
        _ if first >= next && first > 0 => carried_on(first),
        _ if is_beyond_start(second) && second > start.midpoint(saved) => carried_on(second),
        _ if saved >= next && first <= start && !is_beyond_start(second) => Steps::BeganAgain(format!(
            "its steps began again at {first}, after it had saved near step {saved}"
        )),
        _ => Steps::Ambiguous,
    }
}

fn saved_steps(it: &Evidence) -> Steps {
    match it.first_save.map(|step| step.zip(it.checkpoint_step)) {
        None => Steps::NotYet,
        Some(Some((new, old))) if new < old => {
            Steps::BeganAgain(format!("it has saved number {new}, after its checkpoint was number {old}"))
        }
        // A number in a name rises also if it is the time of day.
        Some(Some((new, old)))
            if new > old && it.is_step_exact && it.trail.first.is_empty() && it.is_read() =>
        {
            Steps::CarriedOn(format!("its next save is of step {new}"))
        }
        Some(_) => Steps::Ambiguous,
    }
}

impl Evidence {
    fn is_read(&self) -> bool {
        self.opened.is_some_and(|opened| opened.is_read)
    }
}

/// The verdict with its evidence, or `None` while more may be seen.
pub fn judge(it: &Evidence, history: &StepHistory) -> Option<(ResumeVerdict, String)> {
    use ResumeVerdict::{Ignored, Resumed, Unknown};
    let has_saved = it.first_save.is_some() || it.opened.is_some_and(|opened| opened.is_overwritten);
    let steps = match (printed_steps(it, history, has_saved), saved_steps(it)) {
        (Steps::NotYet, by_saves) => by_saves,
        (Steps::Ambiguous, by_saves @ Steps::BeganAgain(_)) => by_saves,
        (printed, _) => printed,
    };
    let unopened = match it.opened {
        Some(_) => "the checkpoint was not opened on this node",
        None => "relume could not see whether the checkpoint was opened",
    };
    let shows_steps = history.start.is_some() || history.at_save.is_some() || !it.trail.first.is_empty();
    let is_over = it.has_succeeded.is_some();
    Some(match steps {
        Steps::CarriedOn(how) if it.is_read() => (Resumed, format!("it opened the checkpoint, and {how}")),
        Steps::CarriedOn(how) => (Resumed, how),
        Steps::BeganAgain(_) if it.is_read() && history.has_fallen => {
            (Resumed, "it opened the checkpoint; its count starts over from time to time".into())
        }
        Steps::BeganAgain(how) if it.is_read() => (Unknown, format!("it opened the checkpoint, but {how}")),
        Steps::BeganAgain(_) if history.has_fallen => match saved_steps(it) {
            Steps::BeganAgain(how) if it.opened.is_some() => {
                (Ignored, format!("the checkpoint was not opened, and {how}"))
            }
            Steps::NotYet if it.opened.is_some() && it.checkpoint_step.is_some() && !is_over => return None,
            _ => (Unknown, format!("{unopened}, and its count starts over from time to time")),
        },
        Steps::BeganAgain(how) if it.opened.is_none() => (Unknown, format!("{how}, and {unopened}")),
        Steps::BeganAgain(how) => (Ignored, format!("the checkpoint was not opened, and {how}")),
        _ if it.has_succeeded == Some(false) && it.first_save.is_none() => {
            (Unknown, "it ended before it had shown where it was".into())
        }
        Steps::NotYet if !is_over && (shows_steps || it.since_opened < ACCEPTED_AFTER) => return None,
        _ if it.is_read() => (Resumed, "it opened the checkpoint, and went on".into()),
        // It may yet load the checkpoint, or give itself away by its next save.
        _ if !is_over && it.first_save.is_none() => return None,
        _ => (Unknown, format!("{unopened}, and no step count shows where it went on")),
    })
}
