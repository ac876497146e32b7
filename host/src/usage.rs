//! The little that a runner reads of its job's processes itself, so that it learns of them with no agent or collector.

use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use relume_protocol::event::Wait;
use relume_protocol::id::NodeName;

use crate::process::Member;
use crate::procfs::{Proc, number, numbers, words};
use crate::roles::Roles;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Resident, and backed by no file.
    pub memory_bytes: u64,
    /// Written to any file or pipe, and read from storage, so far.
    pub moved_bytes: u64,
}

impl Usage {
    pub fn of(members: &[Member]) -> Self {
        let (mut proc, mut usage) = (Proc::host(), Self::default());
        for Member { pid, .. } in members {
            let pages: Vec<_> =
                words(proc.read(&format!("{pid}/statm")).unwrap_or_default()).filter_map(number).collect();
            if let [_, resident, of_files, ..] = pages[..] {
                usage.memory_bytes += resident.saturating_sub(of_files) * rustix::param::page_size() as u64;
            }
            let moved =
                numbers(proc.read(&format!("{pid}/io")).unwrap_or_default(), ["wchar:", "read_bytes:"]);
            usage.moved_bytes += moved.into_iter().flatten().sum::<u64>();
        }
        usage
    }
}

/// A child that has ended, with what it and all that it has waited for have used.
pub struct Reaped {
    pub pid: u32,
    pub status: ExitStatus,
    pub cpu_seconds: f64,
    /// Of the largest of them.
    pub peak_memory_bytes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

/// `None` if no child has ended.
pub fn reap() -> Option<Reaped> {
    const BLOCK_BYTES: u64 = 512;
    let (mut status, mut used) = (0, MaybeUninit::<libc::rusage>::zeroed());
    // SAFETY: both pointers are valid for the call's writes, and all zeroes are a valid `rusage`.
    let (pid, used) =
        unsafe { (libc::wait4(-1, &mut status, libc::WNOHANG, used.as_mut_ptr()), used.assume_init()) };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    (pid > 0).then(|| Reaped {
        pid: pid as u32,
        status: ExitStatus::from_raw(status),
        cpu_seconds: seconds(used.ru_utime) + seconds(used.ru_stime),
        peak_memory_bytes: 1024 * used.ru_maxrss as u64,
        read_bytes: BLOCK_BYTES * used.ru_inblock as u64,
        written_bytes: BLOCK_BYTES * used.ru_oublock as u64,
    })
}

/// How many processes the kernel has killed for a lack of memory, in any cgroup, since the node booted.
pub fn oom_kills() -> Option<u64> {
    numbers(Proc::host().read("vmstat")?, ["oom_kill "])[0]
}

/// Of the ranks, and of any other process that is stopped. In a job without ranks, of all.
pub fn waits(node: &NodeName, members: &[Member]) -> Vec<Wait> {
    let (mut proc, ranks) = (Proc::host(), Roles::of(members).ranks);
    let wait = |Member { pid, stat }: &Member| {
        let rank = ranks.iter().find(|(_, rank)| rank.pid == *pid).map(|(number, _)| *number);
        let function =
            proc.read(&format!("{pid}/wchan")).map(|name| String::from_utf8_lossy(name).into_owned());
        // The file reads 0 for a process that runs, and where the kernel hides its symbols.
        let function = function.filter(|name| name != "0" && !name.is_empty());
        Wait {
            node: node.clone(),
            pid: *pid,
            name: stat.name.clone(),
            rank,
            state: stat.state.into(),
            function,
        }
    };
    let is_of_interest =
        |wait: &Wait| ranks.is_empty() || wait.rank.is_some() || matches!(wait.state, 'T' | 't');
    members.iter().map(wait).filter(is_of_interest).collect()
}
