//! The transport through Apache Kafka: topics, and the producer.

mod complaints;
mod reader;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use relume_protocol::config;

use crate::{BusError, Fate, Start, Topic};
use complaints::Complaints;
pub use reader::Reader;

/// How long a caller waits for an answer from the brokers.
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_POLL: Duration = Duration::from_secs(2);
/// Bounds how many collectors can share the nodes.
const TELEMETRY_PARTITIONS: i32 = 12;

/// What a site may change.
const USUAL: [(&str, &str); 4] = [
    ("client.id", "relume"),
    ("reconnect.backoff.max.ms", "2000"),
    // A connection that a partition has cut would otherwise look open for a quarter of an hour.
    ("socket.keepalive.enable", "true"),
    ("socket.connection.setup.timeout.ms", "5000"),
];

const USUAL_FOR_CONSUMERS: [(&str, &str); 4] = [
    // Until a killed collector's session ends, no other gets its frames or becomes the controller.
    ("session.timeout.ms", "8000"),
    ("heartbeat.interval.ms", "1000"),
    ("queued.max.messages.kbytes", "16384"),
    ("fetch.queue.backoff.ms", "50"),
];

const USUAL_FOR_PRODUCERS: [(&str, &str); 2] = [
    ("compression.type", "lz4"),
    // librdkafka would hold 1 GiB through an outage, on every host.
    ("queue.buffering.max.kbytes", "32768"),
];

fn topic_name(settings: &config::Kafka, topic: Topic) -> String {
    format!("{}.{}", settings.topic_prefix, topic.as_str())
}

