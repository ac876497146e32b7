//! How much of a job's running time a checkpoint has kept, and how much was done again.
//!
//! When an attempt is followed by another, its time up to the checkpoint that the next one resumes from is saved, and
//! the rest is lost.

use std::collections::VecDeque;
use std::path::Path;

use jiff::Timestamp;
use relume_protocol::event::{Event, Outcome, What};
use serde::{Deserialize, Serialize};

/// A restart seldom passes over more than a few checkpoints.
const REMEMBERED: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Balance {
    pub saved_seconds: f64,
    pub lost_seconds: f64,
}

impl Balance {
    pub fn add(&mut self, other: Self) {
        self.saved_seconds += other.saved_seconds;
        self.lost_seconds += other.lost_seconds;
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    pub balance: Balance,
    pub checkpoint_bytes: Option<u64>,
    began: Option<Timestamp>,
    ended: Option<Timestamp>,
    /// Of this attempt, by file name, which a copy shares with its original.
    checkpoints: VecDeque<(Timestamp, String)>,
}

fn file_name(path: &str) -> String {
    Path::new(path).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Work {
    /// Since when nothing that the attempt has done is in a checkpoint.
    pub fn unsaved_since(&self) -> Option<Timestamp> {
        self.checkpoints.back().map(|it| it.0).or(self.began).filter(|_| self.ended.is_none())
    }

    /// The running time that counts towards its end.
    pub fn elapsed_s(&self, now: Timestamp) -> f64 {
        let attempt_s =
            self.began.map_or(0.0, |began| self.ended.unwrap_or(now).duration_since(began).as_secs_f64());
        self.balance.saved_seconds + attempt_s.max(0.0)
    }

    /// Returns what the event has settled.
    pub fn apply(&mut self, Event { time, what, .. }: &Event) -> Balance {
        let mut settled = Balance::default();
        match what {
            What::AttemptStarted { checkpoint, .. } => {
                if let Some(began) = self.began {
                    let name = checkpoint.as_deref().map(file_name);
                    let kept = self
                        .checkpoints
                        .iter()
                        .rfind(|it| Some(&it.1) == name.as_ref())
                        .map_or(began, |it| it.0);
                    let between = |from, to: Timestamp| to.duration_since(from).as_secs_f64().max(0.0);
                    settled.saved_seconds = between(began, kept);
                    // A runner that was killed never said when, and the time until the next run is no work.
                    settled.lost_seconds =
                        between(kept, self.ended.or(self.checkpoints.back().map(|it| it.0)).unwrap_or(began));
                }
                (self.began, self.ended, self.checkpoints) = (Some(*time), None, VecDeque::new());
            }
            What::CheckpointCompleted { path, bytes, .. } => {
                self.began.get_or_insert(*time);
                self.checkpoint_bytes = Some(*bytes);
                self.checkpoints.push_back((*time, file_name(path)));
                self.checkpoints.drain(..self.checkpoints.len().saturating_sub(REMEMBERED));
            }
            // An attempt on a lost node never says that it has ended.
            What::ActionStarted(action) if action.is_takeover() => self.ended = self.ended.or(Some(*time)),
            What::ActionFinished { action, outcome: Outcome::Cancelled } if action.is_takeover() => {
                self.ended = None
            }
            What::AttemptEnded { .. } | What::PlacementEnded { .. } | What::JobFinished { .. } => {
                self.ended.get_or_insert(*time);
            }
            _ => {}
        }
        self.balance.add(settled);
        settled
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{ended, event, saved, started};

    #[test]
    fn an_attempts_time_is_split_at_the_checkpoint_that_the_next_one_resumes_from() {
        let balance = |from| {
            let mut work = Work::default();
            let story = [
                (0, started(None)),
                (60, saved("/ck/a")),
                (90, saved("/ck/b")),
                (100, ended()),
                (500, started(from)),
            ];
            for (second, what) in story {
                work.apply(&event(second, what));
            }
            (work.balance.saved_seconds, work.balance.lost_seconds)
        };
        assert_eq!(balance(Some("/store/7/b")), (90.0, 10.0));
        assert_eq!(balance(Some("/ck/a")), (60.0, 40.0));
        assert_eq!(balance(None), (0.0, 100.0));

        let mut killed = Work::default();
        for (second, what) in [(0, started(None)), (60, saved("a")), (200_000, started(Some("a")))] {
            killed.apply(&event(second, what));
        }
        assert_eq!(killed.balance, Balance { saved_seconds: 60.0, lost_seconds: 0.0 });
    }
}
