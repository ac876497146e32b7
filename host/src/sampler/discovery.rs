//! Finds new processes without listing /proc, which costs more than reading a small job does.
//!
//! The kernel hands pids out in rising order, and `loadavg` ends with the last one.

use crate::procfs::{Proc, number, words};

/// Past this many new pids, a listing is the cheaper way.
const MOST_PROBES: u32 = 500;

pub enum Pids {
    All(Vec<u32>),
    /// Those that may be new.
    Recent(Vec<u32>),
}

#[derive(Default)]
pub struct Discovery {
    /// The last pid at the last two sweeps, older first. A pid is handed out just before its process can be seen,
    /// so each is tried twice.
    marks: [Option<u32>; 2],
}

impl Discovery {
    pub fn pids(&mut self, proc: &mut Proc, list_all: bool) -> Pids {
        let last = proc.read("loadavg").and_then(|text| number(words(text).nth(4)?)?.try_into().ok());
        let [since, between] = self.marks;
        self.marks = [between.or(last), last];
        // Our own clock can be read only if this /proc is that of our own namespace.
        let can_probe = !list_all && proc.cpu_clock(std::process::id()).is_some();
        match (since, between, last) {
            (Some(since), Some(between), Some(last))
                if can_probe && (since..=last).contains(&between) && last - since <= MOST_PROBES =>
            {
                // Threads take their ids from the same sequence. None has a process clock, but for the caller's own.
                let own_thread = rustix::thread::gettid().as_raw_pid() as u32;
                Pids::Recent(
                    (since + 1..=last)
                        .filter(|&pid| pid != own_thread && proc.cpu_clock(pid).is_some())
                        .collect(),
                )
            }
            _ => Pids::All(proc.numbered("")),
        }
    }
}
