//! From a job's symptoms to actions.

use std::time::Duration;

use relume_analytics::diagnoser::{Assessment, Harm, Symptom};
use relume_protocol::event::{Action, ActionKind, FindingKind, Outcome, Reason, What};
use relume_protocol::id::NodeName;
use relume_protocol::sample::Phase;
use relume_protocol::units::seconds;

use super::Controller;
use super::actions::ACTION_WITHIN;
use super::policy::{self, Proposal};
use crate::health::Summary;

/// After an action that did not cure a finding; it doubles with each further one.
const RETRY_SAMPLES: u32 = 30;
/// A restart that waits for its save is called off once its leak has not been rising for this many samples.
const RECALL_SAMPLES: u32 = 4;
/// Between two precautionary checkpoints of one job.
const CHECKPOINT_COOLDOWN: Duration = Duration::from_secs(600);
/// A finding that no diagnoser has upheld for this long, and ten of its node's intervals, was left by one that is gone.
const UPHELD_WITHIN: Duration = Duration::from_secs(20);

impl Controller {
    pub(super) fn weigh(&mut self, summary: &Summary) {
        let now = self.now.monotonic;
        for finding in &summary.open_findings {
            self.term.findings.entry(finding.clone()).or_insert((now, now)).1 = now + 10 * summary.interval;
        }
        if summary.is_live {
            self.compare_ranks(summary);
        }
        for job in summary.jobs.iter().filter(|_| summary.is_live) {
            if let Some(open) = self.term.open.get_mut(&job.job.id)
                && matches!(job.job.phase, Phase::Saving | Phase::Stopping)
            {
                open.deadline = open.deadline.max(now + ACTION_WITHIN);
            }
            if job.has_findings {
                self.recall_if_cured(job);
            }
            // The gravest symptom comes last in a diagnosis.
            for symptom in job.symptoms.iter().rev() {
                match self.wrapper_seen(job, symptom) {
                    Some((node, whole)) => self.consider(summary, &node, &whole, symptom),
                    None => self.consider(summary, &summary.node, job, symptom),
                }
            }
        }
    }

    /// What one node of a Slurm job does to its part there, it does to the job, whose runner is on another.
    fn wrapper_seen(&self, part: &Assessment, symptom: &Symptom) -> Option<(NodeName, Assessment)> {
        let is_of_node =
            matches!(symptom.harm, Harm::Waiting { .. } | Harm::Hindered { .. } | Harm::Endangered);
        let job = self.roster.wrapper_of(&part.job.id).filter(|_| is_of_node)?;
        let summary = self.sight.summary(self.now.monotonic, job.node.as_ref()?).filter(|it| it.is_live)?;
        Some((
            summary.node.clone(),
            summary.jobs.iter().find(|seen| seen.job.id == job.about.job_id)?.clone(),
        ))
    }

    /// A fault that still holds has been judged afresh by then, under another id.
    pub(super) fn close_stale_findings(&mut self) {
        let now = self.now.monotonic;
        self.term
            .findings
            .retain(|id, (_, upheld)| self.roster.findings.contains_key(id) || now < *upheld + UPHELD_WITHIN);
        let mut stale = Vec::new();
        for (id, event) in &self.roster.findings {
            let (_, upheld) = *self.term.findings.entry(id.clone()).or_insert((now, now));
            if let What::FindingOpened(finding) = &event.what
                && finding.kind != FindingKind::NodeLagging
                && self.sight.flow_after(now, upheld) > UPHELD_WITHIN
            {
                stale.push((What::FindingClosed(finding.clone()), event.about.clone()));
            }
        }
        stale.into_iter().for_each(|(what, about)| self.record(what, about));
    }

    fn recall_if_cured(&mut self, job: &Assessment) {
        let Some(open) = self.term.open.get_mut(&job.job.id) else { return };
        let is_rising =
            |symptom: &Symptom| matches!(symptom.harm, Harm::NearingLimit { is_rising: true, .. });
        open.calm_samples = if job.symptoms.iter().any(is_rising) { 0 } else { open.calm_samples + 1 };
        let Action {
            action: ActionKind::Restart, reason: Reason::MemoryLeak, finding: Some(finding), ..
        } = &open.action
        else {
            return;
        };
        if open.calm_samples == RECALL_SAMPLES && job.job.phase != Phase::Stopping {
            // Should it rise again, it is judged afresh.
            self.term.handled.remove(&(finding.to_string(), ActionKind::Restart));
            let recall = Action { detail: "its memory has stopped growing".into(), ..open.action.clone() };
            let about = open.about.clone();
            self.record(What::ActionRecalled(recall), Some(about));
        }
    }

