//! One job, as its entries leave it.

use jiff::Timestamp;
use relume_protocol::event::{
    Action, ActionKind, Allows, Departure, Entry, EventKind, JobRef, Outcome, Reason, Submitted,
};
use relume_protocol::id::{JobId, NodeName};

use super::{Prospects, Work};

/// How many of a job's latest moves, and of the nodes that would not start it, are remembered.
const REMEMBERED: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    /// It waits for a node, and no guard stands between it and one.
    Queued,
    /// It has a runner, or a node that is to start one, and no attempt runs.
    Starting,
    Running,
    /// Its runner is gone, and may have left processes behind. Only a takeover gives it another node.
    Lost,
    /// Slurm has it in its queue again.
    Requeued,
    Finished {
        outcome: Outcome,
        detail: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub about: JobRef,
    pub node: Option<NodeName>,
    pub allows: Allows,
    pub state: JobState,
    pub has_run: bool,
    pub slurm_job: Option<u32>,
    /// How many it runs on.
    pub nodes: u32,

    pub last_checkpoint: Option<(Timestamp, String)>,
    pub last_stored: Option<Timestamp>,
    pub work: Work,
    pub prospects: Prospects,
    /// Those that have started and not ended.
    pub actions: Vec<Action>,
    /// The restart that has started its attempt, until the runner says how that went. It keeps no other action out.
    pub resuming: Option<Action>,
    /// Its `cancel_requested`.
    pub cancel: Option<Entry>,
    pub submitted: Option<Submitted>,
    /// Its latest attempt was asked to give way, so it waits its turn like a new job.
    pub gives_way: bool,
    pub queue_position: u64,
    pub placement: Option<Placement>,
    /// The placement that its latest move began in.
    pub moved_from: u32,
    /// When each move began, oldest first.
    pub moves: Vec<Timestamp>,
    /// When an alert last had it restarted.
    pub alert_restart: Option<Timestamp>,
    /// The placements that did not start, since it last ran.
    pub refusals: Vec<Placement>,
    /// The run of the runner that started the current attempt.
    runner: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub number: u32,
    pub node: NodeName,
    /// When it was made, on a collector's clock.
    pub time: Timestamp,
    pub has_started: bool,
    pub ending: Option<(Departure, String)>,
}

fn remember<T>(list: &mut Vec<T>, item: T) {
    list.push(item);
    list.drain(..list.len().saturating_sub(REMEMBERED));
}

impl Job {
    pub fn new(about: JobRef) -> Self {
        Self {
            about,
            node: None,
            allows: Allows::default(),
            state: JobState::Starting,
            has_run: false,
            slurm_job: None,
            nodes: 1,

            last_checkpoint: None,
            last_stored: None,
            work: Work::default(),
            prospects: Prospects::default(),
            actions: Vec::new(),
            resuming: None,
            cancel: None,
            submitted: None,
            gives_way: false,
            queue_position: 0,
            placement: None,
            moved_from: 0,
            moves: Vec::new(),
            alert_restart: None,
            refusals: Vec::new(),
            runner: String::new(),
        }
    }

    /// From one job's own entries, for a job that the cluster's state has forgotten.
    pub fn of(entries: &[Entry]) -> Option<Self> {
        let mut job = Self::new(entries.first()?.event.about.clone()?);
        for entry in entries {
            job.apply(entry, entry.event.about.as_ref()?);
            job.work.apply(&entry.event);
        }
        Some(job)
    }

    /// The placement whose runner has the job, as far as the journal knows.
    pub fn live_placement(&self) -> Option<&Placement> {
        self.placement.as_ref().filter(|placement| placement.ending.is_none() && self.outcome().is_none())
    }

    pub fn is_queued(&self) -> bool {
        self.state == JobState::Queued
    }

    pub fn is_running(&self) -> bool {
        self.state == JobState::Running
    }

    pub fn outcome(&self) -> Option<Outcome> {
        if let JobState::Finished { outcome, .. } = self.state { Some(outcome) } else { None }
    }

    /// Why it has failed.
    pub fn failure(&self) -> Option<&str> {
        if let JobState::Finished { outcome: Outcome::Failed, detail } = &self.state {
            Some(detail)
        } else {
            None
        }
    }

    /// The id of its processes on the nodes where its runner is not.
    pub fn unwrapped_id(&self) -> Option<JobId> {
        self.about.job_id.unwrapped(self.slurm_job?)
    }

    /// Only a submitted job takes any.
    pub fn slots(&self) -> u32 {
        self.submitted.as_ref().map_or(0, |submitted| submitted.slots)
    }

    pub fn can_move(&self) -> bool {
        self.submitted.is_some() || self.allows.requeue
    }

    /// The `exclude` of a migration away from `node`.
    pub fn exclusion(&self, node: &NodeName) -> Option<NodeName> {
        self.allows.requeue.then(|| node.clone())
    }

