//! What the sampler cannot see on this host, and why.

use std::time::Duration;

use super::perf::Timer;
use super::sock_diag::Diag;
use crate::procfs::Proc;

/// One thing that the sampler reads, and the cause and the remedy if it cannot.
#[derive(Debug, PartialEq, Eq)]
pub struct Coverage {
    pub what: &'static str,
    pub gap: Option<&'static str>,
}

pub fn survey(proc: &mut Proc) -> Vec<Coverage> {
    let is_hidden = proc.stat(1).is_none();
    let mounts: Vec<procfs_core::MountEntry> = proc.parse("self/mounts").unwrap_or_default();
    let has_hidepid = mounts.iter().any(|it| it.fs_file == "/proc" && it.fs_mntops.contains_key("hidepid"));
    let mut lacks = |path: &str| proc.read(path).is_none_or(<[u8]>::is_empty);
    let io_gap = if lacks("self/io") {
        Some("the kernel was built without CONFIG_TASK_IO_ACCOUNTING, so I/O is absent for every process")
    } else {
        lacks("1/io").then_some("only a process's owner may read its `io` file, so I/O is absent for other users'; run the agent as root")
    };
    let hidden_gap = if has_hidepid {
        "/proc is mounted with hidepid, so a hog of another user's cannot be named; run the agent as root"
    } else {
        "/proc does not show process 1, so a hog outside the job may not be named"
    };
    vec![
        Coverage { what: "other users' processes", gap: is_hidden.then_some(hidden_gap) },
        Coverage { what: "I/O of processes", gap: io_gap },
        Coverage {
            what: "run-queue wait",
            gap: lacks("self/schedstat").then_some(
                "the kernel was built without CONFIG_SCHED_INFO, so no job gets a cpu_contention finding",
            ),
        },
        Coverage {
            what: "pressure stall information",
            gap: lacks("pressure/cpu").then_some(
                "the kernel has no PSI, or needs psi=1 to turn it on, so findings about memory and storage are less sure",
            ),
        },
        Coverage {
            what: "traffic by process",
            gap: Diag::open(None).and_then(|diag| diag.sockets()).is_none().then_some(
                "the kernel does not list its sockets (CONFIG_INET_DIAG), so no job gets a network_contention finding",
            ),
        },
        Coverage {
            what: "where ranks spend their time",
            gap: Timer::open(0, Duration::from_secs(1), false).is_err().then_some(
                "perf events are not allowed, so an overloaded rank among spinning ones is not seen; run the agent as root, or set kernel.perf_event_paranoid to 2",
            ),
        },
    ]
}
