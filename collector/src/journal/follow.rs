//! Reads the events topic on from where the stored copy ends. If the topic does not go on from there, it finds out how the
//! topic begins: with a snapshot, with a restored backup, or as another journal.

use std::time::Duration;

use relume_bus::{Bus, BusError, Message, Received, Start, Subscription, Topic};

use super::parts::{Assembly, Cut, SNAPSHOT_KEY};

/// The key of the entries that `relume restore` has written. They stand for all that came before them.
pub const RESTORED_KEY: &str = "restored";
const PATIENCE: Duration = Duration::from_secs(3600);

/// The last entry of the copy, with its offset in Kafka.
pub type LastStored = Option<(i64, String)>;

pub enum Step {
    Entry(Message),
    /// The copy is to be made anew, from this snapshot if there is one.
    Begin {
        base: Option<String>,
        is_restored: bool,
    },
    /// The controller has trimmed the journal.
    Trim(Cut, String),
    /// The topic is not the one that was copied. The copy stands, and entries that it has already are dropped as repeats.
    Replaced,
    /// So many of the topic's first entries are gone, and no snapshot stands for them.
    Lost(i64),
    Unauthenticated,
    CaughtUp,
    Closed,
}

enum Stage {
    /// The next message should be the copy's last entry.
    Comparing(i64, String),
    /// The next message is the topic's first.
    Beginning,
    /// The next message should have this offset.
    Following(i64),
}

pub struct Follower {
    bus: Bus,
    subscription: Subscription,
    stage: Stage,
    has_copy: bool,
    assembly: Assembly,
}

fn offset_of(received: &Received) -> Option<i64> {
    if let Received::Message(message) = received { message.place.map(|place| place.offset) } else { None }
}

fn has_key(received: &Received, wanted: &str) -> bool {
    matches!(received, Received::Message(Message { key, .. }) if key == wanted)
}

impl Follower {
    pub fn start(bus: &Bus, last: LastStored) -> Result<Self, BusError> {
        Ok(Self {
            bus: bus.clone(),
            subscription: bus
                .subscribe(Topic::Events, Start::Offset(last.as_ref().map_or(0, |last| last.0)))?,
            has_copy: last.is_some(),
            stage: last.map_or(Stage::Beginning, |(offset, json)| Stage::Comparing(offset, json)),
            assembly: Assembly::default(),
        })
    }

    fn read_from(&mut self, offset: i64, stage: Stage) -> Result<(), BusError> {
        self.subscription = self.bus.subscribe(Topic::Events, Start::Offset(offset))?;
        self.stage = stage;
        Ok(())
    }

    /// Waits for what the topic gives next.
    pub fn next(&mut self) -> Result<Vec<Step>, BusError> {
        let received = self.subscription.next(PATIENCE);
        let offset = offset_of(&received);
        let is_astray = match (&mut self.stage, &received) {
            (_, Received::Closed) => return Ok(vec![Step::Closed]),
            (_, Received::Idle | Received::Granted | Received::Revoked(_)) => return Ok(Vec::new()),
            // One that a retired key has sealed says nothing either way.
            (Stage::Comparing(last, _) | Stage::Following(last), Received::Unauthenticated) => {
                self.stage = Stage::Following(*last + 1);
                false
            }
            (Stage::Comparing(last, json), Received::Message(it))
                if offset == Some(*last) && it.payload.trim_ascii_end() == json.as_bytes() =>
            {
                self.stage = Stage::Following(*last + 1);
                return Ok(Vec::new());
            }
            (Stage::Comparing(..), _) => true,
            (Stage::Beginning, Received::Unauthenticated) => false,
            (Stage::Beginning, _) => return self.begin(received),
            // Kafka's client begins again by itself when its place is gone.
            (&mut Stage::Following(next), _) => offset.is_some_and(|offset| {
                offset < next
                    || (offset > next && self.bus.journal_offsets().is_ok_and(|kept| kept.start > next))
            }),
        };
        if is_astray {
            return self.read_from(0, Stage::Beginning).map(|()| Vec::new());
        }
        Ok(Vec::from_iter(self.pass_on(received)))
    }

    fn pass_on(&mut self, received: Received) -> Option<Step> {
        if let Some(offset) = offset_of(&received) {
            self.stage = Stage::Following(offset + 1);
            self.has_copy = true;
        }
        match received {
            Received::Message(message) if message.key == SNAPSHOT_KEY => {
                self.assembly.push(&message.payload).map(|(cut, snapshot)| Step::Trim(cut, snapshot))
            }
            Received::Message(message) => Some(Step::Entry(message)),
            Received::Unauthenticated => Some(Step::Unauthenticated),
            Received::CaughtUp => Some(Step::CaughtUp),
            Received::Closed => Some(Step::Closed),
            _ => None,
        }
    }

    /// `first` is the first message that the cluster key opens, or word that there is none.
    fn begin(&mut self, first: Received) -> Result<Vec<Step>, BusError> {
        let start = self.bus.journal_offsets().map_or(offset_of(&first).unwrap_or(0), |kept| kept.start);
        let is_restored = has_key(&first, RESTORED_KEY);
        let without_snapshot = match (is_restored, self.has_copy) {
            (true, _) => Some(Step::Begin { base: None, is_restored }),
            (false, true) => Some(Step::Replaced),
            (false, false) => (start > 0).then_some(Step::Lost(start)),
        };
        if start == 0 && !has_key(&first, SNAPSHOT_KEY) {
            self.stage = Stage::Following(0);
            return Ok(without_snapshot.into_iter().chain(self.pass_on(first)).collect());
        }
        let (mut received, mut newest) = (first, None);
        while received != Received::CaughtUp {
            match self.pass_on(received) {
                Some(Step::Trim(cut, snapshot)) if cut.next_offset >= start => newest = Some((cut, snapshot)),
                Some(Step::Closed) => return Ok(vec![Step::Closed]),
                _ => {}
            }
            received = self.subscription.next(PATIENCE);
        }
        let next = newest.as_ref().map_or(start, |(cut, _)| cut.next_offset);
        self.read_from(next, Stage::Following(next))?;
        let begin = |(cut, base): (Cut, _)| Step::Begin { base: Some(base), is_restored: cut.last.is_none() };
        Ok(Vec::from_iter(newest.map(begin).or(without_snapshot)))
    }
}
