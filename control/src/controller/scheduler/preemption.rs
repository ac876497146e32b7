//! Preemptible jobs save and leave their slots to a job that would otherwise start too late.

use std::collections::HashMap;
use std::time::Duration;

use relume_analytics::queue::{self, Running};
use relume_protocol::event::{ActionKind, Capability, Destination, JobRef, Plan, Priority, Trigger};
use relume_protocol::id::NodeName;

use super::shares::Shares;
use super::waiting;
use crate::cluster::Job;
use crate::controller::actions::{ActionTracker, Cause, Wanted, save_within};
use crate::controller::capacity::Capacity;
use crate::controller::context::Context;

/// A job that was preempted this long ago, and is still there, has failed to save.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(300);

/// Helps the first of the jobs whose reservations begin too late, and that can be helped.
pub fn make_room(
    context: &mut Context,
    actions: &mut ActionTracker,
    capacity: &mut Capacity,
    reserved: &[(&Job, f64)],
) {
    let candidates = candidates(context, actions);
    let shares = Shares::new(context, capacity.total());
    // Room on one node would not let a job of several start.
    let chosen = reserved
        .iter()
        .filter(|(needy, _)| needy.gang.nodes.max(needy.fixed_copies()) == 1)
        .find_map(|&(needy, start_s)| {
            let waiting = waiting(context, needy, needy, None);
            // Anyone can set a deadline, so it takes no room from a user who has had less.
            let is_fair = |other: &&Running<&Job>| {
                let other = other.job.job;
                other.terms().priority < needy.terms().priority
                    || needy.terms().priority == Priority::High
                    || shares.of(needy.uid()) <= shares.of(other.uid())
            };
            let choices = capacity.hosts_of(needy).filter_map(|it| {
                let running: Vec<_> = candidates.get(&it.node)?.iter().filter(is_fair).copied().collect();
                Some((&it.node, queue::giving_way(&waiting, start_s, it.free(), &running)))
            });
            let (node, jobs) =
                choices.filter(|(_, jobs)| !jobs.is_empty()).min_by_key(|(_, jobs)| jobs.len())?;
            Some((needy, node.clone(), jobs.into_iter().map(|job| job.about.clone()).collect::<Vec<_>>()))
        });
    let Some((needy, node, jobs)) = chosen else { return };
    for about in jobs {
        let detail = format!("{} cannot wait for its slots", needy.about.job_id);
        give_way(context, actions, capacity, &about, &node, detail);
    }
}

/// Whether the guards let it.
pub fn give_way(
    context: &mut Context,
    actions: &mut ActionTracker,
    capacity: &mut Capacity,
    about: &JobRef,
    node: &NodeName,
    detail: String,
) -> bool {
    let plan =
        Plan::Migrate { save_within: save_within(context, &about.job_id), to: Some(Destination::Queue) };
    let action = context.new_action(plan, node, Trigger::GivingWay, detail);
    let cause = Cause::Preemption(about.job_id.clone());
    let has_started = actions.decide(context, capacity, Wanted::new(cause.clone(), Some(about), action));
    if has_started {
        actions.tries(&cause, ActionKind::Migrate).retry_at = context.now.monotonic + ASK_AGAIN_AFTER;
    }
    has_started
}

/// The jobs that could be preempted now, by node.
pub fn candidates<'a>(
    context @ &Context { cluster, liveness, now, .. }: &Context<'a>,
    actions: &ActionTracker,
) -> HashMap<&'a NodeName, Vec<Running<&'a Job>>> {
    let assessments = liveness.assessments(now.monotonic);
    let mut candidates: HashMap<_, Vec<_>> = HashMap::new();
    let is_preemptible =
        |job: &&Job| job.terms().preemptible && job.is_running() && job.allows.has(Capability::Preemption);
    for job in cluster.active().filter(is_preemptible) {
        let id = &job.about.job_id;
        let Some((node, placed)) = job.node().zip(job.live_placement()) else { continue };
        let Some(&seen) = assessments.get(&(id, node)) else { continue };
        let of_node = candidates.entry(node).or_default();
        if !actions.is_busy(job)
            && !actions.is_resting(now.monotonic, &Cause::Preemption(id.clone()), ActionKind::Migrate)
        {
            of_node.push(Running {
                job: waiting(context, job, job, Some(seen)),
                ran_s: now.time.duration_since(placed.time).as_secs_f64(),
                // The save, and the copy to the store.
                cost_s: seen.save_time().as_secs_f64() + job.estimates.copy_s.unwrap_or(0.0),
            });
        }
    }
    candidates
}
