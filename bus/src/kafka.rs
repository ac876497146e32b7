//! The transport through Apache Kafka.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};
use relume_protocol::config;

use crate::{BusError, Polled, Received, Sealed, Start, Topic};

/// How long a caller waits for an answer from the brokers.
const PATIENCE: Duration = Duration::from_secs(10);
/// Bounds how many collectors can share the nodes.
const TELEMETRY_PARTITIONS: i32 = 12;
/// The longest that a poll keeps its caller from noticing that the bus was closed.
const LONGEST_POLL: Duration = Duration::from_millis(500);

fn topic_name(settings: &config::Kafka, topic: Topic) -> String {
    format!("{}.{}", settings.topic_prefix, topic.as_str())
}

fn client(settings: &config::Kafka) -> ClientConfig {
    let mut client = ClientConfig::new();
    client
        .set("bootstrap.servers", &settings.brokers)
        .set("client.id", "relume")
        .set("reconnect.backoff.max.ms", "2000")
        // A broker would make a missing journal with its defaults, which let it expire.
        .set("allow.auto.create.topics", "false");
    client
}

fn fault(settings: &config::Kafka, cause: impl Display) -> BusError {
    BusError::Kafka { brokers: settings.brokers.clone(), cause: cause.to_string() }
}

/// Creates those of relume's topics that do not exist, with the brokers' default replication.
pub fn create_topics(settings: &config::Kafka) -> Result<(), BusError> {
    let admin: AdminClient<DefaultClientContext> =
        client(settings).create().map_err(|e| fault(settings, e))?;
    let names = Topic::ALL.map(|topic| (topic, topic_name(settings, topic)));
    let topics = names.each_ref().map(|(topic, name)| {
        let new = |partitions| NewTopic::new(name, partitions, TopicReplication::Fixed(-1));
        match topic {
            Topic::Telemetry => new(TELEMETRY_PARTITIONS).set("retention.ms", "86400000"),
            Topic::Events => new(1).set("retention.ms", "-1").set("retention.bytes", "-1"),
            Topic::Commands => new(1).set("retention.ms", "3600000"),
        }
        .set("cleanup.policy", "delete")
    });
    let options = AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE));
    let runtime = tokio::runtime::Builder::new_current_thread().build().map_err(|e| fault(settings, e))?;
    for result in runtime.block_on(admin.create_topics(&topics, &options)).map_err(|e| fault(settings, e))? {
        match result {
            Ok(_) | Err((_, RDKafkaErrorCode::TopicAlreadyExists)) => {}
            Err((topic, code)) => return Err(fault(settings, format!("cannot create {topic}: {code}"))),
        }
    }
    Ok(())
}

type Confirmation = Option<SyncSender<Result<(), KafkaError>>>;

#[derive(Default)]
struct Deliveries {
    undelivered: AtomicU64,
}

impl ClientContext for Deliveries {}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = Box<Confirmation>;

    fn delivery(&self, result: &DeliveryResult<'_>, confirmation: Self::DeliveryOpaque) {
        let result = result.as_ref().map(|_| ()).map_err(|(error, _)| error.clone());
        match *confirmation {
            // The sender may have stopped waiting.
            Some(waiting) => drop(waiting.send(result)),
            None => drop(self.undelivered.fetch_add(result.is_err().into(), Ordering::Relaxed)),
        }
    }
}

pub struct Kafka {
    settings: config::Kafka,
    producer: ThreadedProducer<Deliveries>,
}

impl Kafka {
    pub fn new(settings: &config::Kafka) -> Result<Self, BusError> {
        let producer = client(settings)
            .set("enable.idempotence", "true")
            // The partitioner that Java clients share.
            .set("partitioner", "murmur2_random")
            .set("compression.type", "lz4")
            // librdkafka would hold 1 GiB through an outage, on every host.
            .set("queue.buffering.max.kbytes", "32768")
            .create_with_context(Deliveries::default())
            .map_err(|error| fault(settings, error))?;
        Ok(Self { settings: settings.clone(), producer })
    }

    pub fn check(&self) -> Result<(), BusError> {
        for topic in Topic::ALL.map(|topic| topic_name(&self.settings, topic)) {
            let metadata = self.producer.client().fetch_metadata(Some(&topic), PATIENCE / 2);
            let metadata = metadata.map_err(|error| fault(&self.settings, error))?;
            if metadata.topics().iter().all(|found| found.partitions().is_empty()) {
                return Err(BusError::NoTopic { brokers: self.settings.brokers.clone(), topic });
            }
        }
        Ok(())
    }

