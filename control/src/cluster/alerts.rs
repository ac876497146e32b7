//! The alerts that have called for an action, and the jobs that have yet to get it.

use std::collections::{BTreeMap, HashSet, VecDeque};

use jiff::Timestamp;
use relume_protocol::event::{Action, Alert, JobRef};
use relume_protocol::id::AlertId;
use serde::{Deserialize, Serialize};

/// A firing is known again until this many later ones have come.
const REMEMBERED: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Firing {
    pub alert: Alert,
    pub received: Timestamp,
    /// As they were when it came. A drain has none.
    pub jobs: Vec<JobRef>,
    /// It is about the node, so it holds for a job's later attempts there too.
    pub is_of_node: bool,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Alerts {
    pub pending: BTreeMap<AlertId, Firing>,
    seen: HashSet<AlertId>,
    order: VecDeque<AlertId>,
}

impl Alerts {
    pub fn has_seen(&self, id: &AlertId) -> bool {
        self.seen.contains(id)
    }

    pub(super) fn receive(&mut self, firing: Firing) {
        let id = firing.alert.id.clone();
        self.seen.insert(id.clone());
        self.order.push_back(id.clone());
        self.pending.insert(id, firing);
        if self.order.len() > REMEMBERED
            && let Some(oldest) = self.order.pop_front()
        {
            self.seen.remove(&oldest);
            self.pending.remove(&oldest);
        }
    }

    /// An action counts once it has started, however it ends.
    pub(super) fn answer(&mut self, action: &Action, about: Option<&JobRef>) {
        let Some((id, firing)) = action.alert.as_ref().and_then(|id| Some((id, self.pending.get_mut(id)?)))
        else {
            return;
        };
        firing.jobs.retain(|job| about.is_some_and(|about| about.job_id != job.job_id));
        if firing.jobs.is_empty() {
            self.pending.remove(id);
        }
    }
}
