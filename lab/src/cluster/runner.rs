//! The real supervisor and fence, around a job that takes one step in each tick.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use relume_protocol::command::Start;
use relume_protocol::event::{ActionKind, Entry, Event, EventKind, JobRef, Origin, ResumeVerdict};
use relume_protocol::id::NodeName;
use relume_runner::checkpoint::{Choice, CopyError, Resume};
use relume_runner::site::claim::{self, ClaimRequest, Claims};
use relume_runner::supervisor::{
    Effect, Exit, Input, Observation, Order, Place, Placed, Settings, Supervisor,
};
use relume_store::Store;
use relume_store::fence::{Fence, FenceError, StoredSet};

use super::store::Route;
use super::{Net, Sabotage, TICKS_IN_A_SECOND};

const STEPS: u64 = 240;
const SAVE_EVERY: u64 = 20;
const KILL: i32 = 9;
const TERM: i32 = 15;
/// An old attempt ends within this many ticks of being able to see a newer claim.
const ENDS_WITHIN: u32 = 3 * TICKS_IN_A_SECOND;

struct Process {
    step: u64,
    first_step: u64,
    /// It was given a checkpoint, and has had no verdict on that.
    is_unchecked: bool,
    is_hung: bool,
    /// The ticks until each of these happens.
    saves_in: Option<u32>,
    exits_in: Option<(u32, Exit)>,
    ticks_as_a_stray: u32,
}

pub struct Runner {
    pub about: JobRef,
    pub placement: u32,
    /// Its journal, from the first entry that the bus has not confirmed.
    pub unconfirmed: VecDeque<Entry>,
    /// How many of those the present agent has.
    pub handed_over: usize,
    pub has_exited: bool,
    supervisor: Supervisor,
    fence: Fence<Route>,
    store_back_at: Rc<Cell<Duration>>,
    origin: Origin,
    started: Duration,
    process: Option<Process>,
    /// The newest checkpoint on this node's own disk.
    saved: Option<u64>,
    uncopied: Option<u64>,
    copies: u64,
    claims: Claims,
    unanswered_confirms: Vec<u64>,
}

impl Runner {
    pub(super) fn start(
        net: &mut Net,
        node: &NodeName,
        start: Start,
        store_back_at: &Rc<Cell<Duration>>,
    ) -> Result<Self, FenceError> {
        let Start { about, placement, action, .. } = start;
        let route = Route {
            store: net.store.clone(),
            back_at: store_back_at.clone(),
            job: about.job_id.clone(),
            has_written: false,
        };
        let mut fence = Fence::open(route, Some(placement), net.random.u64(1..))?;
        let (attempts, finished) = claim::take_over(&mut fence)?;
        let (supervisor, effects) = Supervisor::start(Settings {
            job: net.job.clone(),
            node: node.clone(),
            observe: false,
            if_ignored: Default::default(),
            stall_grace: Duration::ZERO,
            attempts,
            was_killed: attempts > 0,
            random: net.random.u64(..),
            place: Place::Site(Placed { placement, action, finished }),
        });
        let mut runner = Self {
            origin: Origin::new(about.job_id.as_str(), net.random.u64(..)),
            about,
            placement,
            unconfirmed: VecDeque::new(),
            handed_over: 0,
            has_exited: false,
            supervisor,
            fence,
            store_back_at: store_back_at.clone(),
            started: net.now,
            process: None,
            saved: None,
            uncopied: None,
            copies: 0,
            claims: Claims::default(),
            unanswered_confirms: Vec::new(),
        };
        effects.into_iter().for_each(|effect| runner.perform(net, effect));
        Ok(runner)
    }

    pub fn crash(&mut self) {
        if let Some(process) = &mut self.process {
            process.exits_in = Some((0, Exit::Signal(KILL)));
        }
    }

    pub fn hang(&mut self) {
        if let Some(process) = &mut self.process {
            process.is_hung = true;
        }
    }

