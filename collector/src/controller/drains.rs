//! A drained node gets no new job, from relume or from Slurm, and the jobs that can move leave it as room is found. The
//! controller itself drains a node that keeps failing.

use std::collections::BTreeMap;
use std::time::Duration;

use relume_protocol::command::Duty;
use relume_protocol::event::{Action, ActionKind, JobRef, Outcome, Reason, What};
use relume_protocol::health::SlurmDrain;
use relume_protocol::id::NodeName;

use super::Controller;

/// Two losses with a job within this time are no chance.
const REPEATED_WITHIN: Duration = Duration::from_secs(86_400);
/// The deadline of the action. The node stays drained after it.
const EMPTY_WITHIN: Duration = Duration::from_secs(3600);
const RETRY_AFTER: Duration = Duration::from_secs(300);

impl Controller {
    pub(super) fn tend_drains(&mut self) {
        if self.is_repeat_due {
            self.tell_slurm();
        }
        let mut drained: BTreeMap<NodeName, (Action, bool, Vec<JobRef>)> = BTreeMap::new();
        let mut failing = Vec::new();
        for (name, node) in self.roster.nodes.iter() {
            match (&node.drain, node.losses) {
                (Some(drain), _) => {
                    drop(drained.insert(name.clone(), (drain.clone(), node.is_draining, Vec::new())))
                }
                (None, [Some(first), _]) if self.now.is_within(REPEATED_WITHIN, first) => {
                    failing.push(name.clone())
                }
                (None, _) => {}
            }
        }
        for job in self.roster.jobs.values() {
            // One that has left counts until it has resumed.
            let left = job
                .moving()
                .filter(|_| job.departing().is_none() || job.is_queued())
                .map(|action| &action.node);
            let batch = job
                .node
                .as_ref()
                .filter(|_| job.allows.requeue && (job.is_running || !job.actions.is_empty()));
            for node in
                job.live_placement().map(|placement| &placement.node).into_iter().chain(left).chain(batch)
            {
                drained.get_mut(node).into_iter().for_each(|(.., jobs)| jobs.push(job.about.clone()));
            }
        }
        for (node, (drain, is_draining, mut jobs)) in drained {
            let now = self.now.monotonic;
            let parts = self.sight.summary(now, &node).into_iter().flat_map(|summary| &summary.jobs);
            let wrappers = parts.filter_map(|part| self.roster.wrapper_of(&part.job.id));
            jobs.extend(
                wrappers
                    .filter(|job| job.allows.requeue && job.node.as_ref() != Some(&node))
                    .map(|job| job.about.clone()),
            );
            jobs.iter().for_each(|about| self.evacuate(about, &drain));
            if !is_draining {
                continue;
            }
            let handled = self.handled(drain.id.as_str(), ActionKind::Drain);
            handled.retry_at = if handled.retry_at.is_zero() { now + EMPTY_WITHIN } else { handled.retry_at };
            let is_late = now >= handled.retry_at;
            let in_slurm = self.sight.report(now, &node).and_then(|report| report.slurm_drain.as_ref());
            let Some((outcome, detail)) = ending(jobs.len(), in_slurm, is_late) else { continue };
            self.forget_cause(drain.id.as_str());
            self.record(What::finished(drain, outcome, detail), None);
        }
        // One at a time, so that the cap on drained nodes sees each.
        for node in failing {
            let action = self.new_action(
                ActionKind::Drain,
                node.clone(),
                Reason::RepeatedLoss,
                "it was lost with a job twice within a day".into(),
            );
            if self.decide(node.as_str(), None, action, None) {
                return self.forget_cause(node.as_str());
            }
        }
    }

    /// Someone else's drain may end, and then ours takes its place.
    fn tell_slurm(&mut self) {
        let duties = self.roster.nodes.iter().filter_map(|(name, node)| {
            let reason =
                match (&node.drain, self.sight.report(self.now.monotonic, name)?.slurm_drain.as_ref()?) {
                    (None, SlurmDrain::NotAsked) | (Some(_), SlurmDrain::Ours | SlurmDrain::NoSlurm) => {
                        return None;
                    }
                    (drain, _) => drain.as_ref().map(|drain| drain.detail.clone()),
                };
            Some((name.clone(), Duty::Drain(reason)))
        });
        duties.collect::<Vec<_>>().into_iter().for_each(|(node, duty)| self.send_duty(&node, duty));
    }

    fn evacuate(&mut self, about: &JobRef, drain: &Action) {
        let (now, cause) = (self.now.monotonic, about.job_id.as_str());
        let job = &self.roster.jobs[&about.job_id];
        let node = job.node.clone().filter(|_| job.allows.requeue).unwrap_or_else(|| drain.node.clone());
        let is_ready = job.is_running && !self.is_busy(about) && self.sight.expiry(now, &node).is_some();
        let exclude = job.exclusion(&drain.node);
        let to = is_ready.then(|| self.choose_node(job, |_| true)).flatten();
        if !is_ready || now < self.handled(cause, ActionKind::Migrate).retry_at {
            return;
        }
        let action = Action {
            actor: drain.actor,
            save_within_ms: Some(self.save_within_ms(&about.job_id)),
            to,
            exclude,
            ..self.new_action(
                ActionKind::Migrate,
                node,
                Reason::Drain,
                format!("{} is being drained", drain.node),
            )
        };
        if self.decide(cause, Some(about.clone()), action, None) {
            self.handled(cause, ActionKind::Migrate).retry_at = now + RETRY_AFTER;
        }
    }
}

/// How a drain ends, if it does now, with this many jobs `left` that could move.
fn ending(left: usize, in_slurm: Option<&SlurmDrain>, is_late: bool) -> Option<(Outcome, String)> {
    Some(match in_slurm {
        Some(SlurmDrain::Failed(cause)) => {
            (Outcome::Failed, format!("Slurm has not drained it ({cause}); its agent keeps trying"))
        }
        Some(SlurmDrain::NotAsked | SlurmDrain::Unsure) => {
            return is_late.then(|| (Outcome::Failed, "Slurm does not answer".into()));
        }
        _ if left > 0 => {
            return is_late
                .then(|| (Outcome::Failed, format!("{left} jobs could not leave yet; it stays drained")));
        }
        Some(SlurmDrain::Ours) => {
            (Outcome::Succeeded, "it is drained in Slurm, and the jobs that can move have left".into())
        }
        Some(SlurmDrain::Others(reason)) => (
            Outcome::Succeeded,
            format!(
                "the jobs that can move have left; in Slurm it was closed already ({reason}), and stays so"
            ),
        ),
        None => (
            Outcome::Succeeded,
            "it has no submitted job, and gets none; any Slurm there is told once its agent answers".into(),
        ),
        Some(SlurmDrain::NoSlurm) => (Outcome::Succeeded, "it has no submitted job, and gets none".into()),
    })
}
