//! Tells a node's live frames from a backlog, without comparing wall clocks.
//!
//! The collector's monotonic clock minus the node's is constant while frames arrive as they are made. It falls while
//! a backlog is being read, and it is higher than usual for frames that were held up.

use std::time::Duration;

/// Frames are live only after keeping pace for this many tolerances.
const SETTLE: f64 = 4.0;
/// In seconds.
const LEAST_TOLERANCE: f64 = 0.25;
const MAX_DELAY: f64 = 5.0;
/// A delay that stays the same for this long is a clock that stood still, as in a suspend. A queue would drain.
const STEADY: f64 = 60.0;
/// Two monotonic clocks may drift apart by this share.
const DRIFT: f64 = 0.001;

#[derive(Default)]
pub struct Pace(Option<Anchor>);

struct Anchor {
    agent_run: u64,
    /// On the node's clock.
    since: f64,
    last: f64,
    /// The lowest difference between the clocks.
    offset: f64,
    delay: f64,
    /// Since when frames have been late, and by what difference.
    late: Option<(f64, f64)>,
}

impl Pace {
    /// By how many seconds the last frame was later than the fastest have been.
    pub fn delay(&self) -> f64 {
        self.0.as_ref().map_or(0.0, |anchor| anchor.delay)
    }

    /// Whether a frame that was made at `made`, on the node's clock, is live now that it is read at `now`.
    pub fn is_live(&mut self, agent_run: u64, made: Duration, interval: Duration, now: Duration) -> bool {
        let made = made.as_secs_f64();
        let offset = now.as_secs_f64() - made;
        let tolerance = (interval.as_secs_f64() / 2.0).max(LEAST_TOLERANCE);
        let anchor = self
            .0
            .take()
            .filter(|anchor| anchor.agent_run == agent_run && offset > anchor.offset - tolerance);
        let anchor = self.0.insert(anchor.unwrap_or(Anchor {
            agent_run,
            since: made,
            last: made,
            offset,
            delay: 0.0,
            late: None,
        }));
        if offset > anchor.offset {
            anchor.offset = offset.min(anchor.offset + DRIFT * (made - anchor.last));
        }
        anchor.last = made;
        anchor.late = match anchor.late {
            _ if offset - anchor.offset <= MAX_DELAY => None,
            Some((since, steady)) if (offset - steady).abs() < tolerance => Some((since, steady)),
            _ => Some((made, offset)),
        };
        if anchor.late.is_some_and(|(since, _)| made - since >= STEADY) {
            anchor.offset = offset;
        }
        anchor.delay = (offset - anchor.offset).max(0.0);
        made - anchor.since >= SETTLE * tolerance && anchor.delay <= MAX_DELAY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of frames made each second and read at these times, those that are live.
    fn live(read_at: impl Iterator<Item = f64>) -> Vec<u64> {
        let mut pace = Pace::default();
        let mut is_live = |made, now| {
            pace.is_live(1, Duration::from_secs(made), Duration::from_secs(1), Duration::from_secs_f64(now))
        };
        (0..).zip(read_at).filter(|&(made, now)| is_live(made, now)).map(|(made, _)| made).collect()
    }

    #[test]
    fn a_day_of_backlog_is_not_live_and_what_follows_it_is() {
        let backlog = (0..86_400).map(|frame| f64::from(frame) / 5000.0);
        assert_eq!(live(backlog.chain([18.3, 19.3, 20.3])), [86_401, 86_402]);
    }

    #[test]
    fn frames_that_an_outage_held_up_are_not_live() {
        let outage = (0..100).map(|frame| if (10..70).contains(&frame) { 70.0 } else { f64::from(frame) });
        assert_eq!(live(outage), (2..10).chain(65..100).collect::<Vec<_>>());
    }

    #[test]
    fn a_node_is_live_again_a_minute_after_its_clock_stood_still() {
        let suspended = (0..100).map(|frame| f64::from(if frame < 10 { frame } else { frame + 600 }));
        assert_eq!(live(suspended), (2..10).chain(70..100).collect::<Vec<_>>());
    }

    #[test]
    fn clocks_that_drift_for_a_week_stay_live() {
        assert_eq!(live((0..604_800).map(|frame| f64::from(frame) * 1.0002)).len(), 604_798);
    }
}
