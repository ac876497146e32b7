//! A job that notes each signal with its sender, and saves only when it gets one.

use super::cluster::*;
use crate::harness::*;

/// After TERM it stays for a while, so that another would be seen. Resumed, it has nothing left to do.
const PROGRAM: &str = r#"
import os, signal, time
if os.environ.get("RELUME_CHECKPOINT"):
    os.rename("listening", "resumed")
    raise SystemExit
wanted = {signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
# While it waits for them, /proc does not show them as blocked.
for number in wanted:
    signal.signal(number, print)
if os.path.exists("listening"):
    raise SystemExit
open("listening", "w").close()
saves, leave_at = 0, float("inf")
while time.monotonic() < leave_at:
    print("step", time.monotonic_ns(), flush=True)
    if got := signal.sigtimedwait(wanted, 0.5):
        with open("signals", "a") as log, open(f"/proc/{got.si_pid}/comm") as sender:
            log.write(f"{signal.Signals(got.si_signo).name[3:]} from {sender.read()}")
        saves += 1
        with open(f"state.{saves}", "w") as state:
            state.write("saved")
        if got.si_signo == signal.SIGTERM:
            leave_at = min(leave_at, time.monotonic() + 4)
raise SystemExit(1)
"#;

/// It samples too seldom for a finding, since a save for other tests' load would add a signal.
pub const RUN_LISTENER: &str = "exec relume run job.toml --events events --interval 1m";
pub const ASKABLE: &str = "request = { signal = 'USR1' }";

pub struct Listener<'a> {
    scene: &'a Scene,
    folder: String,
    pub job: String,
}

/// What differs from a job that `exec`s relume, runs no launcher, and cannot be asked to save.
#[derive(Clone, Copy, Default)]
pub struct Variant<'a> {
    pub launcher: &'a str,
    pub request: &'a str,
    pub script: Option<&'a str>,
}

impl<'a> Listener<'a> {
    /// Writes the job's files, and returns its batch script.
    pub fn prepare<'v>(scene: &Scene, folder: &str, variant: Variant<'v>) -> &'v str {
        let Variant { launcher, request, script } = variant;
        let command: Vec<_> = launcher.split_whitespace().chain(["python3", "listen.py"]).collect();
        scene.write(&format!("{folder}/listen.py"), PROGRAM);
        scene.write(
            &format!("{folder}/job.toml"),
            &format!("command = {command:?}\n{REQUEUE}[checkpoint]\npath = 'state.*'\n{request}\n"),
        );
        script.unwrap_or(RUN_LISTENER)
    }

    pub fn submit(scene: &'a Scene, folder: &str, flags: &str, variant: Variant) -> Self {
        let job = sbatch_in(scene, folder, flags, Self::prepare(scene, folder, variant));
        Self::await_start(scene, folder, job)
    }

    pub fn await_start(scene: &'a Scene, folder: &str, job: String) -> Self {
        wait_for(|| scene.path(&format!("{folder}/listening")).exists().then_some(()));
        Self { scene, folder: folder.to_owned(), job }
    }

    pub fn read(&self, name: &str) -> String {
        self.scene.read(&format!("{}/{name}", self.folder))
    }

    pub fn events(&self) -> Events {
        events_in(self.scene, &self.folder)
    }

    /// Waits until the job has been requeued once, and has resumed from a save. Returns the signals that it got.
    #[track_caller]
    pub fn signals_before_resuming(&self) -> Vec<String> {
        assert_eq!(ending(self.scene, &self.job), ["COMPLETED", "1"], "{}", self.folder);
        assert!(self.scene.path(&format!("{}/resumed", self.folder)).exists(), "{}", self.folder);
        assert_eq!(self.events().field("job_requeued", "slurm_job"), [self.job.as_str()], "{}", self.folder);
        self.read("signals").lines().map(String::from).collect()
    }
}
