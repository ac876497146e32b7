//! The threads around the controller: three read the bus, and one steps the controller and carries out its effects.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use relume_bus::{Message, Received, Subscription, Topic};
use relume_control::controller::{Controller, Effect, Input, TICK};
use relume_control::hash::QuickMap;
use relume_control::health::Health;
use relume_protocol::event::{Entry, EventKind, json_line};
use relume_protocol::frame::Skipped;
use relume_protocol::health::{FullReport, NodeReport, Unchanged};
use relume_protocol::id::NodeName;

use crate::journal::{Change, Follower, Snapshot, SnapshotError, SnapshotOf, Step};
use crate::probes::Probes;
use crate::{Shared, lock};

/// While a backlog is read, entries are stored this many at a time.
const BATCH: usize = 1000;
const FORGET_EVERY_SECONDS: u64 = 10;

pub enum Work {
    Input(Input),
    Journal(Step),
    /// An agent's word, with its node and the partition of the commands topic that it reads.
    OfAgent(Health, NodeName, i32),
}

/// Turns what a subscription gives into work, or says why it cannot be used.
pub type Reader = fn(Received) -> Result<Option<Work>, (Topic, Skipped)>;

pub fn relay_journal(mut follower: Follower, work: &SyncSender<Work>) {
    while let Ok(steps) = follower.next().inspect_err(|error| tracing::error!("{error}")) {
        for step in steps {
            let is_last = matches!(step, Step::Closed);
            if work.send(Work::Journal(step)).is_err() || is_last {
                return;
            }
        }
    }
}

pub fn read_leadership(received: Received) -> Result<Option<Work>, (Topic, Skipped)> {
    Ok(matches!(received, Received::Granted | Received::Revoked(_))
        .then(|| Work::Input(Input::Leadership(received == Received::Granted))))
}

pub fn read_health(received: Received) -> Result<Option<Work>, (Topic, Skipped)> {
    match received {
        Received::Message(message) => {
            let health = Health::parse(&message.payload).map_err(|_| (Topic::Health, Skipped::Corrupt))?;
            let node = match &health {
                Health::Report(FullReport { report: NodeReport { node, .. }, .. })
                | Health::Unchanged(Unchanged { node, .. }) => node.clone(),
                Health::Summary(_) | Health::Collector(_) => {
                    return Ok(Some(Work::Input(Input::Health(health))));
                }
            };
            Ok(Some(Work::OfAgent(health, node, relume_bus::command_partition(&message.key))))
        }
        Received::Unauthenticated => Err((Topic::Health, Skipped::Unauthenticated)),
        _ => Ok(None),
    }
}

pub fn relay(shared: &Shared, mut subscription: Subscription, read: Reader, work: &SyncSender<Work>) {
    loop {
        let received = subscription.next(Duration::from_secs(3600));
        let is_last = received == Received::Closed;
        let next = read(received).inspect_err(|&(topic, reason)| shared.metrics.skipped(topic, reason));
        if next.ok().flatten().is_some_and(|next| work.send(next).is_err()) || is_last {
            return;
        }
    }
}

