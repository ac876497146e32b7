//! One start of the job's command, with all that listens to it.

use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use relume_host::orphans;
use relume_host::process::Member;
use relume_host::process_tree::ProcessTree;
use relume_host::procfs::Proc;
use relume_protocol::event::{JobRef, Refusal};
use relume_protocol::job_file::{Format, Job, Request, RequestBy};
use relume_protocol::signal;

use crate::applications::Launch;
use crate::criu;
use crate::progress::log::Log;
use crate::progress::notify::{Notice, Socket};
use crate::progress::output::{Channel, Output};
use crate::progress::{Progress, Scanner, Trail};
use crate::site::placed::PLACEMENT_VARIABLE;
use crate::slurm::steps::{self, Steps};
use crate::slurm::succession::LOST_VARIABLE;

/// Why a checkpoint could not be requested. Nothing has reached the job.
pub struct NotRequested(pub Refusal, pub String);

/// What an attempt's processes are told of it.
pub struct Setting {
    pub environment: Vec<(&'static str, String)>,
    pub socket: Option<Socket>,
    resume: Option<PathBuf>,
}

impl Setting {
    pub fn new(
        job: &Job,
        about: &JobRef,
        resume: Option<&Path>,
        steps: Option<&mut Steps>,
        tell: impl Fn(Notice) + Send + 'static,
    ) -> Self {
        let mut environment = vec![
            ("RELUME_JOB", about.job.clone()),
            ("RELUME_JOB_ID", about.job_id.to_string()),
            ("RELUME_ATTEMPT", about.attempt.to_string()),
        ];
        environment.extend(resume.map(|path| ("RELUME_CHECKPOINT", path.display().to_string())));
        environment.extend(steps.map(|steps| (steps::MARK, steps.attempt_started(about))));
        // A restored job would look for the socket of its first attempt.
        let socket = (job.format() != Format::Criu).then(|| Socket::open(tell)).and_then(|socket| {
            socket.inspect_err(|error| tracing::warn!("the job gets no notify socket: {error}")).ok()
        });
        environment
            .extend(socket.as_ref().map(|socket| ("NOTIFY_SOCKET", socket.path().display().to_string())));
        Self { environment, socket, resume: resume.map(Path::to_owned) }
    }
}

pub struct Attempt {
    pub pid: u32,
    /// What a killed runner's successor finds its processes by.
    mark: String,
    /// It is in relume's process group, so the terminal's signals reach it directly.
    pub shares_terminal: bool,
    /// Its first process is CRIU's cradle, and the job a session below that.
    is_cradled: bool,
    pub progress: Progress,
    pub scanner: Scanner,
    /// The request command that is running.
    pub requester: Option<u32>,
    environment: Vec<(&'static str, String)>,
    /// A request file of our making, which must not meet a later attempt.
    request_file: Option<PathBuf>,
    listeners: Option<(Option<Output>, Option<Log>, Option<Socket>)>,
}

impl Attempt {
    pub fn spawn(
        job: &Job,
        Setting { environment, socket, resume }: Setting,
        (launch, input): (Launch, Stdio),
        about: &JobRef,
        tick: Duration,
        has_members: bool,
    ) -> io::Result<Self> {
        let is_cradled = job.format() == Format::Criu;
        let words =
            if is_cradled { criu::attempt_command(&job.command, resume.as_deref()) } else { launch.command };
        let mut command = command(job, &words, &environment);

        command.envs(launch.variables).stdin(input);
        let placement = job.environment.as_ref().and_then(|variables| variables.get(PLACEMENT_VARIABLE));
        let mark = placement.map_or(about.job_id.as_str(), String::as_str).to_owned();
        orphans::mark(&mut command, &mark);
        // Only the foreground group may read the terminal.
        let shares_terminal = io::stdin().is_terminal() && !is_cradled;
        if !shares_terminal {
            command.process_group(0);
        }
        let scanner = Scanner::of(&job.progress);
        let log =
            job.progress.log.as_ref().map(|log| Log::follow(job.folder.join(log), scanner.clone(), tick));
        let line_by_line =
            if job.progress.stall_after.is_some() { Channel::LineByLine } else { Channel::LikeOurs };
        // CRIU can put a new pipe in the place of an old one, and cannot do so for a terminal.
        let mut output = match (is_cradled, &log) {
            (true, Some(_)) => Some(Output::connect(&mut command, &Scanner::new(None), Channel::Pipes)?),
            (true, None) => Some(Output::connect(&mut command, &scanner, Channel::Pipes)?),
            (false, Some(_)) => None,
            (false, None) => Some(Output::connect(&mut command, &scanner, line_by_line)?),
        };
        if !has_members && let Some(output) = &mut output {
            output.keep_to_one();
        }
        Ok(Self {
            pid: command.spawn()?.id(),
            mark,
            shares_terminal,
            is_cradled,
            progress: Progress::new(&job.progress),
            scanner,
            requester: None,
            environment,
            request_file: None,
            listeners: Some((output, log, socket)),
        })
    }

