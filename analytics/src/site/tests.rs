use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use relume_protocol::counters::ProcessCounter as C;
use relume_protocol::event::EventKind;
use relume_protocol::health::{Fact, Facts};
use relume_protocol::id::NodeName;

use super::*;
use crate::diagnoser::Diagnoser;
use crate::model::Model;
use crate::testing::Node;

const SECOND: Duration = Duration::from_secs(1);

fn told(what: EventKind) -> String {
    match what {
        EventKind::FindingOpened(it) => {
            format!("+{} {} {:?}", it.kind, it.node, it.culprit.and_then(|it| it.rank))
        }
        EventKind::FindingClosed(it) => format!("-{} {}", it.kind, it.node),
        other => panic!("{other:?}"),
    }
}

/// Two nodes with two ranks each, and no runner. The second node's begin at `first_rank`.
fn launch(first_rank: u32, samples: u64, each: impl Fn(usize, &mut Node, u64)) -> Vec<String> {
    let mut nodes = [("n1", 0), ("n2", first_rank)].map(|(name, first_rank)| {
        let mut node = Node::new(SECOND);
        node.0.node = name.parse().unwrap();
        node.0.jobs = Vec::new();
        for at in 0..2 {
            let identity = Arc::make_mut(&mut node.0.processes[at].identity);
            identity.job = None;
            identity.rank = Some(first_rank + at as u32);
            node.set(at, C::World, 7);
        }
        (node, Diagnoser::new(Arc::new(Model::shipped())))
    });
    let (mut worlds, mut events) = (Worlds::default(), Vec::new());
    for index in 0..samples {
        for (number, (node, diagnoser)) in nodes.iter_mut().enumerate() {
            each(number, node, index);
            let sample = node.next();
            let heard = Heard {
                node: &sample.node,
                interval: SECOND,
                cohorts: &diagnoser.step(sample.clone()).cohorts,
            };
            events.extend(worlds.step(sample.monotonic, sample.time, &heard));
        }
    }
    events.extend(worlds.forget(Duration::MAX, Timestamp::UNIX_EPOCH));
    events.into_iter().map(|event| told(event.what)).collect()
}

#[test]
fn a_slow_node_shows_only_beside_the_others_and_two_launches_of_one_name_are_not_compared() {
    let slow = |number: usize, node: &mut Node, index| {
        (0..2).for_each(|at| node.spin(at, [[3, 3], [8, 9]][number][at], index))
    };
    assert_eq!(launch(2, 60, slow), ["+straggler n2 Some(3)", "-straggler n2"]);
    assert!(launch(0, 60, slow).is_empty());
}

#[test]
fn a_stopped_rank_is_named_on_its_node_and_a_suspended_launch_is_no_hang() {
    let stop = |stopped: &'static [(usize, usize)]| {
        move |number, node: &mut Node, index| {
            for at in 0..2 {
                if stopped.contains(&(number, at)) {
                    node.0.processes[at].state = b'T'
                } else {
                    node.spin(at, 0, index)
                }
            }
        }
    };
    assert_eq!(launch(2, 100, stop(&[(1, 0)])), ["+hang n2 Some(2)", "-hang n2"]);
    assert!(launch(2, 100, stop(&[(0, 0), (0, 1), (1, 0), (1, 1)])).is_empty());
}

#[test]
fn a_node_drifts_where_two_thirds_of_its_like_named_peers_agree() {
    let mut drift = Drift::default();
    let mut step = |fact, values: &str| {
        let node = |pair: &str| {
            pair.split_once('=')
                .map(|(name, value)| (name.parse().unwrap(), Facts::from([(fact, value.into())])))
        };
        let nodes: Vec<(NodeName, Facts)> = values.split(' ').filter_map(node).collect();
        drift
            .step(Timestamp::UNIX_EPOCH, nodes.iter().map(|(name, facts)| (name, facts)))
            .into_iter()
            .map(told)
            .collect::<Vec<_>>()
    };
    for alike in ["n1=1 n2=2", "n1=1 n2=1 n3=2 n4=2", "n1=1 n2=1 n3=1 gpu1=2 gpu2=2 gpu3=2 login=3"] {
        assert!(step(Fact::Kernel, alike).is_empty(), "{alike}");
    }
    assert!(step(Fact::Memory, "n1=1000 n2=1010 n3=990").is_empty());
    assert_eq!(step(Fact::Memory, "n1=1000 n2=1010 n3=750"), ["+config_drift n3 None"]);
    assert!(step(Fact::Memory, "n1=1000 n2=1010 n3=750").is_empty());
    assert_eq!(step(Fact::Mtu, "ant=9000 bee=1500 cat=9000"), ["+config_drift bee None", "-config_drift n3"]);
}