    pub fn send(&self, topic: Topic, key: &str, bytes: &[u8]) -> Result<(), BusError> {
        self.queue(topic, key, bytes, None)
    }

    pub fn send_confirmed(&self, topic: Topic, key: &str, bytes: &[u8]) -> Result<(), BusError> {
        let (confirmation, confirmed) = sync_channel(1);
        self.queue(topic, key, bytes, Some(confirmation))?;
        let result =
            confirmed.recv_timeout(PATIENCE / 2).map_err(|_| fault(&self.settings, "no broker answers"))?;
        result.map_err(|error| fault(&self.settings, error))
    }

    fn queue(
        &self,
        topic: Topic,
        key: &str,
        bytes: &[u8],
        confirmation: Confirmation,
    ) -> Result<(), BusError> {
        let name = topic_name(&self.settings, topic);
        let record = BaseRecord::with_opaque_to(&name, Box::new(confirmation)).key(key).payload(bytes);
        self.producer.send(record).map_err(|(error, _)| fault(&self.settings, error))
    }

    pub fn take_undelivered(&self) -> u64 {
        self.producer.context().undelivered.swap(0, Ordering::Relaxed)
    }

    /// Dropping a producer purges its queue.
    pub fn flush(&self) {
        if self.producer.flush(Duration::from_secs(2)).is_err() {
            tracing::warn!(
                messages = self.producer.in_flight_count(),
                "Kafka did not take the last messages"
            );
        }
    }

    pub fn subscribe(&self, topic: Topic, start: Start) -> Result<Reader, BusError> {
        let name = topic_name(&self.settings, topic);
        let offset = match start {
            Start::Committed => None,
            Start::Offset(offset) => Some(Offset::Offset(offset)),
            Start::Next => Some(Offset::End),
        };
        let subscribe = || {
            let consumer: BaseConsumer = client(&self.settings)
                .set("group.id", format!("{name}.readers"))
                .set("enable.auto.commit", "false")
                .set("enable.auto.offset.store", "false")
                .set("auto.offset.reset", "earliest")
                .set("enable.partition.eof", offset.is_some().to_string())
                // Until a killed collector's session ends, its successor gets no frames.
                .set("session.timeout.ms", "10000")
                .set("queued.max.messages.kbytes", "16384")
                .set("fetch.queue.backoff.ms", "50")
                .create()?;
            match offset {
                Some(offset) => {
                    let mut partitions = TopicPartitionList::new();
                    partitions.add_partition_offset(&name, 0, offset)?;
                    consumer.assign(&partitions)?;
                }
                None => consumer.subscribe(&[&name])?,
            }
            Ok(consumer)
        };
        let consumer = subscribe().map_err(|error: KafkaError| fault(&self.settings, error))?;
        Ok(Reader { consumer, topic: name, next_offsets: HashMap::new(), caught_up: false })
    }
}

pub struct Reader {
    consumer: BaseConsumer,
    topic: String,
    /// By partition, since the last commit.
    next_offsets: HashMap<i32, i64>,
    caught_up: bool,
}

impl Reader {
    pub fn poll(&mut self, timeout: Duration) -> Polled {
        match self.consumer.poll(timeout.min(LONGEST_POLL)) {
            Some(Ok(message)) => {
                // A commit names the next message to read.
                self.next_offsets.insert(message.partition(), message.offset() + 1);
                Polled::Sealed(Sealed {
                    key: message.key().unwrap_or_default().to_vec(),
                    bytes: message.payload().unwrap_or_default().to_vec(),
                    offset: Some(message.offset()),
                })
            }
            Some(Err(KafkaError::PartitionEOF(_))) if !self.caught_up => {
                self.caught_up = true;
                Polled::Other(Received::CaughtUp)
            }
            None | Some(Err(KafkaError::PartitionEOF(_))) => Polled::Other(Received::Idle),
            // librdkafka reconnects by itself.
            Some(Err(error)) => {
                tracing::warn!(topic = self.topic, %error, "cannot read from Kafka");
                Polled::Other(Received::Idle)
            }
        }
    }

    /// A commit that fails costs a replay, so nothing waits for it; closing the consumer does.
    pub fn commit(&mut self) {
        let mut offsets = TopicPartitionList::new();
        let committed = self
            .next_offsets
            .drain()
            .try_for_each(|(partition, next)| {
                offsets.add_partition_offset(&self.topic, partition, Offset::Offset(next))
            })
            .and_then(|()| {
                if offsets.count() > 0 { self.consumer.commit(&offsets, CommitMode::Async) } else { Ok(()) }
            });
        if let Err(error) = committed {
            tracing::warn!(topic = self.topic, %error, "cannot commit offsets");
        }
    }
}
