//! Samples on the wire. `proto/frame.proto` gives the layout.
//!
//! Invariants:
//! - A decoder yields a sample only if it is exactly the one that was encoded.
//! - Every [`FULL_EVERY`]th frame stands alone, so a new reader, or one that missed a frame, waits no longer.
//! - No message is larger than [`PART_BYTES`] by more than one row.

mod decode;
mod encode;
mod seen;
#[cfg(test)]
mod tests;

pub use decode::{Decoder, Part, Skipped};
pub use encode::Encoder;
pub use seen::Seen;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/relume.frame.rs"));
}

/// `Column` of `frame.proto`, with its values left packed. A vector of numbers would grow many times while it is read.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Column {
    #[prost(bytes = "vec", tag = "1")]
    varints: Vec<u8>,
}

const VERSION: u32 = 1;
pub const FULL_EVERY: u64 = 30;
/// Half of Kafka's default limit on a message.
const PART_BYTES: usize = 500_000;
/// The most that the parts of one frame may add up to.
const FRAME_BYTES: usize = 16 << 20;

/// How a message came to the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    Live = 0,
    /// From a spool.
    Late = 1,
    /// From a spool, for the late frames that build on it. It was delivered when it was made.
    Context = 2,
}

impl Passage {
    /// Protobuf merges messages that follow each other, so a frame takes the mark without being decoded.
    pub fn mark(self, message: &mut Vec<u8>) {
        message.extend(prost::Message::encode_to_vec(&wire::Frame {
            replay: self as u32,
            ..Default::default()
        }));
    }
}

/// The positions of the bits that are set, rising.
fn bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lowest)
    })
}
