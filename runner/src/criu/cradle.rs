//! The process that holds a CRIU job, and ends as the job does.
//!
//! Under root the job has pids and clocks of its own, so that a restore finds its pids free and its monotonic clock
//! going on. Other users may not make namespaces that CRIU can enter.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use relume_host::process::Member;
use relume_host::procfs::{Proc, number, words};
use rustix::io::{Errno, FdFlags};
use rustix::process::{Pid, WaitOptions};
use rustix::thread::UnshareFlags;

use super::grown;
use crate::checkpoint::formats::criu::{MANIFEST, Manifest};

const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

pub fn start(command: &[OsString]) -> io::Result<ExitCode> {
    relume_host::process::close_inherited()?;
    if super::is_root() {
        // SAFETY: neither flag changes what this process shares; they apply to its children.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWPID | UnshareFlags::NEWTIME) }.map_err(
            |error| io::Error::other(format!("cannot give the job its own pids and clocks: {error}")),
        )?;
    }
    // A namespace's first process takes no signal that it does not handle, so a shell plays that part.
    let mut init = Command::new("sh");
    init.args(["-c", "\"$@\"; exit", "sh"]).args(command).stdin(Stdio::null());
    // SAFETY: `setsid` is a bare system call, which is safe between fork and exec.
    unsafe { init.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    hold(init.spawn()?.id())
}

pub fn restore(folder: &Path) -> io::Result<ExitCode> {
    relume_host::process::close_inherited()?;
    let manifest: Manifest = serde_json::from_slice(&std::fs::read(folder.join(MANIFEST))?)?;
    let mut inherited: Vec<_> = (1..).zip(manifest.pipes).collect();
    inherited.dedup_by(|a, b| a.1 == b.1);
    let grown = grown::reopen(folder)?;
    for (path, file) in &grown {
        rustix::io::fcntl_setfd(file, FdFlags::empty())?;
        inherited.push((file.as_raw_fd(), path.trim_start_matches('/').to_owned()));
    }
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    // A log in the dump's own folder would make it another checkpoint.
    let work = tempfile::tempdir()?;
    super::run("restore", folder, work.path(), |criu| {
        criu.args(["--restore-detached", "--pidfile"]).arg(work.path().join("pid"));
        for (descriptor, name) in inherited {
            criu.arg("--inherit-fd").arg(format!("fd[{descriptor}]:{name}"));
        }
    })?;
    let root = std::fs::read_to_string(work.path().join("pid"))?.trim().parse().map_err(io::Error::other)?;
    drop((work, grown));
    hold(root)
}

fn hold(root: u32) -> io::Result<ExitCode> {
    for signal in ENDING_SIGNALS.into_iter().chain([libc::SIGUSR1, libc::SIGUSR2]) {
        // SAFETY: ignoring a signal runs no code. The job gets its own, and has been started already.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let status = loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if Some(pid) == Pid::from_raw(root as i32) => break status,
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    };
    let code = status.exit_status().unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or(0));
    // The shell has turned a signal into a status. The runner tells a stop that was meant by the signal.
    if ENDING_SIGNALS.contains(&(code - 128)) || code - 128 == libc::SIGKILL {
        signal_hook::low_level::emulate_default_handler(code - 128)?;
    }
    Ok((code as u8).into())
}

/// The first of the job's own processes. `None` until it has been started or restored.
pub fn root_below(cradle: &str) -> Option<Member> {
    let mut proc = Proc::host();
    let children = proc.read(&format!("{cradle}/task/{cradle}/children"))?.to_vec();
    let mut members = words(&children).filter_map(|pid| {
        let pid = number(pid)?.try_into().ok()?;
        Some(Member { pid, stat: proc.stat(pid)? })
    });
    members.find(|member| member.stat.group == member.pid && member.stat.name == "sh")
}
