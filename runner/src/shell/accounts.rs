//! What an attempt has used, and why it has failed.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use relume_host::usage::Reaped;
use relume_protocol::event::{AttemptUsage, Event, EventKind, Failure, FailureCause, FailureDetails};

use super::Shell;
use crate::post_mortem::{examine, file_behind, last_lines, tail_of};

/// A sweep may have 100,000 tasks, and the account of one that is shorter would be a third of what it leaves behind.
const SHORTEST_ACCOUNTED_TASK: Duration = Duration::from_secs(1);
/// So that the event fits into a line of the agent's socket.
const COMMAND_CHARS: usize = 2000;

/// Of one attempt.
pub struct Account {
    began: Instant,
    used: AttemptUsage,
    command: Vec<String>,
    /// The files with its error output, its standard output and its log, each with its length at the start.
    files: [Option<(PathBuf, u64)>; 3],
    /// The ends of the first two, where they have passed through the runner.
    pub tails: Vec<Vec<u8>>,
    pub follows_oom_kill: bool,
}

impl Account {
    pub fn open(command: &[String], log: Option<PathBuf>) -> Self {
        let mut room = COMMAND_CHARS;
        let fit = |word: &String| {
            let kept: String = word.chars().take(room).collect();
            room = room.checked_sub(1)?.saturating_sub(kept.chars().count());
            Some(if kept == *word { kept } else { kept + "\u{2026}" })
        };
        Self {
            began: Instant::now(),
            used: AttemptUsage::default(),
            command: command.iter().map_while(fit).collect(),
            // Most programs begin their log anew, so all of it counts.
            files: [file_behind(2), file_behind(1), log.map(|log| (log, 0))],
            tails: Vec::new(),
            follows_oom_kill: false,
        }
    }

    pub fn add(&mut self, child: &Reaped) {
        self.used.elapsed_seconds = self.began.elapsed().as_secs_f64();
        self.used.cpu_seconds += child.cpu_seconds;
        self.used.peak_memory_bytes = self.used.peak_memory_bytes.max(child.peak_memory_bytes);
        self.used.read_bytes += child.read_bytes;
        self.used.written_bytes += child.written_bytes;
    }

    fn streams(&self) -> Vec<Vec<String>> {
        let of_files = self.files.iter().flatten().skip_while(|_| !self.tails.is_empty());
        let tails = self.tails.iter().cloned().chain(of_files.map(|(path, before)| tail_of(path, *before)));
        tails.map(|tail| last_lines(&tail)).collect()
    }
}

impl<W: FnMut(&Event)> Shell<W> {
    /// After `attempt_ended`.
    pub(super) fn close_account(&mut self) {
        let Some(account) = self.account.take() else { return };
        let job = &self.adapted.job;
        let failure = self.supervisor.failure().map(|(exit, has_hung)| {
            let (cause, last_lines) = examine(exit, account.follows_oom_kill, account.streams());
            let output = account.files.iter().flatten().next().map(|(path, _)| path.display().to_string());
            let (command, folder) = (account.command.clone(), job.folder.display().to_string());
            Failure {
                cause: if has_hung { FailureCause::Hung } else { cause }.to_string(),
                details: Some(FailureDetails { command, folder, output, last_lines }),
                sealed: String::new(),
            }
        });
        let cpus = match &job.environment {
            // A submitted job has its slots, whatever else its node would let it use.
            Some(variables) => variables.get("RELUME_CPUS").and_then(|cpus| cpus.parse().ok()),
            None => std::thread::available_parallelism().ok().map(|cpus| cpus.get() as u32),
        };
        let in_millis = |seconds: f64| (1e3 * seconds).round() / 1e3;
        let used = AttemptUsage {
            elapsed_seconds: in_millis(account.used.elapsed_seconds),
            cpu_seconds: in_millis(account.used.cpu_seconds),
            peak_memory_bytes: account.used.peak_memory_bytes.max(self.facts.peak_bytes),
            cpus,
            succeeded: self.supervisor.has_reached_end(),
            ..account.used
        };
        if !used.succeeded || self.id.whole().is_none() || account.began.elapsed() >= SHORTEST_ACCOUNTED_TASK
        {
            self.record(EventKind::UsageMeasured(used));
        }
        if let Some(failure) = failure {
            self.record(EventKind::FailureNoted(failure));
        }
    }
}
