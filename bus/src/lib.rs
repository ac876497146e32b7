//! Moving authenticated messages: in memory, and through Kafka.
//!
//! Both transports carry the same sealed bytes. Messages with one key arrive in the order in which they were sent.
//! A message may arrive twice, and readers drop repeats by the numbers inside it.

mod kafka;
mod key;
mod memory;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use relume_protocol::config;

pub use kafka::admin::{Replication, TopicPlan, create_topics, plan_topics};
pub use kafka::layout::{Gravity, Remark};
pub use key::{ClusterKey, KeyError};

/// How often a sender that waits says so, and looks whether the bus was closed.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// Frames, keyed by node.
    Telemetry,
    /// The journal. It is in the first partition, however many there are.
    Events,
    /// From the controller to agents, keyed by node. Each agent reads one partition, and its reports say which.
    Commands,
    /// Agents' and collectors' reports, and diagnosers' summaries. Only the latest matter.
    Health,
}

impl Topic {
    pub const ALL: [Self; 4] = [Self::Telemetry, Self::Events, Self::Commands, Self::Health];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Telemetry => "telemetry",
            Self::Events => "events",
            Self::Commands => "commands",
            Self::Health => "health",
        }
    }
}

/// Where a subscription begins. The in-memory bus keeps nothing, so there each begins with the next message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// Where the collectors last called [`Subscription::commit`]; they share the partitions.
    Committed,
    /// At this offset of each partition.
    Offset(i64),
    /// With the next message of each partition.
    Next,
    /// With the next message of the partition that a key leads to. [`Start::next_for`] makes it.
    NextOfOne(u32),
    /// As a candidate for a topic's first partition, which one subscriber at a time is granted.
    Leadership,
}

impl Start {
    pub fn next_for(key: &str) -> Self {
        Self::NextOfOne(kafka::key_hash(key.as_bytes()))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Message {
    pub key: String,
    pub payload: Vec<u8>,
    pub place: Option<Place>,
}

/// Where a message is in Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub partition: i32,
    pub offset: i64,
    /// A reader has committed past it, and it comes again because later messages build on it.
    pub is_done: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    Delivered,
    /// It may be on the bus all the same.
    Failed(String),
    /// No retry can help.
    TooLarge,
}

/// Tells what became of a message, once.
pub struct Receipt(Receiver<Fate>);

impl Receipt {
    /// `None` while it is on its way, which through an outage has no limit.
    pub fn wait(&self, timeout: Duration) -> Option<Fate> {
        match self.0.recv_timeout(timeout) {
            Ok(fate) => Some(fate),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Fate::Failed("the producer is gone".into())),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    Message(Message),
    /// Not sealed with the cluster key for this topic and key, or damaged since.
    Unauthenticated,
    /// Everything that was in the topic has been read. Given once, and not for [`Start::Committed`] on Kafka.
    CaughtUp,
    /// This subscriber has been given partitions.
    Granted,
    /// Another will read these partitions, from the last commit.
    Revoked(Vec<i32>),
    /// Nothing came in time.
    Idle,
    Closed,
}

#[derive(Debug, thiserror::Error)]
pub enum BusError {
    #[error("Kafka at {brokers}: {cause}")]
    Kafka { brokers: String, cause: String },
    #[error("Kafka at {brokers} has no topic {name}; {}", match topic {
        Topic::Health => "a daemon of this release creates it",
        Topic::Events => "`relume init` creates it for a new site. If it was lost, run `relume backup` while a collector still runs, and then `relume restore`. With no copy left, `relume init --print` gives the command for an empty one",
        _ => "`relume init` creates it for a new site, and `relume init --print` gives the command for any",
    })]
    NoTopic { brokers: String, topic: Topic, name: String },
    #[error("Kafka's topics cannot be used as they are:\n{}", .0.join("\n"))]
    Layout(Vec<String>),
    #[error("Kafka's client cannot be set up: {0}; check [kafka.properties] and [kafka.secret_files]")]
    Property(String),
}

/// A message as a transport carries it.
#[derive(Clone)]
struct Sealed {
    key: Vec<u8>,
    bytes: Vec<u8>,
    place: Option<Place>,
}

#[derive(Clone, Copy)]
enum Urgency {
    Lasting,
    Perishable,
}

enum Polled {
    Sealed(Sealed),
    Other(Received),
}

enum Transport {
    Memory(memory::Memory),
    Kafka(kafka::Kafka),
}

/// The key of an agent's report, which tells collectors where that agent reads its commands.
pub fn report_key(node: &str, command_partition: i32) -> String {
    format!("{node}/{command_partition}")
}

