//! Undoes what a fault did to another process. A second process does it, once the injector has closed its pipe or
//! has been killed.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use relume_host::process;
use serde::{Deserialize, Serialize};

/// Processes that fork as they are moved leave children behind, which the next round moves.
const ROUNDS: usize = 100;

#[derive(Serialize, Deserialize)]
pub(super) enum Undo {
    Continue { pid: u32, start_ticks: u64 },
    Cgroup { made: PathBuf, home: PathBuf },
}

pub(super) struct Guardian(Child);

impl Guardian {
    pub fn start(mut command: Command, undo: &Undo) -> io::Result<Self> {
        // In a group of its own, so that a terminal's signals miss it.
        let mut guardian = Self(command.stdin(Stdio::piped()).process_group(0).spawn()?);
        guardian.0.stdin.as_mut().expect("it was piped").write_all(&serde_json::to_vec(undo)?)?;
        Ok(guardian)
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        // Waiting closes the pipe, and the guardian reports its own errors.
        let _ = self.0.wait();
    }
}

/// The guardian's whole life.
pub fn stand_by() -> io::Result<()> {
    for ignored in [signal_hook::consts::SIGTERM, signal_hook::consts::SIGHUP] {
        signal_hook::flag::register(ignored, std::sync::Arc::<std::sync::atomic::AtomicBool>::default())?;
    }
    match serde_json::from_str(&io::read_to_string(io::stdin())?)? {
        // It may have ended meanwhile.
        Undo::Continue { pid, start_ticks } => {
            process::send((pid, start_ticks), signal_hook::consts::SIGCONT).or(Ok(()))
        }
        Undo::Cgroup { made, home } => {
            // First, so that a process that cannot be moved back is free all the same. A cgroup has one of the two.
            for (file, unlimited) in [("cpu.max", "max"), ("cpu.cfs_quota_us", "-1")] {
                let _ = std::fs::write(made.join(file), unlimited);
            }
            for _ in 0..ROUNDS {
                let Ok(members) = std::fs::read_to_string(made.join("cgroup.procs")) else { return Ok(()) };
                members.lines().for_each(|pid| drop(std::fs::write(home.join("cgroup.procs"), pid)));
                if std::fs::remove_dir(&made).is_err() {
                    std::thread::sleep(super::SLICE);
                }
            }
            std::fs::remove_dir(&made).map_err(super::at(&made))
        }
    }
}
