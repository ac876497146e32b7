//! Actions that a person has asked for. No mode, pause or breaker holds these back.

use std::time::Duration;

use relume_protocol::event::{Action, ActionKind, Outcome, Reason, What};
use relume_protocol::id::JobId;

use super::{Controller, guards, policy};
use crate::roster::Request;

/// For a job whose saves have not been timed.
const FIRST_SAVE_WITHIN: Duration = Duration::from_secs(60);

impl Controller {
    /// A request that was made before this term may be of any age.
    pub(super) fn expire_requests(&mut self) {
        for Request { about, action, .. } in self.roster.requests.values().cloned().collect::<Vec<_>>() {
            self.record(
                What::withheld(action, Reason::Expired, "the controller changed first; ask again"),
                Some(about),
            );
        }
    }

    pub(super) fn answer_requests(&mut self) {
        for request in self.roster.requests.values().cloned().collect::<Vec<_>>() {
            match self.plan(&request) {
                Ok(action) => {
                    let about = self.roster.jobs[&request.about.job_id].about.clone();
                    if action.is_takeover() {
                        self.end_actions(&about, None, Outcome::Cancelled, "the job was moved by force");
                    }
                    self.begin(Some(about), action);
                }
                Err((reason, detail)) => {
                    self.record(What::withheld(request.action, reason, detail), Some(request.about))
                }
            }
        }
    }

    /// How long a save of the job may take.
    pub(super) fn save_within_ms(&self, id: &JobId) -> u64 {
        let summary = self
            .roster
            .jobs
            .get(id)
            .and_then(|job| self.sight.summary(self.now.monotonic, job.node.as_ref()?));
        let timed = summary
            .and_then(|it| it.jobs.iter().find(|seen| seen.job.id == *id && seen.job.save_time.is_some()));
        timed.map_or(FIRST_SAVE_WITHIN, policy::save_deadline).as_millis() as u64
    }

    fn plan(&self, Request { about, action, force }: &Request) -> Result<Action, (Reason, String)> {
        let stale = || (Reason::StaleAttempt, "the job is not running just now".to_owned());
        let job =
            self.roster.jobs.get(&about.job_id).filter(|job| job.outcome.is_none()).ok_or_else(stale)?;
        let node = job.node.clone().ok_or_else(stale)?;
        // Its runner is known to be gone, so there is nothing to save or to stop.
        let is_lost = job.submitted.is_some()
            && job.live_placement().is_none()
            && action.action != ActionKind::Checkpoint;
        let (is_move, force) = (action.action == ActionKind::Migrate || is_lost, &(*force || is_lost));
        let can_ask = job.allows.checkpoint || job.allows.stop_to_save;
        let saves_first = match action.action {
            ActionKind::Restart => can_ask && !force,
            _ => !(is_move && *force),
        };
        let to = is_move
            .then(|| {
                self.choose_node(job, |it| {
                    (is_lost || *it != node) && action.to.as_ref().is_none_or(|to| it == to)
                })
            })
            .flatten();
        let planned = Action {
            exclude: job.exclusion(&node).filter(|_| is_move),
            node,
            to,
            save_within_ms: saves_first.then(|| self.save_within_ms(&about.job_id)),
            ..action.clone()
        };

        let is_unread = self
            .term
            .open
            .get(&about.job_id)
            .is_some_and(|open| job.actions.iter().all(|it| it.id != open.action.id));
        if is_move && !job.can_move() {
            Err((Reason::NotSubmitted, guards::CANNOT_MOVE.into()))
        } else if planned.exclude.is_some() && (*force || action.to.is_some()) {
            Err((Reason::NotSubmitted, "Slurm places this job, so --to and --force do not apply".into()))
        } else if job.is_queued() || !(job.is_running || (is_move && *force)) {
            Err(stale())
        } else if is_unread
            || job.departing().is_some_and(Action::is_takeover)
            || (self.is_busy(about) && !(is_move && *force))
        {
            Err((Reason::Busy, "another action is under way".into()))
        } else if let Some(objection) = guards::undeclared(&planned, job.allows) {
            Err(objection)
        } else if is_move && !planned.is_move() {
            let nodes = action
                .to
                .as_ref()
                .map_or_else(|| "no other node is".into(), |to| format!("{to} is not another node that is"));
            Err((Reason::NoFreeNode, format!("{nodes} up, undrained, and free for it")))
        } else if !planned.is_takeover() && self.sight.expiry(self.now.monotonic, &planned.node).is_none() {
            let remedy = if job.submitted.is_some() {
                "; if it is down, `migrate --force` moves the job without it"
            } else {
                ""
            };
            Err((Reason::NodeSilent, format!("{} is not heard from{remedy}", planned.node)))
        } else {
            Ok(planned)
        }
    }
}