/// The reverse. An agent of an earlier release names none, and reads the first.
pub fn command_partition(report_key: &str) -> i32 {
    report_key.split_once('/').and_then(|(_, partition)| partition.parse().ok()).unwrap_or(0)
}

#[derive(Clone)]
pub struct Bus {
    key: ClusterKey,
    transport: Arc<Transport>,
    closed: Arc<AtomicBool>,
}

impl Bus {
    pub fn in_memory() -> Self {
        Self::in_memory_with(ClusterKey::generate())
    }

    pub fn in_memory_with(key: ClusterKey) -> Self {
        Self::new(key, Transport::Memory(memory::Memory::default()))
    }

    /// Connects in the background, so that it succeeds while the brokers are down.
    pub fn kafka(settings: &config::Kafka, key: ClusterKey) -> Result<Self, BusError> {
        Ok(Self::new(key, Transport::Kafka(kafka::Kafka::new(settings)?)))
    }

    fn new(key: ClusterKey, transport: Transport) -> Self {
        Self { key, transport: Arc::new(transport), closed: Arc::default() }
    }

    /// What is amiss with the topics. It fails if the brokers do not answer, or lack one.
    pub fn examine(&self) -> Result<Vec<Remark>, BusError> {
        match &*self.transport {
            Transport::Memory(_) => Ok(Vec::new()),
            Transport::Kafka(kafka) => kafka.examine(),
        }
    }

    /// The same, and it also fails for a topic that no daemon may use.
    pub fn check(&self) -> Result<Vec<Remark>, BusError> {
        let (refusals, rest): (Vec<_>, _) =
            self.examine()?.into_iter().partition(|it| it.gravity == Gravity::Refusal);
        if refusals.is_empty() {
            Ok(rest)
        } else {
            Err(BusError::Layout(refusals.into_iter().map(|it| it.text).collect()))
        }
    }

    pub fn key(&self) -> &ClusterKey {
        &self.key
    }

    /// The offsets of the journal's entries in Kafka.
    pub fn journal_offsets(&self) -> Result<Range<i64>, BusError> {
        match &*self.transport {
            Transport::Memory(_) => Ok(0..0),
            Transport::Kafka(kafka) => kafka.journal_offsets(),
        }
    }

    /// Deletes the journal's entries before this offset.
    pub fn trim_journal(&self, before: i64) -> Result<(), BusError> {
        match &*self.transport {
            Transport::Memory(_) => Ok(()),
            Transport::Kafka(kafka) => kafka.trim_journal(before),
        }
    }

    /// Whether it keeps messages, and shares a topic's partitions among its readers.
    pub fn is_kafka(&self) -> bool {
        matches!(&*self.transport, Transport::Kafka(_))
    }

    /// True once only a new process could send again.
    pub fn has_failed(&self) -> bool {
        matches!(&*self.transport, Transport::Kafka(kafka) if kafka.has_failed())
    }

    /// Queues a message, and never waits.
    pub fn post(&self, topic: Topic, key: &str, payload: &[u8]) -> Receipt {
        self.send(topic, (topic == Topic::Events).then_some(0), Urgency::Lasting, key, payload)
    }

    /// For a sender that does not wait for receipts. The message is dropped if it has not arrived within a minute, and it
    /// has a queue of its own, so a partition that is down holds up nothing that must last.
    pub fn post_perishable(&self, topic: Topic, partition: Option<i32>, key: &str, payload: &[u8]) {
        self.send(topic, partition, Urgency::Perishable, key, payload);
    }

    fn send(
        &self,
        topic: Topic,
        partition: Option<i32>,
        urgency: Urgency,
        key: &str,
        payload: &[u8],
    ) -> Receipt {
        let sealed = self.key.seal(topic.as_str(), key.as_bytes(), payload);
        let (fate, receipt) = sync_channel(1);
        match &*self.transport {
            Transport::Memory(memory) => drop(fate.send(memory.send(topic, key, sealed))),
            Transport::Kafka(kafka) => kafka.post((topic, partition), urgency, key, &sealed, fate),
        }
        Receipt(receipt)
    }

    /// Returns once the messages are on the bus, in order, however long that takes. False if it was closed first.
    pub fn deliver(&self, topic: Topic, key: &str, mut payloads: &[impl AsRef<[u8]>]) -> bool {
        while !payloads.is_empty() {
            // One that the queue turns away must not be overtaken, so nothing is posted after it.
            let mut posted = Vec::new();
            for payload in payloads {
                let receipt = self.post(topic, key, payload.as_ref());
                let fate = receipt.wait(Duration::ZERO);
                let has_failed = matches!(fate, Some(Fate::Failed(_)));
                posted.push((receipt, fate));
                if has_failed {
                    break;
                }
            }
            for (receipt, fate) in posted {
                match fate.or_else(|| self.await_fate(topic, &receipt)) {
                    Some(Fate::Delivered) => {}
                    Some(Fate::TooLarge) => tracing::error!(
                        topic = topic.as_str(),
                        "dropping a message that is too large for Kafka"
                    ),
                    Some(Fate::Failed(cause)) if !self.is_closed() => {
                        tracing::warn!(topic = topic.as_str(), cause, "a message is waiting for the bus");
                        std::thread::sleep(RETRY_AFTER);
                        break;
                    }
                    Some(Fate::Failed(_)) | None => return false,
                }
                payloads = &payloads[1..];
            }
        }
        true
    }

