//! GROMACS checkpoints, which are XDR: big-endian words, and strings padded to whole words.
//!
//! `mdrun` writes `NAME_step<N>.cpt`, copies `NAME.cpt` to `NAME_prev.cpt`, and renames the first to the second. With
//! `-cpnum` the first name stays. The layout is that of GROMACS's `checkpoint.cpp`.

use std::path::{Path, PathBuf};

use super::{Check, one_set, take};
use crate::checkpoint::listing::{Match, Unreadable, gather};
use crate::checkpoint::{FileInfo, Set};

const HEADER: [u8; 4] = 171_817_u32.to_be_bytes();
const FOOTER: [u8; 4] = 171_819_u32.to_be_bytes();
/// Covers the header up to the step.
const HEADER_BYTES: u64 = 16 << 10;
/// Covers the list of output files near the end.
const OUTPUTS_BYTES: u64 = 64 << 10;

fn stem(path: &Path) -> &str {
    path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default()
}

/// A temporary name is left out once the final one exists, since it is about to vanish. So is a `_prev` that is no
/// earlier than its successor: it is the copy of another run's checkpoint.
pub(super) fn group(matches: Vec<Match>) -> Vec<Set> {
    let is_file = |found: &Match| found.files.first().is_some_and(|file| file.path == found.path);
    let sets: Vec<Set> = matches.into_iter().filter(is_file).map(one_set).collect();
    let successor = |set: &Set, name: &str| {
        let path = set.path.with_file_name(format!("{name}.cpt"));
        sets.iter().find(|other| other.path == path)
    };
    let step = |set: &Set| Some(position(&set.files[0].read(0, HEADER_BYTES).ok()?)?.0);
    let is_left_out = |set: &Set| match stem(&set.path).rsplit_once('_') {
        Some((name, "prev")) => {
            successor(set, name).and_then(step).is_some_and(|later| step(set) >= Some(later))
        }
        Some((name, ending))
            if ending.strip_prefix("step").is_some_and(|step| step.parse::<u64>().is_ok()) =>
        {
            successor(set, name).is_some()
        }
        _ => false,
    };
    sets.iter().filter(|set| !is_left_out(set)).cloned().collect()
}

pub(super) fn is_backup(set: &Set) -> bool {
    stem(&set.path).ends_with("_prev")
}

pub(super) fn inspect(set: &mut Set) -> Result<Check, Unreadable> {
    let head = set.files[0].read(0, HEADER_BYTES)?;
    if !head.starts_with(&HEADER) && !HEADER.starts_with(&head) {
        return Ok(Check::foreign("it is not a GROMACS checkpoint"));
    }
    set.step = position(&head).map(|(step, _)| step);
    let is_whole = set.step.is_some() && is_closed(&set.files[0])?;
    Ok(if is_whole { Check::WHOLE } else { Check::torn("it lacks GROMACS's end mark") })
}

fn is_closed(file: &FileInfo) -> Result<bool, Unreadable> {
    Ok(file.bytes.is_multiple_of(4) && file.tail(4)? == FOOTER)
}

/// What a whole checkpoint says of its run.
#[derive(Clone, Debug)]
pub struct Saved {
    pub path: PathBuf,
    pub step: u64,
    /// It counts the starts of `mdrun`, from 1.
    pub part: u32,
    /// The names and lengths of the run's output files.
    pub outputs: Vec<(String, u64)>,
}

impl Saved {
    pub fn read(path: &Path) -> Option<Self> {
        let mut files = Vec::new();
        gather(path, &mut files).ok()?;
        let file = files.first().filter(|file| is_closed(file).unwrap_or(false))?;
        let (step, part) = position(&file.read(0, HEADER_BYTES).ok()?)?;
        let tail = file.tail(OUTPUTS_BYTES).ok()?;
        // The list follows the state, whose length only a full parser knows.
        let outputs = (0..tail.len()).step_by(4).find_map(|at| outputs(&tail[at..])).unwrap_or_default();
        Some(Self { path: path.to_owned(), step, part, outputs })
    }

    /// Why `mdrun` would refuse to append to the run's outputs in `folder`, as on a node with another disk.
    pub fn reason_for_new_files(&self, folder: &Path) -> Option<String> {
        let part_mark = format!(".part{:04}.", self.part);
        self.outputs.iter().find_map(|(name, bytes)| {
            let is_lost = match folder.join(name).metadata() {
                Ok(file) => file.len() < *bytes,
                Err(error) => error.kind() == std::io::ErrorKind::NotFound,
            };
            let problem = if is_lost { "is missing or cut short" } else { "is one part of the run" };
            (is_lost || name.contains(&part_mark)).then(|| format!("{name} {problem}"))
        })
    }
}

/// Adds `-noappend` to a command that the user has written, where `mdrun` would refuse it otherwise.
pub(super) fn allow_for_lost_outputs(command: &mut Vec<String>, folder: &Path, checkpoint: &Path) {
    let reason = Saved::read(checkpoint).and_then(|saved| saved.reason_for_new_files(folder));
    // A script may run it in another folder.
    let is_direct = command.iter().any(|word| word.contains("mdrun"));
    let has_chosen = command.iter().any(|word| word == "-append" || word == "-noappend");
    if let Some(reason) = reason
        && is_direct
        && !has_chosen
    {
        tracing::warn!("{reason}, so GROMACS goes on in new files (-noappend)");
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

/// The step and the part.
fn position(head: &[u8]) -> Option<(u64, u32)> {
    let fields = &mut head.strip_prefix(&HEADER)?;
    // The release, three that are unused, the program and the time.
    (0..6).try_for_each(|_| string(fields).map(drop))?;
    // The file's version and its precision; the host; five counts and the integrator.
    take::<8>(fields)?;
    string(fields)?;
    take::<24>(fields)?;
    let part = word(fields)?;
    Some((u64::from_be_bytes(take(fields)?), part))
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
