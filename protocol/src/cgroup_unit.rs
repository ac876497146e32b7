//! The systemd unit that a process runs in, such as `sshd` or `session-3.scope`.
//!
//! Other programs build a [`crate::sample::Identity`] field by field, so that type takes no new ones. The name travels in
//! three counters instead, with nine ASCII characters in each. Frames carry a counter only when it has changed.

use crate::counters::{ProcessCounter as C, ProcessCounters};

const COUNTERS: [C; 3] = [C::UnitStart, C::UnitMiddle, C::UnitEnd];
const CHARS_IN_COUNTER: usize = 9;
const CHAR_BITS: usize = 7;

/// A longer name is cut.
pub fn set(counters: &mut ProcessCounters, name: &str) {
    let chars = Vec::from_iter(name.bytes().map(|byte| if byte.is_ascii_graphic() { byte } else { b'?' }));
    let mut pieces = chars.chunks(CHARS_IN_COUNTER);
    for counter in COUNTERS {
        let pack =
            |piece: &[u8]| piece.iter().rev().fold(0, |bits, &byte| bits << CHAR_BITS | u64::from(byte));
        counters.set(counter, pieces.next().map(pack));
    }
}

/// Equal for equal names, and cheaper than the name.
pub fn key(counters: &ProcessCounters) -> [u64; 3] {
    COUNTERS.map(|counter| counters.get(counter).unwrap_or(0))
}

pub fn name(key: [u64; 3]) -> Option<String> {
    let unpack = |bits: u64| (0..CHARS_IN_COUNTER).map(move |at| (bits >> (CHAR_BITS * at)) as u8 & 0x7f);
    let name: String =
        key.into_iter().flat_map(unpack).take_while(u8::is_ascii_graphic).map(char::from).collect();
    (!name.is_empty()).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_comes_back_up_to_its_27th_character() {
        let mut counters = ProcessCounters::default();
        for (given, kept) in [
            ("systemd-networkd-wait-online", Some("systemd-networkd-wait-onlin")),
            ("user@1000", Some("user@1000")),
            ("caf\u{e9} x", Some("caf???x")),
            ("", None),
        ] {
            set(&mut counters, given);
            assert_eq!(name(key(&counters)).as_deref(), kept);
        }
    }
}