pub fn run(shared: &Shared, probes: Probes, inbox: &Receiver<Work>) {
    let mut control = Control {
        shared,
        probes,
        command_partitions: QuickMap::default(),
        is_caught_up: false,
        is_storing: true,
    };
    let mut tick_at = Instant::now();
    loop {
        if Instant::now() >= tick_at {
            tick_at = Instant::now() + TICK;
            control.store();
            control.tidy_journal();
            control.step(Input::Tick);
            control.report();
        }
        match inbox.recv_timeout(tick_at.saturating_duration_since(Instant::now())) {
            Ok(Work::Journal(Step::Closed)) | Err(RecvTimeoutError::Disconnected) => break,
            Ok(Work::Journal(step)) => {
                if let Err(error) = control.follow_journal(step) {
                    return tracing::error!("{error}");
                }
            }
            Ok(Work::OfAgent(health, node, partition)) => {
                control.command_partitions.insert(node, partition);
                control.step(Input::Health(health));
            }
            Ok(Work::Input(input)) => control.step(input),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
    control.store();
}

struct Control<'a> {
    shared: &'a Shared,
    probes: Probes,
    command_partitions: QuickMap<NodeName, i32>,
    is_caught_up: bool,
    is_storing: bool,
}

impl Control<'_> {
    /// Tells the API and the other collectors how this one is.
    fn report(&self) {
        let stall = self.shared.outbox.is_stalled().then(|| "Kafka does not confirm its entries".to_owned());
        let impediment = lock(&self.shared.troubles).kafka_outage.clone().or(stall);
        let mut controller = lock(&self.shared.controller);
        controller.impediment = impediment;
        let report = controller.report();
        drop(controller);
        self.shared.is_ready.store(report.impediment.is_none(), Ordering::Relaxed);
        self.shared.bus.post_perishable(Topic::Health, None, &report.collector, &json_line(&report));
    }

    fn follow_journal(&mut self, step: Step) -> Result<(), SnapshotError> {
        match step {
            Step::Entry(message) => self.take_entry(message),
            Step::Begin { base, is_restored } => self.begin_journal(base, is_restored)?,
            Step::Trim(cut, base) => {
                if let Some(last) = cut.last {
                    Snapshot::decode(&base)?;
                    lock(&self.shared.journal).push(Change::Trim(last, base));
                }
            }
            Step::Replaced => {
                tracing::error!("{}", crate::TOPIC_REPLACED);
                lock(&self.shared.journal).push(Change::TopicReplaced);
            }
            Step::Lost(count) => {
                let warning = format!(
                    "The events topic has lost its first {count} entries, so older jobs are unknown. `relume restore` takes a backup."
                );
                tracing::error!("{warning}");
                lock(&self.shared.troubles).lost_entries = Some(warning);
            }
            Step::Unauthenticated => self.shared.metrics.skipped(Topic::Events, Skipped::Unauthenticated),
            Step::CaughtUp => {
                self.store();
                self.is_caught_up = true;
                self.step(Input::CaughtUp);
                self.report();
            }
            Step::Closed => {}
        }
        Ok(())
    }

    fn begin_journal(&mut self, base: Option<String>, is_restored: bool) -> Result<(), SnapshotError> {
        let Snapshot { cluster, predictors, tally, .. } =
            Snapshot::before_first_entry(base.as_deref(), &self.shared.taught)?;
        let mut journal = lock(&self.shared.journal);
        match if is_restored { journal.set_aside() } else { Ok(None) } {
            Ok(Some(path)) => tracing::info!(
                "the journal has been restored; this collector's earlier copy is kept as {path:?}"
            ),
            Ok(None) => {}
            Err(error) => {
                tracing::error!("the journal has been restored, and its earlier copy cannot be kept: {error}")
            }
        }
        journal.push(Change::Begin(base));
        drop(journal);
        lock(&self.shared.controller).start_from(cluster, predictors);
        *lock(&self.shared.metrics.tally) = tally;
        lock(&self.shared.troubles).lost_entries = None;
        self.is_caught_up = false;
        self.report();
        Ok(())
    }

    /// Renews the latest snapshot when it is due, and deletes rows that have been trimmed.
    fn tidy_journal(&self) {
        let Shared { journal, controller, metrics, taught, .. } = self.shared;
        if lock(journal).wants_snapshot() {
            let Controller { cluster, predictors, .. } = &*lock(controller);
            let snapshot = SnapshotOf {
                job_log: taught.fingerprint(),
                cluster,
                predictors,
                tally: &lock(&metrics.tally),
            }
            .encode();
            lock(journal).push(Change::Latest(snapshot));
        }
        // A disk that takes no writes is reported for the entries.
        let _ = lock(journal).delete_trimmed();
    }

    fn take_entry(&mut self, message: Message) {
        let parsed = String::from_utf8(message.payload)
            .ok()
            .and_then(|json| Some((serde_json::from_str(&json).ok()?, json)));
        let accepted = parsed.ok_or(Skipped::Corrupt).and_then(|(entry, json): (Entry, String)| {
            lock(&self.shared.controller).restore(&entry).map(|()| (entry, json))
        });
        let (entry, json) = match accepted {
            Ok(accepted) => accepted,
            Err(reason) => return self.shared.metrics.skipped(Topic::Events, reason),
        };
        lock(&self.shared.metrics.tally).count(&entry.event);
        let mut journal = lock(&self.shared.journal);
        journal.push(Change::Entry(message.place.map(|place| place.offset), json.trim_end().to_owned()));
        let unsynced = journal.unsynced();
        drop(journal);
        // What this collector has just found is news, also while it is still reading the journal.
        if self.is_caught_up || self.shared.outbox.wrote(&entry) {
            match &entry.event.what {
                EventKind::JobSubmitted(_) => tracing::info!(job = ?entry.event.about, "submitted"),
                EventKind::JobAdopted(_) => tracing::info!(job = ?entry.event.about, "adopted"),
                // A sweep's tasks would fill the log.
                _ if entry.event.about.as_ref().is_some_and(|about| about.job_id.whole().is_some()) => {
                    tracing::debug!("{}", json.trim_end())
                }
                EventKind::DemandsNoted(_) => {}
                _ => tracing::info!("{}", json.trim_end()),
            }
            self.store();
            self.step(Input::Recorded(entry));
        } else if unsynced.is_multiple_of(BATCH) {
            self.store();
        }
    }

    fn store(&mut self) {
        let result = lock(&self.shared.journal).sync();
        if std::mem::replace(&mut self.is_storing, result.is_ok()) != result.is_ok() {
            if let Err(error) = &result {
                tracing::error!(%error, "cannot write the journal; actions are withheld until it can be");
            }
            self.step(Input::Storing(self.is_storing));
            self.report();
        }
    }

    /// A job's track goes when the cluster's state forgets the job.
    fn track(&self, input: &Input) {
        let Some(tracks) = &self.shared.tracks else { return };
        match input {
            Input::Health(Health::Summary(summary)) => lock(tracks).push(summary),
            Input::Tick
                if self.is_caught_up
                    && self.shared.started.elapsed().as_secs().is_multiple_of(FORGET_EVERY_SECONDS) =>
            {
                let controller = lock(&self.shared.controller);
                lock(tracks).jobs.retain(|job, _| controller.cluster.jobs.contains_key(job));
            }
            _ => {}
        }
    }

    fn step(&mut self, input: Input) {
        self.track(&input);
        let effects = lock(&self.shared.controller).step(self.shared.now(), input);
        for effect in effects {
            match effect {
                Effect::Record(entry) => self.shared.outbox.push(&entry),
                // An order that is lost fails at its deadline, and an agent's command is repeated.
                Effect::Send { node, message } => {
                    // An agent that sends no reports reads the first partition.
                    let partition = self.command_partitions.get(&node).copied().unwrap_or(0);
                    self.shared.bus.post_perishable(
                        Topic::Commands,
                        Some(partition),
                        node.as_str(),
                        &json_line(&message),
                    )
                }
                Effect::Probe(beater) => self.probes.ask(beater),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use relume_protocol::command::Expiry;

    use super::*;

    #[test]
    fn a_collector_that_has_just_started_learns_where_to_send_orders_from_an_abridged_report() {
        let made = Expiry { agent_run: 1, monotonic: Duration::from_secs(2) };
        let payload = json_line(&Unchanged { node: "n1".parse().unwrap(), made, since: Duration::ZERO });
        let work = read_health(Received::Message(Message {
            key: relume_bus::report_key("n1", 5),
            payload,
            place: None,
        }));
        assert!(matches!(work, Ok(Some(Work::OfAgent(Health::Unchanged(_), _, 5)))));
    }
}
