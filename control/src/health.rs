//! What travels on the health topic to every collector: agents' and collectors' reports, and diagnosers'
//! summaries of their nodes.

use std::time::Duration;

use jiff::Timestamp;
use relume_analytics::diagnoser::Assessment;
use relume_analytics::ranks::Cohort;
use relume_protocol::command::Expiry;
use relume_protocol::config::Mode;
use relume_protocol::counters::{GpuCounter as G, NodeCounter as N};
use relume_protocol::event::Finding;
use relume_protocol::health::{FullReport, Unchanged};
use relume_protocol::id::{FindingId, NodeName};
use relume_protocol::sample::{Gpu, Sample};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub enum Health {
    Summary(Summary),
    Report(FullReport),
    Unchanged(Unchanged),
    Collector(CollectorReport),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CollectorReport {
    pub collector: String,
    /// Tells apart two collectors of one name.
    pub run: u64,
    /// The one that it leads.
    pub term: Option<u64>,
    pub mode: Mode,
    pub settings_hash: u64,
    /// Why it could not act just now.
    pub impediment: Option<String>,
}

impl Health {
    /// An untagged enum of serde's would build a tree of each message first.
    pub fn parse(json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json)
            .map(Self::Unchanged)
            .or_else(|_| serde_json::from_slice(json).map(Self::Summary))
            .or_else(|_| serde_json::from_slice(json).map(Self::Report))
            .or_else(|_| serde_json::from_slice(json).map(Self::Collector))
    }
}

/// One sample of one node, diagnosed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub node: NodeName,
    /// When the sample was made, on its agent's clock.
    pub made: Expiry,
    /// The same on the node's wall clock, which stamps its events too.
    #[serde(default)]
    pub time: Option<Timestamp>,
    pub interval: Duration,
    /// So many of the node's next samples are left out if they are as calm as this one.
    #[serde(default)]
    pub skips: u32,
    /// The frame reached the diagnoser as it was made.
    pub is_live: bool,
    pub load: Load,
    pub jobs: Vec<Assessment>,
    pub open_findings: Vec<FindingId>,
    /// With their latest figures.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub current_findings: Vec<Finding>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cohorts: Vec<Cohort>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuLoad>,
}

impl Summary {
    /// Of a live sample without jobs or figures.
    pub fn idle(node: NodeName, made: Expiry, interval: Duration) -> Self {
        Self {
            node,
            made,
            time: None,
            interval,
            skips: 0,
            is_live: true,
            load: Load::default(),
            jobs: Vec::new(),
            open_findings: Vec::new(),
            current_findings: Vec::new(),
            cohorts: Vec::new(),
            gpus: Vec::new(),
        }
    }

    /// The next one comes within this time.
    pub fn period(&self) -> Duration {
        self.interval * (1 + self.skips)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct GpuLoad {
    pub uuid: String,
    pub name: String,
    /// `None` while NVML does not answer for it.
    pub lost: Option<bool>,
    pub busy_share: Option<f64>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    pub temperature_celsius: Option<u64>,
    pub power_watts: Option<f64>,
    /// NVML's mask.
    pub throttle_reasons: Option<u64>,
    /// It holds its own clocks down, for heat or a lack of power.
    pub braking: Option<bool>,
    pub ecc_corrected: Option<u64>,
    pub ecc_uncorrected: Option<u64>,
    pub application_xids: Option<u64>,
    pub hardware_xids: Option<u64>,
}

impl From<&Gpu> for GpuLoad {
    fn from(gpu: &Gpu) -> Self {
        let get = |counter| gpu.counters.get(counter);
        Self {
            uuid: gpu.uuid.clone(),
            name: gpu.name.clone(),
            lost: get(G::Lost).map(|lost| lost > 0),
            busy_share: get(G::BusyPercent).map(|percent| percent as f64 / 100.0),
            memory_used_bytes: get(G::MemoryUsedBytes),
            memory_total_bytes: get(G::MemoryTotalBytes),
            temperature_celsius: get(G::TemperatureCelsius),
            power_watts: get(G::PowerMilliwatts).map(|milliwatts| milliwatts as f64 / 1000.0),
            throttle_reasons: get(G::ThrottleReasons),
            braking: gpu.is_braking(),
            ecc_corrected: get(G::EccCorrected),
            ecc_uncorrected: get(G::EccUncorrected),
            application_xids: get(G::ApplicationXids),
            hardware_xids: get(G::HardwareXids),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Load {
    pub processes: Option<usize>,
    pub cpu_busy_share: Option<f64>,
    pub memory_available_bytes: Option<u64>,
    /// How far the node's wall clock is ahead of the collector's.
    pub clock_skew_seconds: Option<f64>,
    /// With its GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub power_watts: Option<f64>,
    /// That rests on what the operator says that the node draws.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_power_estimate: bool,
    /// What one more busy CPU would add.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watts_per_core: Option<f64>,
}

impl Load {
    /// `read_at` is given for a live sample.
    pub fn of(before: Option<&Sample>, now: &Sample, read_at: Option<Timestamp>) -> Self {
        let rise = |counter| now.counters.rise(&before?.counters, counter).map(|micros| micros as f64);
        let busy_share = || {
            let busy = rise(N::CpuUserMicros)? + rise(N::CpuSystemMicros)?;
            let all = busy + rise(N::CpuIdleMicros)? + rise(N::CpuIowaitMicros).unwrap_or(0.0);
            (all > 0.0).then(|| busy / all)
        };
        Self {
            processes: Some(now.processes.len()),
            cpu_busy_share: busy_share(),
            memory_available_bytes: now.counters.get(N::MemoryAvailableBytes),
            clock_skew_seconds: read_at.map(|read_at| now.time.duration_since(read_at).as_secs_f64()),
            ..Self::default()
        }
    }
}
