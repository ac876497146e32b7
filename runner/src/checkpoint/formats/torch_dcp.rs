//! The folders of `torch.distributed.checkpoint`: a `.distcp` file for each writer, and then `.metadata`.
//!
//! `.metadata` is a pickle, and is never loaded. It is only walked for the file, offset and length of each item.

use std::collections::HashMap;
use std::time::Duration;

use super::pickle::{Argument, FRAME, STOP, argument_of, little_endian};
use super::{Check, MAX_INDEX_BYTES, take, torch};
use crate::checkpoint::listing::Unreadable;
use crate::checkpoint::{FileInfo, Set};

/// A copy of a file is complete this long after its creation, and another second for each megabyte.
const COPIED_WITHIN: Duration = Duration::from_millis(100);

/// `.metadata`, or `__0.metadata` and so on where each rank saves by itself.
fn is_metadata(file: &FileInfo) -> bool {
    file.name().ends_with(".metadata")
}

fn is_data(file: &FileInfo) -> bool {
    file.name().ends_with(".distcp")
}

pub fn is_one(set: &Set) -> bool {
    set.files.iter().any(|file| (is_metadata(file) || is_data(file)) && file.path.parent() == Some(&set.path))
}

pub fn inspect(set: &Set) -> Result<Check, Unreadable> {
    let own = || set.files.iter().filter(|file| file.path.parent() == Some(&set.path));
    let files: HashMap<_, _> = own().map(|file| (file.name().as_bytes(), file)).collect();
    if set.file(".metadata").is_none() {
        let rank =
            |file: &FileInfo| file.name().strip_prefix("__")?.split(['_', '.']).next()?.parse::<u32>().ok();
        let (Some(last), true) = (own().filter_map(rank).max(), own().any(is_metadata)) else {
            return Ok(Check::torn("it lacks .metadata"));
        };
        let mut names = (0..=last).map(|rank| format!("__{rank}.metadata"));
        if let Some(name) = names.find(|name| !files.contains_key(name.as_bytes())) {
            return Ok(Check::torn(format!("it lacks {name}")));
        }
    }
    for metadata in own().filter(|file| is_metadata(file)) {
        let pickle = metadata.read(0, MAX_INDEX_BYTES)?;
        let Some(ends) = ends_of_files(&pickle) else { return Ok(torch::cut_short(metadata)) };
        for (name, end) in ends {
            match files.get(name) {
                None => return Ok(Check::torn(format!("it lacks {}", String::from_utf8_lossy(name)))),
                Some(file) if file.bytes < end => return Ok(torch::cut_short(file)),
                // The old metadata stays while a save overwrites the folder.
                Some(file)
                    if file.modified_nanos > metadata.modified_nanos && !was_copied_after(file, metadata) =>
                {
                    return Ok(Check::torn(format!("{} is newer than {}", file.name(), metadata.name())));
                }
                Some(_) => {}
            }
        }
    }
    // Nothing says how many ranks have saved by themselves.
    Ok(if set.file(".metadata").is_some() { Check::WHOLE } else { Check::Sealed })
}

/// `cp -r` makes new files in any order, and writes each at once. A save writes into the files that are there.
fn was_copied_after(file: &FileInfo, metadata: &FileInfo) -> bool {
    let birth_of_copy = |file: &FileInfo| {
        let times = file.path.metadata().ok()?;
        let (created, modified) = (times.created().ok()?, times.modified().ok()?);
        let took = modified.duration_since(created).ok()?;
        (took < COPIED_WITHIN + Duration::from_micros(file.bytes)).then_some(created)
    };
    birth_of_copy(file).zip(birth_of_copy(metadata)).is_some_and(|(file, metadata)| file >= metadata)
}

#[derive(Clone, Copy, PartialEq)]
enum Value<'a> {
    Text(&'a [u8]),
    Number(u64),
    Other,
}

/// How long each data file must be. `None` if the pickle is cut short.
fn ends_of_files(mut pickle: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let (mut memo, mut last) = (HashMap::new(), Value::Other);
    let (mut ends, mut file, mut offset) = (HashMap::<&[u8], u64>::new(), None, 0_u64);
    loop {
        let [opcode] = take(&mut pickle)?;
        let argument = argument(opcode, &mut pickle)?;
        let number = little_endian(argument);
        let value = match opcode {
            STOP => break,
            FRAME => continue,
            // MEMOIZE, BINPUT and LONG_BINPUT
            0x94 | b'q' | b'r' => {
                memo.insert(if opcode == 0x94 { memo.len() as u64 } else { number }, last);
                continue;
            }
            b'h' | b'j' => *memo.get(&number)?,
            0x8c | b'X' => Value::Text(argument),
            b'K' | b'M' | b'J' | 0x8a => Value::Number(number),
            _ => Value::Other,
        };
        match (std::mem::replace(&mut last, value), value) {
            (Value::Text(b"relative_path"), Value::Text(name)) => file = Some(name),
            (Value::Text(b"offset"), Value::Number(number)) => offset = number,
            (Value::Text(b"length"), Value::Number(length)) if file.is_some() => {
                let end = ends.entry(file.take()?).or_default();
                *end = offset.saturating_add(length).max(*end);
            }
            _ => {}
        }
    }
    let mut ends: Vec<_> = ends.into_iter().collect();
    ends.sort_unstable();
    Some(ends)
}

/// Takes the bytes that follow an opcode of the binary protocols.
fn argument<'a>(opcode: u8, pickle: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = match argument_of(opcode) {
        None => 0,
        Some(Argument::Bytes(length)) => length,
        Some(Argument::Counted(width)) => little_endian(pickle.split_off(..width)?) as usize,
        Some(Argument::TwoLines) => {
            pickle.iter().enumerate().filter(|(_, byte)| **byte == b'\n').nth(1)?.0 + 1
        }
    };
    pickle.split_off(..length)
}
