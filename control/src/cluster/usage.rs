//! How much of the site each user's finished jobs have had, with the recent past counting most.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Resources;

const HALF_LIFE_S: f64 = 86_400.0;

/// Seconds of a CPU, of a byte and of a GPU.
pub type ResourceSeconds = [f64; 3];

/// Each user's, as of some time.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage(BTreeMap<u32, (Timestamp, ResourceSeconds)>);

fn fading(seconds: f64) -> f64 {
    (-seconds.max(0.0) / HALF_LIFE_S).exp2()
}

/// What counts of these resources, if they have been held for so long and until now.
pub fn held_for(resources: Resources, seconds: f64) -> ResourceSeconds {
    let counted_s = HALF_LIFE_S / std::f64::consts::LN_2 * (1.0 - fading(seconds));
    resources.amounts().map(|amount| amount as f64 * counted_s)
}

impl Usage {
    pub fn of(&self, uid: u32, now: Timestamp) -> ResourceSeconds {
        let Some((at, used)) = self.0.get(&uid) else { return ResourceSeconds::default() };
        used.map(|used| used * fading(now.duration_since(*at).as_secs_f64()))
    }

    pub(super) fn charge(&mut self, uid: u32, until: Timestamp, more: ResourceSeconds) {
        let until = self.0.get(&uid).map_or(until, |(at, _)| until.max(*at));
        let before = self.of(uid, until);
        self.0.insert(uid, (until, std::array::from_fn(|at| before[at] + more[at])));
    }
}
