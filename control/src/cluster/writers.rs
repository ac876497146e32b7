//! The last sequence number of each writer, by which repeats are dropped.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// Every run of a runner is a writer. One is remembered until at least this many others have written after it, which is
/// long after its last entry could come again.
const GENERATION: usize = 25_000;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Writers {
    recent: HashMap<String, u64>,
    earlier: HashMap<String, u64>,
}

impl Writers {
    /// 0 for one that is not known.
    pub fn last(&self, origin: &str) -> u64 {
        self.recent.get(origin).or_else(|| self.earlier.get(origin)).copied().unwrap_or(0)
    }

    pub fn note(&mut self, origin: &str, sequence: u64) {
        if let Some(last) = self.recent.get_mut(origin) {
            *last = sequence;
            return;
        }
        if self.recent.len() >= GENERATION {
            self.earlier = std::mem::take(&mut self.recent);
        }
        self.recent.insert(origin.to_owned(), sequence);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_is_forgotten_only_once_it_has_long_been_silent() {
        let mut writers = Writers::default();
        writers.note("silent", 7);
        for number in 0..5 * GENERATION as u64 {
            writers.note(&number.to_string(), 1);
            if number.is_multiple_of(GENERATION as u64) {
                assert_eq!(writers.last("slow"), number / GENERATION as u64);
                writers.note("slow", number / GENERATION as u64 + 1);
            }
        }
        assert_eq!(writers.last("silent"), 0);
        assert!(writers.recent.len() + writers.earlier.len() <= 2 * GENERATION);
    }
}
