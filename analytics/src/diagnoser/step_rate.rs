//! When a job will end, at its recent pace.

use std::collections::VecDeque;
use std::time::Duration;

use relume_protocol::sample::JobSample;
use relume_protocol::units::seconds;

const KEPT_STEPS: usize = 32;
const FEWEST_STEPS: usize = 4;

#[derive(Default)]
pub struct StepRate {
    /// When each of the last step counts was first seen.
    seen: VecDeque<(Duration, u64)>,
}

impl StepRate {
    pub fn time_to_end(&mut self, now: Duration, job: &JobSample) -> Option<Duration> {
        let step = job.step?;
        match self.seen.back() {
            Some(&(_, last)) if last == step => {}
            Some(&(_, last)) if last > step => self.seen = VecDeque::from([(now, step)]),
            _ => self.seen.push_back((now, step)),
        }
        self.seen.drain(..self.seen.len().saturating_sub(KEPT_STEPS));
        if self.seen.len() < FEWEST_STEPS {
            return None;
        }
        let (since, first) = self.seen[0];
        let seconds_per_step = (now - since).as_secs_f64() / (step - first) as f64;
        Some(seconds(job.total?.saturating_sub(step) as f64 * seconds_per_step))
    }
}
