//! Which nodes a job of several gets. A member that can stay does, with its node rank.

use relume_protocol::event::{EventKind, Outcome};
use relume_protocol::id::NodeName;

use super::capacity::{Capacity, NodeCapacity};
use super::context::{Context, Now};
use crate::cluster::{Job, Resources};

/// `None` unless there are enough. A node that it has not had must be wanted.
pub fn choose(
    capacity: &Capacity,
    now: Now,
    job: &Job,
    leaving: Option<&NodeName>,
    is_wanted: impl Fn(&NodeCapacity) -> bool,
) -> Option<Vec<NodeName>> {
    let stays = |node: &&NodeName| Some(*node) != leaving && capacity.can_keep(now, job, node);
    let before = if job.has_run && !job.gives_way { job.members() } else { &[] };
    let mut seats: Vec<_> = before.iter().map(|member| Some(&member.node).filter(stays).cloned()).collect();
    seats.resize(job.gang.nodes as usize, None);
    let is_new = |it: &NodeCapacity| before.iter().all(|member| member.node != it.node) && is_wanted(it);
    let mut free = capacity.ranked(now, job, is_new).into_iter().map(|it| it.node.clone());
    let nodes: Vec<_> = seats.into_iter().filter_map(|seat| seat.or_else(|| free.next())).collect();
    let fewest = if before.is_empty() { job.gang.nodes } else { job.gang.min_nodes };
    (nodes.len() >= fewest as usize).then_some(nodes)
}

/// The node that takes the place of `leaving`. For a job that shrinks instead, it is that of its next runner.
pub fn destination(
    capacity: &Capacity,
    now: Now,
    job: &Job,
    leaving: &NodeName,
    is_wanted: impl Fn(&NodeCapacity) -> bool,
) -> Option<NodeName> {
    if job.gang.nodes == 1 {
        return capacity.choose_node(now, job, |it| it.node != *leaving && is_wanted(it));
    }
    let nodes = choose(capacity, now, job, Some(leaving), is_wanted)?;
    nodes.iter().find(|node| !job.is_on(node)).or(nodes.first()).cloned()
}

/// Gives the job these nodes in a new placement.
pub fn place_on(context: &mut Context, capacity: &mut Capacity, job: &Job, nodes: Vec<NodeName>) {
    let (node, placement) = (nodes[0].clone(), job.placement_number() + 1);
    reserve(capacity, job, &nodes);
    nodes.iter().for_each(|node| give_up_replicas(context, capacity, node, job));
    if job.gang.nodes > 1 {
        context.record(EventKind::MembersChosen { placement, nodes }, Some(&job.about));
    }
    context.record(EventKind::JobPlaced { node, placement }, Some(&job.about));
}

/// Ends the youngest replicas on the node, until the job that has been counted in there fits beside the rest.
pub fn give_up_replicas(context: &mut Context, capacity: &mut Capacity, node: &NodeName, job: &Job) {
    let Some(room) = capacity.of_node(node) else { return };
    while !room.keeps_replicas(Resources::default())
        && let Some((id, _)) = room.replicas.pop()
    {
        // A replica that was placed in this pass is in no state yet, and comes after all other jobs.
        if let Some(replica) = context.cluster.jobs.get(&id) {
            context.finish_job(
                replica,
                Outcome::Cancelled,
                format!("this replica gives way to {}", job.about.job_id),
            );
        }
    }
}

/// Counts the job in on those of the nodes where it is not counted yet.
pub fn reserve(capacity: &mut Capacity, job: &Job, nodes: &[NodeName]) {
    let reserved = job.departing().and_then(|action| action.to.as_ref());
    let is_held = |node: &NodeName| job.placed_members().iter().any(|member| member.node == *node);
    for node in nodes.iter().filter(|node| Some(*node) != reserved && !is_held(node)) {
        capacity.reserve(job, node);
    }
}