    /// Starts a further process of the attempt, which stands for one member. Returns its pid.
    pub fn spawn_member(&self, job: &Job, launch: Launch) -> io::Result<u32> {
        let mut command = command(job, &launch.command, &self.environment);

        command.envs(launch.variables).stdin(Stdio::null()).process_group(0);
        orphans::mark(&mut command, &self.mark);
        if let Some((Some(output), ..)) = &self.listeners {
            output.share_with(&mut command)?;
        }
        Ok(command.spawn()?.id())
    }

    /// Waits until the attempt's last output and notices have been taken in.
    /// Output that nobody reads is waited for until `gives_up`. Gives what [`Output::finish`] does.
    pub fn close(&mut self, gives_up: impl Fn() -> bool) -> Vec<Vec<u8>> {
        let tails =
            self.listeners.take().and_then(|(output, ..)| output).map(|output| output.finish(gives_up));
        self.withdraw_request();
        tails.unwrap_or_default()
    }

    pub fn trail(&self) -> Trail {
        self.progress.trail(&self.scanner)
    }

    /// Whether a process is in the command's process group.
    pub fn is_in_group(&self, member: &Member) -> bool {
        let group =
            if self.shares_terminal { rustix::process::getpgrp().as_raw_pid() as u32 } else { self.pid };
        member.stat.group == group || member.pid == self.pid || self.is_cradled
    }

    pub fn signal_command(&self, signal: i32) {
        if let Some(stat) = Proc::host().stat(self.pid).filter(|stat| stat.parent == std::process::id()) {
            Member { pid: self.pid, stat }.signal(signal);
        }
    }

    /// `count` numbers the job's requests, for commands that need a new value each time. The attempt is to end after
    /// the save if `stops`.
    pub fn request(
        &mut self,
        job: &Job,
        (processes, steps): (&ProcessTree, Option<&Steps>),
        count: u64,
        stops: bool,
    ) -> Result<(), NotRequested> {
        let Some(Request { by, .. }) = job.request() else { return Ok(()) };
        let failed = |error: io::Error| {
            NotRequested(Refusal::NoRequest, format!("the request cannot be made: {error}"))
        };
        match by {
            RequestBy::Signal { number, to } => {
                let addressees = processes.addressees(self.pid, *to);
                let name = signal::name(*number);
                if let Some(deaf) = addressees.iter().find(|member| !member.handles(*number)) {
                    let cause = format!("{} (pid {}) has no handler for {name}", deaf.stat.name, deaf.pid);
                    return Err(NotRequested(Refusal::NoHandler, cause));
                } else if addressees.is_empty() {
                    return Err(NotRequested(
                        Refusal::NoHandler,
                        format!("no process of the job has a rank for {name}"),
                    ));
                }
                // A signal for a command that is not `srun` is for that process alone.
                let is_for_tasks = addressees.iter().any(|member| member.pid != self.pid);
                let addressees = match steps {
                    Some(steps) if is_for_tasks => steps.signal(processes, addressees, *number),
                    _ => addressees,
                };
                addressees.iter().for_each(|member| member.signal(*number));
            }
            RequestBy::Command(_) | RequestBy::Dump(_) if self.requester.is_some() => {
                return Err(NotRequested(Refusal::Busy, "the last request command is still running".into()));
            }
            RequestBy::Command(words) => self.run_requester(job, words, count).map_err(failed)?,
            RequestBy::Dump(folder) => {
                let words = criu::dump_command(&job.folder.join(folder), self.pid, stops);
                self.run_requester(job, &words, count).map_err(failed)?
            }
            RequestBy::File(path) => match std::fs::File::create_new(job.folder.join(path)) {
                Ok(_) => self.request_file = Some(job.folder.join(path)),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(failed(error)),
            },
        }
        Ok(())
    }

    fn run_requester(&mut self, job: &Job, words: &[String], count: u64) -> io::Result<()> {
        let mut command = command(job, words, &self.environment);
        command.env("RELUME_PID", self.pid.to_string()).env("RELUME_REQUEST", count.to_string());
        self.requester = Some(command.stdin(Stdio::null()).stdout(io::stderr()).spawn()?.id());
        Ok(())
    }

    pub fn withdraw_request(&mut self) {
        // Most programs remove it themselves. One that has written to it has made it its own.
        if let Some(path) =
            self.request_file.take().filter(|path| path.metadata().is_ok_and(|file| file.len() == 0))
        {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// The runner reaps every child itself, so nobody waits for this one.
fn command(job: &Job, words: &[String], environment: &[(&'static str, String)]) -> Command {
    let program = if words[0].contains('/') { job.folder.join(&words[0]) } else { PathBuf::from(&words[0]) };
    let mut command = Command::new(program);
    if let Some(environment) = &job.environment {
        command.env_clear().envs(environment);
    }
    command.arg0(&words[0]).args(&words[1..]).current_dir(&job.folder).env("PWD", &job.folder);
    command
        .env_remove("RELUME_CHECKPOINT")
        .env_remove(LOST_VARIABLE)
        .envs(environment.iter().map(|(name, value)| (name, value)));
    command
}
