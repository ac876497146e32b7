//! GROMACS checkpoints, which are XDR: big-endian words, and strings padded to whole words.
//!
//! `mdrun` writes `NAME_step<N>.cpt`, copies `NAME.cpt` to `NAME_prev.cpt`, and renames the first to the second. With
//! `-cpnum` the first name stays. The layout is that of GROMACS's `checkpoint.cpp`.

use std::path::Path;

use super::{Check, one_set, take};
use crate::checkpoint::Set;
use crate::checkpoint::listing::{Match, Unreadable, gather};

const HEADER: [u8; 4] = 171_817_u32.to_be_bytes();
const FOOTER: [u8; 4] = 171_819_u32.to_be_bytes();
/// Covers the header up to the step, and the list of output files near the end.
const WINDOW_BYTES: u64 = 64 << 10;

fn stem(path: &Path) -> &str {
    path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default()
}

/// A temporary name is left out once the final one exists, since it is about to vanish.
pub fn group(matches: Vec<Match>) -> Vec<Set> {
    let is_temporary = |path: &Path| {
        let named = stem(path).rsplit_once("_step").filter(|(_, step)| step.parse::<u64>().is_ok());
        named.is_some_and(|(name, _)| path.with_file_name(format!("{name}.cpt")).exists())
    };
    let is_file = |found: &Match| found.files.first().is_some_and(|file| file.path == found.path);
    matches.into_iter().filter(|found| is_file(found) && !is_temporary(&found.path)).map(one_set).collect()
}

pub fn is_backup(set: &Set) -> bool {
    stem(&set.path).ends_with("_prev")
}

pub fn inspect(set: &mut Set) -> Result<Check, Unreadable> {
    let head = set.files[0].read(0, WINDOW_BYTES)?;
    if !head.starts_with(&HEADER) && !HEADER.starts_with(&head) {
        return Ok(Check::foreign("it is not a GROMACS checkpoint"));
    }
    set.step = step(&head);
    let is_closed =
        set.step.is_some() && set.files[0].bytes.is_multiple_of(4) && set.files[0].tail(4)? == FOOTER;
    Ok(if is_closed { Check::WHOLE } else { Check::torn("it lacks GROMACS's end mark") })
}

/// `mdrun` refuses to resume if an output file has less than the checkpoint says, as on a node with another disk.
pub fn allow_for_lost_outputs(command: &mut Vec<String>, folder: &Path, checkpoint: &Path) {
    let mut files = Vec::new();
    let _ = gather(checkpoint, &mut files);
    let tail = files.first().and_then(|file| file.tail(WINDOW_BYTES).ok()).unwrap_or_default();
    // The list follows the state, whose length only a full parser knows.
    let outputs = (0..tail.len()).step_by(4).find_map(|at| outputs(&tail[at..])).unwrap_or_default();
    let is_lost = |(name, bytes): &&(String, u64)| match folder.join(name).metadata() {
        Ok(file) => file.len() < *bytes,
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    };
    // A script may run it in another folder.
    let is_direct = command.iter().any(|word| word.contains("mdrun"));
    let has_chosen = command.iter().any(|word| word == "-append" || word == "-noappend");
    if let Some((name, _)) = outputs.iter().find(is_lost).filter(|_| is_direct && !has_chosen) {
        tracing::warn!("{name} is missing or cut short, so GROMACS goes on in new files (-noappend)");
        command.push("-noappend".into());
    }
}

fn word(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_be_bytes)
}

fn string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = word(bytes)? as usize;
    bytes.split_off(..length.next_multiple_of(4))?.get(..length)
}

fn step(head: &[u8]) -> Option<u64> {
    let fields = &mut head.get(HEADER.len()..)?;
    // The release, three that are unused, the program and the time.
    (0..6).try_for_each(|_| string(fields).map(drop))?;
    // The file's version and its precision; the host; five counts, the integrator and the part.
    take::<8>(fields)?;
    string(fields)?;
    take::<28>(fields)?;
    take(fields).map(u64::from_be_bytes)
}

/// The names and lengths of the run's output files, if their list starts here.
fn outputs(mut bytes: &[u8]) -> Option<Vec<(String, u64)>> {
    let count = word(&mut bytes).filter(|count| (1..1000).contains(count))?;
    let output = |_| {
        let name = str::from_utf8(string(&mut bytes)?).ok().filter(|name| name.contains('.'))?;
        let length = u64::from_be_bytes(take(&mut bytes)?);
        word(&mut bytes)?;
        // An MD5 sum, with a word for each byte.
        (0..16).try_for_each(|_| word(&mut bytes).filter(|&byte| byte < 256).map(drop))?;
        Some((name.to_owned(), length))
    };
    (0..count).map(output).collect()
}
