//! Whether each placed job still has its runner and its helpers, and what follows if it has not. A helper is judged as a
//! runner is, by its own node and its own heartbeat.
//!
//! A takeover needs proof, which is the agent's word that the runner is gone or a person's `--force`, or else three
//! witnesses: the node's telemetry is silent while that of others flows, its watchers cannot reach it, and the
//! runner's heartbeat in the store has stopped. A node that is up and reports no such runner stands for the first two.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use relume_protocol::command::{AgentCommand, Join, Start};
use relume_protocol::event::{
    Action, ActionKind, Departure, Entry, EventKind, Outcome, Plan, Reason, Trigger,
};
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::submission::sealed_for_part;

use super::peers::is_out_of_reach;
use crate::cluster::{Job, Member, Placement};
use crate::controller::actions::{ActionTracker, Cause, Wanted};
use crate::controller::capacity::{Capacity, Unrecorded};
use crate::controller::context::{Context, Effect};
use crate::controller::liveness::{Beater, GATHERING, ORDER_LIFE};
use crate::controller::{members, replicas, scheduler};
use crate::hash::QuickMap;

/// The store is first read as soon as one report is overdue, so that the third witness is ready with the other two.
const PROBE_AFTER: Duration = Duration::from_millis(1250);

/// A runner is told of a member's replacement for this long, since it may be between two agents.
const TELL_FOR: Duration = Duration::from_secs(600);

/// Why a runner counts as gone.
type Loss = (Trigger, String);

/// The runner that a job's latest placement is to have, or its helper on one node.
#[derive(Clone, Copy)]
struct Runner<'a> {
    job: &'a Job,
    node: &'a NodeName,
    placement: &'a Placement,
    has_started: bool,
}

impl Runner<'_> {
    fn is_helper(&self) -> bool {
        self.job.node() != Some(self.node)
    }
}

#[derive(Default)]
pub struct Takeovers {
    /// Since when each live node has not reported a runner or a helper for the job.
    absent_since: QuickMap<JobId, HashMap<NodeName, Duration>>,
}

impl Takeovers {
    pub fn follow(&mut self, entry: &Entry) {
        if let (
            EventKind::JobPlaced { .. }
            | EventKind::MembersChosen { .. }
            | EventKind::JobFinished { .. }
            | EventKind::JobAdopted(_),
            Some(about),
        ) = (&entry.event.what, &entry.event.about)
        {
            self.absent_since.remove(&about.job_id);
        }
    }

    pub fn reconcile(&mut self, context: &mut Context, actions: &mut ActionTracker, capacity: &mut Capacity) {
        if context.is_repeat_due || context.liveness.has_listened_less(context.now.monotonic, GATHERING) {
            capacity.unrecorded = compare_placements(context);
        }
        if context.is_repeat_due {
            self.repeat_cancels(context);
            actions.repeat_orders(context);
            repeat_replacements(context);
        }
        let mut cases = Vec::new();
        let doubtful = self.runners_in_doubt(context, actions);
        for runner in
            doubtful.into_iter().filter(|it| !capacity.unrecorded.jobs.contains(&it.job.about.job_id))
        {
            let loss = match &runner.placement.ending {
                Some((_, detail)) => Some((Trigger::RunnerLost, detail.clone())),
                None => self.hear_witnesses(context, runner),
            };
            cases.push((runner, loss));
        }

        // A node on which some runner still beats has lost its agent, and no more.
        let beating: HashSet<_> =
            cases.iter().filter(|(.., loss)| loss.is_none()).map(|(runner, _)| runner.node).collect();
        for (name, node) in context.cluster.nodes.iter() {
            if !node.is_lost && !beating.contains(name) && is_out_of_reach(context, name) {
                context.record(EventKind::NodeLost { node: name.clone() }, None);
            }
        }

        for of_job in cases.chunk_by(|a, b| a.0.job.about.job_id == b.0.job.about.job_id) {
            let job = of_job[0].0.job;
            let loss = of_job.iter().find_map(|(runner, loss)| Some((*runner, loss.clone()?)));
            let needs_no_loss =
                |action: &Action| matches!(action.reason, Reason::Requested | Reason::GpuFault);
            match (loss, job.departing().filter(|action| action.is_takeover())) {
                (None, Some(action)) if !needs_no_loss(action) => {
                    let why = "its runner may be alive after all";
                    context.record(
                        EventKind::finished(action.clone(), Outcome::Cancelled, why),
                        Some(&job.about),
                    );
                }
                (_, Some(action)) if job.cancel.is_none() && is_for_one_member(job, action) => {
                    replace_member(context, capacity, job, action)
                }
                (_, Some(_)) if job.cancel.is_none() => scheduler::place(context, capacity, job),
                (Some((runner, loss)), _) => take_over(context, actions, capacity, runner, loss),
                (None, _) => {}
            }
        }
    }

