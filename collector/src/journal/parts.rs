//! A snapshot in the events topic: messages that each hold a line of JSON, and then a piece of the snapshot.

use jiff::Timestamp;
use relume_protocol::event::{Entry, json_line};
use serde::{Deserialize, Serialize};

pub const SNAPSHOT_KEY: &str = "snapshot";
/// Half of what Kafka takes by default.
const PART_BYTES: usize = 500_000;

/// Names an entry on every collector.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EntryId {
    pub time: Timestamp,
    pub origin: String,
    pub sequence: u64,
}

impl From<Entry> for EntryId {
    fn from(Entry { event, origin, sequence, .. }: Entry) -> Self {
        Self { time: event.time, origin, sequence }
    }
}

/// Where in the journal a snapshot stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    /// The last entry that it holds. A backup's snapshot names none.
    pub last: Option<EntryId>,
    /// The offset in the topic from which the journal goes on.
    pub next_offset: i64,
}

#[derive(Serialize, Deserialize)]
struct Head {
    cut: Cut,
    part: usize,
    parts: usize,
}

pub fn count_parts(snapshot: &str) -> usize {
    snapshot.len().div_ceil(PART_BYTES)
}

/// The messages' payloads.
pub fn split(cut: &Cut, snapshot: &str) -> impl Iterator<Item = Vec<u8>> {
    let parts = count_parts(snapshot);
    let pieces = snapshot.as_bytes().chunks(PART_BYTES).enumerate();
    pieces.map(move |(part, piece)| [&json_line(&Head { cut: cut.clone(), part, parts }), piece].concat())
}

#[derive(Default)]
pub struct Assembly {
    cut: Option<Cut>,
    parts: usize,
    bytes: Vec<u8>,
}

impl Assembly {
    /// Gives the snapshot with its last part. A part may come twice, and a writer may die before its last.
    pub fn push(&mut self, payload: &[u8]) -> Option<(Cut, String)> {
        let (line, piece) = payload.split_at(payload.iter().position(|&byte| byte == b'\n')? + 1);
        let Head { cut, part, parts } = serde_json::from_slice(line).ok()?;
        if part == 0 {
            *self = Self { cut: Some(cut.clone()), ..Self::default() };
        }
        if self.cut.as_ref() != Some(&cut) || part != self.parts {
            return None;
        }
        self.parts += 1;
        self.bytes.extend(piece);
        if self.parts < parts {
            return None;
        }
        Some((cut, String::from_utf8(std::mem::take(self).bytes).ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_snapshot_comes_out() {
        let (cut, snapshot) = (|next_offset| Cut { last: None, next_offset }, "é".repeat(PART_BYTES) + "!");
        let [broken, whole] = [1, 2].map(|offset| Vec::from_iter(split(&cut(offset), &snapshot)));
        let mut assembly = Assembly::default();
        let messages =
            [&broken[0], &broken[1], &whole[0], &whole[1], &whole[1], &broken[2], &whole[2], &whole[2]];
        let assembled = Vec::from_iter(messages.into_iter().filter_map(|payload| assembly.push(payload)));
        assert!(assembled == [(cut(2), snapshot)]);
    }
}
