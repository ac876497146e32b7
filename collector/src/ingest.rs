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
use relume_analytics::diagnoser::Diagnoser;
use relume_analytics::model::Model;
use relume_bus::{Message, Place, Received, Subscription, Topic};
use relume_control::health::{Load, Summary};
use relume_control::pace::Pace;
use relume_control::thinning::{self, Thinning};
use relume_protocol::command::Expiry;
use relume_protocol::event::json_line;
use relume_protocol::frame::{Decoder, Part, Passage, Seen, Skipped};
use relume_protocol::id::NodeName;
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
            Passage::Live => {
                node.diagnose(&self.shared, &sample, is_news, thinning::skips(nodes, sample.interval))
            }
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
        let streams = self.nodes.values().flat_map(|node| std::iter::once(&node.live).chain(&node.late));
        telemetry.commit(streams.filter_map(|stream| stream.anchor));
    }

    /// The controller closes the findings that the next diagnoser does not uphold.
    fn give_up(&mut self, partitions: &[i32]) {
        let lost =
            self.nodes.extract_if(|_, node| node.partition.is_some_and(|own| partitions.contains(&own)));
        let lost: HashSet<NodeName> = lost.map(|(name, _)| name).collect();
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

impl Node {
    fn diagnose(&mut self, shared: &Shared, sample: &Arc<Sample>, is_news: bool, skips: u32) {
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
        let diagnosis = self.diagnoser.step(sample.clone());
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
                load: Load::of(before.as_deref(), sample, is_live.then_some(now.time)),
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
