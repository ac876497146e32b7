//! The kinds of file in which scripts save their own state, and which show when they are cut short.

use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::de::IgnoredAny;

use super::pickle;
use super::torch::{ZIP_END, ZIP_END_BYTES, ZIP_ENTRY};
use crate::checkpoint::FileInfo;
use crate::checkpoint::listing::Unreadable;

const HEAD_BYTES: u64 = 512;
/// Of a longer file, only the last bytes are looked at.
const MOST_JSON_BYTES: u64 = 16 << 20;

/// The header of a NumPy array of plain numbers: the size of one, and the shape.
static NPY: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?s-u)^\x93NUMPY.{4,6}\{'descr': '.[biufc](\d+)', [^(]*'shape': \(([\d, ]*)\)[^\n]*\n";
    Regex::new(pattern).expect("the pattern is sound")
});

pub fn is_cut(file: &FileInfo) -> Result<bool, Unreadable> {
    let head = file.read(0, HEAD_BYTES)?;
    if head.starts_with(ZIP_ENTRY) {
        // A comment may follow the end record.
        let tail = file.tail(ZIP_END_BYTES + u64::from(u16::MAX))?;
        Ok(!tail.windows(ZIP_END_BYTES as usize).any(|record| record.starts_with(ZIP_END)))
    } else if let Some(bytes) = npy_bytes(&head) {
        Ok(file.bytes < bytes)
    } else if head.starts_with(b"{") && file.name().ends_with(".json") {
        is_json_cut(file)
    } else {
        pickle::is_cut(file)
    }
}

fn npy_bytes(head: &[u8]) -> Option<u64> {
    let header = NPY.captures(head)?;
    let factors = String::from_utf8([&header[1], b",", &header[2]].concat()).ok()?;
    let mut factors = factors.split([',', ' ']).filter_map(|factor| factor.parse::<u64>().ok());
    factors.try_fold(1, u64::checked_mul)?.checked_add(header[0].len() as u64)
}

fn is_json_cut(file: &FileInfo) -> Result<bool, Unreadable> {
    if !file.tail(HEAD_BYTES)?.trim_ascii_end().ends_with(b"}") {
        return Ok(true);
    }
    Ok(file.bytes <= MOST_JSON_BYTES
        && serde_json::from_slice::<IgnoredAny>(&file.read(0, MOST_JSON_BYTES)?).is_err_and(|it| it.is_eof()))
}
