//! Faults. Each is this process itself, lasts for a given time, and leaves nothing behind.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_protocol::event::FindingKind;

use crate::strain::{Leak, burn, safe_bytes};

const SLICE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Each thread wants `share` of a CPU.
    CpuContention { threads: u16, share: f64 },
    /// Memory is taken in one piece `every` so often.
    MemoryLeak { bytes_per_second: u64, every: Duration },
}

impl Fault {
    fn kind(self) -> FindingKind {
        match self {
            Self::CpuContention { .. } => FindingKind::CpuContention,
            Self::MemoryLeak { .. } => FindingKind::MemoryLeak,
        }
    }
}

/// Lasts for `duration`, or until INT or TERM. A row of `labels` then gives the time that it really covered.
pub fn inject(fault: Fault, duration: Duration, labels: Option<&Path>) -> io::Result<()> {
    let labels = labels.map(|path| OpenOptions::new().create(true).append(true).open(path)).transpose()?;
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let (start, started) = (Timestamp::now(), Instant::now());
    let lasts = || started.elapsed() < duration && !interrupted.load(Ordering::Relaxed);
    match fault {
        Fault::CpuContention { threads, share } => std::thread::scope(|scope| {
            let hog = || {
                while lasts() {
                    burn(SLICE.mul_f64(share));
                    std::thread::sleep(SLICE.mul_f64(1.0 - share));
                }
            };
            for _ in 1..threads {
                scope.spawn(hog);
            }
            hog();
        }),
        Fault::MemoryLeak { bytes_per_second, every } => {
            let (mut leak, most, mut due) = (Leak::new(bytes_per_second), safe_bytes(), every);
            while lasts() {
                std::thread::sleep(SLICE);
                if started.elapsed() >= due {
                    leak.grow(most);
                    due += every;
                }
            }
        }
    }
    if let Some(mut labels) = labels {
        let header = if labels.metadata()?.len() == 0 { "kind,start,end\n" } else { "" };
        labels.write_all(format!("{header}{},{start},{}\n", fault.kind(), Timestamp::now()).as_bytes())?;
    }
    Ok(())
}
