//! Finds the incidents to send as traces.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry::{KeyValue, SpanId};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{
    Compression, ExporterBuildError, Protocol, RetryPolicy, SpanExporter, WithExportConfig, WithHttpConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanExporter as _};
use relume_protocol::event::Event;
use relume_protocol::id::JobId;
use serde::Deserialize;

use super::{BATCH, Signal, Target, traces};
use crate::explanation::Incident;
use crate::journal::Filter;
use crate::{Shared, lock};

const RETRY_AFTER: Duration = Duration::from_secs(5);
/// While the endpoint is away. Past it, the oldest go.
const QUEUED_SPANS: usize = 2048;
const REMEMBERED_SPANS: usize = 100_000;

/// Carries the exporter's requests, so that they are counted and logged as those to any other target are.
struct Delivery(Target, Arc<Shared>);

impl std::fmt::Debug for Delivery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.url)
    }
}

#[async_trait::async_trait]
impl HttpClient for Delivery {
    /// It fails only if the same spans should be sent again.
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        match self.0.deliver(request.body(), &self.1.metrics) {
            Err(failure) if failure.is_passing => Err(failure.cause.into()),
            _ => Ok(Response::default()),
        }
    }
}

/// Follows the journal, and sends each incident that ends while this collector is the controller.
pub struct Tracer {
    exporter: SpanExporter,
    after: i64,
    /// The incidents that are not over, each under its job.
    open: BTreeSet<(Option<JobId>, String)>,
    sent: HashSet<SpanId>,
    queue: VecDeque<SpanData>,
    retry_at: Instant,
}

impl Tracer {
    pub fn new(
        signal: Signal,
        resource: Vec<KeyValue>,
        shared: &Arc<Shared>,
    ) -> Result<Self, ExporterBuildError> {
        let exporter = SpanExporter::builder()
            .with_http()
            .with_endpoint(&signal.target.url)
            .with_protocol(if signal.is_json { Protocol::HttpJson } else { Protocol::HttpBinary })
            // The SDK would give up after seconds, and the queue here outlasts an outage.
            .with_retry_policy(RetryPolicy::disabled())
            .with_http_client(Delivery(signal.target, shared.clone()));
        let mut exporter =
            if signal.is_gzipped { exporter.with_compression(Compression::Gzip) } else { exporter }
                .build()?;
        exporter.set_resource(&Resource::builder_empty().with_attributes(resource).build());
        Ok(Self {
            exporter,
            after: lock(&shared.journal).end().unwrap_or(0),
            open: BTreeSet::new(),
            sent: HashSet::new(),
            queue: VecDeque::new(),
            retry_at: Instant::now(),
        })
    }

    pub fn step(&mut self, shared: &Shared, is_last: bool) {
        let is_leading = lock(&shared.controller).is_leading();
        if !is_leading {
            self.after = lock(&shared.journal).end().unwrap_or(self.after);
            self.open.clear();
        }
        for (id, jobs) in self.read(shared) {
            let found = lock(&shared.journal).around(&id);
            let Ok(Some((cause, entries))) = found else { continue };
            let incident = Incident::of(&cause, entries.iter().map(|entry| &entry.event));
            let keys = jobs.into_iter().map(|job| (job, id.clone()));
            if incident.is_over {
                for key in keys {
                    self.open.remove(&key);
                }
                self.queue.extend(
                    traces::of(&incident)
                        .into_iter()
                        .filter(|span| self.sent.insert(span.span_context.span_id())),
                );
            } else {
                self.open.extend(keys);
            }
        }
        self.queue.drain(..self.queue.len().saturating_sub(QUEUED_SPANS));
        if self.sent.len() > REMEMBERED_SPANS {
            self.sent.clear();
        }
        while !self.queue.is_empty() && (is_last || Instant::now() >= self.retry_at) {
            let spans: Vec<_> = self.queue.iter().take(BATCH).cloned().collect();
            let count = spans.len();
            if futures::executor::block_on(self.exporter.export(spans)).is_err() {
                self.retry_at = Instant::now() + RETRY_AFTER;
                return;
            }
            self.queue.drain(..count);
        }
    }

    /// The incidents that the journal's new entries may have moved on, each with the jobs that those are about.
    fn read(&mut self, shared: &Shared) -> BTreeMap<String, BTreeSet<Option<JobId>>> {
        let mut touched = BTreeMap::<_, BTreeSet<_>>::new();
        loop {
            let page = lock(&shared.journal)
                .page(&Filter { after: self.after, ..Filter::default() })
                .unwrap_or_default();
            if page.events.is_empty() {
                return touched;
            }
            self.after = page.next;
            for event in page.events.iter().filter_map(|event| Event::deserialize(event).ok()) {
                let job = event.about.map(|about| about.job_id);
                let of_job = self
                    .open
                    .range((job.clone(), String::new())..)
                    .take_while(|key| job.is_some() && key.0 == job);
                for id in of_job.map(|key| key.1.as_str()).chain(event.what.cause()) {
                    touched.entry(id.to_owned()).or_default().insert(job.clone());
                }
            }
        }
    }
}