    fn await_fate(&self, topic: Topic, receipt: &Receipt) -> Option<Fate> {
        let ask = |_| match receipt.wait(PATIENCE) {
            None if self.is_closed() => Some(None),
            None => {
                tracing::warn!(topic = topic.as_str(), "a message is waiting for the bus");
                None
            }
            fate => Some(fate),
        };
        std::iter::repeat(()).find_map(ask).flatten()
    }

    pub fn subscribe(&self, topic: Topic, start: Start) -> Result<Subscription, BusError> {
        let reader = match &*self.transport {
            Transport::Memory(memory) => Reader::Memory(memory.subscribe(topic, start)),
            Transport::Kafka(kafka) => Reader::Kafka(kafka.subscribe(topic, start)?),
        };
        Ok(Subscription { bus: self.clone(), topic, reader })
    }

    /// Sends what is queued, for a short while, and ends every subscription.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        match &*self.transport {
            Transport::Memory(memory) => memory.close(),
            Transport::Kafka(kafka) => kafka.flush(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }
}

enum Reader {
    Memory(memory::Reader),
    Kafka(kafka::Reader),
}

pub struct Subscription {
    bus: Bus,
    topic: Topic,
    reader: Reader,
}

impl Subscription {
    pub fn next(&mut self, timeout: Duration) -> Received {
        let polled = match &mut self.reader {
            Reader::Memory(reader) => reader.poll(timeout),
            Reader::Kafka(_) if self.bus.is_closed() => return Received::Closed,
            Reader::Kafka(reader) => reader.poll(timeout),
        };
        let Sealed { key, bytes, place } = match polled {
            Polled::Sealed(sealed) => sealed,
            Polled::Other(received) => return received,
        };
        let journal_offset = if self.topic == Topic::Events { place.map(|place| place.offset) } else { None };
        match (self.bus.key.open_at(self.topic.as_str(), &key, bytes, journal_offset), String::from_utf8(key))
        {
            (Some(payload), Ok(key)) => Received::Message(Message { key, payload, place }),
            _ => Received::Unauthenticated,
        }
    }

    /// The one that [`Start::NextOfOne`] reads, once that is known.
    pub fn partition(&self) -> Option<i32> {
        match &self.reader {
            Reader::Memory(_) => Some(0),
            Reader::Kafka(reader) => reader.assigned().first().copied(),
        }
    }

    /// Whether the brokers answer, and still count this subscriber in.
    pub fn can_commit(&self) -> bool {
        match &self.reader {
            Reader::Memory(_) => true,
            Reader::Kafka(reader) => reader.can_commit(),
        }
    }

    /// Marks everything received so far as done. The next [`Start::Committed`] gets the messages from `needed` on again.
    pub fn commit(&mut self, needed: impl Iterator<Item = Place>) {
        if let Reader::Kafka(reader) = &mut self.reader {
            reader.commit(needed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_subscriber_gets_its_topic_in_order_even_after_the_close() {
        let bus = Bus::in_memory();
        let mut readers = [(); 2].map(|()| bus.subscribe(Topic::Events, Start::Next).unwrap());
        bus.post(Topic::Events, "k", b"one");
        bus.post(Topic::Commands, "k", b"elsewhere");
        assert!(bus.deliver(Topic::Events, "k", &[b"two"]));
        bus.close();
        let message = |payload: &[u8]| {
            Received::Message(Message { key: "k".into(), payload: payload.to_vec(), place: None })
        };
        for reader in &mut readers {
            let received = [(); 4].map(|()| reader.next(Duration::from_secs(60)));
            assert_eq!(received, [Received::CaughtUp, message(b"one"), message(b"two"), Received::Closed]);
        }
    }

    #[test]
    fn a_reader_that_falls_behind_costs_bounded_memory() {
        let bus = Bus::in_memory();
        let _reader = bus.subscribe(Topic::Telemetry, Start::Committed).unwrap();
        assert!(
            (0..100_000)
                .any(|_| bus.post(Topic::Telemetry, "k", b"x").wait(Duration::ZERO) != Some(Fate::Delivered))
        );
    }
}
