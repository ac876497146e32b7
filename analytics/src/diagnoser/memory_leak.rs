//! Memory that cannot be reclaimed keeps growing.

use std::time::Duration;

use relume_protocol::counters::ProcessCounter as C;
use relume_protocol::sample::Process;
use relume_protocol::units::{seconds, size, span};

use super::reading::Reading;
use super::staircase::Staircase;
use super::suspects::Suspects;
use super::{Harm, KEEP_SCORE, OPEN_SCORE};
use crate::features::Features;
use crate::model::Model;
use crate::signals::Signals;

const MEMORY_SAMPLES: f64 = 24.0;
/// For a leak that shows only over more samples than the next.
const SLOW_MEMORY_SAMPLES: f64 = 2000.0;
const SLOW_SAMPLES: usize = 100;
/// Growth is worth a finding once it has taken this share of the room that is left.
const NOTABLE_SHARE: f64 = 0.01;
const NOTABLE_BESIDE_JOBS: f64 = 0.05;
/// Memory is rising if it passed its peak within this many samples.
const RISING_SAMPLES: u32 = 12;
/// One large allocation takes most of a second to be touched.
const SHORTEST_WINDOW: Duration = Duration::from_millis(1200);

const STAIRCASE_CONFIDENCE: f64 = 0.8;

#[derive(Default)]
pub struct MemoryLeak {
    suspects: Suspects,
    slow_suspects: Suspects,
    staircase: Staircase,
    /// Where the growth that is now suspect began.
    from_bytes: Option<u64>,
    peak_bytes: u64,
    samples_since_peak: u32,
}

impl MemoryLeak {
    pub fn read(&mut self, signals: &Signals, features: &Features, model: &Model) -> Option<Reading> {
        let growths = || signals.members().map(|member| (member, member.growth_bytes));
        self.suspects.weigh(MEMORY_SAMPLES, growths());
        self.slow_suspects.weigh(SLOW_MEMORY_SAMPLES, growths());
        let (used, room) = (signals.memory_bytes?, signals.room_bytes?);

        // Of its own limit: memory that others take shortens the time left, and brings the job to no brink.
        let limit = signals.job.and_then(|job| job.memory_limit_bytes).unwrap_or(used.saturating_add(room));
        let used_share = (used as f64 / limit.max(1) as f64).min(1.0);
        let climb = signals
            .job
            .and_then(|job| self.staircase.read(signals.sample.monotonic, used, room, job.advances));
        if let Some(climb) = climb {
            let evidence = format!(
                "memory has grown from {} to {}, by {} every {}; there is room for {} more such steps below {}",
                size(climb.from_bytes),
                size(used),
                size(climb.step_bytes),
                span(climb.period),
                room / climb.step_bytes,
                size(used.saturating_add(room)),
            );
            let harm = Harm::NearingLimit { time_left: climb.time_left, used_share, is_rising: true };
            return Some(Reading::new(STAIRCASE_CONFIDENCE, harm, self.suspects.culprit(signals), evidence));
        }

        // The shortest window that is sure gives the most recent rate.
        let growths =
            features.growths().filter(|it| signals.sample.interval * it.row.span as u32 >= SHORTEST_WINDOW);
        let scored = growths.filter_map(|growth| Some((model.score(&growth.row)?, growth)));
        let best =
            scored.reduce(|best, next| if best.0 >= OPEN_SCORE || best.0 >= next.0 { best } else { next });
        let Some((score, growth)) = best.filter(|&(score, _)| score >= KEEP_SCORE) else {
            self.from_bytes = None;
            self.peak_bytes = 0;
            return None;
        };
        let from_bytes = *self.from_bytes.get_or_insert(growth.from_bytes);
        self.samples_since_peak = if used > self.peak_bytes { 0 } else { self.samples_since_peak + 1 };
        self.peak_bytes = self.peak_bytes.max(used);

        let time_left = seconds(room as f64 / growth.bytes_per_second);
        let evidence = format!(
            "memory has grown from {} to {}, now by {} a second; at that rate it reaches {} in {}",
            size(from_bytes),
            size(used),
            size(growth.bytes_per_second as u64),
            size(used.saturating_add(room)),
            span(time_left),
        );
        let harm =
            Harm::NearingLimit { time_left, used_share, is_rising: self.samples_since_peak < RISING_SAMPLES };
        let is_beside_jobs = signals.job.is_none() && !signals.sample.jobs.is_empty();
        let notable = if is_beside_jobs { NOTABLE_BESIDE_JOBS } else { NOTABLE_SHARE } * room as f64;
        let suspects = if growth.row.span > SLOW_SAMPLES { &self.slow_suspects } else { &self.suspects };
        // The node's own count includes processes that the agent cannot see.
        let grown = used.saturating_sub(from_bytes);
        let is_large =
            |it: &&Process| signals.job.is_some() || it.counters.get(C::AnonBytes) >= Some(grown / 10);
        let culprit = suspects.prime(signals.activities).map(|it| it.0).filter(is_large);
        let reading = Reading {
            matters: grown as f64 >= notable,
            ..Reading::new(score, harm, culprit.map(Into::into), evidence)
        };
        Some(if signals.sample.processes.is_empty() { reading.lacking("processes") } else { reading })
    }
}
