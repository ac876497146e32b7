//! Tells a job's user of its events, as `[notify]` says. Each is told by a process of its own, which is no part of the
//! job and which the runner never waits for while the job runs.

use std::io::{self, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use relume_host::process_tree::ProcessTree;
use relume_host::procfs::Proc;
use relume_protocol::event::{Event, EventKind, FailureCause, Outcome, json_line};
use relume_protocol::job_file::{Job, Notify, Occasion};
use serde::{Deserialize, Serialize};

/// The first argument with which either binary tells of one event.
pub const SUBCOMMAND: &str = "notify-hook";
/// The job's end is told however many are under way.
const MOST_AT_ONCE: usize = 16;
/// Slurm kills what a batch job leaves behind, so a runner gives its last hooks this long before it exits.
const LAST_WAIT: Duration = Duration::from_secs(10);

/// What that process reads from its standard input.
#[derive(Serialize, Deserialize)]
pub struct Notification {
    pub notify: Notify,
    pub event: Event,
    /// Of the failure that the event follows.
    pub cause: Option<String>,
}

pub struct Hooks {
    notify: Option<Notify>,
    /// A replicated job's success is told when its result has been kept, and a copy's cancel is no news.
    is_copy: bool,
    pids: Vec<u32>,
    cause: Option<FailureCause>,
}

impl Hooks {
    pub fn new(notify: Option<Notify>, is_copy: bool) -> Self {
        Self { notify, is_copy, pids: Vec::new(), cause: None }
    }

    pub fn see(&mut self, event: &Event, job: &Job, processes: &ProcessTree) {
        let cause = match &event.what {
            EventKind::FailureNoted(failure) => self.cause.replace(failure.cause()),
            EventKind::AttemptStarted { .. } | EventKind::JobFinished { .. } => self.cause.take(),
            _ => None,
        };
        let Some((notify, occasion)) = self.notify.as_ref().zip(Occasion::of(event)) else { return };
        let is_routine_of_copy = self.is_copy
            && matches!(event.what, EventKind::JobFinished { outcome, .. } if outcome != Outcome::Failed);
        if !notify.on.contains(&occasion) || is_routine_of_copy {
            return;
        } else if self.pids.len() >= MOST_AT_ONCE && occasion != Occasion::Finished {
            return tracing::warn!(
                "[notify] is not told of this event, since {MOST_AT_ONCE} earlier ones are still under way"
            );
        }
        let cause = cause.filter(|&it| it != FailureCause::Unknown).map(|it| it.words().0.to_owned());
        match start(&Notification { notify: notify.clone(), event: event.clone(), cause }, job, processes) {
            Ok(pid) => self.pids.push(pid),
            Err(error) => tracing::warn!("[notify] cannot be told: {error}"),
        }
    }

    /// Whether this child, which has been reaped, was a hook.
    pub fn take(&mut self, pid: u32) -> bool {
        self.pids.extract_if(.., |own| *own == pid).count() > 0
    }

    /// Those that take longer go on by themselves.
    pub fn finish(self, gives_up: impl Fn() -> bool) {
        let (deadline, mut proc) = (Instant::now() + LAST_WAIT, Proc::host());
        let mut is_at_work = |pid: &u32| proc.stat(*pid).is_some_and(|stat| stat.state != b'Z');
        while self.pids.iter().any(&mut is_at_work) && Instant::now() < deadline && !gives_up() {
            std::thread::sleep(Duration::from_millis(10));
        }
        if self.pids.iter().any(is_at_work) {
            tracing::warn!("[notify] is still at work, and is not waited for");
        }
    }
}

fn start(notification: &Notification, job: &Job, processes: &ProcessTree) -> io::Result<u32> {
    // In memory, since a full disk is among the things to tell of.
    let mut input =
        std::fs::File::from(rustix::fs::memfd_create("notification", rustix::fs::MemfdFlags::CLOEXEC)?);
    input.write_all(&json_line(notification))?;
    input.rewind()?;
    let mut command = Command::new("/proc/self/exe");
    if let Some(environment) = &job.environment {
        command.env_clear().envs(environment);
    }
    command.arg0("relume").arg(SUBCOMMAND).current_dir(&job.folder).process_group(0);
    Ok(processes.spawn_stranger(command.stdin(input).stdout(Stdio::null()))?.id())
}
