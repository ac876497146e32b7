//! The state of jobs, findings and nodes, as a fold over a journal.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use jiff::Timestamp;
use relume_protocol::event::{Action, Allows, Entry, Event, JobRef, Outcome, What};
use relume_protocol::frame::Skipped;
use relume_protocol::id::{FindingId, JobId, NodeName};

/// How many finished jobs are remembered. The journal has them all.
const FINISHED_JOBS: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub about: JobRef,
    pub node: Option<NodeName>,
    pub allows: Allows,
    /// Its current attempt has started and not ended.
    pub is_running: bool,
    pub outcome: Option<Outcome>,
    pub last_checkpoint: Option<(Timestamp, String)>,
    /// Those that have started and not ended.
    pub actions: Vec<Action>,
    /// The run of `relume run` that started the current attempt.
    runner: String,
}

#[derive(Debug, Default)]
pub struct Roster {
    pub jobs: BTreeMap<JobId, Job>,
    /// The `finding_opened` event of each open finding.
    pub findings: BTreeMap<FindingId, Event>,
    pub nodes: BTreeSet<NodeName>,
    finished: VecDeque<JobId>,
    /// The last sequence number of each writer.
    sequences: HashMap<String, u64>,
}

impl Roster {
    /// An entry that was seen before, or that an even later one of its writer overtook, changes nothing.
    pub fn apply(&mut self, entry: &Entry) -> Result<(), Skipped> {
        let last = self.sequences.entry(entry.origin.clone()).or_default();
        match entry.sequence.cmp(last) {
            std::cmp::Ordering::Less => return Err(Skipped::OutOfOrder),
            std::cmp::Ordering::Equal => return Err(Skipped::Repeated),
            std::cmp::Ordering::Greater => *last = entry.sequence,
        }
        match (&entry.event.what, &entry.event.about) {
            (What::FindingOpened(finding), _) => {
                drop(self.findings.insert(finding.id.clone(), entry.event.clone()))
            }
            (What::FindingClosed(finding), _) => drop(self.findings.remove(&finding.id)),
            (What::NodeJoined { node }, _) => drop(self.nodes.insert(node.clone())),
            (_, Some(about)) => self.apply_to_job(entry, about),
            (_, None) => {}
        }
        Ok(())
    }

    fn apply_to_job(&mut self, Entry { event, origin, .. }: &Entry, about: &JobRef) {
        let job = self.jobs.entry(about.job_id.clone()).or_insert_with(|| Job {
            about: about.clone(),
            node: None,
            allows: Allows::default(),
            is_running: false,
            outcome: None,
            last_checkpoint: None,
            actions: Vec::new(),
            runner: String::new(),
        });
        match &event.what {
            What::AttemptStarted { node, allows, .. } => {
                // A run that was killed in mid-action never said how it ended.
                if std::mem::replace(&mut job.runner, origin.clone()) != *origin {
                    job.actions.clear();
                }
                (job.about, job.node, job.allows) = (about.clone(), Some(node.clone()), *allows);
                (job.is_running, job.outcome) = (true, None);
            }
            What::AttemptEnded { .. } => job.is_running = false,
            What::CheckpointCompleted { path, .. } => job.last_checkpoint = Some((event.time, path.clone())),
            What::ActionStarted(action) => job.actions.push(action.clone()),
            What::ActionFinished { action, .. } | What::ActionWithheld(action) => {
                job.actions.retain(|open| open.id != action.id);
            }
            What::JobFinished { outcome, .. } => {
                (job.is_running, job.outcome, job.actions) = (false, Some(*outcome), Vec::new());
                self.finished.push_back(about.job_id.clone());
                self.forget_oldest();
            }
            _ => {}
        }
    }

    fn forget_oldest(&mut self) {
        if self.finished.len() > FINISHED_JOBS
            && let Some(oldest) = self.finished.pop_front()
            && self.jobs.get(&oldest).is_some_and(|job| job.outcome.is_some())
        {
            self.jobs.remove(&oldest);
        }
    }
}
