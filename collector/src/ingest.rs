//! The thread that reads frames, and takes each sample through diagnosis and into history.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_analytics::diagnoser::Diagnoser;
use relume_analytics::model::Model;
use relume_bus::{Message, Received, Subscription, Topic};
use relume_protocol::command::Expiry;
use relume_protocol::frame::{Decoder, Part, Skipped};
use relume_protocol::id::NodeName;
use relume_protocol::sample::{Phase, Sample};

use crate::control::Work;
use crate::controller::{Evidence, Input};
use crate::pace::Pace;
use crate::status::NodeView;
use crate::{History, Shared, lock};

/// History is written early if it holds this many rows in memory.
const SEGMENT_ROWS: usize = 250_000;
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// A node's findings close, and its state is dropped, after this long and ten intervals without a sample.
const FORGET_AFTER: Duration = Duration::from_secs(120);

struct Node {
    decoder: Decoder,
    diagnoser: Diagnoser,
    pace: Pace,
    latest: Option<Arc<Sample>>,
    heard: Instant,
}

pub struct Ingest {
    shared: Arc<Shared>,
    model: Arc<Model>,
    history: Option<History>,
    work: SyncSender<Work>,
    nodes: HashMap<NodeName, Node>,
    started: Instant,
    flush_at: Option<Instant>,
}

impl Ingest {
    pub fn new(shared: Arc<Shared>, model: Model, history: Option<History>, work: SyncSender<Work>) -> Self {
        let (model, started) = (Arc::new(model), Instant::now());
        Self { shared, model, history, work, nodes: HashMap::new(), started, flush_at: None }
    }

    pub fn run(mut self, mut telemetry: Subscription) {
        let mut sweep_at = Instant::now() + SWEEP_EVERY;
        loop {
            let wake_at = self.flush_at.map_or(sweep_at, |flush_at| flush_at.min(sweep_at));
            let received = telemetry.next(wake_at.saturating_duration_since(Instant::now()));
            let taken = match &received {
                Received::Message(message) => self.take(message),
                Received::Unauthenticated => Err(Skipped::Unauthenticated),
                Received::CaughtUp | Received::Idle | Received::Closed => Ok(()),
            };
            if let Err(reason) = taken {
                self.shared.metrics.skipped(Topic::Telemetry, reason);
            }
            if received == Received::Closed || self.flush_at.is_some_and(|at| Instant::now() >= at) {
                self.flush();
                // Only now, so that a crash makes Kafka give again what history lacks.
                telemetry.commit();
            }
            if received == Received::Closed {
                return;
            }
            if Instant::now() >= sweep_at {
                sweep_at = Instant::now() + SWEEP_EVERY;
                self.forget_silent_nodes();
            }
        }
    }

    fn take(&mut self, message: &Message) -> Result<(), Skipped> {
        let part = Part::parse(&message.payload)?;
        let node = self.nodes.entry(part.node.clone()).or_insert_with(|| {
            tell(&self.work, Work::Input(Input::Heard(part.node.clone())));
            let diagnoser = Diagnoser::new(self.model.clone());
            Node {
                decoder: Decoder::default(),
                diagnoser,
                pace: Pace::default(),
                latest: None,
                heard: Instant::now(),
            }
        });
        let Some(sample) = node.decoder.push(part)? else { return Ok(()) };
        node.heard = Instant::now();
        let before =
            node.latest.replace(sample.clone()).filter(|before| before.agent_run == sample.agent_run);
        let missed = before.as_ref().map_or(0, |before| sample.sequence - before.sequence - 1);
        self.shared.metrics.sampled(missed);

        let is_live =
            node.pace.is_live(sample.agent_run, sample.monotonic, sample.interval, self.started.elapsed());
        let diagnosis = node.diagnoser.step(sample.clone());
        diagnosis.events.into_iter().for_each(|event| tell(&self.work, Work::Event(event)));
        for job in diagnosis.jobs.iter().filter(|_| is_live) {
            if job.has_findings || matches!(job.job.phase, Phase::Saving | Phase::Stopping) {
                let made = Expiry { agent_run: sample.agent_run, monotonic: sample.monotonic };
                let evidence =
                    Evidence { node: sample.node.clone(), made, interval: sample.interval, job: job.clone() };
                tell(&self.work, Work::Evidence(Box::new(evidence), Instant::now()));
            }
        }
        let view = NodeView::new(before.as_deref(), &sample, diagnosis.jobs, is_live);
        lock(&self.shared.nodes).insert(sample.node.clone(), view);

        if let Some(History { writer, segment_samples }) = &mut self.history {
            writer.push(&sample);
            let due = Instant::now()
                + sample.interval * if writer.rows() < SEGMENT_ROWS { *segment_samples } else { 0 };
            self.flush_at = Some(self.flush_at.map_or(due, |flush_at| flush_at.min(due)));
        }
        Ok(())
    }

    fn flush(&mut self) {
        self.flush_at = None;
        if let Some(Err(error)) = self.history.as_mut().map(|history| history.writer.flush(Timestamp::now()))
        {
            self.shared.metrics.history_failed();
            tracing::warn!("{error}; that part of the history is lost");
        }
    }

    fn forget_silent_nodes(&mut self) {
        let is_silent = |node: &Node| {
            node.heard.elapsed()
                > FORGET_AFTER + node.latest.as_ref().map_or(Duration::ZERO, |s| 10 * s.interval)
        };
        for (name, node) in self.nodes.extract_if(|_, node| is_silent(node)) {
            lock(&self.shared.nodes).remove(&name);
            node.diagnoser
                .close(Timestamp::now())
                .into_iter()
                .for_each(|event| tell(&self.work, Work::Event(event)));
        }
    }
}

/// If the control thread has failed, the collector is about to be ended anyway.
fn tell(work: &SyncSender<Work>, item: Work) {
    let _ = work.send(item);
}
