//! How ways of choosing watchers hold up when nodes fail at random.

use std::collections::VecDeque;

use relume_analytics::topology;
use serde::Serialize;

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    TorusTree,
    Ring,
    BinaryTree,
}

#[derive(Debug, Serialize)]
pub struct Score {
    pub name: &'static str,
    pub most_neighbours: usize,
    /// The hops from the first node to the farthest, with all of them up.
    pub depth: usize,
    /// The share of the survivors that are in the largest connected part, in the worst trial.
    pub connected: f64,
    /// The share of the failed nodes that a survivor watches, in the worst trial.
    pub watched: f64,
}

impl Shape {
    pub const ALL: [Self; 3] = [Self::TorusTree, Self::Ring, Self::BinaryTree];

    fn name(self) -> &'static str {
        match self {
            Self::TorusTree => "torus-tree",
            Self::Ring => "ring",
            Self::BinaryTree => "binary-tree",
        }
    }

    fn neighbours(self, node: usize, nodes: usize) -> Vec<usize> {
        match self {
            Self::TorusTree => topology::neighbours(node, nodes),
            Self::Ring => vec![(node + 1) % nodes, (node + nodes - 1) % nodes],
            Self::BinaryTree => {
                let children = [2 * node + 1, 2 * node + 2].into_iter().filter(|&child| child < nodes);
                children.chain(node.checked_sub(1).map(|before| before / 2)).collect()
            }
        }
    }
}

/// Closes the part that holds `start`, and returns its size and its depth from there.
fn flood(links: &[Vec<usize>], is_open: &mut [bool], start: usize) -> (usize, usize) {
    let (mut size, mut depth, mut queue) = (0, 0, VecDeque::from([(start, 0)]));
    while let Some((node, hops)) = queue.pop_front() {
        if std::mem::take(&mut is_open[node]) {
            size += 1;
            depth = hops;
            queue.extend(links[node].iter().map(|&next| (next, hops + 1)));
        }
    }
    (size, depth)
}

/// Every shape meets the same failures for one seed.
pub fn score(shape: Shape, nodes: usize, down_share: f64, trials: u32, seed: u64) -> Score {
    let links: Vec<_> = (0..nodes).map(|node| shape.neighbours(node, nodes)).collect();
    let (mut random, down) = (fastrand::Rng::with_seed(seed), (down_share * nodes as f64).round() as usize);
    let share = |part: usize, whole: usize| if whole == 0 { 1.0 } else { part as f64 / whole as f64 };
    let (mut connected, mut watched) = (1.0f64, 1.0f64);
    for _ in 0..trials {
        let mut is_up: Vec<bool> = (0..nodes).map(|node| node >= down).collect();
        random.shuffle(&mut is_up);
        let seen =
            (0..nodes).filter(|&node| !is_up[node] && links[node].iter().any(|&watcher| is_up[watcher]));
        watched = watched.min(share(seen.count(), down));
        let largest = (0..nodes).map(|node| flood(&links, &mut is_up, node).0).max();
        connected = connected.min(share(largest.unwrap_or(0), nodes - down));
    }
    let (most_neighbours, depth) =
        (links.iter().map(Vec::len).max().unwrap_or(0), flood(&links, &mut vec![true; nodes], 0).1);
    Score { name: shape.name(), most_neighbours, depth, connected, watched }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_torus_tree_stays_connected_where_a_ring_and_a_tree_fall_apart() {
        let [ours, ring, tree] = Shape::ALL.map(|shape| score(shape, 100_000, 0.1, 2, 1));
        assert!(ours.connected >= 0.999 && ours.watched >= 0.999 && ours.depth <= 17, "{ours:?}");
        assert!(ring.connected < 0.01 && tree.connected < 0.5, "{ring:?} {tree:?}");
        assert_eq!((ring.depth, tree.depth), (50_000, 16));
    }
}
