//! What the diagnoser tells the controller of each job.

use std::time::Duration;

use relume_protocol::event::{FindingKind, Loss};
use relume_protocol::id::FindingId;
use relume_protocol::sample::JobSample;
use relume_protocol::units::seconds;
use serde::{Deserialize, Serialize};

use super::{PhaseName, RankUse};
use crate::hold::in_hundredths;

/// A symptom with less confidence is reported, and no more.
pub const CONFIDENT: f64 = 0.7;
/// A fault that costs a job less of its time is not worth a save.
pub const HARMFUL_SHARE: f64 = 0.2;
/// Below this share of its memory limit, only the time that a job has left is a reason to act.
pub const LOWEST_BRINK: f64 = 0.88;
/// A job's end counts as before its limit only with this margin.
pub const END_MARGIN: f64 = 1.25;
const ASSUMED_BYTES_PER_SECOND: f64 = 300e6;

/// What a restart for a leak is given beyond its saves: the time to notice, to decide and to stop.
pub fn leak_margin(interval: Duration) -> Duration {
    5 * interval + Duration::from_secs(1)
}

/// What a fault is doing to a job, measured apart from the model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Harm {
    /// The share of its time that it waits for a CPU.
    Waiting {
        share: f64,
    },
    /// `is_rising` if its memory has lately passed its earlier peak.
    NearingLimit {
        time_left: Duration,
        used_share: f64,
        is_rising: bool,
    },
    Stalled,
    /// The share of its time that it loses to a fault of this kind, whose cause is on its node.
    Hindered {
        kind: FindingKind,
        share: f64,
    },
    /// A GPU that it uses may fail at any moment, or has.
    Endangered,
    /// No action is known to help.
    Reported {
        share: Option<f64>,
    },
}

impl Harm {
    pub(super) fn loss(self) -> Option<Loss> {
        let lost = |share| Loss { lost_share: Some(in_hundredths(share)), time_left_s: None };
        match self {
            Self::Waiting { share } | Self::Hindered { share, .. } => Some(lost(share)),
            Self::NearingLimit { time_left, .. } => {
                Some(Loss { lost_share: None, time_left_s: Some(time_left.as_secs()) })
            }
            Self::Stalled => Some(lost(1.0)),
            Self::Endangered => None,
            Self::Reported { share } => share.map(lost),
        }
    }
}

/// A finding that is open, and whose cause shows in the latest sample.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Symptom {
    pub finding: FindingId,
    pub confidence: f64,
    pub harm: Harm,
}

/// A job as of the latest sample.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assessment {
    pub job: JobSample,
    pub cpu_cores: f64,
    pub wait_share: Option<f64>,
    pub io_bytes_per_second: Option<f64>,
    /// What it sends to other nodes and gets from them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_bytes_per_second: Option<f64>,
    pub memory_bytes: Option<u64>,
    /// At its recent pace.
    pub time_to_end: Option<Duration>,
    /// Some finding is open, whether or not it has a symptom now.
    pub has_findings: bool,
    pub symptoms: Vec<Symptom>,
    /// Over as much of the attempt as this diagnoser has seen.
    #[serde(default)]
    pub mean_cores: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<RankUse>,
    /// How many it has on this node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank_count: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_memory_bytes: Option<u64>,
    /// In cards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpus_busy: Option<f64>,
    /// A card that it uses has failed so that no save could be made from it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_lost_gpu: bool,
    /// While its memory grows steadily: the bytes in a second, and the time until its limit at that rate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_forecast: Option<(f64, Duration)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phase_name: Option<PhaseName>,
    /// Its share of its node's power, without the idle power. The collector adds it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watts: Option<f64>,
}

impl Assessment {
    /// Of a job of which nothing has been measured.
    pub fn of(job: JobSample) -> Self {
        Self {
            job,
            cpu_cores: 0.0,
            wait_share: None,
            io_bytes_per_second: None,
            network_bytes_per_second: None,
            memory_bytes: None,
            time_to_end: None,
            has_findings: false,
            symptoms: Vec::new(),
            mean_cores: None,
            ranks: Vec::new(),
            rank_count: None,
            gpu_memory_bytes: None,
            gpus_busy: None,
            has_lost_gpu: false,
            memory_forecast: None,
            phase_name: None,
            watts: None,
        }
    }

    /// As measured, or else a second and its memory written at a modest rate.
    pub fn save_time(&self) -> Duration {
        let assumed = 1.0 + self.memory_bytes.unwrap_or(0) as f64 / ASSUMED_BYTES_PER_SECOND;
        seconds(self.job.save_time.map_or(assumed, |measured| measured.as_secs_f64()))
    }

    /// A controller acts on no other symptom, and its policy and guards withhold more.
    pub fn may_lead_to_action(&self, symptom: &Symptom, interval: Duration) -> bool {
        symptom.confidence >= CONFIDENT
            && match symptom.harm {
                Harm::Stalled | Harm::Endangered => true,
                Harm::Waiting { share } | Harm::Hindered { share, .. } => share >= HARMFUL_SHARE,
                Harm::NearingLimit { time_left, used_share, is_rising } => {
                    let earliest = 4 * self.save_time() + leak_margin(interval);
                    is_rising && (used_share >= LOWEST_BRINK || time_left <= earliest)
                }
                Harm::Reported { .. } => false,
            }
    }
}
