//! The threads around the controller: one reads the journal from the bus, and one steps the controller and carries
//! out its effects.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_bus::{Bus, Message, Received, Subscription, Topic};
use relume_protocol::event::{Entry, Event, Origin, What, json_line};
use relume_protocol::frame::Skipped;
use relume_protocol::id;

use crate::controller::{Effect, Evidence, Input, Now};
use crate::{Shared, lock};

const TICK: Duration = Duration::from_secs(2);
/// Evidence that waited longer than this for the controller is no longer live.
const STALE: Duration = Duration::from_secs(2);
/// While a backlog is read, entries are stored this many at a time.
const BATCH: usize = 1000;

pub enum Work {
    Input(Input),
    Journal(Message),
    /// A diagnoser's event, to be recorded.
    Event(Event),
    Evidence(Box<Evidence>, Instant),
}

pub fn read_journal(shared: &Shared, mut events: Subscription, work: &SyncSender<Work>) {
    loop {
        let next = match events.next(Duration::from_secs(3600)) {
            Received::Message(message) => Work::Journal(message),
            Received::CaughtUp => Work::Input(Input::CaughtUp),
            Received::Unauthenticated => {
                shared.metrics.skipped(Topic::Events, Skipped::Unauthenticated);
                continue;
            }
            Received::Idle => continue,
            Received::Closed => return,
        };
        if work.send(next).is_err() {
            return;
        }
    }
}

pub fn run(shared: &Shared, bus: &Bus, inbox: &Receiver<Work>) {
    let mut control = Control {
        shared,
        bus,
        started: Instant::now(),
        origin: Origin::new("collector", id::random()),
        outbox: VecDeque::new(),
        early: Some(Vec::new()),
        is_storing: true,
        send_again_at: None,
    };
    let mut tick_at = Instant::now();
    loop {
        if Instant::now() >= tick_at {
            tick_at = Instant::now() + TICK;
            control.store();
            control.step(Input::Tick);
        }
        match inbox.recv_timeout(tick_at.saturating_duration_since(Instant::now())) {
            Ok(work) => control.take(work),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        control.send_outbox();
        let is_ready = control.early.is_none() && control.is_storing && control.send_again_at.is_none();
        shared.is_ready.store(is_ready, Ordering::Relaxed);
    }
    control.store();
}

struct Control<'a> {
    shared: &'a Shared,
    bus: &'a Bus,
    started: Instant,
    origin: Origin,
    /// Entries that the bus has not confirmed, in order.
    outbox: VecDeque<Entry>,
    /// What the diagnosers said before the journal was read to its end. `None` after that.
    early: Option<Vec<Work>>,
    is_storing: bool,
    /// Set while the bus is failing.
    send_again_at: Option<Instant>,
}

impl Control<'_> {
    fn take(&mut self, work: Work) {
        match (work, &mut self.early) {
            (Work::Journal(message), _) => self.take_entry(message),
            (Work::Input(Input::CaughtUp), _) => {
                self.store();
                self.step(Input::CaughtUp);
                self.early.take().into_iter().flatten().for_each(|work| self.take(work));
            }
            (Work::Evidence(evidence, at), None) if at.elapsed() < STALE => {
                self.step(Input::Evidence(*evidence))
            }
            (Work::Evidence(..), _) => {}
            (work, Some(early)) => early.push(work),
            (Work::Input(input), None) => self.step(input),
            (Work::Event(event), None) => self.outbox.push_back(self.origin.stamp(event)),
        }
    }

    fn take_entry(&mut self, message: Message) {
        let parsed = String::from_utf8(message.payload)
            .ok()
            .and_then(|json| Some((serde_json::from_str(&json).ok()?, json)));
        let accepted = parsed.ok_or(Skipped::Corrupt).and_then(|(entry, json): (Entry, String)| {
            lock(&self.shared.controller).restore(&entry).map(|()| (entry, json))
        });
        let (entry, json) = match accepted {
            Ok(accepted) => accepted,
            Err(reason) => return self.shared.metrics.skipped(Topic::Events, reason),
        };
        let unsynced = {
            let mut journal = lock(&self.shared.journal);
            journal.push(message.offset, json.trim_end().to_owned());
            journal.unsynced()
        };
        if self.early.is_none() {
            tracing::info!("{}", json.trim_end());
            self.shared.metrics.count(&entry.event.what);
            self.store();
            self.step(Input::Recorded { entry, is_stored: self.is_storing });
        } else if unsynced.is_multiple_of(BATCH) {
            self.store();
        }
    }

    fn store(&mut self) {
        let result = lock(&self.shared.journal).sync();
        if let Err(error) = &result
            && self.is_storing
        {
            tracing::error!(%error, "cannot write the journal; actions are withheld until it can be");
        }
        self.is_storing = result.is_ok();
    }

    fn step(&mut self, input: Input) {
        let now = Now { monotonic: self.started.elapsed(), time: Timestamp::now() };
        let effects = lock(&self.shared.controller).step(now, input);
        for effect in effects {
            match effect {
                Effect::Record(event) => self.outbox.push_back(self.origin.stamp(event)),
                // An order that is lost fails at its deadline.
                Effect::Send { node, command } => {
                    if let Err(error) = self.bus.send(Topic::Commands, node.as_str(), &json_line(&command)) {
                        tracing::warn!(%node, %error, "cannot send a command");
                    }
                }
            }
        }
    }

    /// What has happened is sent until it is taken. A decision is not: by then its evidence would be old.
    fn send_outbox(&mut self) {
        while self.send_again_at.is_none_or(|at| Instant::now() >= at)
            && !self.bus.is_closed()
            && let Some(entry) = self.outbox.pop_front()
        {
            let sent = self.bus.send_confirmed(Topic::Events, "collector", &json_line(&entry));
            self.send_again_at = sent.is_err().then(|| Instant::now() + TICK);
            if let Err(error) = sent {
                tracing::warn!(%error, "cannot append to the journal");
                match entry.event.what {
                    What::ActionStarted(_) => self.step(Input::NotRecorded(entry.event)),
                    _ => self.outbox.push_front(entry),
                }
            }
        }
    }
}
