//! A collector: the real controller and admission, with the queues and the disk around them.

use std::collections::VecDeque;
use std::time::Duration;

use relume_control::admission::{Admission, ApiRequest, Caller};
use relume_control::controller::{Controller, Effect, Input, Now, Rules};
use relume_control::health::Health;
use relume_protocol::command::{AgentCommand, ToAgent};
use relume_protocol::config::{Guards, Mode};
use relume_protocol::event::{Entry, Event, EventKind, Origin, json_line};

use super::{Net, TICKS_IN_A_SECOND};

/// The entries that have counted, each with its offset in Kafka.
type Stored = Vec<(usize, Entry)>;

#[derive(Default)]
pub struct Disk {
    stored: Stored,
    pub full_until: Duration,
}

struct Process {
    disk: Disk,
    unstored: Stored,
    is_storing: bool,
    controller: Controller,
    started: Duration,
    origin: Origin,
    /// How much of the journal it has read.
    read: usize,
    is_caught_up: bool,
    has_leadership: bool,
    /// Each in order, with the earliest time for each item.
    health: VecDeque<(Duration, Health)>,
    outbox: VecDeque<(Duration, Entry)>,
    commands: Vec<Effect>,
    ticks: u32,
}

pub struct Collector {
    name: String,
    process: Option<Process>,
    /// While no process has it.
    disk: Disk,
    back_at: Duration,
    pub thaws_at: Duration,
    /// By Kafka.
    pub heard_at: Duration,
}

impl Collector {
    pub fn new(number: usize) -> Self {
        Self {
            name: format!("c{number}"),
            process: None,
            disk: Disk::default(),
            back_at: Duration::ZERO,
            thaws_at: Duration::ZERO,
            heard_at: Duration::ZERO,
        }
    }

    pub fn kill(&mut self, until: Duration) {
        if let Some(process) = self.process.take() {
            self.disk = process.disk;
        }
        self.back_at = until;
    }

    pub fn disk(&mut self) -> &mut Disk {
        self.process.as_mut().map_or(&mut self.disk, |process| &mut process.disk)
    }

    pub(super) fn hear(&mut self, net: &mut Net, health: Health) {
        let delay = if net.random.u8(..50) == 0 { net.delay() } else { Duration::ZERO };
        if let Some(process) = &mut self.process {
            process.health.push_back((net.now + delay, health.clone()));
        }
    }

    pub(super) fn tick(&mut self, net: &mut Net, has_leadership: bool, asks: &mut Vec<ApiRequest>) {
        if net.now < self.back_at.max(self.thaws_at) {
            return;
        }
        let process = self
            .process
            .get_or_insert_with(|| Process::start(net, &self.name, std::mem::take(&mut self.disk)));
        process.ticks += 1;
        if process.ticks.is_multiple_of(TICKS_IN_A_SECOND) {
            process.store(net);
            process.step(net, Input::Tick);
        }
        if !net.is_kafka_up() {
            return;
        }
        self.heard_at = net.now;
        // Its threads learn of things in any order, so one that has lost the leadership may still decide.
        if process.has_leadership != has_leadership && net.random.u8(..4) == 0 {
            process.has_leadership = has_leadership;
            process.step(net, Input::Leadership(has_leadership));
        }
        while let Some((_, health)) = process.health.pop_front_if(|(at, _)| *at <= net.now) {
            process.step(net, Input::Health(health));
        }
        if net.random.u8(..4) > 0 {
            process.read_journal(net);
            process.take_ask(net, asks);
        }
        while let Some((_, entry)) = process.outbox.pop_front_if(|(at, _)| *at <= net.now) {
            net.append(entry);
        }
        for effect in process.commands.drain(..) {
            if let Effect::Send { node, message } = effect {
                net.commands.push((node, json_line(&message)));
            }
        }
    }
}

impl Process {
    fn start(net: &mut Net, name: &str, disk: Disk) -> Self {
        let guards = Guards { cooldown: Duration::from_secs(20), max_drained_nodes: 1, ..Guards::default() };
        let rules = Rules { guards, ..Rules::of_mode(Mode::Auto) };
        let mut controller = Controller::new(name.to_owned(), rules, net.random.u64(..));
        for (_, entry) in &disk.stored {
            controller.restore(entry).expect("it counted before");
        }
        if !disk.stored.is_empty() {
            net.checks.count("collector restored from its disk".into());
        }
        Self {
            controller,
            read: disk.stored.last().map_or(0, |(offset, _)| offset + 1),
            disk,
            unstored: Vec::new(),
            is_storing: true,
            started: net.now,
            origin: Origin::new("collector", net.random.u64(..)),
            is_caught_up: false,
            has_leadership: false,
            health: VecDeque::new(),
            outbox: VecDeque::new(),
            commands: Vec::new(),
            ticks: 0,
        }
    }

