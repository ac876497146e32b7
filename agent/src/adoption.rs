//! Tells the journal of a running attempt that it lacks.

use relume_protocol::command::Join;
use relume_protocol::event::{Adoption, EventKind, Submitted};
use relume_protocol::id::JobId;
use relume_protocol::submission::Sealed;

use super::Node;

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
        members: Vec::new(),
    };
    if let Some(placement) = start.in_placement {
        let order = node.slots.as_ref().and_then(|slots| slots.order_for(job_id, placement));
        let Some(Join { start, nodes, .. }) = order else { return };
        let opened = node.bus.key().decrypt(job_id.as_str(), &start.sealed);
        let sealed = opened.and_then(|text| serde_json::from_slice::<Sealed>(&text).ok());
        let Some((submitted, gang)) = sealed.and_then(|sealed| sealed.admitted) else {
            return tracing::warn!(%job_id, "an earlier release took this job, so the site cannot adopt it");
        };
        adoption.submitted = Some(Submitted { sealed: start.sealed, ..submitted });
        adoption.gang = gang;
        adoption.members = nodes;
    }
    node.outbox.record(EventKind::JobAdopted(adoption), about);
}
