//! The real supervisor, around a job that takes one step in each tick.

use std::collections::VecDeque;
use std::time::Duration;

use relume_control::controller::Beater;
use relume_protocol::event::{ActionKind, Actor, Entry, Event, EventKind, JobRef, Origin, ResumeVerdict};
use relume_protocol::id::NodeName;
use relume_protocol::job_file::{Launch, Layout};
use relume_runner::checkpoint::{Choice, Resume};
use relume_runner::supervisor::{
    Effect, Exit, Input, MemberNews, Members, Observation, Order, Place, Reached, Settings, Supervisor,
};

use super::members::Others;
use super::stay::Stay;
use super::{Net, Sabotage, TICKS_IN_A_SECOND};

const STEPS: u64 = 240;
const SAVE_EVERY: u64 = 20;
const POLL_SLURM_EVERY_S: u64 = 5;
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
    /// Its journal, from the first entry that the bus has not confirmed.
    pub unconfirmed: VecDeque<Entry>,
    /// How many of those the present agent has.
    pub handed_over: usize,
    /// Its heartbeat rests until then.
    pub assured_until: Duration,
    pub has_exited: bool,
    pub disk_full_until: Duration,
    supervisor: Supervisor,
    /// `None` for the batch job.
    stay: Option<Stay>,
    /// For a job of several nodes.
    others: Option<Others>,
    origin: Origin,
    started: Duration,
    process: Option<Process>,
    /// The newest checkpoint in its folder.
    saved: Option<u64>,
    for_slurm: VecDeque<Effect>,
    has_had_term: bool,
}

impl Runner {
    pub(super) fn start(
        net: &mut Net,
        node: &NodeName,
        about: JobRef,
        (place, layout, nodes): (Place, Layout, Vec<NodeName>),
        attempts: u32,
        stay: Option<Stay>,
    ) -> Self {
        let placement = stay.as_ref().map(|stay| stay.placement);
        let others =
            (!nodes.is_empty()).then(|| Others::new(about.job_id.clone(), placement, node.clone(), layout));
        let members = if nodes.is_empty() {
            Members::default()
        } else {
            Members::new(layout, nodes, Some(node.clone()), Vec::new())
        };
        let (supervisor, effects) = Supervisor::start(Settings {
            job: net.job.clone(),
            node: node.clone(),
            observe: false,
            if_ignored: Default::default(),
            stall_grace: Duration::ZERO,
            attempts,
            was_killed: attempts > 0,
            random: net.random.u64(..),
            place,
            members,
        });
        let mut runner = Self {
            origin: Origin::new(about.job_id.as_str(), net.random.u64(..)),
            about,
            unconfirmed: VecDeque::new(),
            handed_over: 0,
            assured_until: Duration::ZERO,
            has_exited: false,
            disk_full_until: Duration::ZERO,
            supervisor,
            saved: if stay.is_none() { net.slurm.saved } else { None },
            stay,
            others,
            started: net.now,
            process: None,
            for_slurm: VecDeque::from([Effect::ConsultSlurm]),
            has_had_term: false,
        };
        effects.into_iter().for_each(|effect| runner.perform(net, effect));
        runner
    }