    fn read_journal(&mut self, net: &mut Net) {
        let read_before = self.read;
        while let Some(entry) = net.journal.get(self.read).cloned() {
            self.read += 1;
            if self.controller.restore(&entry).is_err() {
                continue;
            }
            self.unstored.push((self.read - 1, entry.clone()));
            if self.is_caught_up {
                self.store(net);
                self.step(net, Input::Recorded(entry));
            }
        }
        if self.read > read_before {
            net.checks.folded(&self.controller.cluster);
        }
        if !self.is_caught_up {
            self.store(net);
            self.is_caught_up = true;
            self.step(net, Input::CaughtUp);
        }
    }

    fn store(&mut self, net: &mut Net) {
        let is_storing = self.unstored.is_empty() || net.now >= self.disk.full_until;
        if is_storing {
            self.disk.stored.append(&mut self.unstored);
        }
        if std::mem::replace(&mut self.is_storing, is_storing) != is_storing {
            self.step(net, Input::Storing(is_storing));
        }
    }

    /// Whether the message starts something whose record is not on this collector's disk.
    fn is_unrecorded(&self, message: &ToAgent) -> bool {
        self.unstored.iter().any(|(_, entry)| match (message, &entry.event.what) {
            (ToAgent::Command(command), EventKind::ActionStarted(_)) => command.entry == *entry,
            (ToAgent::Duty { duty: AgentCommand::Start(start), .. }, EventKind::JobPlaced { .. }) => {
                entry.event.about.as_ref().is_some_and(|about| about.job_id == start.about.job_id)
            }
            _ => false,
        })
    }

    /// A submission is repeated until the journal has it, as its user would. Any other ask is made once.
    fn take_ask(&mut self, net: &mut Net, asks: &mut Vec<ApiRequest>) {
        asks.retain(
            |ask| !matches!(ask, ApiRequest::SubmitWith(new, _) if net.checks.has_job(&new.job.name)),
        );
        let (Some(mut ask), true) = (asks.first().cloned(), self.outbox.is_empty()) else { return };
        if let ApiRequest::SubmitWith(new, after) = &mut ask {
            let look_up = |name: &String| {
                self.controller.cluster.jobs_called(name).first().map(|job| job.as_dependency())
            };
            let Some(found) = new.after.iter().map(look_up).collect() else { return };
            *after = found;
            net.checks.workflows.expect(&new.job.name, after);
        } else {
            asks.remove(0);
        }
        let admission = Admission {
            controller: &self.controller,
            now: Now { monotonic: net.now - self.started, time: net.time() },
            encrypt: &|name, text| net.key.encrypt(name, text),
            allow_root_jobs: false,
        };
        for (mut what, about) in
            admission.admit(&Caller::OPERATOR, ask, net.random.u64(..)).unwrap_or_default()
        {
            // Its nonce is not seeded.
            if let EventKind::JobSubmitted(submitted) = &mut what {
                submitted.sealed.clear();
            }
            self.outbox.push_back((net.now, self.origin.stamp(Event { time: net.time(), what, about })));
        }
    }

    fn step(&mut self, net: &mut Net, input: Input) {
        let effects =
            self.controller.step(Now { monotonic: net.now - self.started, time: net.time() }, input);
        net.checks.decided(&self.controller.cluster, &effects);
        for effect in effects {
            if !self.is_caught_up {
                net.checks.fail(format!("record, then act: a backlog led to {effect:?}"));
            }
            match effect {
                Effect::Record(entry) => self.outbox.push_back((net.now + net.delay(), entry)),
                Effect::Send { message, .. } if self.is_unrecorded(&message) => {
                    net.checks.fail(format!("record, then act: {message:?} left before it was stored"))
                }
                Effect::Send { .. } => self.commands.push(effect),
                Effect::Probe(beater) if net.store.borrow().is_up() => {
                    let read = net.store.borrow().heartbeats.get(&beater).copied();
                    self.step(net, Input::Heartbeat(beater, read));
                }
                Effect::Probe(_) => {}
            }
        }
    }
}
