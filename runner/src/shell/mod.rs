//! Feeds the supervisor what happens, and carries out what it decides.

mod accounts;
mod attempts;
mod facts;
mod spread;

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use relume_host::process_tree::ProcessTree;
use relume_host::procfs::Proc;
use relume_host::sampler::cgroup;
use relume_protocol::command::{FromAgent, LocalRequest};
use relume_protocol::event::{Action, Event, EventKind, JobRef, Outcome};
use relume_protocol::facts::JobFacts;
use relume_protocol::id::{self, JobId};
use relume_protocol::job_file::Format;
use relume_protocol::sample::{JobSample, Phase};

use crate::applications::AdaptedJob;
use crate::attempt::Attempt;
use crate::checkpoint::cache::CheckpointCache;
use crate::checkpoint::copier::{Copied, Copier};
use crate::checkpoint::watcher::{Activity, Told, WatchRequest, Watcher};
use crate::checkpoint::{self, Choice, Report};
use crate::hooks::Hooks;
use crate::input::StandardInput;
use crate::journal::Record;
use crate::link::{Connection, Link};
use crate::progress::Trail;
use crate::progress::notify::Notice;
use crate::recorder::Recorder;
use crate::resume::check::ResumeCheck;
use crate::signals::{self, Caught};
use crate::site::claim;

use crate::site::heartbeat::Assurance;
use crate::slurm::steps::Steps;
use crate::supervisor::{
    self, Batch, Effect, Exit, Input, MemberNews, Observation, Order, REQUEUED_STATUS, Settings, Supervisor,
};
use crate::surroundings::Surroundings;
use crate::{Place, Runner, local, slurm};
use accounts::Account;
use attempts::Whom;
use facts::Facts;
use spread::{Setup, Spread};

const LONGEST_TICK: Duration = Duration::from_secs(1);
/// While an attempt has yet to show whether it has resumed.
const CHECK_EVERY: Duration = Duration::from_millis(25);
/// How long a finished `relume run` waits for its last events to reach the bus.
const FAREWELL: Duration = Duration::from_secs(3);

pub struct Ended {
    pub status: u8,
    /// The controller has said that the site's journal has the job's success.
    pub is_success_recorded: bool,
}

enum Message {
    Input(Box<Input>),
    Signal(Caught),
    WatchRequest(WatchRequest),
    Checkpoints(Told),
    Copied(Box<Copied>),
    Agent(Box<FromAgent>),
    /// One that a helper passes on is of the current attempt.
    Notice {
        attempt: Option<u32>,
        notice: Notice,
    },
}

struct Shell<W> {
    adapted: AdaptedJob,
    id: JobId,
    memory_limit_bytes: Option<u64>,
    tick: Duration,
    started: Instant,
    supervisor: Supervisor,
    processes: ProcessTree,
    attempt: Option<Attempt>,
    /// It outlasts the attempt, until its end is recorded.
    account: Option<Account>,
    hooks: Hooks,
    watcher: Option<Watcher>,
    resume_check: ResumeCheck,
    facts: Facts,
    input: StandardInput,
    /// The state folders that may hold copies of its checkpoints.
    states: Vec<PathBuf>,
    surroundings: Surroundings,
    spread: Option<Spread>,
    newest_checkpoint: Option<PathBuf>,
    recorder: Recorder<W>,
    messages: Sender<Message>,
    observed_at: Instant,
    /// A signal to end has come, whether or not the inbox has given it yet.
    is_ending: Arc<AtomicBool>,
    requests: u64,
    unnoted_partition: Option<String>,
    exit_status: Option<u8>,
    has_succeeded: bool,
}