/// What the caller sets afterwards is what relume's guarantees rest on, and holds whatever the site says.
fn client(settings: &config::Kafka, usual: &[(&str, &str)]) -> Result<ClientConfig, BusError> {
    let mut client = ClientConfig::new();
    client.extend(usual.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
    client.extend(settings.properties.clone());
    for (name, path) in &settings.secret_files {
        let secret = std::fs::read_to_string(path)
            .map_err(|cause| BusError::Property(format!("cannot read {path:?} for {name}: {cause}")))?;
        client.set(name, secret.trim_end_matches(['\r', '\n']));
    }
    // A broker would make a missing journal with its defaults, which let it expire.
    client.set("bootstrap.servers", &settings.brokers).set("allow.auto.create.topics", "false");
    Ok(client)
}

fn fault(settings: &config::Kafka, cause: impl Display) -> BusError {
    BusError::Kafka { brokers: settings.brokers.clone(), cause: cause.to_string() }
}

/// librdkafka's own message would quote the value, which may be a secret.
fn refusal(error: KafkaError) -> BusError {
    BusError::Property(match error {
        KafkaError::ClientConfig(_, cause, name, value) if value.len() > 3 => {
            format!("{name}: {}", cause.replace(&value, "..."))
        }
        KafkaError::ClientConfig(_, cause, name, _) => format!("{name}: {cause}"),
        other => other.to_string(),
    })
}

/// Creates those of `topics` that do not exist, with the brokers' default replication.
pub fn create_topics(settings: &config::Kafka, topics: &[Topic]) -> Result<(), BusError> {
    let admin: AdminClient<Complaints> =
        client(settings, &USUAL)?.create_with_context(Complaints::default()).map_err(refusal)?;
    let names: Vec<_> = topics.iter().map(|&topic| (topic, topic_name(settings, topic))).collect();
    let topics = names.iter().map(|(topic, name)| {
        let new = |partitions| NewTopic::new(name, partitions, TopicReplication::Fixed(-1));
        match topic {
            Topic::Telemetry => new(TELEMETRY_PARTITIONS).set("retention.ms", "86400000"),
            Topic::Events => new(1).set("retention.ms", "-1").set("retention.bytes", "-1"),
            Topic::Commands => new(1).set("retention.ms", "3600000"),
            Topic::Health => new(1).set("retention.ms", "600000").set("segment.ms", "600000"),
        }
        .set("cleanup.policy", "delete")
    });
    let topics: Vec<_> = topics.collect();
    let options = AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE));
    // An admin client that is never polled hears of no wrong password, so a producer is asked for the cause.
    let explain = |error| {
        Kafka::new(settings).and_then(|kafka| kafka.check()).err().unwrap_or_else(|| fault(settings, error))
    };
    for result in futures::executor::block_on(admin.create_topics(&topics, &options)).map_err(explain)? {
        match result {
            Ok(_) | Err((_, RDKafkaErrorCode::TopicAlreadyExists)) => {}
            Err((topic, code)) => return Err(fault(settings, format!("cannot create {topic}: {code}"))),
        }
    }
    // Kafka answers once its controller knows the topics, and a broker learns of them some time later.
    let deadline = Instant::now() + PATIENCE;
    let is_served = |name: &String| {
        let metadata = admin.inner().fetch_metadata(Some(name), PATIENCE);
        metadata.is_ok_and(|metadata| metadata.topics().iter().any(|found| !found.partitions().is_empty()))
    };
    while let Some((_, name)) = names.iter().find(|(_, name)| !is_served(name)) {
        if Instant::now() > deadline {
            return Err(fault(
                settings,
                format!("it has created {name}, and does not serve it yet; try again"),
            ));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

impl ProducerContext for Complaints {
    type DeliveryOpaque = Box<SyncSender<Fate>>;

    fn delivery(&self, result: &DeliveryResult<'_>, waiting: Self::DeliveryOpaque) {
        // The sender may not be waiting.
        let _ =
            waiting.send(result.as_ref().map_or_else(|(error, _)| fate_after(error), |_| Fate::Delivered));
    }
}

fn fate_after(error: &KafkaError) -> Fate {
    match error.rdkafka_error_code() {
        Some(RDKafkaErrorCode::MessageSizeTooLarge) => Fate::TooLarge,
        _ => Fate::Failed(error.to_string()),
    }
}

pub struct Kafka {
    settings: config::Kafka,
    producer: Arc<BaseProducer<Complaints>>,
}

impl Kafka {
    pub fn new(settings: &config::Kafka) -> Result<Self, BusError> {
        let producer = client(settings, &[&USUAL[..], &USUAL_FOR_PRODUCERS].concat())?
            .set("enable.idempotence", "true")
            // A message that timed out would let later ones overtake it. Senders bound what they have in flight.
            .set("message.timeout.ms", "0")
            // The partitioner that Java clients share.
            .set("partitioner", "murmur2_random")
            .create_with_context(Complaints::aloud())
            .map_err(refusal)?;
        // The library's own thread would wake ten times a second, on every node. A poll hands out receipts as they come.
        let producer: Arc<BaseProducer<_>> = Arc::new(producer);
        let polled = Arc::downgrade(&producer);
        let poll =
            move || std::iter::from_fn(|| polled.upgrade()).for_each(|producer| producer.poll(LONGEST_POLL));
        std::thread::Builder::new()
            .name("receipts".into())
            .spawn(poll)
            .map_err(|error| fault(settings, error))?;
        Ok(Self { settings: settings.clone(), producer })
    }

    pub fn check(&self) -> Result<(), BusError> {
        for topic in Topic::ALL {
            let name = topic_name(&self.settings, topic);
            let metadata = self.producer.client().fetch_metadata(Some(&name), PATIENCE / 2);
            let cause =
                |error: KafkaError| self.producer.context().latest().unwrap_or_else(|| error.to_string());
            let metadata = metadata.map_err(|error| fault(&self.settings, cause(error)))?;
            if metadata.topics().iter().all(|found| found.partitions().is_empty()) {
                return Err(BusError::NoTopic { brokers: self.settings.brokers.clone(), topic, name });
            }
        }
        Ok(())
    }

    pub fn journal_end(&self) -> Result<i64, BusError> {
        let marks =
            self.producer.client().fetch_watermarks(&topic_name(&self.settings, Topic::Events), 0, PATIENCE);
        marks.map(|(_, end)| end).map_err(|error| fault(&self.settings, error))
    }

    pub fn post(&self, topic: Topic, key: &str, bytes: &[u8], fate: SyncSender<Fate>) {
        let name = topic_name(&self.settings, topic);
        let record = BaseRecord::with_opaque_to(&name, Box::new(fate)).key(key).payload(bytes);
        if let Err((error, record)) = self.producer.send(record) {
            let _ = record.delivery_opaque.send(fate_after(&error));
        }
    }

    /// After a fatal error an idempotent producer takes no more messages.
    pub fn has_failed(&self) -> bool {
        self.producer.client().fatal_error().is_some()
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
        Reader::new(
            client(&self.settings, &[&USUAL[..], &USUAL_FOR_CONSUMERS].concat())?,
            topic_name(&self.settings, topic),
            start,
        )
        .map_err(refusal)
    }
}
