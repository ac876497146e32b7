//! Whether a busy rank works or waits. Ranks that wait for each other spin, so no counter of the kernel's tells.
//!
//! In a burst, the rank's main thread is sampled for one interval, and each address is looked up in its memory map.
//! Only two counts leave this module.

use std::ops::Range;
use std::time::Duration;

use relume_protocol::counters::{ProcessCounter as C, ProcessCounters};

use super::perf::Probe;
use crate::environ::{Environs, Lookup};
use crate::procfs::{lines, words};

/// One interval in this many has a burst.
pub const BURST_EVERY: u64 = 3;
/// A prime, so that the samples do not keep in step with the application's loops.
const TICKS_IN_BURST: u32 = 53;
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);
/// Set it to take no bursts.
pub const OFF_VARIABLE: &str = "RELUME_NO_PROFILE";

/// How the files of MPI libraries, and of the transports below them, begin.
const COMMUNICATION: [&str; 15] = [
    "libmpi",
    "libopen-pal",
    "libopen-rte",
    "mca_",
    "libevent",
    "libucp",
    "libuct",
    "libucs",
    "libucc",
    "libfabric",
    "libpsm",
    "libibverbs",
    "libmlx",
    "libnccl",
    "libgloo",
];
/// Code that runs on behalf of either side, and so counts for neither.
const SHARED: [&str; 9] =
    ["libc.", "libc-", "libpthread", "ld-", "[vdso]", "libgomp", "libomp", "libiomp", "libcuda."];

/// Code by address, with the counter that a sample there adds to.
type Map = Vec<(Range<u64>, Option<C>)>;

#[derive(Default)]
pub struct Profile {
    /// `Some(None)` once the kernel has refused.
    probe: Option<Option<Probe>>,
    map: Option<Lookup<Map>>,
    is_on: bool,
    /// At the end of the last burst.
    run_time: Duration,
    ticks: ProcessCounters,
}

impl Profile {
    /// Ends the burst that is on, begins one if `wants_burst`, and sets the counts so far.
    pub fn step(
        &mut self,
        pid: u32,
        wants_burst: bool,
        interval: Duration,
        pool: &Environs,
        counters: &mut ProcessCounters,
    ) {
        let period = (interval / TICKS_IN_BURST).max(SHORTEST_PERIOD);
        if wants_burst {
            self.probe.get_or_insert_with(|| Probe::open(pid, period).ok());
        }
        let Some(Some(probe)) = &mut self.probe else { return };
        let was_on = std::mem::replace(&mut self.is_on, wants_burst);
        if was_on != wants_burst {
            probe.timer.set(wants_burst);
        }
        if was_on {
            let (addresses, run_time) = (probe.take(), probe.timer.run_time().unwrap_or(self.run_time));
            let ticks = run_time
                .saturating_sub(std::mem::replace(&mut self.run_time, run_time))
                .div_duration_f64(period);
            self.count(&addresses, (ticks as usize).saturating_sub(addresses.len()));
        }
        if wants_burst && self.map.is_none() {
            self.map = pool.ask_file(pid, "maps", parse_map);
        }
        counters.merge(&self.ticks);
    }

    /// A rank that waits over TCP, or that yields, spins in the kernel, where no sample is taken.
    fn count(&mut self, addresses: &[u64], kernel_ticks: usize) {
        let Some(map) = self.map.as_ref().and_then(|lookup| lookup.get()) else { return };
        let find = |address| {
            map.get(map.partition_point(|(range, _)| range.end <= address))
                .filter(|it| it.0.contains(&address))
        };
        let found: Option<Vec<_>> = addresses.iter().map(|&address| find(address).map(|it| it.1)).collect();
        // It has loaded more code since the map was read.
        let Some(found) = found else { return self.map = None };
        let communicates = map.iter().any(|it| it.1 == Some(C::WaitTicks));
        for (counter, more) in
            [(C::WorkTicks, 0), (C::WaitTicks, if communicates { kernel_ticks } else { 0 })]
        {
            let ticks = (found.iter().filter(|&&it| it == Some(counter)).count() + more) as u64;
            self.ticks.set(counter, Some(self.ticks.get(counter).unwrap_or(0) + ticks));
        }
    }
}

fn parse_map(maps: &[u8]) -> Map {
    let code = |line: &[u8]| {
        let mut columns = words(line);
        let (start, end) = str::from_utf8(columns.next()?).ok()?.split_once('-')?;
        columns.next().filter(|access| access.contains(&b'x'))?;
        let file = line
            .rsplit(|&byte| byte == b'/')
            .next()
            .filter(|file| file.len() < line.len())
            .or(columns.last())?;
        let is_of = |names: &[&str]| names.iter().any(|name| file.starts_with(name.as_bytes()));
        let counter = if is_of(&COMMUNICATION) {
            Some(C::WaitTicks)
        } else {
            (!is_of(&SHARED)).then_some(C::WorkTicks)
        };
        Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, counter))
    };
    lines(maps).filter_map(code).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_is_the_applications_unless_its_file_is_known() {
        let maps = b"1000-2000 r-xp 0 fe:00 1 /opt/libmpi builds/lmp\n2000-3000 rw-p 0 fe:00 1 /opt/lmp\n\
                     3000-4000 r-xp 0 fe:00 2 /usr/lib/libopen-pal.so.40 (deleted)\n4000-5000 rwxp 0 00:00 0 \n\
                     5000-6000 r-xp 0 fe:00 3 /usr/lib/libc.so.6\n6000-7000 r-xp 0 00:00 0     [vdso]\n";
        let counters: Vec<_> =
            parse_map(maps).into_iter().map(|(range, counter)| (range.start >> 12, counter)).collect();
        let (work, wait) = (Some(C::WorkTicks), Some(C::WaitTicks));
        assert_eq!(counters, [(1, work), (3, wait), (4, work), (5, None), (6, None)]);
    }
}
