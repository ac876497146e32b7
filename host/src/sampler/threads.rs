//! Run-queue wait and context switches of a whole process. The kernel gives both for one thread at a time, and
//! forgets a thread's when it ends, so the sums are kept here.

use relume_protocol::counters::{ProcessCounter as C, ProcessCounters};

use crate::procfs::{Proc, fields, kib_to_bytes, number, numbers, words};

#[derive(Clone, Copy, Default, PartialEq)]
struct Thread {
    run_nanos: Option<u64>,
    /// Nanoseconds of wait, voluntary switches, involuntary switches.
    counts: [Option<u64>; 3],
    is_blocked: Option<bool>,
    allowed_cpus: Option<u64>,
}

#[derive(Default)]
pub struct Threads {
    /// By rising id.
    seen: Vec<(u32, Thread)>,
    totals: [Option<u64>; 3],
}

impl Threads {
    /// Sets the wait, the switches, the threads' states and CPUs, and the memory, which every live thread's `status` gives for the process.
    /// Unless `each` thread is wanted, those but the first stay as they were last read.
    pub fn read(
        &mut self,
        proc: &mut Proc,
        pid: u32,
        has_several: bool,
        each: bool,
        counters: &mut ProcessCounters,
    ) {
        let tids = if has_several && each { proc.numbered(&format!("{pid}/task")) } else { vec![pid] };
        let mut memory = None;
        if each || !has_several {
            self.seen.retain(|(tid, _)| tids.binary_search(tid).is_ok());
        }
        self.seen.reserve_exact(tids.len().saturating_sub(self.seen.len()));
        for tid in tids {
            let folder = if has_several { format!("{pid}/task/{tid}") } else { pid.to_string() };
            let place = self.seen.binary_search_by_key(&tid, |it| it.0);
            let before = place.map_or_else(|_| Thread::default(), |place| self.seen[place].1);
            let mut thread = before;
            if let Some((run, wait)) = proc.read(&format!("{folder}/schedstat")).and_then(schedstat) {
                thread.run_nanos = Some(run);
                thread.counts[0] = Some(wait);
            }
            // A thread that has not run has not switched either.
            let has_rested = thread.run_nanos.is_some() && thread == before;
            if (memory.is_none() || !has_rested)
                && let Some(status) = proc.read(&format!("{folder}/status"))
            {
                let [voluntary, involuntary, kib @ ..] = numbers(status, STATUS_KEYS);
                thread.counts = [thread.counts[0], voluntary, involuntary];
                let [state, cpus, uid] = fields(status, ["State:", "Cpus_allowed:", "Uid:"]);
                counters.set(C::Uid, uid.and_then(number));
                thread.is_blocked = state.map(|state| state == b"D");
                thread.allowed_cpus = cpus.and_then(folded_mask);
                memory = memory.or(kib[0].map(|_| kib));
            }
            self.add(&before, &thread);
            match place {
                Ok(place) => self.seen[place].1 = thread,
                Err(place) => self.seen.insert(place, (tid, thread)),
            }
        }
        let seen = || self.seen.iter().map(|it| &it.1);
        let blocked = seen().filter_map(|thread| thread.is_blocked.map(u64::from));
        counters.set(C::BlockedThreads, blocked.reduce(|a, b| a + b));
        counters.set(C::AllowedCpus, seen().filter_map(|thread| thread.allowed_cpus).reduce(|a, b| a | b));

        let [wait_nanos, voluntary, involuntary] = self.totals;
        counters.set(C::WaitMicros, wait_nanos.map(|nanos| nanos / 1000));
        counters.set(C::VoluntarySwitches, voluntary);
        counters.set(C::InvoluntarySwitches, involuntary);
        for (counter, kib) in MEMORY.into_iter().zip(memory.unwrap_or_default()) {
            counters.set(counter, kib_to_bytes(kib));
        }
    }

    fn add(&mut self, before: &Thread, now: &Thread) {
        for ((total, before), now) in self.totals.iter_mut().zip(before.counts).zip(now.counts) {
            if let Some(now) = now {
                // A count that fell is a new thread's, under a reused id.
                let rise = now.checked_sub(before.unwrap_or(0)).unwrap_or(now);
                *total = Some(total.unwrap_or(0).saturating_add(rise));
            }
        }
    }
}

/// Nanoseconds on a CPU, and waiting for one.
fn schedstat(text: &[u8]) -> Option<(u64, u64)> {
    let mut columns = words(text).map_while(number);
    columns.next().zip(columns.next())
}

/// The kernel writes groups of 32 bits, highest first.
fn folded_mask(text: &[u8]) -> Option<u64> {
    let mut groups = str::from_utf8(text).ok()?.rsplit(',').zip([0, 32].into_iter().cycle());
    groups.try_fold(0, |mask, (group, shift)| {
        Some(mask | u64::from(u32::from_str_radix(group, 16).ok()?) << shift)
    })
}

const MEMORY: [C; 4] = [C::RssBytes, C::AnonBytes, C::SharedBytes, C::SwapBytes];
/// The switches, then [`MEMORY`].
const STATUS_KEYS: [&str; 6] =
    ["voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:", "VmRSS:", "RssAnon:", "RssShmem:", "VmSwap:"];
