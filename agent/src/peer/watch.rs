//! One agent's view of its neighbours, as a state machine.
//!
//! A neighbour's timeout is the mean gap between its answers plus four mean deviations, as TCP has it for round
//! trips, so a link that loses or delays answers gets more time.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use relume_protocol::health::{Peer, REPORT_EVERY, Reach};
use relume_protocol::id::NodeName;

/// In seconds.
const SHORTEST_TIMEOUT: f64 = 3.5;
const LONGEST_TIMEOUT: f64 = 20.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Ping {
    pub node: NodeName,
    pub address: SocketAddr,
    /// The answer must repeat it.
    pub round: u64,
}

struct Neighbour {
    address: Option<SocketAddr>,
    /// On the watch's clock: its last answer, or else when it was assigned.
    since: f64,
    has_answered: bool,
    last_round: u64,
    mean_gap: f64,
    deviation: f64,
}

#[derive(Default)]
pub struct Watch {
    neighbours: BTreeMap<NodeName, Neighbour>,
    round: u64,
    ticked_at: Duration,
    /// In seconds. It does not count time in which this agent itself stood still.
    clock: f64,
}

impl Watch {
    pub fn assign(&mut self, peers: Vec<Peer>) {
        let mut before = std::mem::take(&mut self.neighbours);
        for Peer { node, address } in peers {
            let mut neighbour = before.remove(&node).unwrap_or(Neighbour {
                address,
                since: self.clock,
                has_answered: false,
                last_round: self.round,
                mean_gap: REPORT_EVERY.as_secs_f64(),
                deviation: 0.0,
            });
            neighbour.address = address.or(neighbour.address);
            self.neighbours.insert(node, neighbour);
        }
    }

    /// To be called every [`REPORT_EVERY`].
    pub fn tick(&mut self, now: Duration) -> Vec<Ping> {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.ticked_at, now));
        self.clock += elapsed.min(REPORT_EVERY.mul_f64(1.25)).as_secs_f64();
        self.round += 1;
        let ping = |(node, neighbour): (&NodeName, &Neighbour)| {
            Some(Ping { node: node.clone(), address: neighbour.address?, round: self.round })
        };
        self.neighbours.iter().filter_map(ping).collect()
    }

    /// An answer that is played again proves nothing.
    pub fn answered(&mut self, node: &NodeName, round: u64) {
        let is_new = |neighbour: &&mut Neighbour| (neighbour.last_round + 1..=self.round).contains(&round);
        let Some(neighbour) = self.neighbours.get_mut(node).filter(is_new) else { return };
        if neighbour.has_answered {
            let error = (self.clock - neighbour.since).min(LONGEST_TIMEOUT) - neighbour.mean_gap;
            neighbour.mean_gap += error / 8.0;
            neighbour.deviation += (error.abs() - neighbour.deviation) / 4.0;
        }
        neighbour.since = self.clock;
        neighbour.has_answered = true;
        neighbour.last_round = round;
    }

    pub fn views(&self) -> Vec<(Peer, Reach)> {
        let view = |(node, it): (&NodeName, &Neighbour)| {
            let timeout = (it.mean_gap + 4.0 * it.deviation).clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT);
            let reach = match (it.has_answered, self.clock - it.since > timeout) {
                (true, false) => Reach::Answers,
                (true, true) => Reach::Silent,
                (false, false) => Reach::Untried,
                (false, true) => Reach::Unreached,
            };
            (Peer { node: node.clone(), address: it.address }, reach)
        };
        self.neighbours.iter().map(view).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each second: `+` has the neighbour answer, `r` replays its first answer, `z` stops the watcher
    /// for a minute. Gives the first letter of the view at each tick.
    fn views(timeline: &str) -> String {
        let (mut watch, node, mut now) = (Watch::default(), "n".parse::<NodeName>().unwrap(), Duration::ZERO);
        watch.assign(vec![Peer { node: node.clone(), address: "127.0.0.1:1".parse().ok() }]);
        let second = |letter| {
            now += REPORT_EVERY * if letter == 'z' { 60 } else { 1 };
            let round = watch.tick(now)[0].round;
            let view = watch.views()[0].1;
            match letter {
                '+' => watch.answered(&node, round),
                'r' => watch.answered(&node, 1),
                _ => {}
            }
            if view == Reach::Untried { '?' } else { view.as_str().chars().next().unwrap() }
        };
        timeline.chars().map(second).collect()
    }

    #[test]
    fn a_neighbour_falls_silent_and_may_come_back() {
        assert_eq!(views("++....++"), "?aaaassa");
        assert_eq!(views("....."), "???uu");
    }

    #[test]
    fn neither_a_replayed_answer_nor_our_own_pause_changes_the_view() {
        assert_eq!(views("++rrrr"), "?aaaas");
        assert_eq!(views("++z++"), "?aaaa");
    }

    #[test]
    fn a_lossy_link_earns_a_longer_timeout() {
        assert_eq!(views("+....+....+....+"), "?aaassaaaaaaaaaa");
    }
}