    /// The symptom is in `summary`, and the job's runner on `node`.
    fn consider(&mut self, summary: &Summary, node: &NodeName, seen: &Assessment, symptom: &Symptom) {
        let Some(job) = self.roster.jobs.get(&seen.job.id) else { return };
        let is_current = job.is_running
            && job.about.attempt == seen.job.attempt
            && job.node.as_ref() == Some(node)
            && matches!(seen.job.phase, Phase::Starting | Phase::Running | Phase::Saving);
        let lasted = self
            .term
            .findings
            .get(&symptom.finding)
            .map_or(Duration::ZERO, |(since, _)| self.now.monotonic - *since);
        if is_current
            && symptom.harm == Harm::Stalled
            && job.departing().is_none()
            && self.unread.is_none()
            && job.moving().is_some()
        {
            // Its move waits for progress that will not come, and would keep the restart out.
            return self.end_actions(
                &job.about.clone(),
                None,
                Outcome::Failed,
                "it hangs where it has moved to",
            );
        }
        // An older runner knows no reason for these.
        if !is_current
            || (matches!(symptom.harm, Harm::Hindered { .. }) && !job.allows.by_hand)
            || (symptom.harm == Harm::Endangered && !job.allows.gpu_fault)
            || self.is_busy(&job.about)
            || (symptom.harm == Harm::Stalled && self.awaits_company(lasted, summary.interval))
        {
            return;
        }
        // To go without a restart, a job must surely end first. A move is to pay on average.
        let left = job.surely_remaining(seen, self.now.time).filter(|_| seen.time_to_end.is_none());
        let left_s = left.map(|it| {
            if matches!(symptom.harm, Harm::NearingLimit { .. }) { it.upper_s } else { it.expected_s }
        });
        let seen = &Assessment { time_to_end: left_s.map(seconds).or(seen.time_to_end), ..seen.clone() };
        let escape = policy::escape(symptom, seen, lasted, summary.interval).filter(|_| job.can_move());
        for proposal in policy::propose(symptom, seen, job.allows, summary.interval).into_iter().chain(escape)
        {
            if self.try_proposal(summary, seen, symptom, proposal) {
                return;
            }
        }
    }

    fn try_proposal(
        &mut self,
        summary: &Summary,
        seen: &Assessment,
        symptom: &Symptom,
        proposal: Proposal,
    ) -> bool {
        let (now, id, cause, kind) =
            (self.now.monotonic, &seen.job.id, symptom.finding.as_str(), proposal.action);
        let is_precaution = kind == ActionKind::Checkpoint && proposal.reason != Reason::MemoryLeak;
        let is_urgent = proposal.reason == Reason::GpuFault;
        if now < self.handled(cause, kind).retry_at
            || (is_precaution && !is_urgent && !self.may_take_precaution(seen))
        {
            return false;
        }
        let job = &self.roster.jobs[id];
        let (about, Some(node)) = (job.about.clone(), job.node.clone()) else { return false };
        let (to, exclude) = match (kind, proposal.reason) {
            (ActionKind::Migrate, Reason::GpuFault) => (self.sounder_node(job), job.exclusion(&summary.node)),
            (ActionKind::Migrate, _) => (self.quieter_node(job), job.exclusion(&summary.node)),
            _ => (None, None),
        };
        let action = Action {
            finding: Some(symptom.finding.clone()),
            save_within_ms: proposal.save_within.map(|within| within.as_millis() as u64),
            to,
            exclude,
            ..self.new_action(kind, node, proposal.reason, proposal.detail)
        };
        if !self.decide(cause, Some(about), action, Some((symptom, seen))) {
            return false;
        }
        let handled = self.handled(cause, kind);
        handled.retry_at = now + summary.interval * (RETRY_SAMPLES << handled.tries.min(10));
        handled.tries += 1;
        if is_precaution {
            self.took_precaution(cause, seen);
        }
        true
    }

    /// In an incident the jobs save one at a time, so as not to add to the trouble.
    pub(super) fn may_take_precaution(&self, seen: &Assessment) -> bool {
        let is_cooling =
            self.term.checkpoint_again_at.get(&seen.job.id).is_some_and(|&at| self.now.monotonic < at);
        let is_another_saving =
            || self.term.open.values().any(|open| open.action.action == ActionKind::Checkpoint);
        !(is_cooling || (self.roster.incident.is_some() && is_another_saving()))
    }

    pub(super) fn took_precaution(&mut self, cause: &str, seen: &Assessment) {
        self.handled(cause, ActionKind::Checkpoint).retry_at = Duration::MAX;
        self.term.checkpoint_again_at.insert(seen.job.id.clone(), self.now.monotonic + CHECKPOINT_COOLDOWN);
    }
}
