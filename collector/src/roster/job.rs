//! One job, as its entries leave it.

use jiff::Timestamp;
use relume_protocol::event::{
    Action, ActionKind, Allows, Departure, Entry, JobRef, Outcome, Reason, Submitted, What,
};
use relume_protocol::id::{JobId, NodeName};

use super::{Prospects, Work};

/// How many of a job's latest moves, and of the nodes that would not start it, are remembered.
const REMEMBERED: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub about: JobRef,
    pub node: Option<NodeName>,
    pub allows: Allows,
    /// Its current attempt has started and not ended.
    pub is_running: bool,
    pub has_run: bool,
    pub slurm_job: Option<u32>,
    /// How many it runs on.
    pub nodes: u32,
    /// Slurm has it in its queue again.
    pub is_requeued: bool,
    pub outcome: Option<Outcome>,
    /// Why it has failed.
    pub failure: Option<String>,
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
    pub(crate) fn new(about: JobRef) -> Self {
        Self {
            about,
            node: None,
            allows: Allows::default(),
            is_running: false,
            has_run: false,
            slurm_job: None,
            nodes: 1,
            is_requeued: false,
            outcome: None,
            failure: None,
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

    /// From one job's own entries, for a job that the roster has forgotten.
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
        self.placement.as_ref().filter(|placement| placement.ending.is_none() && self.outcome.is_none())
    }

    /// Whether it waits for a node, and no guard stands between it and one.
    pub fn is_queued(&self) -> bool {
        let has_left = |placement: &Placement| match placement.ending {
            Some((Departure::RunnerLost | Departure::Fenced, _)) => !placement.has_started,
            ref ending => ending.is_some(),
        };
        self.submitted.is_some() && self.outcome.is_none() && self.placement.as_ref().is_none_or(has_left)
    }

    /// The id of its processes on the nodes where its runner is not.
    pub fn unwrapped_id(&self) -> Option<JobId> {
        self.about.job_id.unwrapped(self.slurm_job?)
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
        self.moving().filter(|_| self.moved_from == self.placement_number())
    }

    pub(super) fn apply(&mut self, entry: &Entry, about: &JobRef) {
        let time = entry.event.time;
        match &entry.event.what {
            What::JobSubmitted(submitted) => {
                (self.allows, self.submitted) = (submitted.allows, Some(submitted.clone()))
            }
            What::JobPlaced { node, placement } => {
                self.placement = Some(Placement {
                    number: *placement,
                    node: node.clone(),
                    time,
                    has_started: false,
                    ending: None,
                });
                (self.node, self.is_running) = (Some(node.clone()), false);
            }
            What::PlacementEnded { reason, detail, .. } => {
                let Some(placement) = &mut self.placement else { return };
                (placement.ending, self.is_running) = (Some((*reason, detail.clone())), false);
                if !placement.has_started {
                    remember(&mut self.refusals, placement.clone());
                }
            }
            What::AttemptStarted { node, allows, slurm_job, slurm_nodes, .. } => {
                // A run that was killed in mid-action never said how it ended, and a cancel was meant for that run.
                if std::mem::replace(&mut self.runner, entry.origin.clone()) != entry.origin
                    && self.submitted.is_none()
                {
                    (self.actions, self.cancel) = (Vec::new(), None);
                }
                self.resuming = self.actions.extract_if(.., |action| action.is_restart_in_place()).last();
                (self.about, self.node, self.allows) = (about.clone(), Some(node.clone()), *allows);
                (self.is_running, self.has_run, self.outcome) = (true, true, None);
                self.placement.iter_mut().for_each(|placement| placement.has_started = true);
                (self.refusals, self.failure, self.gives_way) = (Vec::new(), None, false);
                (self.slurm_job, self.nodes, self.is_requeued) =
                    (*slurm_job, slurm_nodes.unwrap_or(1).max(1), false);
            }
            What::JobRequeued { .. } => {
                (self.is_requeued, self.is_running, self.actions) = (true, false, Vec::new())
            }
            What::AttemptEnded { .. } => self.is_running = false,
            What::CheckpointCompleted { path, .. } => self.last_checkpoint = Some((time, path.clone())),
            What::CheckpointStored { .. } => self.last_stored = Some(time),
            What::CancelRequested { .. } if self.outcome.is_none() => self.cancel = Some(entry.clone()),
            What::ActionStarted(action) => {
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
            What::ActionFinished { action, .. } | What::ActionWithheld(action) => {
                self.resuming.take_if(|open| open.id == action.id);
                // Slurm had no room, so the job has not been disturbed.
                let is_refused =
                    matches!(entry.event.what, What::ActionWithheld(_)) && action.exclude.is_some();
                if self.actions.extract_if(.., |open| open.id == action.id).count() > 0 && is_refused {
                    self.moves.pop();
                }
            }
            What::JobFinished { outcome, detail, .. } => {
                self.resuming = None;
                self.failure = (*outcome == Outcome::Failed).then(|| detail.clone());
                (self.is_running, self.outcome, self.actions, self.cancel) =
                    (false, Some(*outcome), Vec::new(), None);
            }
            _ => {}
        }
    }
}
