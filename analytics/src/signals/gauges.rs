//! What a subject gets and what it waits for, in one sample.

use std::collections::BTreeMap;

use relume_protocol::counters::{NodeCounter as N, ProcessCounter as C};

use super::{Activity, Signals};

/// A node with more than this share of its memory available is not short of it.
const SHORT: f64 = 0.1;
/// The kernel's threads, which write on others' behalf, are children of this process.
const KTHREADD: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gauge {
    /// Steps in a second.
    Pace,
    /// In cores, like the next two.
    Run,
    Wait,
    Throttled,
    /// The share of its quota's periods in which that ran out.
    ThrottledPeriods,
    /// Threads that wait for storage.
    Blocked,
    /// In bytes a second, like the next four.
    OwnDisk,
    OwnReads,
    /// What the node's disks did beyond that.
    ForeignDisk,
    /// What other processes asked of storage.
    OthersDisk,
    Refaults,
    /// A share of the time, like the next.
    DiskBusy,
    MemoryPressure,
    /// The share of its memory limit that is in use, with the page cache.
    Full,
    /// In bytes a second, like the next.
    OwnNetwork,
    ForeignNetwork,
    /// In seconds.
    RoundTrip,
}

impl Gauge {
    pub const COUNT: usize = Self::RoundTrip as usize + 1;
}

/// NaN is unknown.
#[derive(Clone, Copy, Debug)]
pub struct Gauges(pub [f32; Gauge::COUNT]);

impl Default for Gauges {
    fn default() -> Self {
        Self([f32::NAN; Gauge::COUNT])
    }
}

impl Gauges {
    pub fn get(&self, gauge: Gauge) -> Option<f64> {
        Some(f64::from(self.0[gauge as usize])).filter(|value| !value.is_nan())
    }

    pub fn set(&mut self, gauge: Gauge, value: Option<f64>) {
        self.0[gauge as usize] = value.unwrap_or(f64::NAN) as f32;
    }
}

/// What a job has written and the disks have not yet. When they do, that is no one else's traffic.
#[derive(Default)]
pub struct Ledger(f64);

impl Ledger {
    fn foreign_bytes(&mut self, disk_bytes: f64, own_bytes: f64, dirty_bytes: f64) -> f64 {
        let balance = self.0 + own_bytes - disk_bytes;
        self.0 = balance.clamp(0.0, dirty_bytes + own_bytes);
        (-balance).max(0.0)
    }
}

fn sum(values: impl Iterator<Item = Option<u64>>) -> Option<f64> {
    values.flatten().map(|value| value as f64).reduce(|a, b| a + b)
}

/// One member for each cgroup of this kind, among those that have not just been moved.
fn groups<'a>(signals: &Signals<'a>, group: C) -> impl Iterator<Item = &'a Activity<'a>> {
    let settled = |member: &'a Activity<'a>| {
        Some((
            member
                .get(group)
                .filter(|&id| member.before.is_some_and(|old| old.counters.get(group) == Some(id)))?,
            member,
        ))
    };
    signals.members().filter_map(settled).collect::<BTreeMap<_, _>>().into_values()
}

fn shared_by_all(signals: &Signals) -> Gauges {
    let mut gauges = Gauges::default();
    let share = |counter| signals.node_rate(counter).map(|micros| (micros / 1e6).min(1.0));
    gauges.set(Gauge::DiskBusy, share(N::DiskBusyMicros));
    gauges.set(Gauge::MemoryPressure, share(N::PressureMemorySomeMicros));
    gauges.set(Gauge::Refaults, signals.node_rate(N::RefaultBytes));
    // A node with memory to spare reads evicted files again too, when it comes back to them.
    let bytes = |counter| signals.sample.counters.get(counter).map(|bytes| bytes as f64);
    let available =
        bytes(N::MemoryAvailableBytes).zip(bytes(N::MemoryTotalBytes)).map(|(left, all)| left / all);
    gauges.set(Gauge::Full, available.map(|share| if share < SHORT { 1.0 } else { 1.0 - share }));
    gauges
}

pub fn of_node(signals: &Signals) -> Gauges {
    let mut gauges = shared_by_all(signals);
    gauges.set(Gauge::Blocked, signals.sample.counters.get(N::Blocked).map(|threads| threads as f64));
    gauges.set(Gauge::OwnReads, signals.node_rate(N::DiskReadBytes).or(gauges.get(Gauge::Refaults)));
    gauges
}