    /// A runner that its node reports is in no doubt, and gets time for the move that brought it.
    fn runners_in_doubt<'a>(
        &mut self,
        context: &Context<'a>,
        actions: &mut ActionTracker,
    ) -> Vec<Runner<'a>> {
        let now = context.now.monotonic;
        let mut doubtful = Vec::new();
        for job in context.cluster.active().filter(|job| !job.is_queued()) {
            let id = &job.about.job_id;
            let Some(placement) = job.placement() else { continue };
            let runner = |Member { node, has_started, .. }: &'a Member| Runner {
                job,
                node,
                placement,
                has_started: *has_started,
            };
            let is_taken_over = job.departing().is_some_and(Action::is_takeover);
            let before = doubtful.len();
            for runner in job.members().iter().map(runner) {
                let is_there = is_listed(context, runner) == Some(true) && !is_overdue(context, runner.node);
                if is_there {
                    self.forget_absence(id, runner.node);
                }
                let is_in_doubt = match placement.ending {
                    Some(_) => !runner.is_helper(),
                    None => !is_there || (is_taken_over && !runner.is_helper()),
                };
                doubtful.extend(is_in_doubt.then_some(runner));
            }
            if doubtful.len() > before {
                continue;
            }
            self.absent_since.remove(id);
            if actions.remembers_tries() {
                actions.forget(&Cause::Takeover(id.clone()), ActionKind::Restart);
            }
            if job.moving().is_some() && job.departing().is_none() {
                actions.renew_deadline(now, id);
            }
        }
        doubtful
    }

    fn hear_witnesses(&mut self, context: &mut Context, runner: Runner) -> Option<Loss> {
        let Runner { job, node, placement, has_started } = runner;
        let (now, id, listed) = (context.now.monotonic, &job.about.job_id, is_listed(context, runner));
        if listed != Some(false) && !is_overdue(context, node) {
            return None;
        }
        let helper = runner.is_helper().then(|| node.clone());
        let beater = Beater { job: id.clone(), placement: placement.number, helper };
        let is_still = context.liveness.has_stopped_beating(now, &beater, has_started);
        // Most short tasks end before any report lists them.
        if listed != Some(false) || !context.now.is_within(PROBE_AFTER, placement.time) {
            context.output.effects.push(Effect::Probe(beater));
        }
        if listed != Some(false) {
            self.forget_absence(id, node);
            let detail = format!(
                "{node} is silent, its watchers cannot reach it, and the job's heartbeat has stopped"
            );
            return (is_still && is_out_of_reach(context, node)).then_some((Trigger::NodeLost, detail));
        }
        if !has_started && !context.is_storing {
            // No order to start can leave, so the time for one has not begun.
            self.forget_absence(id, node);
            return None;
        }
        let is_first = self.absent_since.get(id).is_none_or(|nodes| !nodes.contains_key(node));
        if self.absent_for(now, id, node) < ORDER_LIFE && !has_started {
            if is_first || context.is_repeat_due {
                order_start(context, runner);
            }
            return None;
        }
        is_still.then(|| {
            (Trigger::RunnerLost, format!("{node} has no runner for it, and its heartbeat has stopped"))
        })
    }

    fn absent_for(&mut self, now: Duration, job: &JobId, node: &NodeName) -> Duration {
        now - *self.absent_since.entry(job.clone()).or_default().entry(node.clone()).or_insert(now)
    }

    fn forget_absence(&mut self, job: &JobId, node: &NodeName) {
        if let Some(nodes) = self.absent_since.get_mut(job) {
            nodes.remove(node);
        }
    }

    /// A cancelled job stays cancelled, so the order is repeated until the job has finished. One of `relume run` that
    /// its live node has long not shown has no runner to finish it.
    fn repeat_cancels(&mut self, context: &mut Context) {
        let now = context.now.monotonic;
        for job in context.cluster.active().filter(|job| job.cancel.is_some()) {
            let id = &job.about.job_id;
            let summary = job.node().and_then(|node| context.liveness.summary(now, node));
            let without_it = summary.filter(|it| it.is_live && it.jobs.iter().all(|seen| seen.job.id != *id));
            match without_it {
                _ if job.submitted.is_some() => {}
                Some(summary)
                    if self.absent_for(now, id, &summary.node) > ORDER_LIFE + 3 * summary.period() =>
                {
                    let detail = "it was told to stop, and its node has no runner for it";
                    context.finish_job(job, Outcome::Cancelled, detail.into());
                    continue;
                }
                Some(_) => {}
                None => _ = self.absent_since.remove(id),
            }
            order_cancel(context, id);
        }
    }
}

