//! CP2K's restart files, which are inputs: nested sections from `&NAME` to `&END NAME`, in a fixed order.
//!
//! CP2K renames `PROJECT-1.restart` to `PROJECT-1.restart.bak-1`, and then writes the new one under its final name.

use std::path::Path;

use super::{Check, one_set};
use crate::checkpoint::listing::{Match, Unreadable, gather};
use crate::checkpoint::{FileInfo, Set};

/// The state of the atoms is in `&FORCE_EVAL`. A run that has resumed repeats its `&EXT_RESTART` after that.
const LAST_LINES: [&[u8]; 2] = [b"\n &END FORCE_EVAL", b"\n &END EXT_RESTART"];
/// The step stands early, but may follow the state of a thermostat for each atom.
const WINDOWS_BYTES: [u64; 2] = [64 << 10, super::MAX_INDEX_BYTES];

pub(super) fn group(matches: Vec<Match>) -> Vec<Set> {
    let is_file = |found: &Match| found.files.first().is_some_and(|file| file.path == found.path);
    matches.into_iter().filter(is_file).map(one_set).collect()
}

pub(super) fn is_backup(set: &Set) -> bool {
    set.files[0].name().contains(".bak-")
}

pub(super) fn inspect(set: &mut Set) -> Result<Check, Unreadable> {
    set.step = step_if_whole(&set.files[0])?;
    Ok(if set.step.is_some() { Check::WHOLE } else { Check::torn("it ends before its last section does") })
}

/// The step of a whole restart file.
pub fn saved_step(path: &Path) -> Option<u64> {
    let mut files = Vec::new();
    gather(path, &mut files).ok()?;
    step_if_whole(files.first()?).ok()?
}

fn step_if_whole(file: &FileInfo) -> Result<Option<u64>, Unreadable> {
    let tail = file.tail(256)?;
    if !LAST_LINES.iter().any(|line| tail.trim_ascii_end().ends_with(line)) {
        return Ok(None);
    }
    for length in WINDOWS_BYTES {
        if let Some(step) = step(&String::from_utf8_lossy(&file.read(0, length)?)) {
            return Ok(Some(step));
        }
    }
    Ok(None)
}

/// The counter of the section that `RUN_TYPE` names. CP2K may leave out one that is 0.
fn step(text: &str) -> Option<u64> {
    let (mut sections, mut run_type) = (Vec::new(), "");
    for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
        let mut words = line.split_whitespace();
        match (words.next().unwrap_or_default(), sections.as_slice()) {
            ("&END", _) => drop(sections.pop()),
            ("&FORCE_EVAL", []) => return Some(0),
            (word, _) if word.starts_with('&') => sections.push(&word[1..]),
            ("RUN_TYPE", ["GLOBAL"]) => {
                run_type = match words.next()? {
                    "MOLECULAR_DYNAMICS" => "MD",
                    "GEOMETRY_OPTIMIZATION" => "GEO_OPT",
                    other => other,
                };
            }
            ("STEP_START_VAL", ["MOTION", section]) if *section == run_type => {
                return words.next()?.parse().ok();
            }
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_file_has_the_step_of_its_run_type_and_no_cut_of_it_is_whole() {
        let text = " &GLOBAL\n   RUN_TYPE  MD\n &END GLOBAL\n &MOTION\n   &GEO_OPT\n     STEP_START_VAL  0\n   \
                    &END GEO_OPT\n   &MD\n     STEP_START_VAL  40\n   &END MD\n &END MOTION\n &FORCE_EVAL\n &END FORCE_EVAL";
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("p-1.restart");
        for length in 0..=text.len() {
            std::fs::write(&path, &text[..length]).unwrap();
            assert_eq!(saved_step(&path), (length == text.len()).then_some(40), "{length}");
        }
        std::fs::write(&path, format!("{text}\n &EXT_RESTART\n   RESTART_FILE_NAME a\n &END EXT_RESTART\n"))
            .unwrap();
        assert_eq!(saved_step(&path), Some(40));
    }
}
