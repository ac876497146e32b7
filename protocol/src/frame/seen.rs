//! Which of one node's frames a reader has had, in whatever order they came.

use std::collections::{BTreeMap, VecDeque};

/// How many of an agent's runs are remembered.
const RUNS: usize = 16;

/// For each run, latest first, ranges of sequence numbers as start and end.
#[derive(Debug, Default)]
pub struct Seen(VecDeque<(u64, BTreeMap<u64, u64>)>);

impl Seen {
    /// False if it was there already.
    pub fn insert(&mut self, agent_run: u64, sequence: u64) -> bool {
        let known = self.0.iter().position(|(run, _)| *run == agent_run).and_then(|at| self.0.remove(at));
        self.0.truncate(RUNS - 1);
        self.0.push_front(known.unwrap_or((agent_run, BTreeMap::new())));
        let ranges = &mut self.0[0].1;
        let start = match ranges.range(..=sequence).next_back() {
            Some((_, &end)) if sequence < end => return false,
            Some((&start, &end)) if sequence == end => start,
            _ => sequence,
        };
        let next = sequence.saturating_add(1);
        let end = ranges.remove(&next).unwrap_or(next);
        ranges.insert(start, end);
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_a_plain_set(numbers in prop::collection::vec((0..3u64, 0..40u64), 0..300)) {
            let (mut seen, mut model) = (Seen::default(), HashSet::new());
            for (run, sequence) in numbers {
                prop_assert_eq!(seen.insert(run, sequence), model.insert((run, sequence)));
            }
        }

        #[test]
        fn an_unbroken_run_takes_one_range(order in Just(Vec::from_iter(0..50u64)).prop_shuffle()) {
            let mut seen = Seen::default();
            prop_assert!(order.into_iter().all(|sequence| seen.insert(1, sequence)));
            prop_assert_eq!(seen.0[0].1.len(), 1);
        }
    }
}