fn is_overdue(context: &Context, node: &NodeName) -> bool {
    context.liveness.silence(context.now.monotonic, node) >= PROBE_AFTER
}

/// Whether the node reports a runner for the placement. `None` if it has not reported lately.
fn is_listed(context: &Context, Runner { job, node, placement, .. }: Runner) -> Option<bool> {
    let report = context.liveness.report(context.now.monotonic, node)?;
    Some(report.placements.iter().any(|(id, number)| *id == job.about.job_id && *number == placement.number))
}

fn order_start(context: &mut Context, Runner { job, node, placement, .. }: Runner) {
    let Some(submitted) = &job.submitted else { return };
    let of_whole = context
        .cluster
        .whole_of(&job.about.job_id)
        .and_then(|(whole, index)| Some((whole.submitted.as_ref()?, index)));
    let start = Start {
        about: job.about.clone(),
        uid: submitted.uid,
        placement: placement.number,
        has_run: job.has_run,
        action: job.moving().cloned(),
        sealed: of_whole
            .map_or_else(|| submitted.sealed.clone(), |(whole, index)| sealed_for_part(&whole.sealed, index)),
    };
    let command = match (job.gang.nodes, job.winner()) {
        (1, None) => AgentCommand::Start(Box::new(start)),
        (1, Some((winner, _))) => {
            AgentCommand::Join(Box::new(Join { winner: Some(*winner), ..start.into() }))
        }
        _ => {
            let nodes = job.members().iter().map(|member| member.node.clone()).collect();
            AgentCommand::Join(Box::new(Join { nodes, slots: submitted.slots, ..start.into() }))
        }
    };
    context.order_agent(node, command);
}