    /// The attempt that runs, and whether it hangs.
    pub fn attempt(&self) -> Option<(u32, bool)> {
        self.process.as_ref().map(|process| (self.supervisor.attempt(), process.is_hung))
    }

    pub(super) fn feed(&mut self, net: &mut Net, input: Input) {
        self.supervisor
            .step(net.now - self.started, input)
            .into_iter()
            .for_each(|effect| self.perform(net, effect));
    }

    pub(super) fn hear(&mut self, net: &mut Net, entry: Entry) {
        if !self.supervisor.is_news(&entry) && net.sabotage != Some(Sabotage::Deduplication) {
            return;
        }
        let Some(input) = Input::of_entry(entry, true) else { return };
        let order = if let Input::Order(Order { action, .. }) = &input { Some(action.clone()) } else { None };
        let effects = self.supervisor.step(net.now - self.started, input);
        let is_refused =
            effects.iter().any(|effect| matches!(effect, Effect::Record(EventKind::ActionWithheld(_))));
        if let Some((action, process)) = order.zip(self.process.as_ref())
            && !is_refused
            && !self.has_exited
        {
            net.checks.took_effect(&action, process.is_hung);
            if action.action == ActionKind::Migrate {
                net.checks.migrations.insert(self.about.job_id.clone(), (self.placement, process.step));
            }
        }
        effects.into_iter().for_each(|effect| self.perform(net, effect));
    }

    fn record(&mut self, net: &mut Net, what: EventKind) {
        let about = JobRef { attempt: self.supervisor.attempt().max(1), ..self.about.clone() };
        let entry = self.origin.stamp(Event { time: net.time(), what, about: Some(about) });
        self.unconfirmed.push_back(Entry { in_placement: Some(self.placement), ..entry });
    }

    fn perform(&mut self, net: &mut Net, effect: Effect) {
        match effect {
            Effect::Record(what) => self.record(net, what),
            Effect::Begin(action) => {
                self.record(net, EventKind::ActionStarted(action.clone()));
                self.feed(
                    net,
                    Input::Order(Order { action, attempt: self.supervisor.attempt(), recorded: true }),
                );
            }
            Effect::Choose { .. } => {
                let stored = net.store.borrow().newest_whole(&self.about.job_id, &self.fence.state().sets);
                let resume = self.saved.max(stored).map(|step| Resume {
                    path: step.to_string().into(),
                    step: Some(step),
                    is_new: true,
                    is_proven: true,
                });
                self.feed(net, Input::Chosen(Ok(Choice { resume, saw_torn: false, ever_whole: false })));
            }
            Effect::Spawn { resume } => {
                let step = resume.and_then(|path| path.to_str()?.parse().ok()).unwrap_or(0);
                let store = net.store.borrow();
                let newest = store.newest_whole(&self.about.job_id, &store.truth[&self.about.job_id].sets);
                drop(store);
                net.checks.spawned(&self.about.job_id, self.supervisor.attempt(), step, newest);
                self.process = Some(Process {
                    step,
                    first_step: step,
                    is_unchecked: step > 0,
                    is_hung: false,
                    saves_in: None,
                    exits_in: None,
                    ticks_as_a_stray: 0,
                });
                self.feed(net, Input::Spawned { pid: 1 });
            }
            // Now and then a job does not hear.
            Effect::Request => {
                if let Some(it) = &mut self.process {
                    it.saves_in = (net.random.u8(..10) > 0).then(|| net.random.u32(..8));
                }
            }
            Effect::SignalAll(KILL) => self.crash(),
            Effect::SignalGroup(TERM) => {
                if let Some(it) = &mut self.process {
                    it.exits_in = it.exits_in.or(Some((net.random.u32(..4), Exit::Signal(TERM))))
                }
            }
            Effect::Sweep if self.process.is_none() => {
                self.feed(net, Input::Emptied { step: None, has_moved: true, checked: None, shortfall: None })
            }
            Effect::Claim(attempt) => self.claims.pending = Some(ClaimRequest::Claim(attempt)),
            Effect::Close(outcome) => self.claims.pending = Some(ClaimRequest::Close(outcome)),
            Effect::Confirm(request) => self.unanswered_confirms.push(request),
            Effect::Exit(_) => self.has_exited = true,
            Effect::SignalGroup(_)
            | Effect::SignalRest(_)
            | Effect::SignalAll(_)
            | Effect::Sweep
            | Effect::DeferCopy(_)
            | Effect::TrustSaves
            | Effect::Requeue { .. }
            | Effect::HandOn { .. }
            | Effect::Vet { .. }
            | Effect::AskAboutTerm
            | Effect::ConsultSlurm
            | Effect::SpareTasksTerm
            | Effect::Warn(_) => {}
        }
    }

