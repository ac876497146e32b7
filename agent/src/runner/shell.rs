//! Feeds the life cycle what happens, and carries out what it decides.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use relume_protocol::command::{FromAgent, Wish};
use relume_protocol::event::{Event, JobRef, Outcome, Reason, What};
use relume_protocol::id::{self, JobId};
use relume_protocol::job_file::Format;
use relume_protocol::sample::{JobSample, Phase};
use rustix::process::WaitOptions;

use super::attempt::{Attempt, NotRequested};
use super::family::Family;
use super::input::StandardInput;
use super::journal::Record;
use super::life::{Batch, Effect, Exit, Input, Life, Observation, REQUEUED_STATUS, Settings};
use super::link::{Connection, Link};
use super::recorder::Recorder;
use super::resume_check::ResumeCheck;
use super::signals::{self, Caught};
use super::steps::Steps;
use super::{Runner, clerk, keeper, wishes};
use crate::applications::{AdaptedJob, Refusal};
use crate::checkpoint::copier::{Copied, Copier};
use crate::checkpoint::shelf::Shelf;
use crate::checkpoint::watcher::{Activity, Ask, Told, Watcher};
use crate::checkpoint::{self, Choice, Report};
use crate::progress::Trail;
use crate::progress::notify::Notice;
use crate::sampler::{cgroup, procfs::Proc};

const LONGEST_TICK: Duration = Duration::from_secs(1);
/// While an attempt has yet to show whether it has resumed.
const CHECK_EVERY: Duration = Duration::from_millis(25);
/// How long a finished `relume run` waits for its last events to reach the bus.
const FAREWELL: Duration = Duration::from_secs(3);

enum Message {
    Input(Box<Input>),
    Signal(Caught),
    Ask(Ask),
    Checkpoints(Told),
    Copied(Box<Copied>),
    Agent(Box<FromAgent>),
    Notice { attempt: u32, notice: Notice },
}

/// The threads that tend a submitted job's store.
struct Placement {
    number: u32,
    keeper: Sender<keeper::Ask>,
    copier: Copier,
}

struct Shell<W> {
    adapted: AdaptedJob,
    id: JobId,
    memory_limit_bytes: Option<u64>,
    tick: Duration,
    started: Instant,
    life: Life,
    family: Family,
    attempt: Option<Attempt>,
    watcher: Option<Watcher>,
    resume_check: ResumeCheck,
    input: StandardInput,
    /// The state folders that may hold copies of its checkpoints.
    states: Vec<PathBuf>,
    placement: Option<Placement>,
    /// Inside a Slurm job.
    steps: Option<Steps>,
    recorder: Recorder<W>,
    messages: Sender<Message>,
    observed_at: Instant,
    /// A signal to end has come, whether or not the inbox has given it yet.
    is_ending: Arc<AtomicBool>,
    requests: u64,
    exit_status: Option<u8>,
}

