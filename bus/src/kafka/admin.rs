//! Making the topics, and reading their settings.

use std::time::{Duration, Instant};

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{Offset, TopicPartitionList};
use relume_protocol::config;

use super::complaints::Complaints;
use super::layout::TopicSettings;
use super::{Kafka, PATIENCE, USUAL, client, fault, refusal, topic_name};
use crate::{BusError, Topic};

/// Bounds how many collectors can share the nodes.
const TELEMETRY_PARTITIONS: i32 = 12;
/// An agent downloads the commands of one.
const COMMAND_PARTITIONS: i32 = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Replication {
    /// The default is three, or one for each broker if there are fewer.
    pub copies: Option<u16>,
    /// The default is two of three or more copies, and else one.
    pub min_in_sync: Option<u16>,
}

/// A topic as relume would make it.
pub struct TopicPlan {
    pub name: String,
    pub partitions: i32,
    pub copies: u16,
    pub settings: Vec<(&'static str, String)>,
}

pub fn plan_topics(
    settings: &config::Kafka,
    topics: &[Topic],
    replication: Replication,
    brokers: usize,
) -> Vec<TopicPlan> {
    let copies = replication.copies.unwrap_or(brokers.clamp(1, 3) as u16);
    let min_in_sync = replication.min_in_sync.unwrap_or(if copies >= 3 { 2 } else { 1 }).to_string();
    let plan = |&topic: &Topic| {
        let (partitions, own): (_, &[_]) = match topic {
            Topic::Telemetry => (TELEMETRY_PARTITIONS, &[("retention.ms", "86400000")]),
            Topic::Events => (
                1,
                &[
                    ("retention.ms", "-1"),
                    ("retention.bytes", "-1"),
                    ("unclean.leader.election.enable", "false"),
                ],
            ),
            Topic::Commands => {
                (COMMAND_PARTITIONS, &[("retention.ms", "3600000"), ("segment.ms", "3600000")])
            }
            Topic::Health => (1, &[("retention.ms", "600000"), ("segment.ms", "600000")]),
        };
        let common = [
            ("cleanup.policy", "delete"),
            ("min.insync.replicas", min_in_sync.as_str()),
            ("message.timestamp.type", "LogAppendTime"),
            ("max.message.bytes", "1048588"),
        ];
        let values = own.iter().chain(&common).map(|&(name, value)| (name, value.to_owned()));
        TopicPlan { name: topic_name(settings, topic), partitions, copies, settings: values.collect() }
    };
    topics.iter().map(plan).collect()
}

fn admin(settings: &config::Kafka) -> Result<(AdminClient<Complaints>, AdminOptions), BusError> {
    let admin = client(settings, &USUAL)?.create_with_context(Complaints::default()).map_err(refusal)?;
    Ok((admin, AdminOptions::new().request_timeout(Some(PATIENCE)).operation_timeout(Some(PATIENCE))))
}

/// Creates those of `topics` that do not exist, and returns their plans. If all do, it takes no right to create any.
pub fn create_topics(
    settings: &config::Kafka,
    topics: &[Topic],
    replication: Replication,
) -> Result<Vec<TopicPlan>, BusError> {
    let kafka = Kafka::new(settings)?;
    let (mut missing, mut brokers) = (Vec::new(), 0);
    for &topic in topics {
        let partitions;
        (brokers, partitions) = kafka.partitions(&topic_name(settings, topic))?;
        missing.extend(partitions.is_empty().then_some(topic));
    }
    let plans = plan_topics(settings, &missing, replication, brokers);
    let Some(copies) = plans.first().map(|plan| plan.copies) else { return Ok(plans) };
    if usize::from(copies) > brokers {
        return Err(fault(settings, format!("{copies} replicas take as many brokers, and {brokers} answer")));
    } else if replication.min_in_sync > Some(copies) {
        return Err(fault(
            settings,
            format!("min.insync.replicas cannot be more than the {copies} replicas"),
        ));
    }
    let new: Vec<_> = plans.iter().map(new_topic).collect();
    let (admin, options) = admin(settings)?;
    for result in block_on(admin.create_topics(&new, &options)).map_err(|error| fault(settings, error))? {
        match result {
            Ok(_) | Err((_, RDKafkaErrorCode::TopicAlreadyExists)) => {}
            Err((topic, code)) => {
                let remedy = "`relume init --print` gives the commands for those who may";
                return Err(fault(settings, format!("cannot create {topic}: {code}; {remedy}")));
            }
        }
    }
    // Kafka answers once its controller knows the topics, and a broker learns of them some time later.
    let deadline = Instant::now() + PATIENCE;
    let is_served =
        |plan: &TopicPlan| kafka.partitions(&plan.name).is_ok_and(|(_, partitions)| !partitions.is_empty());
    while let Some(TopicPlan { name, .. }) = plans.iter().find(|plan| !is_served(plan)) {
        if Instant::now() > deadline {
            return Err(fault(
                settings,
                format!("it has created {name}, and does not serve it yet; try again"),
            ));
        }
        std::thread::sleep(Duration::from_millis(100));
    }

    Ok(plans)
}

fn new_topic(plan: &TopicPlan) -> NewTopic<'_> {
    let topic = NewTopic::new(&plan.name, plan.partitions, TopicReplication::Fixed(plan.copies.into()));
    plan.settings.iter().fold(topic, |topic, (name, value)| topic.set(name, value))
}

/// In the order of [`Topic::ALL`]. A topic whose settings this user may not read has none.
pub(super) fn read_settings(settings: &config::Kafka) -> Result<Vec<TopicSettings>, BusError> {
    let (admin, options) = admin(settings)?;
    let names = Topic::ALL.map(|topic| topic_name(settings, topic));
    let topics = names.each_ref().map(|name| ResourceSpecifier::Topic(name));
    let described =
        block_on(admin.describe_configs(&topics, &options)).map_err(|error| fault(settings, error))?;
    let entries = described.into_iter().map(|topic| topic.map(|it| it.entries).unwrap_or_default());
    Ok(entries
        .map(|entries| entries.into_iter().filter_map(|it| Some((it.name, it.value?))).collect())
        .collect())
}

pub(super) fn trim_journal(settings: &config::Kafka, before: i64) -> Result<(), BusError> {
    let (admin, options) = admin(settings)?;
    let mut offsets = TopicPartitionList::new();
    let listed =
        offsets.add_partition_offset(&topic_name(settings, Topic::Events), 0, Offset::Offset(before));
    let deleted = listed.and_then(|()| block_on(admin.delete_records(&offsets, &options)));
    deleted
        .and_then(|list| list.elements().iter().try_for_each(|it| it.error()))
        .map_err(|error| fault(settings, error))
}
