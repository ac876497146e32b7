//! The `[modes]` and `[guards]` tables.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Mode;
use crate::event::ActionKind;
use crate::units::parse_duration;

/// Exceptions to the site's `mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Modes {
    pub checkpoint: Option<Mode>,
    pub restart: Option<Mode>,
    pub migrate: Option<Mode>,
    pub drain: Option<Mode>,
}

impl Modes {
    pub fn of(&self, action: ActionKind) -> Option<Mode> {
        match action {
            ActionKind::Checkpoint => self.checkpoint,
            ActionKind::Restart => self.restart,
            ActionKind::Migrate => self.migrate,
            ActionKind::Drain => self.drain,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guards {
    /// Automatic restarts, migrations and drains. One more opens the breaker.
    pub max_actions_per_hour: usize,
    /// The controller drains no node while this many are drained.
    pub max_drained_nodes: usize,
    /// This many jobs that stall within a minute are one incident.
    pub incident_jobs: usize,
    /// After a job has moved, until the controller may migrate it again.
    #[serde(deserialize_with = "read_duration", serialize_with = "write_duration")]
    pub cooldown: Duration,
    /// How long a node that has come back is the last choice for a job.
    #[serde(deserialize_with = "read_duration", serialize_with = "write_duration")]
    pub probation: Duration,
}

impl Default for Guards {
    fn default() -> Self {
        Self {
            max_actions_per_hour: 30,
            max_drained_nodes: 4,
            incident_jobs: 5,
            cooldown: Duration::from_secs(600),
            probation: Duration::from_secs(1800),
        }
    }
}

pub(super) fn read_duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    parse_duration(&String::deserialize(input)?).map_err(D::Error::custom)
}

fn write_duration<S: Serializer>(duration: &Duration, output: S) -> Result<S::Ok, S::Error> {
    output.collect_str(&humantime::format_duration(*duration))
}
