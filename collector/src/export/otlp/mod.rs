//! OTLP over HTTP. The messages are built here and not by the SDK, which describes one process as it runs: relume
//! speaks for many hosts and processes, and an incident's trace is made afterwards, from the journal.

mod metrics;
mod settings;
mod tracer;
mod traces;

use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use relume_protocol::event::json_line;
use relume_protocol::text::Plain;

use super::target::Failure;
use super::{Step, Target};
use crate::{Shared, lock};

/// Hosts and processes in one request, and spans.
const BATCH: usize = 256;
const TRACE_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Otlp {
    pub(crate) metrics: Option<Signal>,
    pub(crate) traces: Option<Signal>,
    metrics_every: Duration,
    resource: Vec<KeyValue>,
}

pub(crate) struct Signal {
    pub(super) target: Target,
    is_json: bool,
    is_gzipped: bool,
}

fn attribute(key: &str, value: any_value::Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..KeyValue::default() }
}

fn text(key: &str, value: impl std::fmt::Display) -> KeyValue {
    attribute(key, any_value::Value::StringValue(Plain(value).to_string()))
}

fn number(key: &str, value: u32) -> KeyValue {
    attribute(key, any_value::Value::IntValue(value.into()))
}

fn nanos(time: Timestamp) -> u64 {
    time.as_nanosecond().try_into().unwrap_or(0)
}

fn scope() -> Option<InstrumentationScope> {
    Some(InstrumentationScope {
        name: "relume".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    })
}

/// What is `own` takes the place of a `common` attribute of its name.
fn resource(common: &[KeyValue], own: &[KeyValue]) -> Option<Resource> {
    let common = common.iter().filter(|it| own.iter().all(|own| own.key != it.key));
    Some(Resource { attributes: common.chain(own).cloned().collect(), ..Resource::default() })
}

impl Signal {
    fn encode(&self, request: &(impl prost::Message + serde::Serialize)) -> Vec<u8> {
        let body = if self.is_json { json_line(request) } else { request.encode_to_vec() };
        if !self.is_gzipped {
            return body;
        }
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(&body).and_then(|()| gzip.finish()).expect("it writes to memory")
    }

    pub(super) fn send_nothing(&self) -> Result<(), Failure> {
        self.target.post(&self.encode(&ExportTraceServiceRequest::default()))
    }
}

impl Otlp {
    pub(super) fn steps(self, shared: &Shared) -> impl Iterator<Item = (Duration, Step)> + use<> {
        let common = self.resource.clone();
        let metrics = self.metrics.map(|mut signal| {
            let step = move |shared: &Shared, _| {
                let samples = shared
                    .samples
                    .as_ref()
                    .map(|latest| std::mem::take(&mut *lock(latest)))
                    .unwrap_or_default();
                let mut resources =
                    samples.values().flat_map(|sample| metrics::of(sample, &common)).peekable();
                // The next export has the same sums, so what fails is not sent again.
                while resources.peek().is_some() {
                    let request = ExportMetricsServiceRequest {
                        resource_metrics: resources.by_ref().take(BATCH).collect(),
                    };
                    if signal.target.deliver(&signal.encode(&request), &shared.metrics).is_err() {
                        return;
                    }
                }
            };
            (self.metrics_every, Box::new(step) as Step)
        });
        let after = lock(&shared.journal).end().unwrap_or(0);
        let traces = self.traces.map(|signal| {
            let mut tracer = tracer::Tracer::new(signal, self.resource, after);
            (TRACE_EVERY, Box::new(move |shared: &Shared, is_last| tracer.step(shared, is_last)) as Step)
        });
        metrics.into_iter().chain(traces)
    }
}
