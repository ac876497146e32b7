//! A thread that reads frames, and takes each sample through diagnosis and into history. A collector may have several, which
//! share the partitions as collectors do.
//!
//! Invariants:
//! - Offsets are committed only after history is written, and no further than each node's last full frame. Whoever
//!   reads on from there decodes every frame, and writes none that is in history already.
//! - What has not been written of a partition is dropped with the partition.
//! - Frames from a spool go to history alone.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_analytics::diagnoser::{Assessment, Diagnoser};
use relume_analytics::model::Model;
use relume_analytics::processes::Rated;
use relume_analytics::usage::energy::{self, Shares};
use relume_analytics::usage::{Amount, Reserved, Totals};
use relume_bus::{Message, Place, Received, Subscription, Topic};
use relume_control::health::{Load, Summary};
use relume_control::pace::Pace;
use relume_control::thinning::{self, Thinning};
use relume_protocol::command::Expiry;
use relume_protocol::event::json_line;
use relume_protocol::frame::{Decoder, Part, Passage, Seen, Skipped};
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::sample::Sample;

use crate::{History, ModelFile, Shared, lock};

const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// A node's findings close, and its state is dropped, after this long and ten intervals without a sample.
const FORGET_AFTER: Duration = Duration::from_secs(120);
/// A backlog is summarised no more often than this.
const BACKLOG_SUMMARY_EVERY: Duration = Duration::from_secs(1);

/// One node's frames, live or late.
struct Stream {
    decoder: Decoder,
    /// Of the last full frame.
    anchor: Option<Place>,
    heard: Instant,
}

struct Node {
    partition: Option<i32>,
    live: Stream,
    late: Option<Stream>,
    seen: Seen,
    diagnoser: Diagnoser,
    pace: Pace,
    thinning: Thinning,
    latest: Option<Arc<Sample>>,
    summarised_at: Option<Instant>,
    /// Of its last sample since the last sweep.
    lag_seconds: f64,
}

/// What all such threads diagnose with.
pub struct Models {
    pub current: Arc<Model>,
    pub file: Option<ModelFile>,
}

pub struct Ingest {
    shared: Arc<Shared>,
    /// Its place among the collector's threads.
    number: usize,
    model: Arc<Model>,
    models: Arc<Mutex<Models>>,
    history: Option<History>,
    nodes: HashMap<NodeName, Node>,
    flush_at: Option<Instant>,
}

impl Stream {
    fn new() -> Self {
        Self { decoder: Decoder::default(), anchor: None, heard: Instant::now() }
    }

    fn push(&mut self, part: Part, place: Option<Place>) -> Result<Option<Arc<Sample>>, Skipped> {
        let stands_alone = part.stands_alone();
        let sample = self.decoder.push(part)?;
        self.anchor = if stands_alone { place } else { self.anchor };
        self.heard = Instant::now();
        Ok(sample)
    }
}

impl Ingest {
    pub fn new(
        shared: Arc<Shared>,
        number: usize,
        models: Arc<Mutex<Models>>,
        history: Option<History>,
    ) -> Self {
        let model = lock(&models).current.clone();
        Self { shared, number, model, models, history, nodes: HashMap::new(), flush_at: None }
    }

    pub fn run(mut self, mut telemetry: Subscription) {
        let mut sweep_at = Instant::now() + SWEEP_EVERY;
        loop {
            let wake_at = self.flush_at.map_or(sweep_at, |flush_at| flush_at.min(sweep_at));
            match telemetry.next(wake_at.saturating_duration_since(Instant::now())) {
                Received::Message(message) => {
                    if let Err(reason) = self.take(&message)
                        && message.place.is_none_or(|place| !place.is_done)
                    {
                        self.shared.metrics.skipped(Topic::Telemetry, reason);
                    }
                }
                Received::Unauthenticated => {
                    self.shared.metrics.skipped(Topic::Telemetry, Skipped::Unauthenticated)
                }
                Received::Revoked(partitions) => self.give_up(&partitions),
                Received::Closed => return self.flush(&mut telemetry),
                Received::CaughtUp | Received::Granted | Received::Idle => {}
            }
            if self.flush_at.is_some_and(|at| Instant::now() >= at) {
                self.flush(&mut telemetry);
            }
            if Instant::now() >= sweep_at {
                sweep_at = Instant::now() + SWEEP_EVERY;
                self.forget_silent_nodes();
                self.renew_model();
                self.expire_history();
                let lags = self.nodes.values_mut().map(|node| std::mem::take(&mut node.lag_seconds));
                self.shared.metrics.lagged(self.number, lags.fold(0.0, f64::max));
            }
        }
    }

