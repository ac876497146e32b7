//! Faults. Each lasts for a given time, and leaves nothing behind even if the injector is killed.
//!
//! Most are this process itself, competing with a job. The others are aimed at a process that the caller names, and
//! at its descendants.

mod aimed;
mod hogs;
pub mod undo;

use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_protocol::event::FindingKind;

const SLICE: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub enum Fault {
    /// Each thread wants `share` of a CPU.
    CpuContention { threads: u16, share: f64 },
    /// A cgroup's quota holds the target to this many cores.
    CpuThrottling { pid: u32, cores: f64 },
    /// Memory is taken in one piece `every` so often.
    MemoryLeak { bytes_per_second: u64, every: Duration },
    /// Takes what the limit of the target's cgroup allows, but for `leave_bytes` of page cache.
    MemoryPressure { pid: u32, leave_bytes: u64 },
    /// Each thread writes blocks through to the disk that holds `folder`.
    IoContention { folder: PathBuf, threads: u16, block_bytes: u64 },
    /// TCP streams at full speed, to a sink on loopback unless one is given.
    NetworkContention { to: Option<SocketAddr>, streams: u16 },
    /// Timer interrupts take this share of the target's CPU time, and are charged to it.
    Slowdown { pid: u32, share: f64 },
    /// A slowdown of one rank.
    Straggler { pid: u32, share: f64 },
    /// Stops the one process.
    Hang { pid: u32 },
}

impl Fault {
    /// Its kind, and the process that a diagnosis should name.
    fn label(&self) -> (FindingKind, Option<u32>) {
        let own = Some(std::process::id());
        match *self {
            Self::CpuContention { .. } => (FindingKind::CpuContention, own),
            Self::CpuThrottling { .. } => (FindingKind::CpuThrottling, None),
            Self::MemoryLeak { .. } => (FindingKind::MemoryLeak, own),
            Self::MemoryPressure { .. } => (FindingKind::MemoryPressure, own),
            Self::IoContention { .. } => (FindingKind::IoContention, own),
            Self::NetworkContention { .. } => (FindingKind::NetworkContention, own),
            Self::Slowdown { .. } => (FindingKind::Slowdown, None),
            Self::Straggler { pid, .. } => (FindingKind::Straggler, Some(pid)),
            Self::Hang { pid } => (FindingKind::Hang, Some(pid)),
        }
    }
}

/// The time for which a fault lasts.
struct Spell {
    start: Timestamp,
    started: Instant,
    duration: Duration,
    is_cut_short: Arc<AtomicBool>,
}

impl Spell {
    fn begin(&mut self) {
        self.start = Timestamp::now();
        self.started = Instant::now();
    }

    fn is_cut_short(&self) -> bool {
        self.is_cut_short.load(Ordering::Relaxed)
    }

    fn lasts(&self) -> bool {
        self.started.elapsed() < self.duration && !self.is_cut_short()
    }

    fn wait(&self) {
        while self.lasts() {
            std::thread::sleep(SLICE);
        }
    }

    /// The first error ends them all.
    fn in_threads(&self, threads: u16, each: impl Fn() -> io::Result<()> + Sync) -> io::Result<()> {
        let each = || each().inspect_err(|_| self.is_cut_short.store(true, Ordering::Relaxed));
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(each)).collect();
            each().and(others.into_iter().try_for_each(|thread| thread.join().expect("a hog does not panic")))
        })
    }
}

/// Lasts for `duration`, or until INT or TERM. A row of `labels` then gives the time that it really covered.
/// `guardian` is a command that ends up in [`undo::stand_by`].
pub fn inject(fault: &Fault, duration: Duration, labels: Option<&Path>, guardian: Command) -> io::Result<()> {
    let open =
        |path: &Path| OpenOptions::new().create(true).read(true).append(true).open(path).map_err(at(path));
    let labels = labels.map(open).transpose()?;
    let is_cut_short = Arc::new(AtomicBool::new(false));
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, is_cut_short.clone())?;
    }
    let mut spell = Spell { start: Timestamp::now(), started: Instant::now(), duration, is_cut_short };
    match *fault {
        Fault::CpuContention { threads, share } => hogs::cpu(&spell, threads, share),
        Fault::CpuThrottling { pid, cores } => aimed::throttle(&spell, pid, cores, guardian),
        Fault::MemoryLeak { bytes_per_second, every } => hogs::leak(&spell, bytes_per_second, every),
        Fault::MemoryPressure { pid, leave_bytes } => aimed::squeeze(&mut spell, pid, leave_bytes),
        Fault::IoContention { ref folder, threads, block_bytes } => {
            hogs::disk(&spell, folder, threads, block_bytes)
        }
        Fault::NetworkContention { to, streams } => hogs::network(&spell, to, streams),
        Fault::Slowdown { pid, share } | Fault::Straggler { pid, share } => {
            aimed::interrupt(&spell, pid, share)
        }
        Fault::Hang { pid } => aimed::stop(&spell, pid, guardian),
    }?;
    let Some(mut labels) = labels else { return Ok(()) };
    let (kind, culprit) = fault.label();
    let (span, culprit) = (
        format!("{kind},{},{}", spell.start, Timestamp::now()),
        culprit.map_or_else(String::new, |pid| pid.to_string()),
    );
    let text = match BufReader::new(&labels).lines().next().transpose()?.as_deref() {
        None => format!("kind,start,end,culprit\n{span},{culprit}\n"),
        Some("kind,start,end") => format!("{span}\n"),
        Some(_) => format!("{span},{culprit}\n"),
    };
    labels.write_all(text.as_bytes())
}

/// Should memory run out, the kernel kills the injector and not its target.
fn die_first() -> io::Result<()> {
    let path = Path::new("/proc/self/oom_score_adj");
    std::fs::write(path, "1000").map_err(at(path))
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{path:?}: {error}"))
}