pub fn of_job(signals: &Signals, ledger: &mut Ledger) -> Gauges {
    let mut gauges = shared_by_all(signals);
    let seconds = signals.elapsed.as_secs_f64();
    let mut rate = |gauge, amount: Option<f64>| gauges.set(gauge, amount.map(|amount| amount / seconds));
    let members = || signals.members();

    rate(
        Gauge::Throttled,
        sum(groups(signals, C::CpuGroup).map(|it| it.rise(C::ThrottledMicros))).map(|micros| micros / 1e6),
    );
    let own_disk = signals.used.io_bytes.map(|bytes| bytes as f64);
    let disk = signals.node_rate(N::DiskReadBytes).zip(signals.node_rate(N::DiskWriteBytes));
    let dirty = signals.sample.counters.get(N::DirtyBytes).map_or(f64::MAX, |bytes| bytes as f64);
    rate(Gauge::OwnDisk, own_disk);
    rate(Gauge::OwnReads, signals.used.read_bytes.map(|bytes| bytes as f64));
    rate(
        Gauge::ForeignDisk,
        disk.zip(own_disk)
            .map(|((read, written), own)| ledger.foreign_bytes((read + written) * seconds, own, dirty)),
    );
    rate(Gauge::OthersDisk, others_disk_bytes(signals));

    let own_network = sum(
        members().flat_map(|it| [C::SocketSentBytes, C::SocketReceivedBytes].map(|c| it.socket_bytes(c)))
    );
    let link = members().filter_map(|member| member.rise(C::LinkBytes)).max();
    rate(Gauge::OwnNetwork, own_network);
    rate(Gauge::ForeignNetwork, link.zip(own_network).map(|(link, own)| (link as f64 - own).max(0.0)));

    if let Some(tightest) =
        groups(signals, C::MemoryGroup).min_by_key(|member| member.get(C::GroupLimitBytes))
    {
        let used = tightest.get(C::GroupUsedBytes).zip(tightest.get(C::GroupLimitBytes));
        let full = used.map(|(used, limit)| used as f64 / limit as f64);
        tightest.rise(C::GroupRefaultBytes).inspect(|&bytes| rate(Gauge::Refaults, Some(bytes as f64)));
        gauges.set(Gauge::Full, full.into_iter().chain(gauges.get(Gauge::Full)).reduce(f64::max));
    }
    let exhausted = |it: &Activity| {
        Some(it.rise(C::ThrottledPeriods)? as f64 / it.rise(C::QuotaPeriods).filter(|&n| n > 0)? as f64)
    };
    gauges.set(Gauge::ThrottledPeriods, groups(signals, C::CpuGroup).filter_map(exhausted).reduce(f64::max));
    gauges.set(Gauge::Run, Some(signals.cpu_cores()));
    // A process that begins and ends between two samples leaves its CPU time to its parent, and no word of its wait.
    let unseen = (signals.cpu_cores() - members().map(|member| member.cpu_cores).sum::<f64>()).max(0.0);
    let crowded = signals.node_rate(N::PressureCpuSomeMicros).map_or(0.0, |micros| (micros / 1e6).min(1.0));
    let wait = members().filter_map(|member| member.wait_cores).reduce(|a, b| a + b);
    gauges.set(Gauge::Wait, wait.map(|wait| wait + unseen * crowded));
    gauges.set(Gauge::Blocked, sum(members().map(|member| member.get(C::BlockedThreads))));
    let round_trip = members().filter_map(|member| member.get(C::RoundTripMicros)).max();
    gauges.set(Gauge::RoundTrip, round_trip.map(|micros| micros as f64 / 1e6));
    gauges
}

/// Unknown unless the I/O of every process that has run may be read.
fn others_disk_bytes(signals: &Signals) -> Option<f64> {
    let is_kernels =
        |other: &Activity| other.process.identity.parent == KTHREADD && other.get(C::AnonBytes).is_none();
    let counts = |other: &&Activity| other.before.is_some() && !is_kernels(other);
    let others = || signals.rivals().filter(counts);
    let of_still = || {
        signals
            .activities
            .iter()
            .filter(counts)
            .find(|it| signals.is_rival(it) && it.disk_bytes().is_some())
            .map(|_| 0.0)
    };
    let is_hidden = |other: &Activity| {
        other.cpu_cores > 0.01 && other.disk_bytes().is_none() && !other.process.is_zombie()
    };
    if !others().any(is_hidden) { sum(others().map(Activity::disk_bytes)).or_else(of_still) } else { None }
}