    fn take(&mut self, message: &Message) -> Result<(), Skipped> {
        let (part, nodes) = (Part::parse(&message.payload)?, self.nodes.len());
        let node = self.nodes.entry(part.node.clone()).or_insert_with(|| Node {
            partition: message.place.map(|place| place.partition),
            live: Stream::new(),
            late: None,
            seen: Seen::default(),
            diagnoser: Diagnoser::new(self.model.clone()),
            pace: Pace::default(),
            thinning: Thinning::default(),
            latest: None,
            summarised_at: None,
            lag_seconds: 0.0,
        });
        let passage = part.passage();
        // A spool's segments come in any order, and one may come twice.
        node.late.take_if(|_| passage != Passage::Live && part.stands_alone());
        let stream =
            if passage == Passage::Live { &mut node.live } else { node.late.get_or_insert_with(Stream::new) };
        let Some(sample) = stream.push(part, message.place)? else { return Ok(()) };
        let is_done = passage == Passage::Context || message.place.is_some_and(|place| place.is_done);
        let is_news = node.seen.insert(sample.agent_run, sample.sequence) && !is_done;
        match passage {
            Passage::Live => node.diagnose(
                &self.shared,
                self.number,
                &sample,
                is_news,
                thinning::skips(nodes, sample.interval),
            ),
            Passage::Late if is_news => self.shared.metrics.sampled_late(),
            Passage::Late | Passage::Context => {}
        }

        if let Some(History { writer, segment_samples, .. }) = self.history.as_mut()
            && is_news
        {
            if passage == Passage::Live {
                writer.push(&sample)
            } else {
                writer.push_late(&sample)
            }
            let due = Instant::now() + sample.interval * if writer.is_full() { 0 } else { *segment_samples };
            self.flush_at = Some(self.flush_at.map_or(due, |flush_at| flush_at.min(due)));
        }
        Ok(())
    }

    /// What could not be committed would be read again, and so written twice. Kafka keeps it meanwhile.
    fn flush(&mut self, telemetry: &mut Subscription) {
        let Some(History { writer, .. }) =
            self.history.as_mut().filter(|history| !history.writer.is_flushed())
        else {
            self.flush_at = None;
            return;
        };
        if !telemetry.can_commit() {
            self.flush_at = Some(Instant::now() + SWEEP_EVERY);
            return;
        }
        self.flush_at = None;
        let flushed = writer.flush(Timestamp::now());
        self.shared.metrics.history_dropped(std::mem::take(&mut writer.dropped_samples));
        if let Err(error) = flushed {
            self.shared.metrics.history_failed();
            tracing::warn!("{error}; its samples wait in memory and in Kafka");
            self.flush_at = Some(Instant::now() + SWEEP_EVERY);
            return;
        }
        self.write_usage();
        let streams = self.nodes.values().flat_map(|node| std::iter::once(&node.live).chain(&node.late));
        telemetry.commit(streams.filter_map(|stream| stream.anchor));
    }

    /// What the disk does not take stays in the meters, and is written the next time.
    fn write_usage(&self) {
        let (Some(ledger), nodes) = (&self.shared.observed.ledger, &self.shared.observed.nodes[self.number])
        else {
            return;
        };
        let mut nodes = lock(nodes);
        let rows = Vec::from_iter(nodes.iter().flat_map(|(name, node)| node.meter.rows(name)));
        if !rows.is_empty()
            && let Err(error) = ledger.append(&rows, Timestamp::now())
        {
            self.shared.metrics.history_failed();
            return tracing::warn!("{error}");
        }
        nodes.retain(|name, _| self.nodes.contains_key(name));
        nodes.values_mut().for_each(|node| node.meter.clear());
    }

    /// The controller closes the findings that the next diagnoser does not uphold.
    fn give_up(&mut self, partitions: &[i32]) {
        let lost =
            self.nodes.extract_if(|_, node| node.partition.is_some_and(|own| partitions.contains(&own)));
        let lost: HashSet<NodeName> = lost.map(|(name, _)| name).collect();
        lock(&self.shared.observed.nodes[self.number]).retain(|name, _| !lost.contains(name));
        if let Some(history) = &mut self.history {
            history.writer.discard(&lost);
        }
    }

    fn expire_history(&mut self) {
        let Some(History { writer, max_age, .. }) = &mut self.history else { return };
        if let Some(age) = *max_age {
            writer.expire(Timestamp::now() - age);
        }
        self.shared.metrics.history_bytes.set(writer.bytes() as f64);
    }

    fn renew_model(&mut self) {
        let mut models = lock(&self.models);
        if let Some(loaded) = models.file.as_mut().and_then(ModelFile::poll) {
            self.shared.metrics.model_read(loaded.is_ok());
            match loaded {
                Ok(model) => {
                    models.current = Arc::new(model);
                    tracing::info!("the new model is in use");
                }
                Err(error) => tracing::error!("{error}; the model before it stays in use"),
            }
        }
        if !Arc::ptr_eq(&self.model, &models.current) {
            self.model = models.current.clone();
            self.nodes.values_mut().for_each(|node| node.diagnoser.model = self.model.clone());
        }
    }

