//! A process's open files, and the limits on those and on its threads.

use relume_protocol::counters::{ProcessCounter as C, ProcessCounters};

use crate::procfs::{Proc, numbers};

/// Leaks are judged in blocks of three samples, so no oftener reading would show one sooner.
const READ_EVERY: u64 = 3;
/// A process with fewer open files and threads than this is near no limit, and most are such.
const FEW: u64 = 16;

/// No diagnosis rests on a bystander's open files.
const BYSTANDER_EVERY: u64 = 60;

/// Another user's folder cannot be listed.
fn descriptors(proc: &Proc, pid: u32) -> Option<u64> {
    Some(proc.numbered_inodes(&format!("{pid}/fd")).count() as u64).filter(|&count| count > 0)
}

#[derive(Default)]
pub struct Rlimits {
    descriptors: Option<u64>,
    descriptor_limit: Option<u64>,
    thread_limit: Option<u64>,
    counted_in: Option<u64>,
}

impl Rlimits {
    pub fn count_seldom(&mut self, proc: &Proc, pid: u32, sequence: u64, counters: &mut ProcessCounters) {
        if self.counted_in.is_none_or(|counted_in| sequence - counted_in >= BYSTANDER_EVERY) {
            self.counted_in = Some(sequence);
            self.descriptors = descriptors(proc, pid);
        }
        counters.set(C::Descriptors, self.descriptors);
    }

    pub fn read(&mut self, proc: &mut Proc, pid: u32, sequence: u64, counters: &mut ProcessCounters) {
        if sequence.is_multiple_of(READ_EVERY) {
            self.descriptors = descriptors(proc, pid);
            if self.descriptors.max(counters.get(C::Threads)) >= Some(FEW) {
                let limits = proc.read(&format!("{pid}/limits")).unwrap_or_default();
                [self.descriptor_limit, self.thread_limit] =
                    numbers(limits, ["Max open files", "Max processes"]);
            }
        }
        counters.set(C::Descriptors, self.descriptors);
        counters.set(C::DescriptorLimit, self.descriptor_limit);
        counters.set(C::ThreadLimit, counters.get(C::ThreadLimit).into_iter().chain(self.thread_limit).min());
    }
}
