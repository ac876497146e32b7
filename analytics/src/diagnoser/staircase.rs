//! Memory that grows in a few large, regular steps, such as one for each epoch.
//!
//! Such a job can reach its limit before any window of the forest holds enough steps, so this is a plain rule. It
//! speaks only when the limit is near.

use std::collections::VecDeque;
use std::time::Duration;

const STEPS: usize = 3;
/// A step takes at least this share of the limit, and follows at least this many level samples.
const LEAST_SHARE: f64 = 0.02;
const TREAD_SAMPLES: u32 = 4;
/// Regular steps differ by less than this factor, in height and in distance.
const ALIKE: f64 = 1.5;
/// The next step is expected after this share of the shortest distance so far.
const EARLY: f64 = 0.8;

#[derive(Default)]
pub struct Staircase {
    steps: VecDeque<Step>,
    last_bytes: Option<u64>,
    level_samples: u32,
}

struct Step {
    at: Duration,
    from_bytes: u64,
    to_bytes: u64,
    /// The job's count of progress.
    advances: u64,
}

pub struct Climb {
    pub from_bytes: u64,
    pub step_bytes: u64,
    pub period: Duration,
    /// Until the step that no longer fits.
    pub time_left: Duration,
}

impl Staircase {
    pub fn read(&mut self, now: Duration, used: u64, room: u64, advances: u64) -> Option<Climb> {
        let before = self.last_bytes.replace(used)?;
        let is_rising = used.saturating_sub(before) as f64 > LEAST_SHARE * used.saturating_add(room) as f64;
        match self.steps.back_mut() {
            Some(last) if used < last.from_bytes.midpoint(last.to_bytes) => self.steps.clear(),
            Some(last) if is_rising && self.level_samples < TREAD_SAMPLES => last.to_bytes = used,
            _ if is_rising => {
                self.steps.push_back(Step { at: now, from_bytes: before, to_bytes: used, advances })
            }
            _ => {}
        }
        self.level_samples = if is_rising { 0 } else { self.level_samples + 1 };
        self.steps.drain(..self.steps.len().saturating_sub(STEPS));

        let [first, second, third] = self.steps.make_contiguous() else { return None };
        let heights = [&first, &second, &third].map(|step| step.to_bytes - step.from_bytes);
        let (low, high) = (*heights.iter().min()?, *heights.iter().max()?);
        let gaps = [second.at - first.at, third.at - second.at];
        let (short, long) = (gaps[0].min(gaps[1]), gaps[0].max(gaps[1]));
        let is_regular = (high as f64) < ALIKE * low as f64 && long < short.mul_f64(ALIKE);
        // A program that sets up its arrays one by one has made no progress in between.
        let is_working = first.advances < second.advances && second.advances < third.advances;
        let (since, fitting) = (now - third.at, room / high);
        (is_regular && is_working && since < long.mul_f64(ALIKE) && fitting < 2).then(|| Climb {
            from_bytes: first.from_bytes,
            step_bytes: high,
            period: short,
            time_left: (short * fitting as u32 + short.mul_f64(EARLY)).saturating_sub(since),
        })
    }
}
