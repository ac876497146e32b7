//! Events on their way to the bus, in order. Each is in the spool until the bus has confirmed it, so it outlasts both
//! its runner and this agent.

use std::sync::{Condvar, Mutex, PoisonError};

use jiff::Timestamp;
use relume_bus::{Bus, Topic};
use relume_protocol::event::{Entry, Event, EventKind, JobRef, Origin, json_line};
use relume_protocol::id::NodeName;

use crate::spool::Spool;

/// Past this, writers wait. A runner has its events in its own journal meanwhile.
const QUEUED_BYTES: usize = 16 << 20;

type Confirm = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    spool: Option<Spool>,
    payloads: Vec<Vec<u8>>,
    bytes: usize,
    confirms: Vec<Confirm>,
    is_sending: bool,
}

pub struct Outbox {
    queue: Mutex<Queue>,
    changed: Condvar,
    origin: Mutex<Origin>,
    /// Events that the last run spooled, and that cannot be read.
    pub damaged: u64,
}

impl Outbox {
    pub fn new(spool: Option<Spool>, node: &NodeName, agent_run: u64) -> Self {
        let read = |spool: &Spool| {
            Vec::from_iter(spool.segments().flat_map(|it| spool.read(it).unwrap_or(vec![None])))
        };
        let left = spool.as_ref().map(read).unwrap_or_default();
        let damaged = left.iter().filter(|record| record.is_none()).count() as u64;
        if damaged > 0 {
            tracing::warn!(events = damaged, "the spool is damaged, and these events may be lost");
        }
        Self {
            damaged,
            queue: Mutex::new(Queue {
                payloads: left.into_iter().flatten().collect(),
                spool,
                ..Queue::default()
            }),
            changed: Condvar::new(),
            origin: Mutex::new(Origin::new(&format!("agent:{node}"), agent_run)),
        }
    }

    /// `confirm` is called once the entry is on the bus.
    pub fn push(&self, entry: &Entry, confirm: impl FnOnce() + Send + 'static) {
        let payload = json_line(entry);
        let waited = self.changed.wait_while(crate::lock(&self.queue), |queue| queue.bytes > QUEUED_BYTES);
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
        if let Some(Err(error)) =
            queue.spool.as_mut().map(|spool| spool.append(&payload).and_then(|()| spool.sync()))
        {
            tracing::warn!(%error, "cannot spool an event; it is held in memory");
        }
        queue.bytes += payload.len();
        queue.payloads.push(payload);
        queue.confirms.push(Box::new(confirm));
        self.changed.notify_all();
    }

    /// An event of the agent's own.
    pub fn record(&self, what: EventKind, about: JobRef) {
        let mut origin = crate::lock(&self.origin);
        self.push(&origin.stamp(Event { time: Timestamp::now(), what, about: Some(about) }), || ());
    }

    /// Whether the bus has all that was pushed.
    pub fn is_empty(&self) -> bool {
        let queue = crate::lock(&self.queue);
        queue.payloads.is_empty() && !queue.is_sending
    }

    /// Runs until the bus is closed.
    pub fn send(&self, bus: &Bus, node: &NodeName) {
        loop {
            let waited = self.changed.wait_while(crate::lock(&self.queue), |queue| queue.payloads.is_empty());
            let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
            let (payloads, confirms) =
                (std::mem::take(&mut queue.payloads), std::mem::take(&mut queue.confirms));
            if let Some(it) = &mut queue.spool {
                Spool::close_segment(it);
            }
            let segments: Vec<u64> = queue.spool.iter().flat_map(Spool::segments).collect();
            queue.bytes = 0;
            queue.is_sending = true;
            drop(queue);
            self.changed.notify_all();

            if !bus.deliver(Topic::Events, node.as_str(), &payloads) {
                return;
            }
            confirms.into_iter().for_each(|confirm| confirm());
            let mut queue = crate::lock(&self.queue);
            queue.is_sending = false;
            if let Some(spool) = &mut queue.spool {
                segments.into_iter().for_each(|segment| spool.remove(segment));
            }
        }
    }
}
