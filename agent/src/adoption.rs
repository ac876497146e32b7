//! Tells the journal of a running attempt that it lacks.

use relume_protocol::command::Join;
use relume_protocol::event::{Adoption, EventKind, Submitted};
use relume_protocol::id::JobId;

use super::{Node, unsealing};

/// Does nothing unless this attempt's runner is attached here.
pub fn record(node: &Node, job_id: &JobId, attempt: u32) {
    let Some(running) = node.attached.attempt_of(job_id) else { return };
    let running = crate::lock(&running);
    let Some(start) = running.start() else { return };
    let Some(about) = start.event.about.clone().filter(|it| it.job_id == *job_id && it.attempt == attempt)
    else {
        return;
    };
    let mut adoption = Adoption {
        node: node.name.clone(),
        entries: running.0.clone(),
        submitted: None,
        gang: Default::default(),
        needs: Default::default(),
        members: Vec::new(),
    };
    if let Some(placement) = start.in_placement {
        let order = node.slots.as_ref().and_then(|slots| slots.order_for(job_id, placement));
        let Some(Join { start, nodes, .. }) = order else { return };
        let sealed = unsealing::open(node.bus.key(), &start);
        let Some(((submitted, gang), needs)) =
            sealed.and_then(|sealed| Some((sealed.admitted?, sealed.needs)))
        else {
            return tracing::warn!(%job_id, "an earlier release took this job, so the site cannot adopt it");
        };
        // Each task of a sweep that the journal lacks becomes a job of its own.
        let home =
            job_id.whole().map_or(submitted.home.clone(), |(_, index)| format!("{}_{index}", submitted.home));
        adoption.submitted = Some(Submitted { sealed: start.sealed, home, ..submitted });
        adoption.needs = needs;
        adoption.gang = gang;
        adoption.members = nodes;
    }
    node.outbox.record(EventKind::JobAdopted(adoption), about);
}
