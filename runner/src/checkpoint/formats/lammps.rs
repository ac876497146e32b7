//! LAMMPS restart files.
//!
//! A file begins and ends with [`MAGIC`], and is written under its final name. With `%` in that name, LAMMPS writes
//! a `base` file that ends with the number of rank files, and each of those ends with the magic too. Field numbers
//! are those of LAMMPS's `lmprestart.h`.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{Check, take};
use crate::checkpoint::listing::{Match, Unreadable, gather};
use crate::checkpoint::{FileInfo, Set};

const MAGIC: &[u8] = b"LammpS RestartT\0";
const VERSION: i32 = 0;
const UNITS: i32 = 4;
const NTIMESTEP: i32 = 5;
const MULTIPROC: i32 = 44;
const MPIIO: i32 = 45;
const END: i32 = -1;
/// Covers the header up to the step, and the base file's closing fields.
const WINDOW_BYTES: u64 = 512;

/// The path with `word` in place of the last `base` in its file name.
fn sibling(base: &Path, word: &str) -> Option<PathBuf> {
    let (before, after) = base.file_name()?.to_str()?.rsplit_once("base")?;
    Some(base.with_file_name(format!("{before}{word}{after}")))
}

/// The file to look for when a user names a set as LAMMPS does.
pub(super) fn base_of(path: &Path) -> PathBuf {
    path.with_file_name(path.file_name().unwrap_or_default().to_string_lossy().replace('%', "base"))
}

pub(super) fn group(matches: Vec<Match>) -> Result<Vec<Set>, Unreadable> {
    let mut sets = Vec::new();
    let mut rank_files = HashSet::new();
    for Match { path, name, mut files } in matches {
        if files.first().is_none_or(|file| file.path != path) {
            continue;
        }
        while let Some(rank) = sibling(&path, &(files.len() - 1).to_string())
            && gather(&rank, &mut files)?
        {
            rank_files.insert(rank);
        }
        let path = if files.len() > 1 { sibling(&path, "%").unwrap_or(path) } else { path };
        sets.push(Set { path, step: name.numbers.first().copied(), name, files });
    }
    sets.retain(|set| !rank_files.contains(&set.path));
    Ok(sets)
}

pub(super) fn inspect(set: &mut Set) -> Result<Check, Unreadable> {
    let (main, ranks) = (&set.files[0], &set.files[1..]);
    let head = main.read(0, WINDOW_BYTES)?;
    if !head.starts_with(MAGIC) && !MAGIC.starts_with(&head) {
        return Ok(Check::foreign("it is not a LAMMPS restart file"));
    }
    let step = step(&head);
    set.step = step.or(set.step);
    let (Some(tail), Some(_)) = (closed_tail(main)?, step) else {
        return Ok(Check::torn("it lacks LAMMPS's end mark"));
    };
    let expected = rank_files(&tail).unwrap_or(0);
    if ranks.len() < expected {
        return Ok(Check::torn(format!("it lacks the file of rank {}", ranks.len())));
    }
    for (rank, file) in ranks[..expected].iter().enumerate() {
        if closed_tail(file)?.is_none() {
            return Ok(Check::torn(format!("the file of rank {rank} lacks LAMMPS's end mark")));
        }
    }
    Ok(Check::WHOLE)
}

/// The step of a restart file or of a set, and when it was written.
pub fn step_and_time(path: &Path) -> Option<(u64, SystemTime)> {
    let file = File::open(base_of(path)).ok()?;
    let mut head = Vec::new();
    (&file).take(WINDOW_BYTES).read_to_end(&mut head).ok()?;
    Some((step(&head)?, file.metadata().ok()?.modified().ok()?))
}

/// The bytes before the end mark, if there is one.
fn closed_tail(file: &FileInfo) -> Result<Option<Vec<u8>>, Unreadable> {
    Ok(file.tail(WINDOW_BYTES)?.strip_suffix(MAGIC).map(<[u8]>::to_vec))
}

fn step(head: &[u8]) -> Option<u64> {
    // After the magic come the byte order and the format's revision.
    let mut fields = head.get(MAGIC.len() + 8..)?;
    loop {
        match i32::from_ne_bytes(take(&mut fields)?) {
            NTIMESTEP => return Some(u64::from_ne_bytes(take(&mut fields)?)),
            VERSION | UNITS => {
                let length = u32::from_ne_bytes(take(&mut fields)?);
                fields = fields.get(length as usize..)?;
            }
            _ => drop(take::<4>(&mut fields)?),
        }
    }
}

/// Newer releases have no `MPIIO` field.
fn rank_files(tail: &[u8]) -> Option<usize> {
    let fields: Vec<i32> = tail.as_rchunks().1.iter().map(|&field| i32::from_ne_bytes(field)).collect();
    match fields[..] {
        [.., MULTIPROC, count, MPIIO, _, END] | [.., MULTIPROC, count, END] => count.try_into().ok(),
        _ => None,
    }
}
