//! What a few of a job's ranks use, for its timeline.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::signals::Signals;

/// As many lines as a person can tell apart in a chart.
const SHOWN_RANKS: usize = 8;

/// Summed over the rank's processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankUse {
    pub rank: u32,
    pub cpu_cores: f32,
    pub wait_cores: Option<f32>,
    pub memory_bytes: Option<u64>,
}

/// The lowest ranks, and those that are `blamed`; and how many there are in all.
pub fn of(signals: &Signals, blamed: &[u32]) -> (Vec<RankUse>, usize) {
    let mut ranks = BTreeMap::<u32, RankUse>::new();
    for member in signals.members() {
        let Some(rank) = member.process.identity.rank else { continue };
        let it = ranks.entry(rank).or_insert(RankUse { rank, ..RankUse::default() });
        it.cpu_cores += member.cpu_cores as f32;
        it.wait_cores =
            it.wait_cores.into_iter().chain(member.wait_cores.map(|it| it as f32)).reduce(|a, b| a + b);
        it.memory_bytes =
            it.memory_bytes.into_iter().chain(member.private_bytes()).reduce(u64::saturating_add);
    }
    let is_shown = |(at, it): &(usize, RankUse)| *at < SHOWN_RANKS || blamed.contains(&it.rank);
    (ranks.values().copied().enumerate().filter(is_shown).map(|(_, it)| it).collect(), ranks.len())
}
