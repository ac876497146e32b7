//! The copies of a replicated job. While one of them is seen at work, another is not worth an action or a node that
//! someone else needs.

use relume_protocol::event::{Outcome, Replicas};
use relume_protocol::id::NodeName;

use super::context::Context;
use crate::cluster::Job;

fn is_at_work(context: &Context, copy: &Job) -> bool {
    copy.is_running() && copy.cancel.is_none() && context.liveness.lists(context.now.monotonic, copy)
}

/// Another copy of the same job that is seen at work.
pub fn survivor<'a>(context: &Context<'a>, copy: &Job) -> Option<&'a Job> {
    let (whole, _) = context.cluster.whole_of(&copy.about.job_id).filter(|(whole, _)| !whole.is_sweep())?;
    context
        .cluster
        .open_parts(whole)
        .find(|other| other.about.job_id != copy.about.job_id && is_at_work(context, other))
}

/// The copies of jobs with `replicas = "auto"` that could be given up, each with its node, the youngest last.
pub fn spare<'a>(&Context { cluster, liveness, now, .. }: &Context<'a>) -> Vec<(&'a NodeName, &'a Job)> {
    let is_auto =
        |job: &&Job| job.parts.as_ref().is_some_and(|parts| parts.replicas() == Some(Replicas::Auto));
    // One that has only just been placed is in no report yet.
    let is_kept = |copy: &&Job| {
        let is_heard = copy.node().is_some_and(|node| liveness.report(now.monotonic, node).is_some());
        is_heard && copy.live_placement().is_some() && copy.cancel.is_none() && copy.actions.is_empty()
    };
    let mut spare = Vec::new();
    for whole in cluster.active().filter(is_auto) {
        let Some(kept) = cluster.open_parts(whole).find(is_kept) else { continue };
        let others = cluster
            .open_parts(whole)
            .filter(|copy| copy.about != kept.about && copy.live_placement().is_some());
        spare.extend(others.filter_map(|copy| Some((copy.node()?, copy))));
    }
    spare.sort_by_key(|(_, copy)| copy.placement().map(|placement| placement.time));
    spare
}

/// Why a copy ends, and how, if a `survivor` makes it needless to bring it back.
pub fn ending(context: &Context, copy: &Job, trouble: &str) -> Option<(Outcome, String)> {
    let node = survivor(context, copy)?.node()?;
    Some((Outcome::Cancelled, format!("{trouble}; the copy on {node} carries on")))
}
