//! A node whose setup differs from that of its peers.
//!
//! Peers are nodes whose names differ only in their digits. Those with fewer than two such peers are compared with each
//! other.

use std::collections::BTreeMap;

use jiff::Timestamp;
use relume_protocol::event::{EventKind, Finding, FindingKind};
use relume_protocol::health::{Fact, Facts};
use relume_protocol::id::{FindingId, NodeName};
use relume_protocol::units::size;

use crate::hold::in_hundredths;

const FEWEST_NODES: usize = 3;
/// The firmware and the kernel each keep a little of the memory, and not the same on every node.
const LIKE_MEMORY: f64 = 0.03;

#[derive(Default)]
pub struct Drift(BTreeMap<(NodeName, Fact), Finding>);

impl Drift {
    /// `nodes` are all whose facts are known.
    pub fn step<'a>(
        &mut self,
        time: Timestamp,
        nodes: impl Iterator<Item = (&'a NodeName, &'a Facts)>,
    ) -> Vec<EventKind> {
        let mut families = BTreeMap::<String, Vec<_>>::new();
        for node in nodes {
            families.entry(node.0.as_str().replace(|c: char| c.is_ascii_digit(), "")).or_default().push(node);
        }
        let (mut families, few): (Vec<_>, Vec<_>) =
            families.into_values().partition(|nodes| nodes.len() >= FEWEST_NODES);
        families.push(few.concat());

        let (mut earlier, mut told) = (std::mem::take(&mut self.0), Vec::new());
        for (family, &fact) in
            families.iter().flat_map(|family| Fact::ALL.iter().map(move |fact| (family, fact)))
        {
            let values = family.iter().filter_map(|&(node, facts)| Some((node, facts.get(&fact)?.as_str())));
            for (node, confidence, evidence) in odd_ones(fact, values.collect()) {
                let finding = earlier.remove(&(node.clone(), fact)).unwrap_or_else(|| {
                    let id = FindingId::derive(&format!("{node} {fact} {time}"));
                    let (kind, node) = (FindingKind::ConfigDrift, node.clone());
                    let finding = Finding { id, kind, node, confidence, culprit: None, evidence, harm: None };
                    told.push(EventKind::FindingOpened(finding.clone()));
                    finding
                });
                self.0.insert((node.clone(), fact), finding);
            }
        }
        told.extend(earlier.into_values().map(EventKind::FindingClosed));
        told
    }

    pub fn open(&self) -> impl Iterator<Item = &Finding> {
        self.0.values()
    }
}

/// Each node that differs where two thirds agree, with the confidence and the evidence.
fn odd_ones<'a>(fact: Fact, mut nodes: Vec<(&'a NodeName, &str)>) -> Vec<(&'a NodeName, f64, String)> {
    let bytes = |value: &str| if fact == Fact::Memory { value.parse::<u64>().ok() } else { None };
    // A value that most nodes have is in the middle.
    nodes.sort_by_key(|&(_, value)| (bytes(value), value));
    let Some(&(_, usual)) = nodes.get(nodes.len() / 2) else { return Vec::new() };
    let is_usual = |value: &str| match bytes(value).zip(bytes(usual)) {
        Some((own, usual)) => own.abs_diff(usual) as f64 <= LIKE_MEMORY * usual as f64,
        None => value == usual,
    };
    let (all, agreeing) = (nodes.len(), nodes.iter().filter(|it| is_usual(it.1)).count());
    let shown = |value: &str| bytes(value).map_or_else(|| value.to_owned(), size);
    let noun = match fact {
        Fact::Kernel => "kernel",
        Fact::Governor => "CPU governor",
        Fact::HugePages => "setting for transparent huge pages",
        Fact::Cpus => "CPU count",
        Fact::Memory => "memory",
        Fact::Mtu => "MTU",
    };
    let odd = nodes.iter().filter(|it| all >= FEWEST_NODES && 3 * agreeing >= 2 * all && !is_usual(it.1));
    let evidence = |value| {
        format!(
            "its {noun} is {}; on {agreeing} of its {} peers it is {}",
            shown(value),
            all - 1,
            shown(usual)
        )
    };
    odd.map(|&(node, value)| (node, in_hundredths(agreeing as f64 / all as f64), evidence(value))).collect()
}
