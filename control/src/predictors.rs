//! What the journal teaches of what is to come: how likely each node is to fail, and how long each job will run.
//!
//! A collector's forecaster may start from a job log of its own, so none of this is part of the cluster's state.

use jiff::Timestamp;
use relume_analytics::cadence::Hazard;
use relume_analytics::diagnoser::Assessment;
use relume_analytics::forecast::{Forecast, Forecaster, Remaining, Ticket, Traits};
use relume_analytics::recording::name_hash;
use relume_protocol::event::{Entry, Event, EventKind, Outcome};
use relume_protocol::frame::Skipped;
use relume_protocol::id::{JobId, NodeName};
use serde::{Deserialize, Serialize};

use crate::cluster::{ClusterState, Job};
use crate::hash::QuickMap;

/// A forecast sways a decision only if it draws on this many like jobs.
const ALIKE_FOR_DECISIONS: usize = 3;

pub fn unix_seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Predictors {
    pub hazard: Hazard<NodeName>,
    pub forecaster: Forecaster,
    /// Of each unfinished job, as of its submission or its first start.
    forecasts: QuickMap<JobId, (Ticket, Forecast)>,
}

impl Predictors {
    /// Drops what the journal has taught of runtimes.
    pub fn start_forecasts_from(&mut self, forecaster: Forecaster) {
        self.forecaster = forecaster;
        self.forecasts.clear();
    }

    /// Applies the entry to the cluster's state, and learns from it if it counts there.
    pub fn apply(&mut self, cluster: &mut ClusterState, entry: &Entry) -> Result<(), Skipped> {
        let Event { time, what, about } = &entry.event;
        let was_lost = what.node().and_then(|node| cluster.nodes.get(node)).map(|node| node.is_lost);
        let is_current = cluster.is_of_current_placement(entry);
        cluster.apply(entry)?;
        let now = unix_seconds(*time);
        match (what, was_lost) {
            _ if !is_current => {}
            (EventKind::NodeLost { node }, Some(false)) if !entry.is_from_runner() => {
                self.hazard.failed(now, node)
            }
            (EventKind::NodeJoined { node }, Some(true)) => self.hazard.repaired(now, node.clone()),
            (EventKind::NodeJoined { .. }, None) | (EventKind::NodeForgotten { .. }, _) => {
                self.hazard.resize(now, cluster.nodes.count())
            }
            _ => {
                if let Some(job) = about.as_ref().and_then(|about| cluster.jobs.get(&about.job_id)) {
                    self.learn_runtime(&entry.event, job);
                }
            }
        }
        Ok(())
    }

    fn learn_runtime(&mut self, event: &Event, job: &Job) {
        let (now, id) = (unix_seconds(event.time), &job.about.job_id);
        match event.what {
            EventKind::JobSubmitted(_) | EventKind::AttemptStarted { .. } => {
                let (ticket, _) = *self
                    .forecasts
                    .entry(id.clone())
                    .or_insert_with(|| self.forecaster.submit(now, traits(job)));
                if job.has_run {
                    self.forecaster.start(now, ticket);
                }
            }
            EventKind::JobFinished { outcome, .. } => {
                let runtime_s = (outcome != Outcome::Cancelled && job.parts.is_none())
                    .then(|| job.work.elapsed_s(event.time));
                if let Some((ticket, _)) = self.forecasts.remove(id) {
                    self.forecaster.end(now, ticket, runtime_s);
                }
            }
            _ => {}
        }
    }

    /// Of a sweep, that of one task.
    pub fn forecast(&self, job: &Job) -> Option<Forecast> {
        self.forecasts.get(&job.about.job_id).map(|(_, forecast)| *forecast).filter(|it| !it.is_blind)
    }

    /// By the job's own pace if it shows one, and else by history.
    pub fn remaining(&self, job: &Job, seen: Option<&Assessment>, now: Timestamp) -> Option<Remaining> {
        if job.outcome().is_some() {
            return None;
        }
        let paced = seen.and_then(|seen| seen.time_to_end).map(|left| Remaining::paced(left.as_secs_f64()));
        paced.or_else(|| Some(self.forecast(job)?.after(job.work.elapsed_s(now))))
    }

    /// The same, if it is sure enough to go without a save or an action for.
    pub fn surely_remaining(&self, job: &Job, seen: &Assessment, now: Timestamp) -> Option<Remaining> {
        let is_usual = self.forecast(job).is_some_and(|it| it.alike >= ALIKE_FOR_DECISIONS);
        if seen.time_to_end.is_some() || is_usual { self.remaining(job, Some(seen), now) } else { None }
    }
}

fn traits(job: &Job) -> Traits {
    Traits {
        user: name_hash(&job.about.job_id.owner().unwrap_or_default().to_string()),
        program: name_hash(job.program_name()),
        queue: 0,
        processors: job.resources().cpus.max(1),
        request_s: job.terms().time_s.filter(|&seconds| seconds > 0).map(f64::from),
    }
}