pub fn run(runner: Runner, agent: Connection, observe: bool, witness: impl FnMut(&Event)) -> io::Result<u8> {
    let Runner { adapted, id, journal, past, tracker, state, placed, allocation } = runner;
    let job = &adapted.job;
    let (messages, inbox) = channel();
    let family = Family::found()?;
    let is_ending = signals::listen(teller(&messages, Message::Signal))?;
    let feed = teller(&messages, |input| Message::Input(Box::new(input)));
    let may_requeue = job.slurm_requeue && !observe;
    let batch = allocation.as_ref().map(|allocation| Batch {
        slurm_job: allocation.number,
        nodes: allocation.nodes.try_into().unwrap_or(u32::MAX),
        may_requeue,
        ..past.requeued.clone().unwrap_or_default()
    });
    let is_remote = allocation.as_ref().is_some_and(|allocation| allocation.node.is_none());
    let steps = allocation.map(|allocation| {
        let is_spread = allocation.is_spread();
        Steps::new(
            clerk::start(allocation, family.clone(), agent.node.clone(), may_requeue, feed.clone()),
            is_spread,
        )
    });
    let (placed, custody) = placed.unzip();
    let (placement, shelf) = custody
        .map(|custody| {
            let copier =
                Copier::start(custody.clone(), teller(&messages, |copied| Message::Copied(Box::new(copied))));
            let shelf = Shelf::new(custody.clone(), copier.clone(), &job.folder, &state);
            (
                Placement { number: custody.placement, keeper: keeper::start(custody, feed.clone()), copier },
                shelf,
            )
        })
        .unzip();
    if placement.is_none() {
        keeper::guard_folder(&state, feed.clone());
        let grant = move |wish| match wish {
            Wish::Act { id, action, force } => feed(Input::Wished { id, action, force }),
            Wish::Cancel => feed(Input::Cancelled(None)),
        };
        if let Err(error) = wishes::listen(&id, grant) {
            tracing::warn!(
                "`relume checkpoint`, `restart` and `cancel` cannot reach this job directly: {error}"
            );
        }
    }
    let watch =
        |tracker| Watcher::start(tracker, shelf, family.clone(), teller(&messages, Message::Checkpoints));
    let (life, effects) = Life::start(Settings {
        job: job.clone(),
        node: agent.node.clone(),
        observe,
        if_ignored: adapted.file.if_ignored().unwrap_or_default(),
        stall_grace: 5 * agent.interval + Duration::from_secs(2),
        attempts: past.attempts,
        was_killed: past.was_killed(),
        random: id::random(),
        placed,
        batch,
    });
    let tick = agent.interval.min(LONGEST_TICK);
    let link = Link::start(agent, id.clone(), teller(&messages, |message| Message::Agent(Box::new(message))));
    past.unconfirmed.into_iter().for_each(|entry| link.send_entry(entry));
    let cgroup_limit = || cgroup::memory_limit(&mut Proc::host(), Path::new(cgroup::MOUNT));
    // CRIU saves the place in a file, and cannot restore a pipe of ours.
    let may_restart = job.allows(observe).restart || job.checkpoint.is_some();
    let replays_input = may_restart && !observe && job.format() != Format::Criu;
    let states = match &placement {
        Some(own) => (1..=own.number).map(|number| state.with_file_name(number.to_string())).collect(),
        None => vec![state.clone()],
    };
    let mut shell = Shell {
        resume_check: ResumeCheck::new(past.steps, is_remote),
        input: if replays_input { StandardInput::find() } else { StandardInput::Inherited },
        states,
        memory_limit_bytes: job.memory_limit_bytes.or_else(cgroup_limit),
        tick,
        started: Instant::now(),
        life,
        attempt: None,
        watcher: tracker.map(watch).transpose()?,
        family,
        recorder: Recorder::new(journal, link, &id, placement.as_ref().map(|it| it.number), witness),
        placement,
        steps,
        messages,
        observed_at: Instant::now(),
        is_ending,
        requests: 0,
        exit_status: None,
        adapted,
        id,
    };
    shell.carry_out(effects);
    Ok(shell.run(&inbox))
}

/// The inbox outlives every thread that matters, so a send that fails is of no consequence.
fn teller<T, F: Fn(T) -> Message + Clone>(
    messages: &Sender<Message>,
    wrap: F,
) -> impl Fn(T) + Clone + use<T, F> {
    let messages = messages.clone();
    move |value| drop(messages.send(wrap(value)))
}

