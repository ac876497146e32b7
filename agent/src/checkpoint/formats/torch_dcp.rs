//! The folders of `torch.distributed.checkpoint`: a `.distcp` file for each writer, and then `.metadata`.
//!
//! `.metadata` is a pickle, and is never loaded. Its opcodes, as Python's `pickletools` lists them, are only walked for
//! the file, offset and length of each item.

use std::collections::HashMap;

use super::{Check, MAX_INDEX_BYTES, take, torch};
use crate::checkpoint::Set;
use crate::checkpoint::listing::Unreadable;

const METADATA: &str = ".metadata";

pub fn is_one(set: &Set) -> bool {
    let is_its_own = |name: &str| name == METADATA || name.ends_with(".distcp");
    set.files.iter().any(|file| is_its_own(file.name()) && file.path.parent() == Some(&set.path))
}

pub fn inspect(set: &Set) -> Result<Check, Unreadable> {
    let Some(metadata) = set.file(METADATA) else { return Ok(Check::torn("it lacks .metadata")) };
    let pickle = metadata.read(0, MAX_INDEX_BYTES)?;
    let Some(ends) = ends_of_files(&pickle) else { return Ok(torch::cut_short(metadata)) };
    let files: HashMap<_, _> = set.files.iter().map(|file| (file.name().as_bytes(), file)).collect();
    for (name, end) in ends {
        match files.get(name) {
            None => return Ok(Check::torn(format!("it lacks {}", String::from_utf8_lossy(name)))),
            Some(file) if file.bytes < end => return Ok(torch::cut_short(file)),
            Some(_) => {}
        }
    }
    // The old `.metadata` stays while a save overwrites the folder.
    let newer = set
        .files
        .iter()
        .find(|file| file.name().ends_with(".distcp") && file.modified_nanos > metadata.modified_nanos);
    Ok(newer.map_or(Check::WHOLE, |file| Check::torn(format!("{} is newer than .metadata", file.name()))))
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
        let number = argument.iter().rev().fold(0, |number: u64, &byte| number << 8 | u64::from(byte));
        let value = match opcode {
            b'.' => break,
            // FRAME
            0x95 => continue,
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
    let length = match opcode {
        b'K' | b'h' | b'q' | 0x80 | 0x82 => 1,
        b'M' | 0x83 => 2,
        b'J' | b'j' | b'r' | 0x84 => 4,
        b'G' | 0x95 => 8,
        b'C' | b'U' | 0x8a | 0x8c => u8::from_le_bytes(take(pickle)?).into(),
        b'B' | b'T' | b'X' | 0x8b => u32::from_le_bytes(take(pickle)?) as usize,
        0x8d | 0x8e | 0x96 => u64::from_le_bytes(take(pickle)?) as usize,
        // GLOBAL: a module and a name, each on a line.
        b'c' => pickle.iter().enumerate().filter(|(_, byte)| **byte == b'\n').nth(1)?.0 + 1,
        _ => 0,
    };
    pickle.split_off(..length)
}