    pub fn placement_number(&self) -> u32 {
        self.placement.as_ref().map_or(0, |placement| placement.number)
    }

    /// The open action that takes it to another node.
    pub fn moving(&self) -> Option<&Action> {
        self.actions.iter().find(|action| action.to.is_some())
    }

    /// The same, until the job has been placed anew.
    pub fn departing(&self) -> Option<&Action> {
        if self.moved_from == self.placement_number() { self.moving() } else { None }
    }

    /// `None` if the event leaves the state as it is.
    fn state_after(&self, event: &EventKind) -> Option<JobState> {
        Some(match (event, &self.state) {
            (_, JobState::Finished { .. }) if self.submitted.is_some() => return None,
            // A job of `relume run` that has failed may be run again.
            (EventKind::AttemptStarted { .. }, _) => JobState::Running,
            (EventKind::JobFinished { outcome, detail, .. }, _) => {
                JobState::Finished { outcome: *outcome, detail: detail.clone() }
            }
            (_, JobState::Finished { .. }) => return None,
            (EventKind::JobSubmitted(_), _) => JobState::Queued,
            (EventKind::JobPlaced { .. }, _) | (EventKind::AttemptEnded { .. }, JobState::Running) => {
                JobState::Starting
            }
            (EventKind::JobRequeued { .. }, _) => JobState::Requeued,
            (EventKind::PlacementEnded { reason, .. }, _) => {
                let has_left_processes = self.placement.as_ref()?.has_started
                    && matches!(reason, Departure::RunnerLost | Departure::Fenced);
                if has_left_processes || self.submitted.is_none() { JobState::Lost } else { JobState::Queued }
            }
            _ => return None,
        })
    }

    pub(super) fn apply(&mut self, entry: &Entry, about: &JobRef) {
        if let Some(state) = self.state_after(&entry.event.what) {
            self.state = state;
        }
        let time = entry.event.time;
        match &entry.event.what {
            EventKind::JobSubmitted(submitted) => {
                self.allows = submitted.allows;
                self.submitted = Some(submitted.clone());
            }
            EventKind::JobPlaced { node, placement } => {
                self.placement = Some(Placement {
                    number: *placement,
                    node: node.clone(),
                    time,
                    has_started: false,
                    ending: None,
                });
                self.node = Some(node.clone());
            }
            EventKind::PlacementEnded { reason, detail, .. } => {
                let Some(placement) = &mut self.placement else { return };
                placement.ending = Some((*reason, detail.clone()));
                if !placement.has_started {
                    remember(&mut self.refusals, placement.clone());
                }
            }
            EventKind::AttemptStarted { node, allows, slurm_job, slurm_nodes, .. } => {
                // A run that was killed in mid-action never said how it ended, and a cancel was meant for that run.
                if std::mem::replace(&mut self.runner, entry.origin.clone()) != entry.origin
                    && self.submitted.is_none()
                {
                    self.actions = Vec::new();
                    self.cancel = None;
                }
                self.resuming = self.actions.extract_if(.., |action| action.is_restart_in_place()).last();
                self.about = about.clone();
                self.node = Some(node.clone());
                self.allows = *allows;
                self.has_run = true;
                if let Some(placement) = &mut self.placement {
                    placement.has_started = true;
                }
                self.refusals = Vec::new();
                self.gives_way = false;
                self.slurm_job = *slurm_job;
                self.nodes = slurm_nodes.unwrap_or(1).max(1);
            }
            EventKind::JobRequeued { .. } => {
                self.actions = Vec::new();
            }
            EventKind::CheckpointCompleted { path, .. } => self.last_checkpoint = Some((time, path.clone())),
            EventKind::CheckpointStored { .. } => self.last_stored = Some(time),
            EventKind::CancelRequested { .. } if self.outcome().is_none() => {
                self.cancel = Some(entry.clone())
            }
            EventKind::ActionStarted(action) => {
                if action.is_move() {
                    self.moved_from = self.placement_number();
                    remember(&mut self.moves, time);
                }
                if action.alert.is_some() && action.action == ActionKind::Restart {
                    self.alert_restart = Some(time);
                }
                self.gives_way = action.reason == Reason::GivingWay;
                self.actions.push(action.clone());
            }
            EventKind::ActionFinished { action, .. } | EventKind::ActionWithheld(action) => {
                self.resuming.take_if(|open| open.id == action.id);
                // Slurm had no room, so the job has not been disturbed.
                let is_refused =
                    matches!(entry.event.what, EventKind::ActionWithheld(_)) && action.exclude.is_some();
                if self.actions.extract_if(.., |open| open.id == action.id).count() > 0 && is_refused {
                    self.moves.pop();
                }
            }
            EventKind::JobFinished { .. } => {
                self.resuming = None;
                self.actions = Vec::new();
                self.cancel = None;
            }
            _ => {}
        }
    }
}
