//! A job's CPU time and I/O, summed over processes that come and go.
//!
//! When a child is reaped, the kernel adds all that it ever used to its parent's counters. Most of that has been
//! counted already, so it is noted as a debt of the parent, which the parent's next rise pays off.

use std::collections::BTreeMap;

use relume_protocol::counters::ProcessCounter as C;
use relume_protocol::sample::{self, Process, ProcessKey};

use super::total;

/// A debt that is not paid within this many samples never will be: the parent ignores SIGCHLD.
const DEBT_SAMPLES: u8 = 2;
const FLOWS: [C; 3] = [C::ChildCpuMicros, C::ReadBytes, C::WriteBytes];

/// What processes have used between two samples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Used {
    pub cpu_micros: u64,
    /// `None` if no process's I/O may be read.
    pub io_bytes: Option<u64>,
    pub read_bytes: Option<u64>,
}

#[derive(Default)]
pub struct Totals {
    debts: BTreeMap<ProcessKey, ([u64; 3], u8)>,
}

/// How far a counter rose. A new process has counted from zero.
pub fn rise(old: Option<&Process>, new: &Process, counter: C) -> Option<u64> {
    match old {
        Some(old) => new.counters.rise(&old.counters, counter),
        None => new.counters.get(counter),
    }
}

impl Totals {
    /// `before` and `now` are the whole node's processes. The job's are those that have `ended`, and its `members`, each
    /// with its earlier self.
    pub fn step<'a>(
        &mut self,
        before: &[Process],
        now: &[Process],
        ended: impl Iterator<Item = &'a Process>,
        members: impl Iterator<Item = (Option<&'a Process>, &'a Process)>,
    ) -> Used {
        for ended in ended {
            let mut ancestors =
                std::iter::successors(Some(ended), |child| sample::find(before, child.identity.parent));
            let Some(heir) = ancestors.by_ref().take(before.len()).find_map(|old| sample::same(now, old))
            else {
                continue;
            };
            let unpaid = self.debts.remove(&ended.identity.key()).unwrap_or_default().0;
            let (debt, age) = self.debts.entry(heir.identity.key()).or_default();
            *age = 0;
            debt[0] = total([debt[0], ended.counters.get(C::CpuMicros).unwrap_or(0)]);
            for ((debt, flow), unpaid) in debt.iter_mut().zip(FLOWS).zip(unpaid) {
                *debt = total([*debt, ended.counters.get(flow).unwrap_or(0), unpaid]);
            }
        }

        let mut used = Used::default();
        for (old, process) in members {
            let mut flows = FLOWS.map(|flow| rise(old, process, flow));
            if let Some((debts, _)) = self.debts.get_mut(&process.identity.key()) {
                for (debt, flow) in debts.iter_mut().zip(flows.iter_mut()) {
                    let paid = flow.unwrap_or(0).min(*debt);
                    *debt -= paid;
                    *flow = flow.map(|flow| flow - paid);
                }
            }
            let [children, read, written] = flows;
            used.cpu_micros = total([
                used.cpu_micros,
                rise(old, process, C::CpuMicros).unwrap_or(0),
                children.unwrap_or(0),
            ]);
            if let Some((read, written)) = read.zip(written) {
                used.io_bytes = Some(total([used.io_bytes.unwrap_or(0), read, written]));
                used.read_bytes = Some(total([used.read_bytes.unwrap_or(0), read]));
            }
        }
        self.debts.retain(|_, (_, age)| {
            *age += 1;
            *age < DEBT_SAMPLES
        });
        used
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::process;

    fn with(pid: u32, parent: u32, [cpu, children, written]: [u64; 3]) -> Process {
        let mut process = process(pid, parent, "p", None);
        process.counters =
            [(C::CpuMicros, cpu), (C::ChildCpuMicros, children), (C::ReadBytes, 0), (C::WriteBytes, written)]
                .into_iter()
                .collect();
        process
    }

    fn used(samples: &[Vec<Process>]) -> Vec<(u64, u64)> {
        let mut totals = Totals::default();
        let step = |pair: &[Vec<Process>]| {
            totals.step(
                &pair[0],
                &pair[1],
                sample::gone(&pair[0], &pair[1]),
                sample::paired(&pair[0], &pair[1]),
            )
        };
        samples.windows(2).map(step).map(|used| (used.cpu_micros, used.io_bytes.unwrap())).collect()
    }

    #[test]
    fn a_reaped_child_causes_neither_a_dip_nor_a_spike() {
        let parent = |counters| with(2, 1, counters);
        let alive = vec![parent([5, 0, 100]), with(3, 2, [19_000, 0, 4900])];
        let reaped = vec![parent([6, 20_000, 5100])];
        assert_eq!(used(&[alive.clone(), reaped.clone(), reaped.clone()]), [(1001, 100), (0, 0)]);
        // The parent was read just before it reaped the child, and the child was gone when its turn came.
        assert_eq!(used(&[alive, vec![parent([5, 0, 100])], reaped]), [(0, 0), (1001, 100)]);
    }

    #[test]
    fn a_whole_branch_may_end_between_two_samples() {
        let before = vec![with(2, 1, [0; 3]), with(3, 2, [10, 0, 10]), with(4, 3, [500, 0, 70])];
        assert_eq!(used(&[before, vec![with(2, 1, [0, 520, 85])]]), [(10, 5)]);
    }

    #[test]
    fn a_parent_that_inherits_nothing_is_not_charged_for_ever() {
        let alone = |written| vec![with(2, 1, [0, 0, written])];
        let samples = [vec![with(2, 1, [0; 3]), with(3, 2, [9, 0, 9000])], alone(0), alone(0), alone(40)];
        assert_eq!(used(&samples)[2], (0, 40));
    }
}