impl<W: FnMut(&Event)> Shell<W> {
    fn run(mut self, inbox: &Receiver<Message>) -> u8 {
        let mut tick_at = Duration::ZERO;
        let status = loop {
            if let Some(status) = self.exit_status {
                break status;
            }
            let now = self.started.elapsed();
            tick_at = self.life.wake_at(now).map_or(tick_at, |wanted| wanted.min(tick_at));
            if now >= tick_at {
                tick_at = now + self.tick;
                self.check_resume(false);
                let observation = self.observe();
                self.step(Input::Tick(observation));
            } else {
                let longest = if self.resume_check.is_pending() { CHECK_EVERY } else { Duration::MAX };
                match inbox.recv_timeout(longest.min(tick_at - now)) {
                    Ok(message) => self.handle(message),
                    Err(_) => self.check_resume(false),
                }
            }
            self.recorder.sync();
        };
        self.input.finish();
        self.say_farewell(inbox);
        // Until Slurm's TERM has come, the batch script would go on to its next line.
        let deadline = Instant::now() + FAREWELL;
        while self.steps.is_some()
            && status == REQUEUED_STATUS
            && !self.is_ending.load(Ordering::Relaxed)
            && Instant::now() < deadline
        {
            std::thread::sleep(FAREWELL / 100);
        }
        status
    }

    /// Nobody waits at a terminal for a submitted job, so its runner stays until its last word is on the bus.
    fn say_farewell(&mut self, inbox: &Receiver<Message>) {
        let deadline = Instant::now() + FAREWELL;
        let stays = self.placement.is_some();
        while !self.recorder.is_all_confirmed()
            && (Instant::now() < deadline || (stays && !self.is_ending.load(Ordering::Relaxed)))
        {
            if let Ok(Message::Agent(message)) = inbox.recv_timeout(FAREWELL / 10)
                && let FromAgent::Confirmed(confirmed) = *message
            {
                self.recorder.confirmed(confirmed);
            }
        }
        self.recorder.sync();
    }

    fn step(&mut self, input: Input) {
        let effects = self.life.step(self.started.elapsed(), input);
        self.carry_out(effects);
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        let mut queue = VecDeque::from(effects);
        while let Some(effect) = queue.pop_front() {
            if let Some(answer) = self.perform(effect) {
                queue.extend(self.life.step(self.started.elapsed(), answer));
            }
        }
    }

