//! What the scenarios of unedited applications share: a job under `--format auto`, and a kill after its save.

use std::fs::File;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

impl Scene {
    /// Starts `relume run --format auto -- COMMAND`, as a shell reads that command, with events in `events`.
    pub fn run_auto(&self, command: &str) -> Running {
        let flags = "--no-agent --events events --interval 100ms --name job --format auto";
        self.write("run-auto.sh", &format!("exec relume run {flags} -- {command}\n"));
        File::create(self.path("events")).unwrap();
        self.start("run", "sh", "run-auto.sh")
    }

    /// Waits for a whole save whose path has this in it.
    #[track_caller]
    pub fn save_of(&self, part: &str) -> Value {
        (1..)
            .map(|count| self.event("checkpoint_completed", count))
            .find(|it| it["path"].to_string().contains(part))
            .unwrap()
    }

    /// Sends a signal to the process group of an attempt.
    #[track_caller]
    pub fn signal_attempt(&self, attempt: usize, signal: Signal) {
        rustix::process::kill_process_group(pid(&self.event("attempt_started", attempt)["pid"]), signal)
            .unwrap();
    }
}
