//! What to ask for next time, from runs that have succeeded.

use serde::{Deserialize, Serialize};

const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, Debug, Default)]
pub struct Run {
    pub peak_memory_bytes: u64,
    pub elapsed_seconds: f64,
    /// On average, on each node.
    pub cores: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Advice {
    /// On each node, like the CPUs.
    pub memory_mib: u64,
    pub time_minutes: u64,
    pub cpus: u32,
    /// How many it rests on.
    pub runs: usize,
}

/// The fewer runs have been seen, the likelier the next is to need more than all of them.
fn margin(runs: usize) -> f64 {
    1.2 + 0.3 / runs as f64
}

/// Up to two significant digits.
fn round_up(value: f64) -> u64 {
    let step = 10f64.powf((value.max(1.0).log10().floor() - 1.0).max(0.0));
    ((value / step).ceil() * step).max(1.0) as u64
}

/// `None` without a run.
pub fn advise(runs: &[Run]) -> Option<Advice> {
    let most = |value: fn(&Run) -> f64| runs.iter().map(value).reduce(f64::max);
    Some(Advice {
        memory_mib: round_up(margin(runs.len()) * most(|run| run.peak_memory_bytes as f64)? / MIB),
        time_minutes: round_up(margin(runs.len()) * most(|run| run.elapsed_seconds)? / 60.0),
        // A launcher or a logging thread is no reason for a further CPU.
        cpus: (most(|run| run.cores)? - 0.05).ceil().max(1.0) as u32,
        runs: runs.len(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_covers_the_largest_run_with_a_margin_that_shrinks() {
        let run = |mib: u64, cores| Run { peak_memory_bytes: mib << 20, elapsed_seconds: 6000.0, cores };
        assert_eq!(advise(&[]), None);
        assert_eq!(
            advise(&[run(1010, 4.02)]),
            Some(Advice { memory_mib: 1600, time_minutes: 150, cpus: 4, runs: 1 })
        );
        let runs = [vec![run(10, 0.0); 29], vec![run(1010, 2.4)]].concat();
        assert_eq!(advise(&runs), Some(Advice { memory_mib: 1300, time_minutes: 130, cpus: 3, runs: 30 }));
    }
}