    pub fn placement(&self) -> Option<u32> {
        self.stay.as_ref().map(|stay| stay.placement)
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

    pub(super) fn hear(&mut self, net: &mut Net, entry: Entry) {
        let is_news = self.supervisor.is_news(&entry) || net.sabotage == Some(Sabotage::Deduplication);
        if is_news && let Some(input) = Input::of_entry(entry, net.now >= self.disk_full_until) {
            self.feed(net, input);
        }
    }

    pub(super) fn feed(&mut self, net: &mut Net, input: Input) {
        let order = match &input {
            Input::Order(order) | Input::Vetted { order, .. } if order.action.actor != Actor::Runner => {
                Some(order.clone())
            }
            _ => None,
        };
        let effects = self.supervisor.step(net.now - self.started, input);
        let is_put_off = effects.iter().any(|effect| {
            matches!(effect, Effect::Record(EventKind::ActionWithheld(_)) | Effect::Vet { .. })
        });
        if let Some((Order { action, recorded, .. }, process)) = order.zip(self.process.as_ref())
            && !is_put_off
            && !self.has_exited
        {
            net.checks.took_effect(&action, recorded, process.is_hung);
            if action.action == ActionKind::Migrate
                && let Some(placement) = self.placement()
            {
                net.checks.migrations.insert(self.about.job_id.clone(), (placement, process.step));
            }
        }
        effects.into_iter().for_each(|effect| self.perform(net, effect));
    }

    fn record(&mut self, net: &mut Net, what: EventKind) {
        let about = JobRef { attempt: self.supervisor.attempt().max(1), ..self.about.clone() };
        let entry = self.origin.stamp(Event { time: net.time(), what, about: Some(about) });
        if self.stay.is_none() {
            net.slurm.journal.push(entry.clone());
        }
        self.unconfirmed.push_back(Entry { in_placement: self.placement(), ..entry });
    }

    fn perform(&mut self, net: &mut Net, effect: Effect) {
        match effect {
            Effect::Record(what) => self.record(net, what),
            Effect::Begin(action) => {
                let recorded = net.now >= self.disk_full_until;
                if recorded {
                    self.record(net, EventKind::ActionStarted(action.clone()));
                }
                self.feed(net, Input::Order(Order { action, attempt: self.supervisor.attempt(), recorded }));
            }
            Effect::BeginForMember(index, action) => {
                let recorded = net.now >= self.disk_full_until;
                if recorded {
                    self.record(net, EventKind::ActionStarted(action.clone()));
                }
                self.feed(
                    net,
                    Input::OrderForMember(
                        index,
                        Order { action, attempt: self.supervisor.attempt(), recorded },
                    ),
                );
            }
            Effect::CheckNodes { check, nodes } => {
                self.others.iter_mut().for_each(|others| others.check(net, check, nodes.clone()))
            }
            Effect::Dismiss(node) => self.others.iter_mut().for_each(|others| others.forget(Some(&node))),
            Effect::Respawn(index) => {
                let node = self.supervisor.members().working().swap_remove(index);
                self.others
                    .iter_mut()
                    .for_each(|others| others.start(net, self.supervisor.members(), node.clone()));
                net.checks.count("one member restarted".into());
                // One that starts after the others have ended finds the job done.
                let news = match self.process {
                    Some(_) => MemberNews::RanksStarted(vec![index as u32]),
                    None => MemberNews::Exited(Exit::SUCCESS),
                };
                self.feed(net, Input::Member(node, news));
            }
            Effect::TellLagging => {}
            Effect::Choose { .. } => {
                let sets = self.stay.as_ref().map_or(&[][..], |stay| &stay.fence.state().sets);
                let stored = net.store.borrow().newest_whole(&self.about.job_id, sets);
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
                let newest = match store.truth.get(&self.about.job_id) {
                    Some(log) => store.newest_whole(&self.about.job_id, &log.sets),
                    None => net.slurm.saved,
                };
                drop(store);
                if self.has_had_term {
                    net.checks
                        .fail("do no harm: an attempt began in an allocation that Slurm is ending".into());
                }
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
                if let Some(others) = &mut self.others {
                    let members = self.supervisor.members();
                    others.forget(None);
                    members.working().into_iter().for_each(|node| others.start(net, members, node));
                    net.checks.count(format!("attempt on {} nodes", members.working().len()));
                }
                self.feed(net, Input::Spawned { pid: 1 });
            }
            // Now and then a job does not hear.
            Effect::Request => {
                if let Some(it) = &mut self.process {
                    it.saves_in = (net.random.u8(..10) > 0).then(|| net.random.u32(..8));
                }
            }
            Effect::SignalAll(KILL) => self.crash(),
            Effect::SignalGroup(TERM) => self.terminate(net),
            Effect::Sweep
                if self.supervisor.may_be_for_a_node()
                    && self.others.as_ref().is_some_and(|it| it.is_silence_open(net)) => {}
            Effect::Sweep if self.process.is_none() => {
                if self.stay.is_none() {
                    self.for_slurm.push_back(Effect::ConsultSlurm);
                    self.hear_slurm(net);
                }
                self.feed(net, Input::Emptied { step: None, has_moved: true, checked: None, shortfall: None })
            }
            Effect::Exit(_) => {
                self.has_exited = true;
                net.slurm.has_script_ended |= self.stay.is_none();
            }
            other => match &mut self.stay {
                Some(stay) => stay.perform(other),
                None => self.for_slurm.push_back(other),
            },
        }
    }

    fn terminate(&mut self, net: &mut Net) {
        if let Some(process) = &mut self.process {
            process.exits_in = process.exits_in.or(Some((net.random.u32(..4), Exit::Signal(TERM))))
        }
    }

    fn hear_slurm(&mut self, net: &mut Net) {
        while let Some(effect) = self.for_slurm.pop_front() {
            for input in net.slurm.answer(net.now, effect) {
                self.feed(net, input);
            }
        }
    }

    fn tick_in_slurm(&mut self, net: &mut Net, is_second: bool) {
        if net.slurm.is_ending() && !std::mem::replace(&mut self.has_had_term, true) {
            if net.slurm.reached == Reached::Everyone {
                self.terminate(net);
            }
            self.feed(net, Input::Signalled { signal: TERM, reached_job: false });
        } else if is_second && net.now.as_secs().is_multiple_of(POLL_SLURM_EVERY_S) {
            self.for_slurm.push_back(Effect::ConsultSlurm);
        }
        self.hear_slurm(net);
    }

    pub(super) fn tick(&mut self, net: &mut Net, is_second: bool) {
        let reachable = self.stay.as_ref().filter(|stay| stay.reaches_store(net)).map(|stay| stay.placement);
        if is_second && let Some(placement) = reachable {
            let beater = Beater { job: self.about.job_id.clone(), placement, helper: None };
            *net.store.borrow_mut().heartbeats.entry(beater).or_default() +=
                u64::from(net.now >= self.assured_until);
        }
        if self.has_exited {
            return;
        }
        let is_stray =
            reachable.is_some_and(|own| net.store.borrow().truth[&self.about.job_id].placement > own);
        self.hear_members(net);
        self.work(net, is_stray);
        match &mut self.stay {
            Some(stay) => stay.tick(net, is_second).into_iter().for_each(|input| self.feed(net, input)),
            None => self.tick_in_slurm(net, is_second),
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

    fn hear_members(&mut self, net: &mut Net) {
        let Some(others) = &mut self.others else { return };
        let ((inputs, dead), launch) = (others.tick(net), others.layout.launch);
        inputs.into_iter().for_each(|input| self.feed(net, input));
        for node in dead {
            match launch {
                _ if self.process.is_none() => {}
                Launch::Each => self.feed(net, Input::Member(node, MemberNews::Exited(Exit::Signal(KILL)))),
                Launch::First => self.crash(),
            }
        }
    }

    /// Under `launch = "each"`, the command of the last member alone.
    pub(super) fn crash_a_member(&mut self, net: &mut Net) {
        match self.supervisor.members().working().pop() {
            Some(node)
                if self.process.is_some()
                    && self.others.as_ref().is_some_and(|it| it.layout.launch == Launch::Each) =>
            {
                self.feed(net, Input::Member(node, MemberNews::Exited(Exit::Code(1))))
            }
            _ => self.crash(),
        }
    }

    fn work(&mut self, net: &mut Net, is_stray: bool) {
        let Some(process) = &mut self.process else { return };
        process.ticks_as_a_stray = if is_stray { process.ticks_as_a_stray + 1 } else { 0 };
        if process.ticks_as_a_stray > ENDS_WITHIN {
            net.checks.fail("one owner: an attempt runs on beside a newer claim".into());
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
            let exits =
                self.others.as_mut().map_or_else(|| vec![Input::Exited(exit)], |others| others.exits(exit));
            return exits.into_iter().for_each(|input| self.feed(net, input));
        } else if process.is_hung
            || process.step == STEPS
            || self.others.as_ref().is_some_and(|it| it.is_stalled(net))
        {
            return;
        }
        process.step += 1;
        let is_asked = process.saves_in == Some(0);
        process.saves_in = process.saves_in.and_then(|ticks| ticks.checked_sub(1));
        if is_asked || process.step.is_multiple_of(SAVE_EVERY) {
            let step = Some(process.step);
            self.saved = step;
            match &mut self.stay {
                Some(stay) => stay.uncopied = step,
                None => net.slurm.saved = step,
            }
            self.record(net, EventKind::CheckpointCompleted { path: "state".into(), bytes: 1, step });
            self.feed(net, Input::Checkpointed);
        }
    }
}