    fn forget_silent_nodes(&mut self) {
        for node in self.nodes.values_mut() {
            node.late.take_if(|late| late.heard.elapsed() > FORGET_AFTER);
        }
        let is_silent = |node: &Node| {
            let patience = FORGET_AFTER + node.latest.as_ref().map_or(Duration::ZERO, |s| 10 * s.interval);
            node.late.is_none() && node.live.heard.elapsed() > patience
        };
        for (_, node) in self.nodes.extract_if(|_, node| is_silent(node)) {
            node.diagnoser
                .close(Timestamp::now())
                .into_iter()
                .for_each(|event| drop(self.shared.outbox.record(event)));
        }
    }
}

fn add_watts(shares: &Shares, seconds: f64, load: &mut Load, jobs: &mut [Assessment]) {
    let watts = |totals: &Totals| (10.0 * totals.joules().unwrap_or(0.0) / seconds).round() / 10.0;
    load.power_watts = Some(watts(&shares.node));
    load.is_power_estimate = shares.node[Amount::EstimatedJoules] > 0.0;
    load.watts_per_core = shares.watts_per_core;
    jobs.iter_mut().zip(&shares.jobs).for_each(|(job, share)| job.watts = Some(watts(share)));
}

/// `None` for a job that was not submitted.
fn reserved(shared: &Shared, job: &JobId) -> Option<Reserved> {
    let given =
        lock(&shared.controller).cluster.jobs.get(job).filter(|job| job.submitted.is_some())?.resources();
    Some(Reserved {
        cpus: Some(given.cpus.into()),
        memory_bytes: Some(given.memory_bytes).filter(|&bytes| bytes > 0),
        gpus: given.gpus,
    })
}

impl Node {
    fn diagnose(&mut self, shared: &Shared, thread: usize, sample: &Arc<Sample>, is_news: bool, skips: u32) {
        let before =
            self.latest.replace(sample.clone()).filter(|before| before.agent_run == sample.agent_run);
        if is_news {
            shared.metrics.sampled(before.as_ref().map_or(0, |before| sample.sequence - before.sequence - 1));
        }
        let now = shared.now();
        let is_live = self.pace.is_live(sample.agent_run, sample.monotonic, sample.interval, now.monotonic);
        // While a backlog is read, only the wall clocks say how old it is.
        self.lag_seconds =
            if is_live { self.pace.delay() } else { now.time.duration_since(sample.time).as_secs_f64() };
        if let Some(latest) = shared.samples.as_ref()
            && is_live
        {
            lock(latest).insert(sample.node.clone(), sample.clone());
        }
        let mut diagnosis = self.diagnoser.step(sample.clone());
        let mut load = Load::of(before.as_deref(), sample, is_live.then_some(now.time));
        if let Some(before) = before.filter(|before| before.monotonic < sample.monotonic) {
            let energy = energy::share(&before, sample, &diagnosis.jobs);
            if let Some(shares) = &energy {
                add_watts(
                    shares,
                    (sample.monotonic - before.monotonic).as_secs_f64(),
                    &mut load,
                    &mut diagnosis.jobs,
                );
            }
            let latest = (is_live && shared.tracks.is_some())
                .then(|| (Rated::new(&before, sample.clone()), Instant::now()));
            let mut nodes = lock(&shared.observed.nodes[thread]);
            let node = nodes.entry(sample.node.clone()).or_default();
            node.latest = latest;
            if is_news {
                node.meter
                    .add((&before, sample), &diagnosis.jobs, energy.as_ref(), |job| reserved(shared, job));
            }
        }
        diagnosis.events.into_iter().for_each(|event| drop(shared.outbox.record(event)));
        if is_live || self.summarised_at.is_none_or(|at| at.elapsed() >= BACKLOG_SUMMARY_EVERY) {
            self.summarised_at = Some(Instant::now());
            let summary = Summary {
                node: sample.node.clone(),
                made: Expiry { agent_run: sample.agent_run, monotonic: sample.monotonic },
                time: Some(sample.time),
                interval: sample.interval,
                is_live,
                skips,
                load,
                jobs: diagnosis.jobs,
                open_findings: diagnosis.open,
                current_findings: diagnosis.current,
                cohorts: diagnosis.cohorts,
                gpus: sample.gpus.iter().map(Into::into).collect(),
            };
            if self.thinning.is_due(&summary) {
                shared.bus.post_perishable(Topic::Health, None, sample.node.as_str(), &json_line(&summary));
            }
        }
    }
}
