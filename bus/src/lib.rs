//! Moving authenticated messages: in memory, and through Kafka.
//!
//! Both transports carry the same sealed bytes. Messages with one key arrive in the order in which they were sent.
//! A message may arrive twice, and readers drop repeats by the numbers inside it.

mod kafka;
mod key;
mod memory;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use relume_protocol::config;

pub use kafka::create_topics;
pub use key::{ClusterKey, KeyError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// Frames, keyed by node.
    Telemetry,
    /// The journal.
    Events,
    /// From the controller to agents, keyed by node.
    Commands,
}

impl Topic {
    pub const ALL: [Self; 3] = [Self::Telemetry, Self::Events, Self::Commands];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Telemetry => "telemetry",
            Self::Events => "events",
            Self::Commands => "commands",
        }
    }
}

/// Where a subscription begins. The in-memory bus keeps nothing, so there each begins with the next message.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    /// Where the collectors last called [`Subscription::commit`]; they share the partitions.
    Committed,
    /// At this offset of a topic with one partition.
    Offset(i64),
    /// With the next message of a topic with one partition.
    Next,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Message {
    pub key: String,
    pub payload: Vec<u8>,
    /// Its place in its Kafka partition.
    pub offset: Option<i64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    Message(Message),
    /// Not sealed with the cluster key for this topic and key, or damaged since.
    Unauthenticated,
    /// Everything that was in the topic has been read. Given once, and not for [`Start::Committed`] on Kafka.
    CaughtUp,
    /// Nothing came in time.
    Idle,
    Closed,
}

#[derive(Debug, thiserror::Error)]
pub enum BusError {
    #[error("Kafka at {brokers}: {cause}")]
    Kafka { brokers: String, cause: String },
    #[error("Kafka at {brokers} has no topic {topic}; `relume init` creates it")]
    NoTopic { brokers: String, topic: String },
    #[error("the reader of the in-memory bus has fallen behind")]
    Full,
}

/// A message as a transport carries it.
#[derive(Clone)]
struct Sealed {
    key: Vec<u8>,
    bytes: Vec<u8>,
    offset: Option<i64>,
}

enum Polled {
    Sealed(Sealed),
    Other(Received),
}

enum Transport {
    Memory(memory::Memory),
    Kafka(kafka::Kafka),
}

#[derive(Clone)]
pub struct Bus {
    key: ClusterKey,
    transport: Arc<Transport>,
    closed: Arc<AtomicBool>,
}

impl Bus {
    pub fn in_memory() -> Self {
        Self::new(ClusterKey::generate(), Transport::Memory(memory::Memory::default()))
    }

    /// Connects in the background, so that it succeeds while the brokers are down.
    pub fn kafka(settings: &config::Kafka, key: ClusterKey) -> Result<Self, BusError> {
        Ok(Self::new(key, Transport::Kafka(kafka::Kafka::new(settings)?)))
    }

    fn new(key: ClusterKey, transport: Transport) -> Self {
        Self { key, transport: Arc::new(transport), closed: Arc::default() }
    }

    /// Whether the bus answers and has its topics.
    pub fn check(&self) -> Result<(), BusError> {
        match &*self.transport {
            Transport::Memory(_) => Ok(()),
            Transport::Kafka(kafka) => kafka.check(),
        }
    }

    /// Queues a message, and never waits.
    pub fn send(&self, topic: Topic, key: &str, payload: &[u8]) -> Result<(), BusError> {
        let sealed = self.key.seal(topic, key.as_bytes(), payload);
        match &*self.transport {
            Transport::Memory(memory) => memory.send(topic, key, sealed),
            Transport::Kafka(kafka) => kafka.send(topic, key, &sealed),
        }
    }

    /// Returns once the message is on the bus. After an error it may be there all the same.
    pub fn send_confirmed(&self, topic: Topic, key: &str, payload: &[u8]) -> Result<(), BusError> {
        match &*self.transport {
            Transport::Memory(_) => self.send(topic, key, payload),
            Transport::Kafka(kafka) => {
                kafka.send_confirmed(topic, key, &self.key.seal(topic, key.as_bytes(), payload))
            }
        }
    }

    /// How many queued messages were given up since the last call.
    pub fn take_undelivered(&self) -> u64 {
        match &*self.transport {
            Transport::Memory(_) => 0,
            Transport::Kafka(kafka) => kafka.take_undelivered(),
        }
    }

    pub fn subscribe(&self, topic: Topic, start: Start) -> Result<Subscription, BusError> {
        let reader = match &*self.transport {
            Transport::Memory(memory) => Reader::Memory(memory.subscribe(topic)),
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
        let Sealed { key, bytes, offset } = match polled {
            Polled::Sealed(sealed) => sealed,
            Polled::Other(received) => return received,
        };
        match (self.bus.key.open(self.topic, &key, bytes), String::from_utf8(key)) {
            (Some(payload), Ok(key)) => Received::Message(Message { key, payload, offset }),
            _ => Received::Unauthenticated,
        }
    }

    /// Marks everything received so far as done with, for the next [`Start::Committed`].
    pub fn commit(&mut self) {
        if let Reader::Kafka(reader) = &mut self.reader {
            reader.commit();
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
        bus.send(Topic::Events, "k", b"one").unwrap();
        bus.send(Topic::Commands, "k", b"elsewhere").unwrap();
        bus.send_confirmed(Topic::Events, "k", b"two").unwrap();
        bus.close();
        let message = |payload: &[u8]| {
            Received::Message(Message { key: "k".into(), payload: payload.to_vec(), offset: None })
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
        assert!((0..100_000).any(|_| bus.send(Topic::Telemetry, "k", b"x").is_err()));
    }
}