    fn perform(&mut self, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Record(what) => {
                let has_succeeded = matches!(what, What::JobFinished { outcome: Outcome::Succeeded, .. });
                self.record(what);
                if has_succeeded {
                    self.adapted.clear_workspace(None);
                    self.states.iter().for_each(|state| checkpoint::remove_copies(state));
                }
            }
            Effect::TrustSaves => self.ask(Ask::Checked),
            Effect::Begin(action) => {
                let entry = self.recorder.stamp(What::ActionStarted(action.clone()), self.about());
                let recorded = self.recorder.commit(entry);
                return self.vetted(Input::Order { action, attempt: self.life.attempt(), recorded });
            }
            // By way of the inbox, so that the attempt's last notices, and any signal to end, come first.
            Effect::Choose { ending, doubt_last, follows } => drop(self.messages.send(match self.watcher {
                Some(_) => Message::Ask(Ask::Choose { ending, doubt_last, follows }),
                None => Message::Checkpoints(Told::Chosen(Ok(Choice::default()))),
            })),
            Effect::Claim(attempt) => drop(self.placement.as_ref()?.keeper.send(keeper::Ask::Claim(attempt))),
            Effect::Close(outcome) => drop(self.placement.as_ref()?.keeper.send(keeper::Ask::Close(outcome))),
            Effect::DeferCopy(defers) => self.placement.as_ref()?.copier.defer_next(defers),
            Effect::Confirm(request) => self.placement.as_ref()?.copier.confirm(request),
            Effect::Spawn { resume } => return Some(self.spawn(resume.as_deref())),
            Effect::Request => return self.request(),
            Effect::Requeue { leaving } => {
                drop(self.steps.as_ref()?.clerk.send(clerk::Ask::Requeue { leaving }))
            }
            Effect::ConsultSlurm => drop(self.steps.as_ref()?.clerk.send(clerk::Ask::Fate)),
            Effect::SpareTasksTerm => self.steps.as_mut()?.have_had_term = true,
            Effect::HandOn { futile, save_ms } => {
                drop(self.recorder.journal.commit(&Record::Requeueing { futile, save_ms }))
            }
            Effect::SignalGroup(signal) => self.signal(signal, |is_in_group| is_in_group),
            Effect::SignalRest(signal) => self.signal(signal, |is_in_group| !is_in_group),
            Effect::SignalAll(signal) => self.signal(signal, |_| true),
            Effect::Sweep if self.family.members().is_empty() => {
                let mut attempt = self.attempt.take()?;
                attempt.close(|| self.is_ending.load(Ordering::Relaxed));
                attempt.progress.pass(Duration::ZERO, false, &attempt.scanner.take());
                let trail = attempt.trail();
                let checked = self.resume_check.conclude(trail.clone(), Some(self.life.has_exited_cleanly()));
                self.learn_steps(&trail, false);
                let emptied = Input::Emptied {
                    step: attempt.progress.step(),
                    has_moved: attempt.progress.has_moved(),
                    checked,
                    shortfall: self.life.has_exited_cleanly().then(|| self.adapted.shortfall()).flatten(),
                };
                let Some(steps) = &self.steps else { return Some(emptied) };
                let _ = steps.clerk.send(clerk::Ask::Clear { emptied, has_steps: steps.has_any });
            }
            Effect::Sweep => {}
            Effect::Warn(text) => tracing::warn!("{text}"),
            Effect::Exit(status) => self.exit_status = Some(status),
        }
        None
    }

    /// Slurm is asked first whether a job could leave its node.
    fn vetted(&self, input: Input) -> Option<Input> {
        let Input::Order { action, .. } = &input else { return Some(input) };
        let Some((steps, leaving)) = self.steps.as_ref().zip(action.exclude.clone()) else {
            return Some(input);
        };
        let could_stay = action.finding.is_some() && action.reason != Reason::GpuFault;
        let _ = steps.clerk.send(clerk::Ask::Vet { order: input, leaving, could_stay });
        None
    }

    fn look_for_tasks(&mut self, is_urgent: bool) {
        if let Some(tasks) = self.steps.as_mut().and_then(|steps| steps.look(&self.family, is_urgent)) {
            self.recorder.link.send_tasks(tasks);
        }
    }

    fn signal(&mut self, signal: i32, is_meant: impl Fn(bool) -> bool) {
        self.look_for_tasks(signal != libc::SIGCONT);
        let Some(attempt) = &self.attempt else { return };
        // Tasks stand for their `srun`, which is in the command's group.
        let steps = self
            .steps
            .as_ref()
            .filter(|steps| steps.has_any && ![libc::SIGKILL, libc::SIGCONT].contains(&signal));
        let tasks = steps.map(|_| self.family.in_steps()).unwrap_or_default();
        let mut members = self.family.members();
        members.retain(|member| {
            is_meant(attempt.is_in_group(member) || tasks.iter().any(|it| it.pid == member.pid))
        });
        if let Some(steps) = steps.filter(|_| is_meant(true)) {
            members = steps.signal(&self.family, members, signal);
        }
        members.iter().for_each(|member| member.signal(signal));
    }

    fn spawn(&mut self, resume: Option<&Path>) -> Input {
        let about = self.about();
        let attempt = about.attempt;
        let tell = teller(&self.messages, move |notice| Message::Notice { attempt, notice });
        let launch = match self.adapted.launch(resume) {
            Ok(launch) => launch,
            Err(Refusal(cause)) => return Input::SpawnFailed { cause, status: 1 },
        };
        let input = match self.input.rewind() {
            Ok(input) => input,
            Err(cause) => return Input::SpawnFailed { cause, status: 1 },
        };
        let program = launch.command[0].clone();
        self.resume_check.attempt_started(resume.is_some());
        self.ask(Ask::Watch);
        match Attempt::spawn(
            &self.adapted.job,
            (launch, input),
            &about,
            resume,
            self.steps.as_mut(),
            self.tick,
            tell,
        ) {
            Ok(attempt) => Input::Spawned { pid: self.attempt.insert(attempt).pid },
            Err(error) => {
                let cause = format!("cannot start {program:?}: {error}; check `command`, and your PATH");
                // As a shell has it.
                Input::SpawnFailed {
                    cause,
                    status: if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 },
                }
            }
        }
    }

    fn request(&mut self) -> Option<Input> {
        self.requests += 1;
        self.look_for_tasks(true);
        let processes = (&self.family, self.steps.as_ref());
        match self.attempt.as_mut()?.request(
            &self.adapted.job,
            processes,
            self.requests,
            self.life.is_asked_to_stop(),
        ) {
            Ok(()) => {
                self.ask(Ask::Expect);
                self.record(What::CheckpointRequested);
                None
            }
            Err(NotRequested(reason, cause)) => Some(Input::RequestFailed { withheld: Some(reason), cause }),
        }
    }

    fn ask(&self, ask: Ask) {
        if let Some(watcher) = &self.watcher {
            watcher.ask(ask);
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Input(input) => self.step(*input),
            Message::Signal(Caught::Child) => self.reap(),
            Message::Signal(Caught::End { .. }) if self.placement.is_some() => self.step(Input::Evicted),
            Message::Signal(Caught::End { signal: libc::SIGTERM, .. }) if self.steps.is_some() => {
                self.steps.iter().for_each(|steps| drop(steps.clerk.send(clerk::Ask::Term(Instant::now()))))
            }
            Message::Signal(Caught::End { signal, from_terminal }) => {
                let reached_job =
                    from_terminal && self.attempt.as_ref().is_some_and(|attempt| attempt.shares_terminal);
                self.step(Input::Signalled { signal, reached_job });
            }
            Message::Signal(Caught::Other(signal)) => {
                self.attempt.iter().for_each(|it| it.signal_command(signal))
            }
            Message::Ask(ask) => self.ask(ask),
            Message::Checkpoints(Told::Watching(files)) => self.resume_check.chosen(files),
            Message::Checkpoints(Told::Chosen(choice)) => self.step(Input::Chosen(choice)),
            Message::Checkpoints(Told::Report(Report::Standing(fingerprint, standing))) => {
                self.recorder.journal.note(&Record::Checkpoint(fingerprint, standing));
            }
            Message::Checkpoints(Told::Report(Report::Event(what))) => {
                let saved = if let What::CheckpointCompleted { step, .. } = what { Some(step) } else { None };
                self.record(what);
                if let Some(step) = saved {
                    self.checkpointed(step);
                }
            }
            Message::Copied(copied) => match *copied {
                Copied::Event(what) => self.record(what),
                Copied::Confirmed(request, result) => self.step(Input::Confirmed(request, result)),
            },
            Message::Agent(message) => self.hear_agent(*message),
            Message::Notice { attempt, .. } if attempt != self.life.attempt() => {}
            Message::Notice { notice: Notice::Checkpoint(path), .. } => {
                let step = self.attempt.as_ref().and_then(|attempt| attempt.progress.notified_step());
                self.ask(Ask::Announce(path, step))
            }
            Message::Notice { notice, .. } => {
                self.attempt.iter_mut().for_each(|it| it.progress.notified(&notice))
            }
        }
    }

    fn checkpointed(&mut self, step: Option<u64>) {
        if let Some(attempt) = &mut self.attempt {
            attempt.progress.checkpointed();
            // This may be a save of the job's own, made before it has seen the request to stop.
            if !self.life.is_asked_to_stop() {
                attempt.withdraw_request();
            }
        }
        self.resume_check.saved(step);
        self.check_resume(true);
        self.step(Input::Checkpointed);
    }

    fn check_resume(&mut self, has_just_saved: bool) {
        let Some(trail) = self.attempt.as_ref().map(Attempt::trail) else { return };
        if let Some((verdict, evidence)) = self.resume_check.conclude(trail.clone(), None) {
            self.step(Input::ResumeChecked(verdict, evidence));
        }
        self.learn_steps(&trail, has_just_saved);
    }

    fn learn_steps(&mut self, trail: &Trail, has_just_saved: bool) {
        if let Some(history) =
            self.resume_check.learn(trail, has_just_saved).filter(|_| self.watcher.is_some())
        {
            self.recorder.journal.note(&Record::Steps(history));
        }
    }

    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let pid = pid.as_raw_pid() as u32;
            let exit = status
                .terminating_signal()
                .map_or(Exit::Code(status.exit_status().unwrap_or(1)), Exit::Signal);
            let Some(attempt) = &mut self.attempt else { continue };
            if pid == attempt.pid {
                self.step(Input::Exited(exit));
            } else if attempt.requester.take_if(|requester| *requester == pid).is_some()
                && exit != Exit::SUCCESS
            {
                self.step(Input::RequestFailed {
                    withheld: None,
                    cause: format!("the request command {exit}"),
                });
            }
        }
    }

    fn hear_agent(&mut self, message: FromAgent) {
        match message {
            FromAgent::Confirmed(confirmed) => self.recorder.confirmed(confirmed),
            FromAgent::Entry(entry) if self.life.is_news(&entry) => {
                let is_action = matches!(entry.event.what, What::ActionStarted(_));
                let recorded = is_action && self.recorder.commit(entry.clone());
                if !is_action {
                    self.recorder.note(entry.clone());
                }
                Input::of_entry(entry, recorded)
                    .and_then(|input| self.vetted(input))
                    .into_iter()
                    .for_each(|input| self.step(input));
            }
            FromAgent::Evict { placement }
                if self.placement.as_ref().is_some_and(|own| own.number == placement) =>
            {
                self.step(Input::Fenced)
            }
            _ => {}
        }
    }

    /// Brings the attempt's progress up to date, and tells the agent.
    fn observe(&mut self) -> Observation {
        // If the runner itself was stopped or starved, it has seen nothing of that time.
        let elapsed = std::mem::replace(&mut self.observed_at, Instant::now()).elapsed().min(2 * self.tick);
        self.look_for_tasks(false);
        let activity = self.watcher.as_ref().map(Watcher::activity).unwrap_or_default();
        let mut status = JobSample {
            phase: self.life.phase(),
            memory_limit_bytes: self.memory_limit_bytes,
            save_time: self.life.save_time(),
            ..JobSample::starting(self.id.clone(), self.adapted.job.name.clone(), self.life.attempt())
        };
        if let Some(attempt) = &mut self.attempt {
            let seen = attempt.scanner.take();
            status.phase = match (status.phase, activity) {
                (Phase::Starting, Activity::Saving) => Phase::Saving,
                (Phase::Starting, Activity::Unknown) => Phase::Unknown,
                (Phase::Starting, _) if seen.bytes == 0 && self.family.is_suspended(attempt.pid) => {
                    Phase::Suspended
                }
                (phase, _) => phase,
            };
            attempt.progress.pass(elapsed, status.phase == Phase::Starting, &seen);
            attempt.progress.describe(&mut status);
            if attempt.progress.take_doubt_of_pattern() {
                tracing::warn!(
                    "no line has matched progress.pattern yet, so stall_after does not apply; is the pattern right?"
                );
            }
        }
        let is_judged = matches!(status.phase, Phase::Starting | Phase::Running);
        let observation = Observation {
            quiet: status.quiet,
            quiet_limit: status.quiet_limit.filter(|_| is_judged),
            is_saving: activity == Activity::Saving,
            step: status.step,
            has_moved: status.advances > 1,
        };
        if status.attempt > 0 {
            self.recorder.link.send_status(status);
        }
        observation
    }

    fn about(&self) -> JobRef {
        JobRef {
            job: self.adapted.job.name.clone(),
            job_id: self.id.clone(),
            attempt: self.life.attempt().max(1),
        }
    }

    fn record(&mut self, what: What) {
        let entry = self.recorder.stamp(what, self.about());
        self.recorder.note(entry);
    }
}
