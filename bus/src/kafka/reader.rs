//! Kafka's consumers.
//!
//! A commit names two offsets. Kafka's own is where the next reader must begin to decode again. The commit's
//! metadata holds the one up to which the work is done.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use super::complaints::REPEAT_AFTER;
use crate::{Place, Polled, Received, Sealed, Start};

/// The longest that a poll keeps its caller from noticing that the bus was closed.
const LONGEST_POLL: Duration = Duration::from_millis(500);
const COORDINATOR_WITHIN: Duration = Duration::from_secs(3);

/// Rebalance callbacks run inside a poll, so what they learn is handed out after it.
#[derive(Default)]
struct Changes(Mutex<VecDeque<Received>>);

impl ClientContext for Changes {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", "{facility} {message}");
    }

    /// A poll returns these too.
    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for Changes {
    fn post_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let change = match rebalance {
            Rebalance::Assign(list) if list.count() > 0 => Received::Granted,
            Rebalance::Revoke(list) if list.count() > 0 => {
                Received::Revoked(list.elements().iter().map(|it| it.partition()).collect())
            }
            _ => return,
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push_back(change);
    }
}

struct Partition {
    next: i64,
    /// An earlier reader has dealt with everything before this.
    done: i64,
}

pub struct Reader {
    consumer: BaseConsumer<Changes>,
    topic: String,
    start: Start,
    partitions: HashMap<i32, Partition>,
    caught_up: bool,
    warned_at: Option<Instant>,
}

impl Reader {
    pub fn new(mut client: ClientConfig, topic: String, start: Start) -> KafkaResult<Self> {
        let (group, offset) = match start {
            Start::Committed => ("readers", None),
            Start::Leadership => ("controller", None),
            Start::Offset(offset) => ("readers", Some(Offset::Offset(offset))),
            Start::Next => ("readers", Some(Offset::End)),
        };
        let skips_backlog = matches!(start, Start::Leadership | Start::Next);
        let consumer: BaseConsumer<Changes> = client
            .set("group.id", format!("{topic}.{group}"))
            // A collector that joins takes only its share, and leaves the controller where it is.
            .set("partition.assignment.strategy", "cooperative-sticky")
            .set("enable.auto.commit", "false")
            .set("enable.auto.offset.store", "false")
            .set("auto.offset.reset", if skips_backlog { "latest" } else { "earliest" })
            .set("enable.partition.eof", offset.is_some().to_string())
            .create_with_context(Changes::default())?;
        match offset {
            Some(offset) => {
                let mut partitions = TopicPartitionList::new();
                partitions.add_partition_offset(&topic, 0, offset)?;
                consumer.assign(&partitions)?;
            }
            None => consumer.subscribe(&[&topic])?,
        }
        Ok(Self { consumer, topic, start, partitions: HashMap::new(), caught_up: false, warned_at: None })
    }

    pub fn poll(&mut self, timeout: Duration) -> Polled {
        let change = self.consumer.context().0.lock().unwrap_or_else(PoisonError::into_inner).pop_front();
        if let Some(change) = change {
            if let Received::Revoked(lost) = &change {
                self.partitions.retain(|partition, _| !lost.contains(partition));
            }
            return Polled::Other(change);
        }
        let (key, bytes, partition, offset) = match self.consumer.poll(timeout.min(LONGEST_POLL)) {
            Some(Ok(message)) => {
                let owned = |bytes: Option<&[u8]>| bytes.unwrap_or_default().to_vec();
                (owned(message.key()), owned(message.payload()), message.partition(), message.offset())
            }
            Some(Err(KafkaError::PartitionEOF(_))) if !self.caught_up => {
                self.caught_up = true;
                return Polled::Other(Received::CaughtUp);
            }
            None | Some(Err(KafkaError::PartitionEOF(_))) => return Polled::Other(Received::Idle),
            // librdkafka reconnects by itself.
            Some(Err(error)) => {
                if self.warned_at.is_none_or(|at| at.elapsed() > REPEAT_AFTER) {
                    self.warned_at = Some(Instant::now());
                    tracing::warn!(topic = self.topic, %error, "cannot read from Kafka");
                }
                return Polled::Other(Received::Idle);
            }
        };
        let is_new = self.start == Start::Committed && !self.partitions.contains_key(&partition);
        // Without an answer some messages are dealt with twice, and none is missed.
        let done = is_new.then(|| self.done_in(partition)).and_then(Result::ok).unwrap_or(0);
        let state = self.partitions.entry(partition).or_insert(Partition { next: 0, done });
        state.next = offset + 1;
        Polled::Sealed(Sealed {
            key,
            bytes,
            place: Some(Place { partition, offset, is_done: offset < state.done }),
        })
    }

    fn done_in(&self, partition: i32) -> KafkaResult<i64> {
        let mut list = TopicPartitionList::new();
        list.add_partition(&self.topic, partition);
        let list = self.consumer.committed_offsets(list, COORDINATOR_WITHIN)?;
        Ok(list.elements().first().and_then(|it| it.metadata().parse().ok()).unwrap_or(0))
    }

    pub fn can_commit(&self) -> bool {
        self.done_in(0).is_ok() && !self.consumer.assignment_lost()
    }

    /// A commit that fails costs a replay, so nothing waits for it; closing the consumer does.
    pub fn commit(&mut self, needed: impl Iterator<Item = Place>) {
        let mut from: HashMap<i32, i64> =
            self.partitions.iter().map(|(&number, it)| (number, it.next)).collect();
        for place in needed {
            from.entry(place.partition).and_modify(|offset| *offset = place.offset.min(*offset));
        }
        let mut offsets = TopicPartitionList::new();
        let listed = self.partitions.iter().try_for_each(|(number, partition)| {
            let mut element = offsets.add_partition(&self.topic, *number);
            element.set_metadata(partition.next.max(partition.done).to_string());
            element.set_offset(Offset::Offset(from[number]))
        });
        if offsets.count() > 0
            && let Err(error) = listed.and_then(|()| self.consumer.commit(&offsets, CommitMode::Async))
        {
            tracing::warn!(topic = self.topic, %error, "cannot commit offsets");
        }
    }
}
