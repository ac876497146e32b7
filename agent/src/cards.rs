//! Which GPUs a submitted job gets. The controller only counts them, so that a card which has just failed is never given.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use relume_protocol::counters::GpuCounter;
use relume_protocol::sample::Gpu;

/// The controller gives a job's room away when it has ended, which is a moment before its runner has.
const FREED_WITHIN: Duration = Duration::from_secs(10);

#[derive(Default)]
struct State {
    /// By their UUIDs, in the order of their indices.
    sound: Vec<String>,
    /// By the mark of the placement that has them.
    given: BTreeMap<String, Vec<String>>,
}

impl State {
    fn free(&self) -> impl Iterator<Item = &String> {
        self.sound.iter().filter(|card| self.given.values().flatten().all(|given| given != *card))
    }
}

pub struct Cards {
    /// Indices, and beginnings of UUIDs. `None` stands for all cards.
    allowed: Option<Vec<String>>,
    state: Mutex<State>,
    changed: Condvar,
}

impl Cards {
    /// `allowed` is written as CUDA_VISIBLE_DEVICES is.
    pub fn new(allowed: Option<&str>) -> Self {
        let names = |list: &str| {
            list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect()
        };
        Self { allowed: allowed.map(names), state: Mutex::default(), changed: Condvar::new() }
    }

    /// A card of which NVML says nothing just now is not known to be sound.
    pub fn see(&self, gpus: &[Gpu]) {
        let index = |gpu: &Gpu| gpu.counters.get(GpuCounter::Index);
        let is_named = |gpu: &Gpu, name: &String| {
            name.parse().map_or_else(|_| gpu.uuid.starts_with(name), |number| index(gpu) == Some(number))
        };
        let is_allowed = |gpu: &&Gpu| {
            self.allowed.as_ref().is_none_or(|names| names.iter().any(|name| is_named(gpu, name)))
        };
        let is_sound = |gpu: &&Gpu| {
            gpu.counters.get(GpuCounter::Lost) == Some(0)
                && !gpu.has_recent_fault()
                && gpu.is_braking() != Some(true)
        };
        let mut sound: Vec<_> = gpus.iter().filter(is_allowed).filter(is_sound).collect();
        sound.sort_by_key(|gpu| index(gpu));
        crate::lock(&self.state).sound = sound.into_iter().map(|gpu| gpu.uuid.clone()).collect();
        self.changed.notify_all();
    }

    /// Those that are free or given, and have no fault.
    pub fn sound(&self) -> u32 {
        crate::lock(&self.state).sound.len() as u32
    }

    /// `None` if too few are free. A placement that has its cards keeps them.
    pub fn give(&self, mark: &str, count: usize) -> Option<Vec<String>> {
        let is_short = |state: &mut State| !state.given.contains_key(mark) && state.free().count() < count;
        let waited = self.changed.wait_timeout_while(crate::lock(&self.state), FREED_WITHIN, is_short);
        let (mut state, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        let free = state.free().take(count).cloned().collect();
        (!waited.timed_out()).then(|| state.given.entry(mark.into()).or_insert(free).clone())
    }

    /// For a runner that an earlier agent has started.
    pub fn note_given(&self, mark: &str, cards: Vec<String>) {
        crate::lock(&self.state).given.insert(mark.into(), cards);
    }

    pub fn take_back(&self, mark: &str) {
        crate::lock(&self.state).given.remove(mark);
        self.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(index: u64, more: &[(GpuCounter, u64)]) -> Gpu {
        let counters =
            [(GpuCounter::Index, index), (GpuCounter::Lost, 0)].iter().chain(more).copied().collect();
        Gpu { uuid: format!("GPU-{index}"), name: String::new(), counters }
    }

    #[test]
    fn no_card_is_given_twice_and_none_that_is_faulty_or_not_allowed() {
        let cards = Cards::new(Some("0,1, 2,GPU-3,4"));
        cards.see(&[
            gpu(0, &[(GpuCounter::FaultAgeMicros, 1)]),
            gpu(1, &[(GpuCounter::Lost, 1)]),
            gpu(2, &[]),
            gpu(3, &[]),
            gpu(4, &[]),
            gpu(5, &[]),
        ]);
        cards.note_given("adopted", vec!["GPU-2".into()]);
        assert_eq!(cards.sound(), 3);
        assert_eq!(
            ["a", "b", "a"].map(|mark| cards.give(mark, 1).unwrap()),
            [["GPU-3"], ["GPU-4"], ["GPU-3"]]
        );
        cards.take_back("adopted");
        assert_eq!(cards.give("c", 1).unwrap(), ["GPU-2"]);
    }
}
