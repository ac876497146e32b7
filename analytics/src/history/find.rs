//! Finds the samples of one time, without reading the segments of any other.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use relume_protocol::id::NodeName;
use relume_protocol::sample::Sample;

use super::read::each_node;
use super::table::{Read, Table};
use super::{NODES, segments};

/// Segments are in the order of their times only roughly, since several threads write them and nodes' clocks differ. The
/// search ends after so many in a row that lack the time.
const MISSES: usize = 16;

/// One that is damaged, or has just been deleted, has none.
fn heads(folder: &Path, name: &Path) -> Vec<Sample> {
    Table::read(folder.join(NODES).join(name)).and_then(|table| table.samples()).unwrap_or_default()
}

fn last_time(folder: &Path, name: &Path) -> Option<Timestamp> {
    heads(folder, name).iter().map(|sample| sample.time).max()
}

fn names(folder: &Path) -> Read<Vec<PathBuf>> {
    Ok(segments(folder)?.into_iter().map(|(_, name)| name).collect())
}

/// The times of its first and its last sample.
pub fn span(folder: &Path) -> Read<Option<(Timestamp, Timestamp)>> {
    let names = names(folder)?;
    let first = names.iter().find_map(|name| heads(folder, name).iter().map(|sample| sample.time).min());
    Ok(first.zip(names.iter().rev().find_map(|name| last_time(folder, name))))
}

/// Gives `each` one node's samples at a time, in their order: all that a segment has of it, if they reach over `time`.
pub fn stretches_at(
    folder: &Path,
    time: Timestamp,
    node: Option<&NodeName>,
    each: &mut dyn FnMut(&[Arc<Sample>]),
) -> Read<()> {
    let names = names(folder)?;
    let (earlier, later) = names.split_at(names.partition_point(|name| last_time(folder, name) < Some(time)));
    let mut found = Vec::<NodeName>::new();
    for side in [Vec::from_iter(later), Vec::from_iter(earlier.iter().rev())] {
        let mut misses = 0;
        for name in side {
            let mut spans = BTreeMap::<NodeName, (bool, bool)>::new();
            for Sample { node, time: sampled, interval, .. } in heads(folder, name) {
                let (has_earlier, has_later) = spans.entry(node).or_default();
                *has_earlier |= sampled - 2 * interval <= time;
                *has_later |= sampled + interval >= time;
            }
            spans.retain(|_, (has_earlier, has_later)| *has_earlier && *has_later);
            misses = if spans.is_empty() { misses + 1 } else { 0 };
            spans
                .retain(|name, _| node.is_none_or(|node| node == name) && found.binary_search(name).is_err());
            if !spans.is_empty() {
                each_node(folder, name, spans.keys(), &mut |samples| {
                    // One sample gives no rates.
                    if samples.len() > 1 {
                        found.push(samples[0].node.clone());
                        each(samples);
                    }
                })?;
                found.sort();
            }
            if misses == MISSES || (node.is_some() && !found.is_empty()) {
                break;
            }
        }
    }
    Ok(())
}
