//! Actions that a person has asked for. No mode, pause or breaker holds these back.

use relume_protocol::event::{Action, ActionKind, Outcome, Plan, Refusal};

use crate::cluster::{Job, Request};
use crate::controller::actions::{ActionTracker, save_within};
use crate::controller::capacity::{Capacity, NodeCapacity};
use crate::controller::context::Context;
use crate::controller::guards;
use crate::controller::members;

/// A request that was made before this term may be of any age.
pub fn expire(context: &mut Context) {
    for Request { about, action, .. } in context.cluster.requests.values() {
        let withheld = action.clone().withheld(Refusal::Expired, "the controller changed first; ask again");
        context.record(withheld, Some(about));
    }
}

pub fn answer(context: &mut Context, actions: &mut ActionTracker, capacity: &mut Capacity) {
    for request in context.cluster.requests.values() {
        match plan(context, actions, capacity, request) {
            Ok((job, action)) => {
                if action.is_takeover() {
                    context.end_actions(job, None, Outcome::Cancelled, "the job was moved by force");
                }
                actions.begin(context, capacity, Some(&job.about), action);
            }
            Err((refusal, detail)) => {
                context.record(request.action.clone().withheld(refusal, detail), Some(&request.about))
            }
        }
    }
}

fn plan<'a>(
    context: &Context<'a>,
    actions: &ActionTracker,
    capacity: &Capacity,
    Request { about, action, force }: &Request,
) -> Result<(&'a Job, Action), (Refusal, String)> {
    let stale = || (Refusal::StaleAttempt, "the job is not running just now".to_owned());
    let job =
        context.cluster.jobs.get(&about.job_id).filter(|job| job.outcome().is_none()).ok_or_else(stale)?;
    let node = job.node().ok_or_else(stale)?;
    // Its runner is known to be gone, so there is nothing to save or to stop.
    let is_lost =
        job.submitted.is_some() && job.live_placement().is_none() && action.action != ActionKind::Checkpoint;
    let is_move = action.action == ActionKind::Migrate || is_lost;
    let force = *force || is_lost;
    let is_forced_move = is_move && force;
    let within = save_within(context, &about.job_id);
    let lost_member = context.cluster.lost_member(job);
    // Of several nodes, it leaves one that is lost, or else the first that it works on.
    let first = if job.moves_by_itself() { job.working_nodes().first().unwrap_or(node) } else { node };
    let leaving = lost_member.unwrap_or(first);
    let is_named = |it: &NodeCapacity| action.to.as_ref().is_none_or(|to| it.node == *to);
    let free_node = || match job.gang.nodes {
        1 if is_lost => capacity.choose_node(context.now, job, is_named),
        _ if is_lost => members::choose(capacity, context.now, job, None, is_named).map(|it| it[0].clone()),
        _ if is_forced_move && lost_member.is_some() && action.to.is_none() => {
            members::destination(capacity, context.now, job, leaving, is_named)
        }
        // Nobody asks a whole job to move in order to have fewer nodes.
        _ => members::destination(capacity, context.now, job, leaving, is_named).filter(|to| !job.is_on(to)),
    };
    let can_be_asked = job.allows.checkpoint || job.allows.stop_to_save;
    let planned = Action { node: node.clone(), ..action.clone() }.with_plan(match action.action {
        _ if is_forced_move => Plan::Takeover { to: free_node() },
        ActionKind::Migrate => {
            Plan::Migrate { save_within: within, to: job.destination(leaving, free_node()) }
        }
        ActionKind::Restart => Plan::Restart { save_within: (can_be_asked && !force).then_some(within) },
        _ => Plan::Checkpoint { within },
    });

    let planned = if is_lost { planned } else { job.off(leaving, planned) };
    let open = actions.open_for(&about.job_id);
    let is_unread = open.is_some_and(|open| job.actions.iter().all(|it| it.id != open.action.id));
    if is_move && !job.can_move() {
        Err((Refusal::NotSubmitted, guards::CANNOT_MOVE.into()))
    } else if is_move && job.moves_by_itself() && (force || action.to.is_some()) {
        Err((Refusal::NotSubmitted, "Slurm places this job, so --to and --force do not apply".into()))
    } else if job.is_queued() || !(job.is_running() || is_forced_move) {
        Err(stale())
    } else if let (Some(lost), false) = (lost_member, is_forced_move || (job.gang.continues && !is_move)) {
        Err((
            Refusal::NodeSilent,
            format!("its node {lost} is lost; `migrate --force` has it go on without that"),
        ))
    } else if is_unread
        || job.departing().is_some_and(Action::is_takeover)
        || (actions.is_busy(job) && !is_forced_move)
    {
        Err((Refusal::Busy, "another action is under way".into()))
    } else if let Some(objection) = guards::undeclared(&planned, job) {
        Err(objection)
    } else if is_move && !planned.is_move() {
        let nodes = match &action.to {
            Some(to) => format!("{to} is not another node that is"),
            None => "no other node is".into(),
        };
        Err((Refusal::NoFreeNode, format!("{nodes} up, undrained, and free for it")))
    } else if !planned.is_takeover() && !context.can_order(node) {
        let remedy = match job.submitted {
            Some(_) => "; if it is down, `migrate --force` moves the job without it",
            None => "",
        };
        Err((Refusal::NodeSilent, format!("{node} is not heard from{remedy}")))
    } else {
        Ok((job, planned))
    }
}
