//! A batch script that runs relume without `exec`.
//!
//! Slurm's TERM then goes to the script's shell, and under `proctrack/cgroup` to nothing else. If the shell dies of it,
//! Slurm kills the rest at once. If it has a trap, the job has until `KillWait` is over, but is not told.

use relume_host::process::Member;
use relume_host::procfs::Proc;

pub struct BatchScript {
    shell: Member,
    wakeups: Option<u64>,
}

impl BatchScript {
    /// `None` if this process has taken the script's place, or runs in a step.
    pub fn find() -> Option<Self> {
        if std::env::var_os("SLURM_STEP_ID").is_some() {
            return None;
        }
        let pid: u32 = std::env::var("SLURM_TASK_PID").ok()?.parse().ok()?;
        let ancestors =
            std::iter::successors(Member::of(std::process::id()), |it| Member::of(it.stat.parent));
        let shell = ancestors.skip(1).find(|ancestor| ancestor.pid == pid)?;
        Some(Self { shell, wakeups: wakeups(pid) })
    }

    pub fn traps_term(&self) -> bool {
        self.shell.handles(libc::SIGTERM)
    }

    /// Whether the shell has run since the last call. One that waits for relume runs only for a signal that it traps.
    pub(crate) fn has_woken(&mut self) -> bool {
        let wakeups = wakeups(self.shell.pid);
        std::mem::replace(&mut self.wakeups, wakeups) != wakeups
    }
}

fn wakeups(pid: u32) -> Option<u64> {
    Proc::host().status(pid)?.voluntary_ctxt_switches
}
