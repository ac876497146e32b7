//! A `job_adopted` counts as the entries that the journal lacks.

use relume_protocol::event::{Adoption, Demands, Entry, Event, EventKind};

/// Those that `entry` stands for, which are none unless it is an adoption.
pub fn lacking_entries(entry: &Entry) -> Vec<Entry> {
    let EventKind::JobAdopted(adoption @ Adoption { node, entries, submitted, gang, needs, members }) =
        &entry.event.what
    else {
        return Vec::new();
    };
    let mut events = Vec::new();
    if let Some((submitted, placement)) = submitted.clone().zip(adoption.placement()) {
        let demands = Demands { needs: *needs, ..Demands::default() };
        events.extend([
            EventKind::NodesRequested(*gang),
            EventKind::DemandsNoted(demands),
            EventKind::JobSubmitted(submitted),
        ]);
        // The controller may have replaced a member since the order that the agent has.
        let working = entries.iter().find_map(|entry| match &entry.event.what {
            EventKind::AttemptStarted { nodes, .. } if nodes.len() == members.len() => Some(nodes),
            _ => None,
        });
        if !members.is_empty() {
            events.push(EventKind::MembersChosen { placement, nodes: working.unwrap_or(members).clone() });
        }
        events.push(EventKind::JobPlaced { node: node.clone(), placement });
    }
    let of_site = |what| Entry { event: Event { what, ..entry.event.clone() }, ..entry.clone() };
    events.into_iter().map(of_site).chain(entries.iter().cloned()).collect()
}
