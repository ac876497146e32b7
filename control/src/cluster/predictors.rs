//! What the journal teaches of what is to come: how likely each node is to fail, and how long each job will run.

use jiff::Timestamp;
use relume_analytics::cadence::Hazard;
use relume_analytics::diagnoser::Assessment;
use relume_analytics::forecast::{Forecast, Forecaster, Remaining, Ticket, Traits};
use relume_analytics::recording::name_hash;
use relume_protocol::event::{Cadence, Event, EventKind, Outcome, Reason, Terms};
use relume_protocol::id::NodeName;

use super::{Job, Nodes};

/// A forecast sways a decision only if it draws on this many like jobs.
const ALIKE_FOR_DECISIONS: usize = 3;

pub fn unix_seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

#[derive(Debug, Default)]
pub struct Predictors {
    pub hazard: Hazard<NodeName>,
    pub forecaster: Forecaster,
}

/// One job's part of that.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prospects {
    ticket: Option<Ticket>,
    /// As of its submission or its first start.
    pub forecast: Option<Forecast>,
    /// From its submission to its deadline.
    pub window_s: Option<f64>,
    pub crashes: u32,
    /// How long its last copy to the store took.
    pub copy_s: Option<f64>,
    /// These two are what was last said of its current attempt. The second is when, and the two ends.
    pub cadence: Option<Cadence>,
    pub end: Option<[Timestamp; 3]>,
    /// Why it will miss its deadline.
    pub lateness: Option<String>,
}

impl Predictors {
    /// Before `nodes` have the event.
    pub(super) fn apply_to_nodes(&mut self, event: &Event, nodes: &Nodes) {
        let now = unix_seconds(event.time);
        match &event.what {
            EventKind::NodeLost { node } if nodes.get(node).is_some_and(|it| !it.is_lost) => {
                self.hazard.failed(now, node)
            }
            EventKind::NodeJoined { node } => match nodes.get(node) {
                None => self.hazard.resize(now, nodes.count() + 1),
                Some(known) if known.is_lost => self.hazard.repaired(now, node.clone()),
                Some(_) => {}
            },
            _ => {}
        }
    }

    /// After the job has it.
    pub(super) fn apply_to_job(&mut self, event: &Event, job: &mut Job) {
        let now = unix_seconds(event.time);
        if job.prospects.ticket.is_none()
            && matches!(event.what, EventKind::JobSubmitted(_) | EventKind::AttemptStarted { .. })
        {
            job.prospects.window_s =
                job.terms().deadline.map(|deadline| (unix_seconds(deadline) - now).max(1.0));
            let (ticket, forecast) = self.forecaster.submit(now, job.traits());
            job.prospects.ticket = Some(ticket);
            job.prospects.forecast = Some(forecast).filter(|it| !it.is_blind);
        }
        let (elapsed_s, it) = (job.work.elapsed_s(event.time), &mut job.prospects);
        match (&event.what, it.ticket) {
            (EventKind::AttemptStarted { .. }, Some(ticket)) => {
                self.forecaster.start(now, ticket);
                it.cadence = None;
                it.end = None;
            }
            (EventKind::JobFinished { outcome, .. }, Some(ticket)) => {
                let has_run_out = *outcome != Outcome::Cancelled;
                self.forecaster.end(now, ticket, has_run_out.then_some(elapsed_s));
                it.ticket = None;
            }
            (EventKind::ActionStarted(action), _) => {
                it.crashes += u32::from(matches!(action.reason, Reason::Crash | Reason::Stall | Reason::Hang))
            }
            (EventKind::CheckpointStored { copy_ms: Some(millis), .. }, _) => {
                it.copy_s = Some(*millis as f64 / 1000.0)
            }
            (EventKind::IntervalChosen(cadence), _) if event.about.as_ref() == Some(&job.about) => {
                it.cadence = Some(cadence.clone())
            }
            (EventKind::EndForecast { expected_end, latest_end }, _) => {
                it.end = Some([event.time, *expected_end, *latest_end])
            }
            (EventKind::DeadlineAtRisk { detail, .. }, _) => it.lateness = Some(detail.clone()),
            _ => {}
        }
    }
}

impl Job {
    fn traits(&self) -> Traits {
        Traits {
            user: name_hash(&self.about.job_id.owner().unwrap_or_default().to_string()),
            program: name_hash(&self.about.job),
            queue: 0,
            processors: self.submitted.as_ref().map_or(1, |it| it.slots),
            request_s: self
                .submitted
                .as_ref()
                .and_then(|it| it.terms.time_s)
                .filter(|&seconds| seconds > 0)
                .map(f64::from),
        }
    }

    /// By its own pace if it shows one, and else by history.
    pub fn remaining(&self, seen: Option<&Assessment>, now: Timestamp) -> Option<Remaining> {
        if self.outcome().is_some() {
            return None;
        }
        let paced = seen.and_then(|seen| seen.time_to_end).map(|left| Remaining::paced(left.as_secs_f64()));
        paced.or_else(|| Some(self.prospects.forecast?.after(self.work.elapsed_s(now))))
    }

    /// The same, if it is sure enough to go without a save or an action for.
    pub fn surely_remaining(&self, seen: &Assessment, now: Timestamp) -> Option<Remaining> {
        let is_usual = self.prospects.forecast.is_some_and(|it| it.alike >= ALIKE_FOR_DECISIONS);
        if seen.time_to_end.is_some() || is_usual { self.remaining(Some(seen), now) } else { None }
    }

    pub fn terms(&self) -> Terms {
        self.submitted.as_ref().map(|it| it.terms).unwrap_or_default()
    }
}