    pub(super) fn tick(&mut self, net: &mut Net, is_second: bool) {
        let reaches_store = net.store.borrow().is_up() && net.now >= self.store_back_at.get();
        if is_second && reaches_store {
            *net.store
                .borrow_mut()
                .heartbeats
                .entry((self.about.job_id.clone(), self.placement))
                .or_default() += 1;
        }
        if self.has_exited {
            return;
        }
        self.work(net, reaches_store);
        let copied = self.copy(net);
        if let Some(copied) = copied {
            for request in std::mem::take(&mut self.unanswered_confirms) {
                self.feed(net, Input::Confirmed(request, copied.clone()));
            }
        }
        if is_second || self.claims.pending.is_some() {
            for input in self.claims.advance(&mut self.fence) {
                self.feed(net, input);
            }
        }
        if self
            .process
            .as_mut()
            .is_some_and(|it| it.step > it.first_step && std::mem::take(&mut it.is_unchecked))
        {
            self.feed(net, Input::ResumeChecked(ResumeVerdict::Resumed, "its steps carried on".into()));
        }
        let (step, has_moved) = self.process.as_ref().map(|it| (it.step, it.step > it.first_step)).unzip();
        self.feed(
            net,
            Input::Tick(Observation { step, has_moved: has_moved == Some(true), ..Observation::default() }),
        );
    }

    fn work(&mut self, net: &mut Net, reaches_store: bool) {
        let Some(process) = &mut self.process else { return };
        let is_stray =
            reaches_store && net.store.borrow().truth[&self.about.job_id].placement > self.placement;
        process.ticks_as_a_stray = if is_stray { process.ticks_as_a_stray + 1 } else { 0 };
        if process.ticks_as_a_stray > ENDS_WITHIN {
            net.checks.fail(format!("one owner: placement {} runs on beside a newer claim", self.placement));
        }
        let exit = match &mut process.exits_in {
            Some((0, exit)) => Some(*exit),
            Some((ticks, _)) => {
                *ticks -= 1;
                None
            }
            None => (process.step == STEPS).then_some(Exit::SUCCESS),
        };
        if let Some(exit) = exit {
            self.process = None;
            return self.feed(net, Input::Exited(exit));
        } else if process.is_hung || process.step == STEPS {
            return;
        }
        process.step += 1;
        let is_asked = process.saves_in == Some(0);
        process.saves_in = process.saves_in.and_then(|ticks| ticks.checked_sub(1));
        if is_asked || process.step.is_multiple_of(SAVE_EVERY) {
            let step = Some(process.step);
            self.saved = step;
            self.uncopied = step;
            self.record(net, EventKind::CheckpointCompleted { path: "state".into(), bytes: 1, step });
            self.feed(net, Input::Checkpointed);
        }
    }

    /// `None` while a copy is under way.
    fn copy(&mut self, net: &mut Net) -> Option<Result<(), CopyError>> {
        let Some(step) = self.uncopied else { return Some(Ok(())) };
        if net.random.u8(..3) > 0 {
            return None;
        }
        self.copies += 1;
        let set = StoredSet {
            name: Store::set_name(self.placement, self.copies),
            step: Some(step),
            ..StoredSet::default()
        };
        let committed = self.fence.commit(&set, None).map_err(CopyError::from);
        self.uncopied.take_if(|_| committed.is_ok());
        Some(committed)
    }
}
