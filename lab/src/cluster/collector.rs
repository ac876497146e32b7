//! A collector: the real controller and admission, with the queues around them.

use std::collections::VecDeque;
use std::time::Duration;

use relume_control::admission::Caller;
use relume_control::admission::{Admission, ApiRequest};
use relume_control::controller::{Controller, Effect, Input, Now, Rules};
use relume_control::health::Health;
use relume_protocol::config::{Guards, Mode};
use relume_protocol::event::{Entry, Event, EventKind, Origin, json_line};

use super::{Net, TICKS_IN_A_SECOND};

struct Process {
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
            back_at: Duration::ZERO,
            thaws_at: Duration::ZERO,
            heard_at: Duration::ZERO,
        }
    }

    pub fn kill(&mut self, until: Duration) {
        self.process = None;
        self.back_at = until;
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
        let process = self.process.get_or_insert_with(|| {
            let guards =
                Guards { cooldown: Duration::from_secs(20), max_drained_nodes: 1, ..Guards::default() };
            Process {
                controller: Controller::new(
                    self.name.clone(),
                    Rules { guards, ..Rules::of_mode(Mode::Auto) },
                    net.random.u64(..),
                ),
                started: net.now,
                origin: Origin::new("collector", net.random.u64(..)),
                read: 0,
                is_caught_up: false,
                has_leadership: false,
                health: VecDeque::new(),
                outbox: VecDeque::new(),
                commands: Vec::new(),
                ticks: 0,
            }
        });
        process.ticks += 1;
        if process.ticks.is_multiple_of(TICKS_IN_A_SECOND) {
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
    fn read_journal(&mut self, net: &mut Net) {
        while let Some(entry) = net.journal.get(self.read).cloned() {
            self.read += 1;
            if self.controller.restore(&entry).is_ok() && self.is_caught_up {
                self.step(net, Input::Recorded(entry));
            }
        }
        if !std::mem::replace(&mut self.is_caught_up, true) {
            self.step(net, Input::CaughtUp);
        }
    }

    /// A submission is repeated until the journal has it, as its user would. Any other ask is made once.
    fn take_ask(&mut self, net: &mut Net, asks: &mut Vec<ApiRequest>) {
        asks.retain(|ask| !matches!(ask, ApiRequest::Submit(job) if net.checks.has_job(&job.name)));
        let (Some(ask), true) = (asks.first().cloned(), self.outbox.is_empty()) else { return };
        if !matches!(ask, ApiRequest::Submit(_)) {
            asks.remove(0);
        }
        let admission = Admission {
            cluster: &self.controller.cluster,
            encrypt: &|job, text| net.key.encrypt(job.as_str(), text),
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
        for effect in self.controller.step(Now { monotonic: net.now - self.started, time: net.time() }, input)
        {
            if !self.is_caught_up {
                net.checks.fail(format!("record, then act: a backlog led to {effect:?}"));
            }
            match effect {
                Effect::Record(entry) => self.outbox.push_back((net.now + net.delay(), entry)),
                Effect::Send { .. } => self.commands.push(effect),
                Effect::Probe { job, placement } if net.store.borrow().is_up() => {
                    let read = net.store.borrow().heartbeats.get(&(job.clone(), placement)).copied();
                    self.step(net, Input::Heartbeat { job, placement, read });
                }
                Effect::Probe { .. } => {}
            }
        }
    }
}