pub fn run(
    runner: Runner,
    agent: Connection,
    observe: bool,
    on_event: impl FnMut(&Event),
) -> io::Result<Ended> {
    let Runner { adapted, id, journal, past, tracker, state, place, frames, awaits_record, is_copy } = runner;
    let job = &adapted.job;
    let (messages, inbox) = channel();
    let processes = ProcessTree::found()?;
    let is_ending = signals::listen(teller(&messages, Message::Signal))?;
    let feed = teller(&messages, |input| Message::Input(Box::new(input)));
    let is_remote = matches!(&place, Place::Slurm(allocation, _) if allocation.node.is_none());
    let unnoted_partition =
        if let Place::Slurm(allocation, _) = &place { allocation.partition.clone() } else { None };
    let layout = adapted.file.layout().unwrap_or_default();
    let setup = Setup {
        job,
        id: &id,
        layout,
        state: &state,
        attempts: past.attempts,
        agent: &agent,
        processes: &processes,
        frames,
    };
    let notify = teller(&messages, |notice| Message::Notice { attempt: None, notice });
    let (spread, members) = setup.start(&place, feed.clone(), notify)?.unzip();
    let others = spread.as_ref().map(Spread::other_nodes);
    let (mut cache, mut states) = (None, vec![state.clone()]);
    let (place, surroundings) = match place {
        Place::Local => (supervisor::Place::Local, Surroundings::Local),
        Place::Slurm(allocation, _) => {
            let batch = Batch {
                slurm_job: allocation.number,
                nodes: allocation.nodes.try_into().unwrap_or(u32::MAX),
                may_requeue: job.slurm_requeue && !observe,
                ..past.requeued.clone().unwrap_or_default()
            };
            let (is_spread, node) = (allocation.is_spread(), agent.node.clone());
            let client =
                slurm::client::start(allocation, processes.clone(), node, batch.may_requeue, feed.clone());
            (supervisor::Place::Slurm(batch), Surroundings::Slurm(Steps::new(client, is_spread)))
        }
        Place::Site(placed, lease, _) => {
            let placement = lease.placement;
            let copier = Copier::start(
                lease.clone(),
                others.clone(),
                teller(&messages, |copied| Message::Copied(Box::new(copied))),
            );
            cache = Some(CheckpointCache::new(
                lease.clone(),
                copier.clone(),
                &job.folder,
                &state,
                others.clone(),
            ));
            states = (1..=placement).map(|number| state.with_file_name(number.to_string())).collect();
            let heard_by_site = Assurance::default();
            let claims = claim::start(lease, heard_by_site.clone(), feed.clone());
            (supervisor::Place::Site(placed), Surroundings::Site { placement, claims, copier, heard_by_site })
        }
    };
    if surroundings.placement().is_none() {
        claim::guard_folder(&state, feed.clone());
        let grant = move |request| match request {
            LocalRequest::Act { id, action, force } => feed(Input::Requested { id, action, force }),
            LocalRequest::Cancel => feed(Input::Cancelled(None)),
        };
        if let Err(error) = local::listen(&id, grant) {
            tracing::warn!(
                "`relume checkpoint`, `restart` and `cancel` cannot reach this job directly: {error}"
            );
        }
    }
    let watch = |tracker| {
        Watcher::start(tracker, cache, processes.clone(), others, teller(&messages, Message::Checkpoints))
    };
    let (supervisor, effects) = Supervisor::start(Settings {
        job: job.clone(),
        node: agent.node.clone(),
        observe,
        if_ignored: adapted.file.if_ignored().unwrap_or_default(),
        stall_grace: 5 * agent.interval + Duration::from_secs(2),
        attempts: past.attempts,
        was_killed: past.was_killed(),
        random: id::random(),
        place,
        members: members.unwrap_or_default(),
    });
    let tick = agent.interval.min(LONGEST_TICK);
    let link = Link::start(agent, id.clone(), teller(&messages, |message| Message::Agent(Box::new(message))));
    past.unconfirmed.into_iter().for_each(|entry| link.send_entry(entry));
    let cgroup_limit = || cgroup::memory_limit(&mut Proc::host(), Path::new(cgroup::MOUNT));
    // CRIU saves the place in a file, and cannot restore a pipe of ours.
    let may_restart = job.allows(observe).restart || job.checkpoint.is_some();
    let replays_input = may_restart && !observe && job.format() != Format::Criu;
    let mut shell = Shell {
        resume_check: ResumeCheck::new(past.steps, is_remote),
        facts: Facts::start(job, past.learned, tick),
        input: if replays_input { StandardInput::find() } else { StandardInput::Inherited },
        states,
        unnoted_partition,
        memory_limit_bytes: job.memory_limit_bytes.or_else(cgroup_limit),
        tick,
        started: Instant::now(),
        supervisor,
        attempt: None,
        watcher: tracker.map(watch).transpose()?,
        account: None,
        hooks: Hooks::new(adapted.file.notify.clone(), is_copy),
        processes,
        recorder: Recorder::new(journal, link, &id, surroundings.placement(), on_event),
        surroundings,
        spread,
        newest_checkpoint: None,
        messages,
        observed_at: Instant::now(),
        is_ending,
        requests: 0,
        exit_status: None,
        has_succeeded: false,
        adapted,
        id,
    };
    shell.carry_out(effects);
    Ok(shell.run(&inbox, awaits_record))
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
    fn run(mut self, inbox: &Receiver<Message>, awaits_record: bool) -> Ended {
        let mut tick_at = Duration::ZERO;
        let status = loop {
            if let Some(status) = self.exit_status {
                break status;
            }
            let now = self.started.elapsed();
            tick_at = self.supervisor.wake_at(now).map_or(tick_at, |wanted| wanted.min(tick_at));
            if now >= tick_at {
                tick_at = now
                    + self
                        .spread
                        .as_ref()
                        .and_then(Spread::next_look)
                        .map_or(self.tick, |it| it.min(self.tick));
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
        self.spread = None;
        let is_success_recorded = self.say_farewell(inbox, awaits_record && self.has_succeeded);
        let was_ending = self.is_ending.load(Ordering::Relaxed);
        self.hooks.finish(|| !was_ending && self.is_ending.load(Ordering::Relaxed));
        // Until Slurm's TERM has come, the batch script would go on to its next line.
        let deadline = Instant::now() + FAREWELL;
        while self.surroundings.steps().is_some()
            && status == REQUEUED_STATUS
            && !self.is_ending.load(Ordering::Relaxed)
            && Instant::now() < deadline
        {
            std::thread::sleep(FAREWELL / 100);
        }
        Ended { status, is_success_recorded }
    }

    /// Nobody waits at a terminal for a submitted job, so its runner stays until its last word is on the bus.
    /// Returns whether the controller has sent that word back, if it `awaits_record`.
    fn say_farewell(&mut self, inbox: &Receiver<Message>, awaits_record: bool) -> bool {
        let deadline = Instant::now() + FAREWELL;
        let (stays, mut is_recorded) = (self.surroundings.placement().is_some(), false);
        loop {
            let is_in_time = Instant::now() < deadline;
            let awaits_bus = !self.recorder.is_all_confirmed()
                && (is_in_time || (stays && !self.is_ending.load(Ordering::Relaxed)));
            if is_recorded || !(awaits_bus || (awaits_record && is_in_time)) {
                break;
            }
            if let Ok(Message::Agent(message)) = inbox.recv_timeout(FAREWELL / 10) {
                match *message {
                    FromAgent::Confirmed(confirmed) => self.recorder.confirmed(confirmed),
                    FromAgent::Entry(entry) => is_recorded = awaits_record && entry.is_from_runner(),
                    _ => {}
                }
            }
        }
        if !is_recorded {
            self.recorder.sync();
        }
        is_recorded
    }

    fn step(&mut self, input: Input) {
        let effects = self.supervisor.step(self.started.elapsed(), input);
        self.carry_out(effects);
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        let mut queue = VecDeque::from(effects);
        while let Some(effect) = queue.pop_front() {
            if let Some(answer) = self.perform(effect) {
                queue.extend(self.supervisor.step(self.started.elapsed(), answer));
            }
        }
    }

    fn perform(&mut self, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Record(what) => {
                let has_succeeded =
                    matches!(what, EventKind::JobFinished { outcome: Outcome::Succeeded, .. });
                let has_started = matches!(what, EventKind::AttemptStarted { .. });
                let has_ended = matches!(what, EventKind::AttemptEnded { .. });
                self.record(what);
                if has_ended {
                    self.close_account();
                }
                if let Some(partition) = self.unnoted_partition.take_if(|_| has_started) {
                    self.record(EventKind::PartitionNoted { partition });
                }
                if has_succeeded {
                    self.has_succeeded = true;
                    // A job that had to be restarted may owe its peak to a leak.
                    if self.supervisor.attempt() == 1 {
                        self.facts.learned.usual_peak_bytes = Some(self.facts.peak_bytes);
                        self.keep_learned();
                    }
                    self.adapted.clear_workspace(None);
                    self.states.iter().for_each(|state| checkpoint::remove_copies(state));
                }
            }
            Effect::TrustSaves => self.ask(WatchRequest::Checked),
            Effect::Begin(action) => return Some(Input::Order(self.begin(action))),
            // By way of the inbox, so that the attempt's last notices, and any signal to end, come first.
            Effect::Choose { ending, doubt_last, follows } => drop(self.messages.send(match self.watcher {
                Some(_) => Message::WatchRequest(WatchRequest::Choose { ending, doubt_last, follows }),
                None => Message::Checkpoints(Told::Chosen(Ok(Choice::default()))),
            })),
            Effect::Claim(_)
            | Effect::Close(_)
            | Effect::DeferCopy(_)
            | Effect::Confirm(_)
            | Effect::Requeue { .. }
            | Effect::Vet { .. }
            | Effect::AskAboutTerm
            | Effect::ConsultSlurm
            | Effect::SpareTasksTerm => self.surroundings.perform(effect, self.supervisor.members().lost()),
            Effect::Spawn { resume } => return Some(self.spawn(resume.as_deref())),
            Effect::Request => return self.request(),
            Effect::HandOn { futile, save_ms } => {
                drop(self.recorder.journal.commit(&Record::Requeueing { futile, save_ms }))
            }
            Effect::SignalGroup(signal) => self.signal(signal, Whom::Group),
            Effect::SignalRest(signal) => self.signal(signal, Whom::Rest),
            Effect::SignalAll(signal) => self.signal(signal, Whom::All),
            Effect::RecordWaits => self.record_waits(),
            Effect::Sweep => return self.sweep(),
            Effect::CheckNodes { check, nodes } => {
                let spread = self.spread.as_ref()?;
                spread.follow(self.supervisor.members());
                let tell = teller(&self.messages, |input| Message::Input(Box::new(input)));
                spread.check((check, nodes), self.supervisor.is_running(), tell);
            }
            Effect::BeginForMember(index, action) => {
                return Some(Input::OrderForMember(index, self.begin(action)));
            }
            Effect::Dismiss(node) => {
                self.look_for_tasks(true);
                let spread = self.spread.as_mut()?;
                spread.dismiss(&node);
                spread.follow(self.supervisor.members());
            }
            Effect::Respawn(node_rank) => self.respawn(node_rank),
            Effect::TellLagging => self.spread.as_mut()?.update(self.supervisor.members()),
            Effect::Warn(text) => tracing::warn!("{text}"),
            Effect::Exit(status) => self.exit_status = Some(status),
        }
        None
    }

    fn begin(&mut self, action: Action) -> Order {
        let entry = self.recorder.stamp(EventKind::ActionStarted(action.clone()), self.about());
        Order { action, attempt: self.supervisor.attempt(), recorded: self.recorder.commit(entry) }
    }

    fn ask(&self, ask: WatchRequest) {
        if let Some(watcher) = &self.watcher {
            watcher.ask(ask);
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Input(input) => self.step(*input),
            Message::Signal(Caught::Child) => self.reap(),
            Message::Signal(Caught::End { signal, from_terminal }) => {
                let reached_job =
                    from_terminal && self.attempt.as_ref().is_some_and(|attempt| attempt.shares_terminal);
                self.step(Input::Signalled { signal, reached_job });
            }
            Message::Signal(Caught::Other(signal)) => {
                if let Some(it) = &self.attempt {
                    it.signal_command(signal);
                }
            }
            Message::WatchRequest(ask) => self.ask(ask),
            Message::Checkpoints(Told::Watching(files)) => self.resume_check.chosen(files),
            Message::Checkpoints(Told::Chosen(choice)) => self.step(Input::Chosen(choice)),
            Message::Checkpoints(Told::Report(Report::Standing(fingerprint, standing))) => {
                self.recorder.journal.note(&Record::Checkpoint(fingerprint, standing));
            }
            Message::Checkpoints(Told::Report(Report::Event(what))) => {
                let mut saved = None;
                if let EventKind::CheckpointCompleted { path, step, bytes } = &what {
                    self.facts.saved(*bytes);
                    saved = Some(*step);
                    self.newest_checkpoint = Some(path.into());
                }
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
            Message::Notice { attempt: Some(attempt), .. } if attempt != self.supervisor.attempt() => {}
            Message::Notice { notice: Notice::Checkpoint(path), .. } => {
                let step = self.attempt.as_ref().and_then(|attempt| attempt.progress.notified_step());
                self.ask(WatchRequest::Announce(path, step))
            }
            Message::Notice { notice, .. } => {
                if let Some(it) = &mut self.attempt {
                    it.progress.notified(&notice);
                }
            }
        }
    }

    fn checkpointed(&mut self, step: Option<u64>) {
        if let Some(attempt) = &mut self.attempt {
            attempt.progress.checkpointed();
            // This may be a save of the job's own, made before it has seen the request to stop.
            if !self.supervisor.is_asked_to_stop() {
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
        if let Some(history) = self.resume_check.learn(trail, has_just_saved)
            && self.watcher.is_some()
        {
            self.recorder.journal.note(&Record::Steps(history));
        }
    }

    fn reap(&mut self) {
        while let Some(child) = relume_host::usage::reap() {
            let (pid, status) = (child.pid, child.status);
            if self.hooks.take(pid) {
                continue;
            } else if let Some(account) = &mut self.account {
                account.add(&child);
            }
            let exit = status.signal().map_or(Exit::Code(status.code().unwrap_or(1)), Exit::Signal);
            let Some(attempt) = &mut self.attempt else { continue };
            if let Some(node) = self.spread.as_mut().and_then(|spread| spread.take_command(pid)) {
                self.step(Input::Member(node, MemberNews::Exited(exit)));
            } else if pid == attempt.pid && !self.spread.as_ref().is_some_and(Spread::has_commands) {
                if exit != Exit::SUCCESS && self.facts.follows_oom_kill() {
                    self.account.iter_mut().for_each(|account| account.follows_oom_kill = true);
                    self.step(Input::OomKill);
                }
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
            FromAgent::Entry(entry) if self.supervisor.is_news(&entry) => {
                let is_action = matches!(entry.event.what, EventKind::ActionStarted(_));
                let recorded = is_action && self.recorder.commit(entry.clone());
                if !is_action {
                    self.recorder.note(entry.clone());
                    if matches!(entry.event.what, EventKind::FindingOpened(_)) {
                        self.hooks.see(&entry.event, &self.adapted.job, &self.processes);
                    }
                }
                if let EventKind::PhaseLearned(phase) = entry.event.what {
                    self.facts.learned.see_phase(phase);
                    self.keep_learned();
                }
                if let Some(input) = Input::of_entry(entry, recorded) {
                    self.step(input);
                }
            }
            FromAgent::Heard => {
                if let Surroundings::Site { heard_by_site, .. } = &self.surroundings {
                    heard_by_site.renew();
                }
            }
            FromAgent::Evict { placement } if self.surroundings.placement() == Some(placement) => {
                self.step(Input::Fenced)
            }
            _ => {}
        }
    }

    /// Brings the attempt's progress up to date, and tells the agent.
    fn observe(&mut self) -> Observation {
        // If the runner itself was stopped or starved, it has seen nothing of that time.
        let elapsed = std::mem::replace(&mut self.observed_at, Instant::now()).elapsed().min(2 * self.tick);
        self.look_for_tasks(
            self.spread.as_ref().is_some_and(|spread| spread.next_look().is_some()) && self.attempt.is_some(),
        );
        if let Some(spread) = &mut self.spread {
            spread.look();
        }
        let activity = match self.watcher.as_ref().map(Watcher::activity).unwrap_or_default() {
            Activity::Idle if self.spread.as_ref().is_some_and(Spread::is_unobserved) => Activity::Unknown,
            activity => activity,
        };
        let mut status = JobSample {
            phase: Phase::Stopping,
            memory_limit_bytes: self.memory_limit_bytes,
            save_time: self.supervisor.save_time(),
            ..JobSample::starting(self.id.clone(), self.adapted.job.name.clone(), self.supervisor.attempt())
        };
        let mut facts = JobFacts::default();
        if let Some(attempt) = &mut self.attempt {
            let seen = attempt.scanner.take();
            let is_suspended = || seen.bytes == 0 && self.processes.is_suspended(attempt.pid);
            status.phase = self.supervisor.phase(activity, is_suspended);
            attempt.progress.pass(elapsed, status.phase == Phase::Starting, &seen);
            attempt.progress.describe(&mut status);
            facts = self.facts.look(&self.processes, &mut attempt.progress, seen.bytes);
            if attempt.progress.longest_pause().is_some_and(|pause| self.facts.learned.see_pause(pause)) {
                self.recorder.journal.note(&Record::Learned(self.facts.learned));
            }
            if attempt.progress.take_doubt_of_pattern() {
                tracing::warn!(
                    "no line has matched progress.pattern yet, so stall_after does not apply; is the pattern right?"
                );
            }
        }
        let is_judged = matches!(status.phase, Phase::Starting | Phase::Running);
        let observation = Observation {
            quiet: status.quiet,
            quiet_limit: if is_judged { status.quiet_limit } else { None },
            is_saving: activity == Activity::Saving,
            step: status.step,
            has_moved: status.advances > 1,
        };
        if status.attempt > 0 {
            let status = match &self.spread {
                Some(spread) => spread.share_status(status, facts),
                None => status,
            };
            self.recorder.link.send_status(status, facts);
        }
        observation
    }

    fn keep_learned(&mut self) {
        self.recorder.journal.note(&Record::Learned(self.facts.learned));
    }

    fn about(&self) -> JobRef {
        JobRef {
            job: self.adapted.job.name.clone(),
            job_id: self.id.clone(),
            attempt: self.supervisor.attempt().max(1),
        }
    }

    fn record(&mut self, what: EventKind) {
        let entry = self.recorder.stamp(what, self.about());
        self.recorder.note(entry.clone());
        self.hooks.see(&entry.event, &self.adapted.job, &self.processes);
    }
}
