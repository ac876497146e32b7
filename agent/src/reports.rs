//! The agent's word to the controller, once a second.

use std::time::Duration;

use relume_bus::{Fate, Receipt, Topic};
use relume_host::procfs::Proc;
use relume_host::sampler::facts;
use relume_protocol::command::{Expiry, FromAgent};
use relume_protocol::event::json_line;
use relume_protocol::health::{Facts, FullReport, NodeReport, REPORT_EVERY, Reach};
use relume_runner::slurm::drain::Drainer;

use super::Node;
use crate::slots::Slots;

const FACTS_EVERY: Duration = Duration::from_secs(10);
/// An agent that cannot read its commands by then reports all the same, and offers no slots.
const COMMANDS_WITHIN: Duration = Duration::from_secs(5);

/// One report at most is on its way, so that an outage leaves no queue of stale ones.
pub(crate) fn send(node: &Node, slots: &Slots) {
    while node.command_partition.get().is_none() && node.started.elapsed() < COMMANDS_WITHIN {
        std::thread::sleep(Duration::from_millis(20));
    }
    let (mut facts, mut facts_at) = (Facts::new(), Duration::ZERO);
    let mut late: Option<Receipt> = None;
    // The last that was sent in full, unless one has been late or lost since.
    let mut full: Option<FullReport> = None;
    while !node.bus.is_closed() {
        let now = node.started.elapsed();
        if now >= facts_at {
            facts = facts::read(&mut Proc::host(), facts::SYS.as_ref());
            facts_at = now + FACTS_EVERY;
        }
        let partition = node.command_partition.get().copied();
        let report = NodeReport {
            node: node.name.clone(),
            made: Expiry { agent_run: node.run, monotonic: now },
            peer_address: node.peers.as_ref().map(|peers| peers.address),
            slots: if partition.is_some() { slots.offered() } else { 0 },
            hosts: slots.hosts,
            placements: slots.placements(),
            peers: node.peers.as_ref().map(|peers| peers.tick(now)).unwrap_or_default(),
            counts: crate::lock(&node.counts).clone(),
            facts: facts.clone(),
            slurm_drain: node.drainer.as_ref().map(Drainer::state),
        };
        let report = FullReport { report, offer: Some(slots.offer()) };
        late.take_if(|receipt| receipt.wait(Duration::ZERO).is_some());
        if late.is_none() {
            let abridged = full.as_ref().and_then(|full| report.abridged(full));
            let payload = abridged.as_ref().map_or_else(|| json_line(&report), json_line);
            let key = relume_bus::report_key(node.name.as_str(), partition.unwrap_or(0));
            let receipt = node.bus.post(Topic::Health, &key, &payload);
            match receipt.wait(REPORT_EVERY) {
                Some(Fate::Delivered) => {
                    assure_runners(node, &report.report);
                    if abridged.is_none() {
                        full = Some(report);
                    }
                }
                fate => {
                    full = None;
                    late = fate.is_none().then_some(receipt);
                }
            }
        }
        std::thread::sleep((now + REPORT_EVERY).saturating_sub(node.started.elapsed()));
    }
}

/// With the report in Kafka and its watchers answering, nobody doubts this node, so its jobs' heartbeats may rest.
fn assure_runners(node: &Node, report: &NodeReport) {
    if is_in_reach(report) {
        report.placements.iter().for_each(|(job, _)| node.attached.deliver(job, &FromAgent::Heard));
    }
}

pub fn is_in_reach(report: &NodeReport) -> bool {
    2 * report.peers.iter().filter(|(_, reach)| *reach == Reach::Answers).count() >= report.peers.len()
}
