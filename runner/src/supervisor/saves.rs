//! How long a job's saves take, and when the next one is due.

use std::time::Duration;

use relume_protocol::event::Cadence;
use relume_protocol::job_file::{Checkpoint, Interval};
use relume_protocol::units::seconds;

/// The mean time between failures that `interval = "auto"` assumes until a controller has chosen.
const ASSUMED_MTBF: Duration = Duration::from_secs(86_400);
/// It then saves no more often than this, and first after this long.
const SHORTEST_AUTO: Duration = Duration::from_secs(600);
const SHORTEST_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Saves {
    /// The slowest recent time from a request to its checkpoint.
    latency: Option<Duration>,
    /// The same for the time between two checkpoints.
    period: Option<Duration>,
    last_in_attempt: Option<Duration>,
    /// The last start, request or checkpoint.
    since: Duration,
    /// The controller's interval for this attempt, and how many of its saves share a copy.
    chosen: Option<(Duration, u32)>,
    /// Saves in a row that were not to be copied.
    uncopied: u32,
}

/// One slow save counts at once, and fades over the next few.
fn slowest(before: Option<Duration>, latest: Duration) -> Option<Duration> {
    Some(before.map_or(latest, |before| latest.max(before.mul_f64(0.8))))
}

impl Saves {
    /// `wait` is what an earlier run measured. Only the one of the two that applies to the job is ever read.
    pub fn taking(wait: Option<Duration>) -> Self {
        Self { latency: wait, period: wait, ..Self::default() }
    }

    pub fn attempt_started(&mut self, now: Duration) {
        self.since = now;
        self.last_in_attempt = None;
        self.chosen = None;
    }

    pub fn follow(&mut self, cadence: &Cadence) {
        self.chosen = Some((seconds(cadence.interval_s).max(Duration::from_secs(1)), cadence.saves_per_copy));
    }

    /// Whether the save that is asked for now may stay on this node.
    pub fn skips_copy(&mut self, is_periodic: bool) -> bool {
        let skips =
            is_periodic && self.chosen.is_some_and(|(_, saves_per_copy)| self.uncopied + 1 < saves_per_copy);
        self.uncopied = if skips { self.uncopied + 1 } else { 0 };
        skips
    }

    pub fn requested(&mut self, now: Duration) {
        self.since = now;
    }

    pub fn completed(&mut self, now: Duration, was_requested: bool) {
        if was_requested {
            self.latency = slowest(self.latency, now - self.since);
        }
        // Two that are found by one look say nothing of the time between them.
        if let Some(last) = self.last_in_attempt.replace(now).filter(|&last| now > last) {
            self.period = slowest(self.period, now - last);
        }
        self.since = now;
    }

    /// How long to expect to wait for a new checkpoint.
    pub fn wait(&self, spec: &Checkpoint) -> Option<Duration> {
        if spec.request.is_some() { self.latency } else { self.period }
    }

    pub fn deadline(&self, spec: &Checkpoint) -> Duration {
        self.latency
            .map_or(spec.save_within, |latency| (10 * latency).max(SHORTEST_DEADLINE).min(spec.save_within))
    }

    pub fn next_due(&self, spec: &Checkpoint) -> Option<Duration> {
        let interval = match (spec.interval, self.chosen) {
            (Interval::Never, _) => return None,
            (Interval::Every(interval), _) | (Interval::Auto, Some((interval, _))) => interval,
            // Young's optimum, the square root of twice the cost times the mean time between failures.
            (Interval::Auto, None) => {
                let cost = self.latency.unwrap_or_default().as_secs_f64();
                Duration::from_secs_f64((2.0 * cost * ASSUMED_MTBF.as_secs_f64()).sqrt()).max(SHORTEST_AUTO)
            }
        };
        Some(self.since + interval)
    }
}
