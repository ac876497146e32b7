//! Where a runner's events go: to its journal first, and then to the user and its agent.

use std::io;

use jiff::Timestamp;
use relume_protocol::command::Confirmed;
use relume_protocol::event::{Entry, Event, EventKind, JobRef, Origin};
use relume_protocol::id::{self, JobId};

use crate::journal::{Journal, Record};
use crate::link::Link;

pub struct Recorder<W> {
    pub journal: Journal,
    pub link: Link,
    is_failing: bool,
    origin: Origin,
    placement: Option<u32>,
    last_unconfirmed: Option<Entry>,
    on_event: W,
}

impl<W: FnMut(&Event)> Recorder<W> {
    pub fn new(journal: Journal, link: Link, job: &JobId, placement: Option<u32>, on_event: W) -> Self {
        let origin = Origin::new(job.as_str(), id::random());
        Self { journal, link, is_failing: false, origin, placement, last_unconfirmed: None, on_event }
    }

    pub fn stamp(&mut self, what: EventKind, about: JobRef) -> Entry {
        Entry {
            in_placement: self.placement,
            ..self.origin.stamp(Event { time: Timestamp::now(), what, about: Some(about) })
        }
    }

    /// Records something that has happened, whether or not the journal takes it now.
    pub fn note(&mut self, entry: Entry) {
        self.journal.note(&Record::Entry(entry.clone()));
        self.sync();
        self.publish(entry);
    }

    /// Records something that may happen only if this returns true.
    pub fn commit(&mut self, entry: Entry) -> bool {
        let result = self.journal.commit(&Record::Entry(entry.clone()));
        let recorded = self.check(result);
        if recorded {
            self.publish(entry);
        }
        recorded
    }

    fn publish(&mut self, entry: Entry) {
        (self.on_event)(&entry.event);
        if entry.is_from_runner() {
            self.link.send_entry(entry.clone());
            self.last_unconfirmed = Some(entry);
        }
    }

    pub fn confirmed(&mut self, confirmed: Confirmed) {
        self.last_unconfirmed.take_if(|entry| confirmed.covers(entry));
        self.journal.note(&Record::Confirmed(confirmed));
    }

    pub fn is_all_confirmed(&self) -> bool {
        self.last_unconfirmed.is_none()
    }

    pub fn sync(&mut self) {
        let result = self.journal.sync();
        self.check(result);
    }

    fn check(&mut self, result: io::Result<()>) -> bool {
        if let Err(error) = &result
            && !self.is_failing
        {
            tracing::warn!(
                "cannot write the job's journal: {error}; the job runs on, and actions are withheld"
            );
        }
        self.is_failing = result.is_err();
        result.is_ok()
    }
}
