//! The runner's life cycle, as a state machine: time and [`Input`] go in, [`Effect`]s come out.
//!
//! ```text
//! Choosing ─► Waiting ─► Running ─► Ending ─┐
//!    ▲  └───► Done                          │
//!    └──────────────────────────────────────┘
//! ```
//!
//! Invariants:
//! - An attempt starts only after the one before has no process left.
//! - No action has an effect before it is recorded, and each ends in `action_finished` or `action_withheld`.
//! - Once cancelled, a job is not started again.

mod budget;
mod ending;
mod exit;
mod orders;
mod restart;
mod saves;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

use relume_protocol::event::{Action, Outcome, Reason, What};
use relume_protocol::id::NodeName;
use relume_protocol::job_file::Job;
use relume_protocol::sample::Phase;

use crate::checkpoint::{Choice, Ending, Resume};
use budget::Budget;
pub use exit::Exit;
use saves::Saves;

/// How often an ending attempt's processes are counted.
const SWEEP_EVERY: Duration = Duration::from_millis(20);
/// After a clean exit, time for the job's other processes to finish by themselves.
const LINGER: Duration = Duration::from_secs(1);
/// From TERM to KILL where nothing is left to save.
const SHORT_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Input {
    Tick(Observation),
    Chosen(Result<Choice, String>),
    Spawned {
        pid: u32,
    },
    SpawnFailed {
        cause: String,
        status: u8,
    },
    /// The process that `command` started has ended.
    Exited(Exit),
    /// No process of the attempt is left.
    Emptied {
        step: Option<u64>,
        has_moved: bool,
    },
    /// relume got a signal that ends a job. One from the terminal may have reached the job as well.
    Signalled {
        signal: i32,
        reached_job: bool,
    },
    Checkpointed,
    Recalled(Action),
    /// `withheld` is given if nothing was sent to the job.
    RequestFailed {
        withheld: Option<Reason>,
        cause: String,
    },
    /// An `action_started`, ours or the controller's, and whether it is now in the journal.
    Order {
        action: Action,
        attempt: u32,
        recorded: bool,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    pub quiet: Duration,
    pub quiet_limit: Option<Duration>,
    pub is_saving: bool,
    pub step: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Record(What),
    /// Record `action_started`, and answer with [`Input::Order`].
    Begin(Action),
    Choose {
        ending: Ending,
        doubt_last: bool,
    },
    Spawn {
        resume: Option<PathBuf>,
    },
    Request,
    /// To the command's process group, as a terminal would send it.
    SignalGroup(i32),
    /// To the job's processes outside that group.
    SignalRest(i32),
    SignalAll(i32),
    /// Answer with [`Input::Emptied`] if no process is left.
    Sweep,
    Warn(String),
    Exit(u8),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// `retry_at` is set while the checkpoints cannot be read.
    Choosing {
        since: Duration,
        retry_at: Option<Duration>,
    },
    Waiting {
        until: Duration,
    },
    /// An effect is under way, and its answer comes next.
    Starting,
    Running,
    Ending {
        term_at: Option<Duration>,
        kill_at: Duration,
    },
    Done,
}

/// A wait for a new checkpoint.
#[derive(Debug)]
struct Save {
    deadline: Duration,
    was_requested: bool,
    /// `None` for a periodic save.
    action: Option<Action>,
}

/// What holds for the current attempt alone, so that nothing of an old one judges a new one.
#[derive(Debug, Default)]
struct Attempt {
    started: Duration,
    exit: Option<Exit>,
    step: Option<u64>,
    has_checkpointed: bool,
    /// It was asked for a save after which it stops.
    asked_to_stop: Option<Duration>,
    /// That save has missed its deadline, so the request may have gone unheard.
    is_stop_overdue: bool,
    /// Its process group has had a signal to end.
    was_told: bool,
    /// Its processes outlive KILL, and that has been said.
    is_stuck: bool,
    stall_retry_at: Duration,
    /// When its successor may start.
    restart_at: Duration,
}

pub struct Settings {
    pub job: Job,
    pub node: NodeName,
    pub observe: bool,
    /// How long a declared stall is left to the controller.
    pub stall_grace: Duration,
    /// Attempts that earlier runs made.
    pub attempts: u32,
    /// The last run was killed, or its node crashed.
    pub was_killed: bool,
    pub random: u64,
}

pub struct Life {
    settings: Settings,
    stage: Stage,
    attempt_number: u32,
    attempt: Attempt,
    resume: Option<Resume>,
    save: Option<Save>,
    /// The restart that is under way.
    restart: Option<Action>,
    cancelled_by: Option<i32>,
    /// Attempts in a row that failed as soon as they resumed.
    instant_failures: u32,
    /// Planned restarts in a row after which the job was no further.
    futile_restarts: u32,
    /// The step at which the job was last restarted as hung.
    hung_at: Option<u64>,
    actions: u64,
    budget: Budget,
    saves: Saves,
    effects: Vec<Effect>,
}

impl Life {
    pub fn start(settings: Settings) -> (Self, Vec<Effect>) {
        let ending = if settings.was_killed { Ending::Abrupt } else { Ending::Unobserved };
        let life = Self {
            attempt_number: settings.attempts,
            settings,
            stage: Stage::Choosing { since: Duration::ZERO, retry_at: None },
            attempt: Attempt::default(),
            resume: None,
            save: None,
            restart: None,
            cancelled_by: None,
            instant_failures: 0,
            futile_restarts: 0,
            hung_at: None,
            actions: 0,
            budget: Budget::default(),
            saves: Saves::default(),
            effects: Vec::new(),
        };
        (life, vec![Effect::Choose { ending, doubt_last: false }])
    }

    pub fn step(&mut self, now: Duration, input: Input) -> Vec<Effect> {
        match input {
            _ if self.stage == Stage::Done => {}
            Input::Tick(observation) => self.tick(now, observation),
            Input::Chosen(choice) => self.chosen(now, choice),
            Input::Spawned { pid } => self.spawned(now, pid),
            Input::SpawnFailed { cause, status } => {
                self.attempt_number -= 1;
                self.finish(Outcome::Failed, cause, status);
            }
            Input::Exited(exit) => self.exited(now, exit),
            Input::Emptied { step, has_moved } => self.emptied(now, step, has_moved),
            Input::Signalled { signal, reached_job } => self.signalled(now, signal, reached_job),
            Input::Recalled(action) => self.recalled(action),
            Input::Checkpointed => self.checkpointed(now),
            Input::RequestFailed { withheld, cause } => self.request_failed(withheld, cause),
            Input::Order { action, attempt, recorded } => self.order(now, action, attempt, recorded),
        }
        std::mem::take(&mut self.effects)
    }

    /// The current attempt, or the last.
    pub fn attempt(&self) -> u32 {
        self.attempt_number
    }

    /// `Starting` stands for any time in which the job is simply left to run.
    pub fn phase(&self) -> Phase {
        match self.stage {
            Stage::Running if self.attempt.asked_to_stop.is_some() && self.save.is_some() => Phase::Saving,
            Stage::Running => Phase::Starting,
            _ => Phase::Stopping,
        }
    }

    pub fn save_time(&self) -> Option<Duration> {
        self.saves.wait(self.settings.job.checkpoint.as_ref()?)
    }

    /// When it wants its next [`Input::Tick`], if that is sooner than the usual one.
    pub fn wake_at(&self, now: Duration) -> Option<Duration> {
        match self.stage {
            Stage::Waiting { until } => Some(until),
            Stage::Ending { kill_at, .. } if self.attempt.exit.is_some() && now < kill_at + LINGER => {
                Some(now + if now < kill_at { 5 * SWEEP_EVERY } else { SWEEP_EVERY })
            }
            Stage::Running => {
                self.save.as_ref().map_or_else(|| self.next_periodic_save(), |save| Some(save.deadline))
            }
            _ => None,
        }
    }

    fn record(&mut self, what: What) {
        self.effects.push(Effect::Record(what));
    }

    fn tick(&mut self, now: Duration, observation: Observation) {
        match self.stage {
            Stage::Choosing { since, retry_at } => self.keep_choosing(now, since, retry_at),
            Stage::Waiting { until } if now >= until => self.spawn(),
            Stage::Running => self.tend(now, observation),
            Stage::Ending { term_at, kill_at } => {
                self.keep_ending(now, term_at, kill_at, observation.is_saving)
            }
            Stage::Waiting { .. } | Stage::Starting | Stage::Done => {}
        }
    }

    fn spawn(&mut self) {
        self.stage = Stage::Starting;
        self.attempt_number += 1;
        self.effects.push(Effect::Spawn { resume: self.resume.as_ref().map(|resume| resume.path.clone()) });
    }

    fn spawned(&mut self, now: Duration, pid: u32) {
        self.stage = Stage::Running;
        self.attempt = Attempt { started: now, ..Attempt::default() };
        self.saves.attempt_started(now);
        self.budget.start_from(self.resume.as_ref());
        let checkpoint = self.resume.as_ref().map(|resume| resume.path.display().to_string());
        let from = checkpoint.clone().unwrap_or_else(|| "the beginning".into());
        let (node, allows) = (self.settings.node.clone(), self.settings.job.allows(self.settings.observe));
        self.record(What::AttemptStarted { node, pid, checkpoint, allows });
        if let Some(action) = self.restart.take() {
            let detail = format!("attempt {} runs from {from}", self.attempt_number);
            self.record(What::finished(action, Outcome::Succeeded, detail));
        }
    }

    /// Finishes a job that is not to be restarted.
    fn conclude(&mut self) {
        let interrupted = self.cancelled_by.map(Exit::Signal);
        let exit = self.attempt.exit.or(interrupted).unwrap_or(Exit::Code(1));
        let (outcome, detail) = match exit {
            _ if interrupted.is_some() => (Outcome::Cancelled, "it was told to stop".to_owned()),
            Exit::SUCCESS => (Outcome::Succeeded, String::new()),
            _ if self.settings.observe => {
                (Outcome::Failed, format!("it {exit}, and --observe restarts nothing"))
            }
            _ => (Outcome::Failed, format!("it {exit}, and its settings allow no restart")),
        };
        self.finish(outcome, detail, exit.status());
    }

    fn finish(&mut self, outcome: Outcome, detail: String, status: u8) {
        let unfinished = [self.save.take().and_then(|save| save.action), self.restart.take()];
        for action in unfinished.into_iter().flatten() {
            let fate = if outcome == Outcome::Failed { Outcome::Failed } else { Outcome::Cancelled };
            self.record(What::finished(action, fate, "the job ended first"));
        }
        self.record(What::JobFinished { outcome, attempts: self.attempt_number, detail });
        self.effects.push(Effect::Exit(status));
        self.stage = Stage::Done;
    }
}
