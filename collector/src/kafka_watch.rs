//! Asks Kafka how its topics are. A site that has nothing to record would not notice that it no longer can.

use std::sync::Arc;
use std::time::Duration;

use relume_bus::{BusError, Gravity, Remark, Topic};

use crate::journal::Change;
use crate::{Shared, lock};

const LOOK_EVERY: Duration = Duration::from_secs(3);

pub fn start(shared: Arc<Shared>) -> std::io::Result<()> {
    let watch = move || {
        while !shared.bus.is_closed() {
            // The first request may have gone to the one broker that is silent.
            let examined = shared.bus.examine().or_else(|_| shared.bus.examine());
            let is_journal_gone = matches!(examined, Err(BusError::NoTopic { topic: Topic::Events, .. }));
            let (outage, warnings) =
                examined.map_or_else(|error| (Some(error.to_string()), Vec::new()), sort);
            // The topic's reader would notice only once the new topic has an entry.
            if is_journal_gone && lock(&shared.controller).is_caught_up() {
                lock(&shared.journal).push(Change::TopicReplaced);
            }
            let mut troubles = lock(&shared.troubles);
            if let Some(outage) = outage.as_ref().filter(|_| troubles.kafka_outage.is_none()) {
                tracing::warn!("{outage}");
            }
            troubles.kafka_outage = outage;
            troubles.kafka_warnings = warnings;
            drop(troubles);
            std::thread::sleep(LOOK_EVERY);
        }
    };
    crate::spawn("kafka-watch", watch).map(drop)
}

/// Risks are left to `relume doctor`.
fn sort(remarks: Vec<Remark>) -> (Option<String>, Vec<String>) {
    let stops_controller =
        |it: &Remark| it.gravity == Gravity::Outage && matches!(it.topic, Topic::Events | Topic::Health);
    let (outages, others): (Vec<_>, Vec<_>) =
        remarks.into_iter().filter(|it| it.gravity > Gravity::Risk).partition(stops_controller);
    (
        outages.into_iter().next().map(|it| it.text),
        others.iter().map(|it| format!("The topic {}.", it.text)).collect(),
    )
}
