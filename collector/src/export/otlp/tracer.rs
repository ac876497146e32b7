//! Finds the incidents to send as traces.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::time::{Duration, Instant};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use relume_protocol::event::Event;
use relume_protocol::id::JobId;
use serde::Deserialize;

use super::{BATCH, Signal, resource, scope, traces};
use crate::explanation::Incident;
use crate::journal::Filter;
use crate::{Shared, lock};

const RETRY_AFTER: Duration = Duration::from_secs(5);
/// While the endpoint is away. Past it, the oldest go.
const QUEUED_SPANS: usize = 2048;
const REMEMBERED_SPANS: usize = 100_000;

/// Follows the journal, and sends each incident that ends while this collector is the controller.
pub struct Tracer {
    signal: Signal,
    resource: Vec<KeyValue>,
    after: i64,
    /// The incidents that are not over, each under its job.
    open: BTreeSet<(Option<JobId>, String)>,
    sent: HashSet<Vec<u8>>,
    queue: VecDeque<Span>,
    retry_at: Instant,
}

impl Tracer {
    pub fn new(signal: Signal, resource: Vec<KeyValue>, after: i64) -> Self {
        Self {
            signal,
            resource,
            after,
            open: BTreeSet::new(),
            sent: HashSet::new(),
            queue: VecDeque::new(),
            retry_at: Instant::now(),
        }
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
                    traces::of(&incident).into_iter().filter(|span| self.sent.insert(span.span_id.clone())),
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
            let (count, scope_spans) =
                (spans.len(), vec![ScopeSpans { scope: scope(), spans, ..Default::default() }]);
            let resource_spans = vec![ResourceSpans {
                resource: resource(&self.resource, &[]),
                scope_spans,
                ..Default::default()
            }];
            let body = self.signal.encode(&ExportTraceServiceRequest { resource_spans });
            if self.signal.target.deliver(&body, &shared.metrics).is_err_and(|failure| failure.is_passing) {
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
