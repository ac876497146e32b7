//! A sample under OpenTelemetry's semantic conventions: one resource for the node, and one for each process of a job.

use opentelemetry::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, Metric, NumberDataPoint, ResourceMetrics, ScopeMetrics, Sum, metric,
    number_data_point,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::transform::common::tonic::Attributes;
use relume_protocol::counters::{NodeCounter as N, ProcessCounter as C};
use relume_protocol::sample::Sample;

use super::{number, scope, text};

/// On one node.
const MOST_PROCESSES: usize = 512;
/// Prometheus tells resources apart by this attribute alone.
const INSTANCE: &str = "service.instance.id";

/// A name, a unit, whether it only rises, the attribute that tells its points apart, and each one's value and counter.
/// Counters in microseconds become seconds.
type Convention<Counter> =
    (&'static str, &'static str, bool, &'static str, &'static [(&'static str, Counter)]);

#[rustfmt::skip]
const SYSTEM: [Convention<N>; 8] = [
    ("system.cpu.time", "s", true, "cpu.mode", &[
        ("user", N::CpuUserMicros), ("system", N::CpuSystemMicros), ("idle", N::CpuIdleMicros),
        ("iowait", N::CpuIowaitMicros), ("steal", N::CpuStealMicros),
    ]),
    ("system.cpu.logical.count", "{cpu}", false, "", &[("", N::Cpus)]),
    ("system.memory.limit", "By", false, "", &[("", N::MemoryTotalBytes)]),
    ("system.memory.linux.available", "By", false, "", &[("", N::MemoryAvailableBytes)]),
    ("system.paging.faults", "{fault}", true, "system.paging.fault.type", &[("major", N::MajorFaults)]),
    ("system.disk.io", "By", true, "disk.io.direction", &[("read", N::DiskReadBytes), ("write", N::DiskWriteBytes)]),
    ("system.network.io", "By", true, "network.io.direction", &[
        ("receive", N::NetworkReceiveBytes), ("transmit", N::NetworkTransmitBytes),
    ]),
    ("system.process.count", "{process}", false, "", &[("", N::Processes)]),
];

const MEMORY_USAGE: Convention<()> =
    ("system.memory.usage", "By", false, "system.memory.state", &[("used", ())]);

#[rustfmt::skip]
const PROCESS: [Convention<C>; 7] = [
    ("process.cpu.time", "s", true, "cpu.mode", &[("user", C::CpuUserMicros), ("system", C::CpuSystemMicros)]),
    ("process.memory.usage", "By", false, "", &[("", C::RssBytes)]),
    ("process.thread.count", "{thread}", false, "", &[("", C::Threads)]),
    ("process.disk.io", "By", true, "disk.io.direction", &[("read", C::ReadBytes), ("write", C::WriteBytes)]),
    ("process.network.io", "By", true, "network.io.direction", &[
        ("receive", C::SocketReceivedBytes), ("transmit", C::SocketSentBytes),
    ]),
    ("process.paging.faults", "{fault}", true, "system.paging.fault.type", &[
        ("minor", C::MinorFaults), ("major", C::MajorFaults),
    ]),
    ("process.context_switches", "{context_switch}", true, "process.context_switch.type", &[
        ("voluntary", C::VoluntarySwitches), ("involuntary", C::InvoluntarySwitches),
    ]),
];

/// From an agent that does not tell the modes apart.
const UNDIVIDED_CPU: Convention<C> = ("process.cpu.time", "s", true, "", &[("", C::CpuMicros)]);

/// What is unknown has no point.
fn metrics<T: Copy>(
    conventions: &[Convention<T>],
    time_unix_nano: u64,
    get: impl Fn(T) -> Option<u64>,
) -> Vec<Metric> {
    let metric = |&(name, unit, is_monotonic, key, counters): &Convention<T>| {
        let point = |&(word, counter): &(&str, T)| {
            let value = match (unit, get(counter)?) {
                ("s", micros) => number_data_point::Value::AsDouble(micros as f64 / 1e6),
                (_, count) => number_data_point::Value::AsInt(count.try_into().ok()?),
            };
            let attributes = Attributes::from((!key.is_empty()).then(|| text(key, word))).0;
            Some(NumberDataPoint { attributes, time_unix_nano, value: Some(value), ..Default::default() })
        };
        let data_points: Vec<_> = counters.iter().filter_map(point).collect();
        data_points.first()?;
        let sum = Sum {
            data_points,
            aggregation_temporality: AggregationTemporality::Cumulative.into(),
            is_monotonic,
        };
        Some(Metric {
            name: name.into(),
            unit: unit.into(),
            data: Some(metric::Data::Sum(sum)),
            ..Default::default()
        })
    };
    conventions.iter().filter_map(metric).collect()
}

/// What is `own` takes the place of a `common` attribute of its name.
fn resource(common: &[KeyValue], own: &[KeyValue]) -> Option<Resource> {
    let common = common.iter().filter(|it| own.iter().all(|own| own.key != it.key));
    Some(Resource { attributes: Attributes::from(common.chain(own).cloned()).0, ..Resource::default() })
}

pub fn of(sample: &Sample, common: &[KeyValue]) -> Vec<ResourceMetrics> {
    let (time, host) = (sample.time.as_nanosecond().try_into().unwrap_or(0), text("host.name", &sample.node));
    let about = |own: &[KeyValue], metrics| ResourceMetrics {
        resource: resource(common, own),
        scope_metrics: vec![ScopeMetrics {
            scope: Some((scope(), None).into()),
            metrics,
            ..Default::default()
        }],
        ..Default::default()
    };
    let processes = sample.processes.iter().filter_map(|process| {
        let identity = &process.identity;
        let job = sample.jobs.iter().find(|job| identity.job.as_ref() == Some(&job.id))?;
        let mut own = vec![
            host.clone(),
            text(INSTANCE, format_args!("{}/{}/{}", sample.node, identity.pid, identity.start_ticks)),
            number("process.pid", identity.pid),
            text("process.executable.name", &identity.name),
            text("relume.job.id", &job.id),
            text("relume.job.name", &job.name),
        ];
        own.extend(identity.rank.map(|rank| number("relume.rank", rank)));
        let get = |counter| process.counters.get(counter);
        let undivided = Vec::from_iter(get(C::CpuUserMicros).is_none().then_some(UNDIVIDED_CPU));
        Some(about(&own, [metrics(&undivided, time, get), metrics(&PROCESS, time, get)].concat()))
    });
    let get = |counter| sample.counters.get(counter);
    let used = metrics(&[MEMORY_USAGE], time, |()| {
        get(N::MemoryTotalBytes)?.checked_sub(get(N::MemoryAvailableBytes)?)
    });
    let node =
        about(&[host.clone(), text(INSTANCE, &sample.node)], [metrics(&SYSTEM, time, get), used].concat());
    std::iter::once(node).chain(processes.take(MOST_PROCESSES)).collect()
}
