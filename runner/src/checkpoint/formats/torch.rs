//! The files of `torch.save`, which are zip archives, and safetensors files.
//!
//! A zip library would search a torn file from end to start for its directory, and might find one inside a tensor.

use std::collections::HashMap;

use serde::Deserialize;

use super::{Check, MAX_INDEX_BYTES, take};
use crate::checkpoint::listing::Unreadable;
use crate::checkpoint::{FileInfo, Set};

pub const ZIP_ENTRY: &[u8] = b"PK\x03\x04";
pub const ZIP_END: &[u8] = b"PK\x05\x06";
pub const ZIP_END_BYTES: u64 = 22;
const ZIP64_END: &[u8] = b"PK\x06\x06";
/// With the locator that follows it.
const ZIP64_END_BYTES: u64 = 56 + 20;
/// Covers the pickle of a model with tens of thousands of tensors.
const PICKLE_BYTES: u64 = 8 << 20;

pub fn inspect(set: &Set) -> Result<Check, Unreadable> {
    let mut are_all_sealed = true;
    for file in &set.files {
        match is_complete(file)? {
            Some(false) => return Ok(cut_short(file)),
            is_complete => are_all_sealed &= is_complete.is_some(),
        }
    }
    Ok(if are_all_sealed { Check::Sealed } else { Check::Silent })
}

pub fn cut_short(file: &FileInfo) -> Check {
    Check::torn(format!("{} is cut short", file.name()))
}

/// `None` for a file of another kind, such as the bare pickle of PyTorch before 1.6.
pub fn is_complete(file: &FileInfo) -> Result<Option<bool>, Unreadable> {
    let head = file.read(0, 8)?;
    let ending = file.path.extension().unwrap_or_default();
    let is_named_so = ["pt", "pth", "ckpt", "bin"].iter().any(|usual| ending == *usual);
    Ok(if ending == "safetensors" {
        Some(has_all_tensors(file, &head)?)
    } else if head.starts_with(ZIP_ENTRY) {
        Some(ends_with_directory(&file.tail(ZIP64_END_BYTES + ZIP_END_BYTES)?, file.bytes).unwrap_or(false))
    } else {
        (is_named_so && ZIP_ENTRY.starts_with(&head)).then_some(false)
    })
}

/// An archive begins with its pickle, in which the state of any optimiser has the key `param_groups`.
pub fn lacks_optimizer(file: &FileInfo) -> bool {
    const KEY: &[u8] = b"param_groups";
    file.read(0, PICKLE_BYTES).is_ok_and(|head| !head.windows(KEY.len()).any(|bytes| bytes == KEY))
}

/// The end record must be the last bytes, and the directory that it points to must end where it begins.
fn ends_with_directory(tail: &[u8], file_bytes: u64) -> Option<bool> {
    let (before, end) = tail.split_at(tail.len().checked_sub(ZIP_END_BYTES as usize)?);
    let short = &mut end.strip_prefix(ZIP_END)?.get(8..)?;
    let (length, offset, records) = match before.strip_prefix(ZIP64_END).and_then(|long| long.get(36..)) {
        Some(mut long) => {
            (u64::from_le_bytes(take(&mut long)?), u64::from_le_bytes(take(&mut long)?), ZIP64_END_BYTES)
        }
        None => (u32::from_le_bytes(take(short)?).into(), u32::from_le_bytes(take(short)?).into(), 0),
    };
    Some(offset.checked_add(length)?.checked_add(records + ZIP_END_BYTES)? == file_bytes)
}

/// The header's length, a header in JSON that gives each tensor's place, and the tensors.
fn has_all_tensors(file: &FileInfo, mut head: &[u8]) -> Result<bool, Unreadable> {
    #[derive(Deserialize)]
    struct Tensor {
        #[serde(default)]
        data_offsets: (u64, u64),
    }
    let Some(length) = take(&mut head).map(u64::from_le_bytes).filter(|&length| length < MAX_INDEX_BYTES)
    else {
        return Ok(false);
    };
    let header = serde_json::from_slice::<HashMap<String, Tensor>>(&file.read(8, length)?);
    let end =
        header.ok().map(|header| header.values().map(|tensor| tensor.data_offsets.1).max().unwrap_or(0));
    Ok(end.is_some_and(|end| file.bytes >= end.saturating_add(8 + length)))
}
