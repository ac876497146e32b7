//! All that a collector derives from the journal, as of one entry. It is JSON.
//!
//! Once a journal has been trimmed, a snapshot is the only record of what came before. So this is a stored format: a field
//! that is added to any of its parts needs a default.

use relume_analytics::forecast::Forecaster;
use relume_control::cluster::ClusterState;
use relume_control::predictors::Predictors;
use relume_protocol::event::Entry;
use serde::{Deserialize, Serialize};

use crate::metrics::Tally;

const VERSION: u32 = 1;

#[derive(Default, Deserialize)]
pub struct Snapshot {
    /// [`Forecaster::fingerprint`] of what a job log had taught before the first entry.
    pub job_log: u64,
    pub cluster: ClusterState,
    pub predictors: Predictors,
    pub tally: Tally,
}

/// A snapshot whose parts are at work elsewhere.
#[derive(Serialize)]
pub struct SnapshotOf<'a> {
    pub job_log: u64,
    pub cluster: &'a ClusterState,
    pub predictors: &'a Predictors,
    pub tally: &'a Tally,
}

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("the journal's snapshot was written by a newer relume (format {0}); use that release")]
    Newer(u32),
    #[error("the journal's snapshot is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    state: T,
}

impl SnapshotOf<'_> {
    pub fn encode(self) -> String {
        serde_json::to_string(&Versioned { version: VERSION, state: self })
            .expect("its maps have text or numbers as keys")
    }
}

impl Snapshot {
    pub fn decode(json: &str) -> Result<Self, SnapshotError> {
        match serde_json::from_str(json)? {
            Versioned { version: ..=VERSION, state: serde::de::IgnoredAny } => {
                Ok(serde_json::from_str::<Versioned<_>>(json)?.state)
            }
            Versioned { version, .. } => Err(SnapshotError::Newer(version)),
        }
    }

    /// The state before a journal's first entry: `base`, or else that of a new site. Its forecasts start from `taught`,
    /// unless they did so in `base` already.
    pub fn before_first_entry(base: Option<&str>, taught: &Forecaster) -> Result<Self, SnapshotError> {
        let mut snapshot = base.map(Self::decode).transpose()?.unwrap_or_default();
        if snapshot.job_log != taught.fingerprint() && taught.fingerprint() != 0 {
            snapshot.job_log = taught.fingerprint();
            snapshot.predictors.start_forecasts_from(taught.clone());
        }
        Ok(snapshot)
    }

    pub fn apply(&mut self, entry: &Entry) {
        if self.predictors.apply(&mut self.cluster, entry).is_ok() {
            self.tally.count(&entry.event);
        }
    }

    pub fn encode(&self) -> String {
        let Self { job_log, cluster, predictors, tally } = self;
        SnapshotOf { job_log: *job_log, cluster, predictors, tally }.encode()
    }
}
