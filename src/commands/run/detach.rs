//! `relume run --detach`: the same command again, in a session of its own and with no terminal.

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::Context;
use relume_protocol::event::EventKind;
use relume_runner::journal::{self, JournalError};
use rustix::fs::{FileType, Stat};

use crate::daemon::Wrong;
use crate::narrate;
use crate::progress_of::DETACHED_OUTPUT;

/// Returns once the job runs, or has failed to start.
pub fn start(state: &Path) -> anyhow::Result<ExitCode> {
    let (known, is_live) = journal::inspect(state).unwrap_or_default();
    anyhow::ensure!(!is_live, JournalError::Locked(state.to_owned()));
    let path = state.join(DETACHED_OUTPUT);
    let mut output = std::fs::create_dir_all(state)
        .and_then(|()| OpenOptions::new().read(true).append(true).create(true).open(&path))
        .with_context(|| {
            Wrong(format!("cannot write {path:?}; give a folder that you can write to with --state-dir"))
        })?;
    let begin = output.metadata()?.len();
    let mut args: Vec<OsString> = std::env::args_os().skip(1).collect();
    args.insert(1, "--detached".into());
    // A terminal or a pipe would tie the job to the user's login.
    let is_file = |stat: Stat| FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile;
    let input =
        if rustix::fs::fstat(std::io::stdin()).is_ok_and(is_file) { Stdio::inherit() } else { Stdio::null() };
    let mut runner = Command::new(std::env::current_exe()?)
        .args(args)
        .stdin(input)
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .spawn()?;
    let about = loop {
        let ended = runner.try_wait()?;
        let entries = journal::inspect(state).unwrap_or_default().0;
        let mut events = entries.into_iter().skip(known.len()).map(|entry| entry.event);
        if let Some(about) =
            events.find(|it| matches!(it.what, EventKind::AttemptStarted { .. })).and_then(|it| it.about)
        {
            break about;
        } else if let Some(status) = ended {
            output.seek(SeekFrom::Start(begin))?;
            std::io::copy(&mut output, &mut std::io::stderr())?;
            return Ok(ExitCode::from(status.code().unwrap_or(1) as u8));
        }
        std::thread::sleep(Duration::from_millis(50));
    };
    narrate::say(format_args!(
        "{} runs in the background (pid {}), with its output in {}",
        about.job,
        runner.id(),
        path.display()
    ));
    narrate::say("`relume status`, `relume report` and `relume cancel` find it");
    if std::env::var_os("SLURM_JOB_ID").is_some() {
        narrate::say("it ends with this Slurm job, as all of the job's processes do");
    } else if is_killed_at_logout() {
        narrate::say(
            "this host ends a session's processes at logout; run `loginctl enable-linger`, and put `systemd-run --user --scope` before `relume run`",
        );
    }
    writeln!(std::io::stdout(), "{}", about.job_id)?;
    Ok(ExitCode::SUCCESS)
}

fn is_killed_at_logout() -> bool {
    let setting = || {
        let property = [
            "org.freedesktop.login1",
            "/org/freedesktop/login1",
            "org.freedesktop.login1.Manager",
            "KillUserProcesses",
        ];
        Command::new("busctl").args(["--timeout=2", "get-property"]).args(property).output()
    };
    std::fs::read_to_string("/proc/self/cgroup").is_ok_and(|groups| groups.contains("/session-"))
        && setting().is_ok_and(|output| output.stdout.trim_ascii() == b"b true")
}
