//! From a job's symptoms to actions.

use relume_analytics::diagnoser::{Assessment, Harm, Symptom};
use relume_protocol::config::Mode;
use relume_protocol::event::{
    Action, ActionKind, Capability, EventKind, FindingKind, Outcome, Plan, Reason, Trigger,
};
use relume_protocol::id::NodeName;
use relume_protocol::sample::Phase;
use relume_protocol::units::seconds;

use super::proposals::{self, Proposal};
use super::{FindingAges, incidents, leaks};
use crate::cluster::Job;
use crate::controller::actions::{ActionTracker, Cause, Wanted};
use crate::controller::capacity::{Capacity, NodeCapacity};
use crate::controller::context::Context;
use crate::controller::members;
use crate::health::Summary;

/// The wait after an action that did not cure a finding. It doubles with each further one.
const RETRY_SAMPLES: u32 = 30;
/// A restart that waits for its save is called off once its leak has not been rising for this many samples.
const RECALL_SAMPLES: u32 = 4;

/// One symptom of a job's current attempt.
struct Trouble<'a> {
    /// The sample that has the symptom. It may be of another node than the runner's.
    summary: &'a Summary,
    symptom: &'a Symptom,
    job: &'a Job,
    /// The runner's node, and the job as the runner gives account of it.
    node: &'a NodeName,
    seen: &'a Assessment,
}

/// `summary` is live.
pub fn weigh(
    context: &mut Context,
    actions: &mut ActionTracker,
    capacity: &mut Capacity,
    ages: &FindingAges,
    summary: &Summary,
) {
    for part in &summary.jobs {
        if matches!(part.job.phase, Phase::Saving | Phase::Stopping) {
            actions.extend_deadline(context.now.monotonic, &part.job.id);
        }
        if part.has_findings {
            recall_if_cured(context, actions, part);
        }
        // The gravest symptom comes last in a diagnosis.
        for symptom in part.symptoms.iter().rev() {
            let seen = at_runner(context, part, symptom).unwrap_or(part);
            if let Some(job) = context.cluster.jobs.get(&seen.job.id)
                && job.is_running()
                && job.about.attempt == seen.job.attempt
                && (job.is_on(&summary.node) || job.slurm_job().is_some())
                && let Some(node) = job.node()
                && context.can_order(node)
                && matches!(seen.job.phase, Phase::Starting | Phase::Running | Phase::Saving)
            {
                consider(context, actions, capacity, ages, Trouble { summary, symptom, job, node, seen });
            }
        }
    }
}

/// What one node of a Slurm job does to its part there, it does to the job, whose runner is on another.
fn at_runner<'a>(context: &Context<'a>, part: &Assessment, symptom: &Symptom) -> Option<&'a Assessment> {
    if !matches!(symptom.harm, Harm::Waiting { .. } | Harm::Hindered { .. } | Harm::Endangered) {
        return None;
    }
    let job = context.cluster.wrapper_of(&part.job.id)?;
    let summary = context.liveness.summary(context.now.monotonic, job.node()?).filter(|it| it.is_live)?;
    summary.jobs.iter().find(|seen| seen.job.id == job.about.job_id)
}

fn recall_if_cured(context: &mut Context, actions: &mut ActionTracker, seen: &Assessment) {
    let Some(open) = actions.open_for_mut(&seen.job.id) else { return };
    let is_rising = |symptom: &Symptom| matches!(symptom.harm, Harm::NearingLimit { is_rising: true, .. });
    open.calm_samples = if seen.symptoms.iter().any(is_rising) { 0 } else { open.calm_samples + 1 };
    if let Action { action: ActionKind::Restart, reason: Reason::MemoryLeak, finding: Some(finding), .. } =
        &open.action
        && open.calm_samples == RECALL_SAMPLES
        && seen.job.phase != Phase::Stopping
    {
        let recall = Action { detail: "its memory has stopped growing".into(), ..open.action.clone() };
        context.record(EventKind::ActionRecalled(recall), Some(&open.about));
        // Should it rise again, it is judged afresh.
        let cause = Cause::Finding(finding.clone());
        actions.forget(&cause, ActionKind::Restart);
    }
}