fn take_over(
    context: &mut Context,
    actions: &mut ActionTracker,
    capacity: &mut Capacity,
    Runner { job, node, placement, .. }: Runner,
    (trigger, detail): Loss,
) {
    if job.cancel.is_some() {
        context.finish_job(job, Outcome::Cancelled, format!("it was told to stop, and {detail}"));
    } else if let Some((outcome, detail)) = replicas::ending(context, job, &detail) {
        context.finish_job(job, outcome, detail);
    } else if !placement.has_started {
        let (node, placement) = (node.clone(), placement.number);
        let ended = EventKind::PlacementEnded { node, placement, reason: Departure::RunnerLost, detail };
        context.record(ended, Some(&job.about));
    } else if !job.may_be_taken_over() && trigger == Trigger::RunnerLost {
        // On a node that is merely out of reach it may yet finish, and nothing is gained by giving it up.
        context.finish_job(job, Outcome::Failed, format!("{detail}, and its settings allow no restart"));
    } else if actions.is_busy(job) {
        context.output.wants_reconcile = !job.actions.is_empty();
        context.end_actions(job, None, Outcome::Failed, &detail);
    } else {
        // Until there is a node to go to, the old runner keeps the job: it may yet come back.
        let to = match job.gang.nodes {
            1 => capacity.best_node(context.now, job),
            _ if trigger == Trigger::NodeLost => {
                members::destination(capacity, context.now, job, node, |_| true)
            }
            _ => members::choose(capacity, context.now, job, None, |_| true).map(|nodes| nodes[0].clone()),
        };
        let action = context.new_action(Plan::Takeover { to }, node, trigger, detail);
        let action = if trigger == Trigger::NodeLost { job.off(node, action) } else { action };
        let cause = Cause::Takeover(job.about.job_id.clone());
        actions.decide(context, capacity, Wanted::new(cause, Some(&job.about), action));
    }
}

/// Whether the job's other members run on through this takeover.
fn is_for_one_member(job: &Job, action: &Action) -> bool {
    job.gang.continues
        && job.live_placement().is_some()
        && action.exclude.is_some()
        && action.exclude.as_ref() != job.node()
        && action.to.as_ref().is_some_and(|to| !job.is_on(to))
}

fn replace_member(context: &mut Context, capacity: &mut Capacity, job: &Job, action: &Action) {
    let leaving = action.leaving();
    let Some(to) = capacity.choose_node(context.now, job, |it| !job.is_on(&it.node)) else { return };
    members::reserve(capacity, job, std::slice::from_ref(&to));
    members::give_up_replicas(context, capacity, &to, job);
    let seat = |member: &Member| if member.node == *leaving { to.clone() } else { member.node.clone() };
    let nodes = job.members().iter().map(seat).collect();
    context.record(EventKind::MembersChosen { placement: job.placement_number(), nodes }, Some(&job.about));
    let detail = format!("{to} has the place of {leaving}");
    context.record(EventKind::finished(action.clone(), Outcome::Succeeded, detail), Some(&job.about));
}

fn repeat_replacements(context: &mut Context) {
    for job in context.cluster.active().filter(|job| job.live_placement().is_some()) {
        if let Some((node, entry)) = job.node().zip(job.replacement.as_ref())
            && context.now.is_within(TELL_FOR, entry.event.time)
        {
            context.order_runner(node, entry);
        }
    }
}

/// Evicts each runner that has been replaced: one that cannot see its successor's claim in the store may still hear this.
/// Returns the placements that are ahead of the journal instead.
fn compare_placements(context: &mut Context) -> Unrecorded {
    let &mut Context { cluster, liveness, now, .. } = context;
    let mut unrecorded = Unrecorded::default();
    for report in liveness.reports(now.monotonic) {
        for (job_id, placement) in &report.placements {
            let (is_ahead, is_stray) = match cluster.jobs.get(job_id) {
                Some(job) if job.placement_number() < *placement => (true, job.outcome().is_some()),
                Some(job) => (
                    false,
                    job.placement_number() > *placement
                        || job.live_placement().is_none()
                        || !job.is_on(&report.node),
                ),
                None if cluster.outcome_of(job_id).is_some() => (false, true),
                None => (true, cluster.has_abandoned(job_id)),
            };
            if is_ahead {
                unrecorded.jobs.insert(job_id.clone());
                unrecorded.nodes.insert(report.node.clone());
            }
            if is_stray && context.is_repeat_due {
                context.order_agent(
                    &report.node,
                    AgentCommand::Evict { job_id: job_id.clone(), placement: *placement },
                );
            }
        }
    }
    unrecorded
}

pub fn order_cancel(context: &mut Context, job: &JobId) {
    if let Some(job) = context.cluster.jobs.get(job)
        && let Some((node, entry)) = job.node().zip(job.cancel.as_ref())
    {
        context.order_runner(node, entry);
    }
}
