//! Whether a TERM that has reached the runner has also reached its children.
//!
//! `proctrack/cgroup` signals only the step daemon's own children, unless `SignalChildrenProcesses` is on, and
//! `proctrack/linuxproc` the whole tree. `scancel --full` and a script's `kill` reach yet other sets. So the runner
//! keeps an idle child beside the job, and sees whether that dies.

use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use relume_host::process_tree::ProcessTree;

/// Slurm signals one process after another, and a busy node may take this long from one to the next.
const SAME_TERM_WITHIN: Duration = Duration::from_millis(500);
const REPLACE_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct TermProbe {
    deaths: Receiver<Instant>,
}

impl TermProbe {
    pub fn start(processes: ProcessTree) -> Self {
        let (died, deaths) = channel();
        crate::spawn("term probe", move || {
            while await_death(&processes).is_ok() && died.send(Instant::now()).is_ok() {
                std::thread::sleep(REPLACE_AFTER);
            }
        });
        Self { deaths }
    }

    /// `at` is when the runner got its own TERM.
    pub fn was_reached(&self, at: Instant) -> bool {
        let deadline = at + SAME_TERM_WITHIN;
        while let Ok(death) = self.deaths.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            if death + REPLACE_AFTER >= at {
                return true;
            }
        }
        false
    }
}

/// The child reads a pipe that nobody writes to, and so ends with the runner. The runner's main thread reaps it.
fn await_death(processes: &ProcessTree) -> io::Result<()> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "trap '' HUP INT QUIT USR1 USR2; read -r line", "relume-term-probe"]).env_clear();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    // As an attempt's command does, it leaves the runner's process group unless that has the terminal.
    if !io::stdin().is_terminal() {
        command.process_group(0);
    }
    let mut child = processes.spawn_stranger(&mut command)?;
    let mut output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    io::copy(&mut output, &mut io::sink()).map(drop)
}
