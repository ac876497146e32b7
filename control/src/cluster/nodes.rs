//! The nodes, as their entries leave them, and their places among the peers.

use std::collections::BTreeMap;

use jiff::Timestamp;
use relume_analytics::topology;
use relume_protocol::event::{Action, ActionKind, Entry, EventKind, Reason};
use relume_protocol::id::NodeName;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub is_lost: bool,
    /// When it last came back from being lost or drained.
    pub back_at: Option<Timestamp>,
    /// The action that has closed it to new jobs.
    pub drain: Option<Action>,
    /// That action has not finished.
    pub is_draining: bool,
    /// The last two times that it was lost with a job, since it was last undrained.
    pub losses: [Option<Timestamp>; 2],
    /// Its latest loss is among those.
    is_loss_counted: bool,
    /// Its place in [`Nodes::members`], unless it is lost.
    place: usize,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Nodes {
    all: BTreeMap<NodeName, Node>,
    /// The last takes the place of one that is lost, so that few neighbours change.
    members: Vec<NodeName>,
}

impl Nodes {
    pub fn get(&self, name: &NodeName) -> Option<&Node> {
        self.all.get(name)
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NodeName, &Node)> {
        self.all.iter()
    }

    /// The node's watchers, which are also the nodes that it watches.
    pub fn neighbours(&self, name: &NodeName) -> impl Iterator<Item = &NodeName> {
        self.all.get(name).into_iter().flat_map(|node| self.neighbours_of(node))
    }

    pub fn neighbours_of(&self, node: &Node) -> impl Iterator<Item = &NodeName> {
        (!node.is_lost)
            .then_some(node)
            .into_iter()
            .flat_map(|node| topology::neighbours(node.place, self.members.len()))
            .map(|place| &self.members[place])
    }

    fn lose(&mut self, name: &NodeName) {
        let Some(node) = self.all.get_mut(name).filter(|node| !node.is_lost) else { return };
        let place = node.place;
        node.is_lost = true;
        self.members.swap_remove(place);
        if let Some(moved) = self.members.get(place).and_then(|name| self.all.get_mut(name)) {
            moved.place = place;
        }
    }

    pub(super) fn apply(&mut self, entry: &Entry) {
        let time = entry.event.time;
        match &entry.event.what {
            _ if entry.is_from_runner() => {}
            EventKind::NodeJoined { node: name } if self.all.get(name).is_none_or(|node| node.is_lost) => {
                let node = self.all.entry(name.clone()).or_default();
                node.back_at = node.is_lost.then_some(time);
                node.is_lost = false;
                node.is_loss_counted = false;
                node.place = self.members.len();
                self.members.push(name.clone());
            }
            EventKind::NodeLost { node } => self.lose(node),
            EventKind::NodeForgotten { node, .. } => {
                self.lose(node);
                self.all.remove(node);
            }
            EventKind::NodeUndrained { node, .. } => {
                let Some(node) = self.all.get_mut(node) else { return };
                node.drain = None;
                node.is_draining = false;
                node.losses = [None; 2];
                node.back_at = Some(time);
            }
            EventKind::ActionStarted(action) => {
                let Some(node) = self.all.get_mut(&action.node) else { return };
                if action.action == ActionKind::Drain {
                    node.drain = Some(action.clone());
                    node.is_draining = true;
                } else if action.reason == Reason::NodeLost
                    && !std::mem::replace(&mut node.is_loss_counted, true)
                {
                    node.losses = [node.losses[1], Some(time)];
                }
            }
            EventKind::ActionFinished { action, .. } if action.action == ActionKind::Drain => {
                if let Some(node) = self.all.get_mut(&action.node) {
                    node.is_draining = false;
                }
            }
            _ => {}
        }
    }
}