fn consider(
    context: &mut Context,
    actions: &mut ActionTracker,
    capacity: &mut Capacity,
    ages: &FindingAges,
    trouble: Trouble,
) {
    let Trouble { summary, symptom, job, seen, .. } = trouble;
    let lasted = ages.lasted(context.now.monotonic, &symptom.finding);
    let is_hung = symptom.harm == Harm::Stalled;
    if is_hung && job.moving().is_some() && job.departing().is_none() && context.is_up_to_date() {
        // Its move waits for progress that will not come, and would keep the restart out.
        return context.end_actions(job, None, Outcome::Failed, "it hangs where it has moved to");
    }
    let is_understood = match symptom.harm {
        Harm::Hindered { .. } => job.allows.has(Capability::Contention),
        Harm::Endangered => job.allows.has(Capability::GpuFaults),
        _ => true,
    };
    if !is_understood
        || actions.is_busy(job)
        || (is_hung && incidents::may_be_beginning(context, lasted, summary.interval))
    {
        return;
    }
    // To go without a restart, a job must surely end first. A move is to pay on average.
    let forecast = || {
        let left = context.predictors.surely_remaining(job, seen, context.now.time)?;
        Some(seconds(if matches!(symptom.harm, Harm::NearingLimit { .. }) {
            left.upper_s
        } else {
            left.expected_s
        }))
    };
    let seen = &Assessment { time_to_end: seen.time_to_end.or_else(forecast), ..seen.clone() };
    if symptom.harm == Harm::Endangered
        && summary.jobs.iter().any(|part| part.has_lost_gpu && part.symptoms.contains(symptom))
        && let Some(flight) = proposals::flee(job)
        && try_proposal(context, actions, capacity, ages, &Trouble { seen, ..trouble }, flight)
    {
        return;
    }
    // A limit that the job has asked for would follow it to any node.
    let is_own_limit = match symptom.harm {
        Harm::Hindered { kind: FindingKind::CpuThrottling, .. } => job.needs.cpus.is_some(),
        Harm::Hindered { kind: FindingKind::MemoryPressure, .. } => job.needs.memory_bytes.is_some(),
        _ => false,
    };
    let escape = if job.can_move() && !is_own_limit {
        proposals::escape(symptom, seen, lasted, summary.interval)
    } else {
        None
    };
    let must_ask =
        context.rules.mode_of(ActionKind::Restart, Some(job)) == Mode::Approve && job.allows.actions;
    let leak =
        leaks::Case { symptom, job, seen, interval: summary.interval, now: context.now.time, must_ask };
    for proposal in proposals::propose(symptom, seen).into_iter().chain(leaks::propose(&leak)).chain(escape) {
        if try_proposal(context, actions, capacity, ages, &Trouble { seen, ..trouble }, proposal) {
            return;
        }
    }
}

/// Returns whether the action has started.
fn try_proposal(
    context: &mut Context,
    actions: &mut ActionTracker,
    capacity: &mut Capacity,
    ages: &FindingAges,
    &Trouble { summary, symptom, job, node, seen }: &Trouble,
    Proposal { mut plan, trigger, detail }: Proposal,
) -> bool {
    let kind = plan.kind();
    let (now, id, cause) = (context.now, &job.about.job_id, Cause::Finding(symptom.finding.clone()));
    let is_precaution = kind == ActionKind::Checkpoint && trigger != Trigger::MemoryLeak;
    let is_urgent = trigger == Trigger::GpuFault;
    if actions.is_resting(now.monotonic, &cause, kind)
        || (is_precaution && !is_urgent && !actions.may_take_precaution(context, id))
    {
        return false;
    }
    let suits = if is_urgent { NodeCapacity::is_sound } else { NodeCapacity::is_quiet };
    let free_node = || members::destination(capacity, now, job, &summary.node, suits);
    match &mut plan {
        Plan::Migrate { to, .. } => *to = job.destination(&summary.node, free_node()),
        Plan::Takeover { to } => *to = free_node(),
        _ => {}
    }
    let action =
        Action { finding: Some(symptom.finding.clone()), ..context.new_action(plan, node, trigger, detail) };
    let action = job.off(&summary.node, action);
    let wanted = Wanted {
        evidence: Some((symptom, seen)),
        is_incident: trigger == Trigger::Hang
            && incidents::is_under_way(context, ages)
            && incidents::concerns(context, &job.about),
        ..Wanted::new(cause.clone(), Some(&job.about), action)
    };
    if !actions.decide(context, capacity, wanted) {
        return false;
    }
    let tries = actions.tries(&cause, kind);
    tries.retry_at = now.monotonic + summary.interval * (RETRY_SAMPLES << tries.count.min(10));
    tries.count += 1;
    if is_precaution {
        actions.took_precaution(now.monotonic, &cause, id);
    }
    true
}
