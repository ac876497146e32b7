//! The checkpoints of one `mdrun`, and the choice among them for the folders of `-multidir`.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::checkpoint::formats::gromacs::Saved;

/// Whether `name` is that of a checkpoint written under this stem.
pub fn is_named_for(name: &str, stem: &str) -> bool {
    let ending = name.strip_prefix(stem).and_then(|rest| rest.strip_suffix(".cpt"));
    ending.is_some_and(|ending| {
        let is_numbered = ending.strip_prefix("_step").is_some_and(|step| step.parse::<u64>().is_ok());
        ending.is_empty() || ending == "_prev" || is_numbered
    })
}

/// The whole checkpoints under a stem that were written after `since`, newest first.
pub fn list(stem: &Path, since: Option<SystemTime>) -> Vec<Saved> {
    let name = stem.file_name().unwrap_or_default().to_string_lossy();
    let entries = stem.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let mut dated: Vec<(bool, SystemTime, PathBuf)> = entries
        .filter(|entry| is_named_for(&entry.file_name().to_string_lossy(), &name))
        .filter_map(|entry| {
            let is_backup = entry.file_name().to_string_lossy().ends_with("_prev.cpt");
            Some((!is_backup, entry.path().metadata().ok()?.modified().ok()?, entry.path()))
        })
        .filter(|(_, modified, _)| since.is_none_or(|since| *modified >= since))
        .collect();
    dated.sort();
    let mut saves: Vec<Saved> = Vec::new();
    // One that is not of an earlier step than the one after it is left from another run.
    for saved in dated.iter().rev().filter_map(|(.., path)| Saved::read(path)) {
        if saves.last().is_none_or(|later| saved.step < later.step) {
            saves.push(saved);
        }
    }
    saves
}

/// One checkpoint from each list. GROMACS wants them of the same part, and of the same step too if the simulations
/// share their state. Independent ones save at steps of their own.
pub fn in_common(lists: &[Vec<Saved>], needs_same_step: bool) -> Option<Vec<Saved>> {
    let matching = |is_alike: fn(&Saved, &Saved) -> bool| {
        lists.first()?.iter().find_map(|first| {
            let pick = |list: &Vec<Saved>| list.iter().find(|saved| is_alike(first, saved)).cloned();
            lists.iter().map(pick).collect::<Option<Vec<Saved>>>()
        })
    };
    let of_same_step = matching(|a, b| a.step == b.step && a.part == b.part);
    if needs_same_step { of_same_step } else { of_same_step.or_else(|| matching(|a, b| a.part == b.part)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(lists: &[&[(u64, u32)]], needs_same_step: bool) -> Option<Vec<u64>> {
        let saved =
            |&(step, part): &(u64, u32)| Saved { path: PathBuf::new(), step, part, outputs: Vec::new() };
        let lists: Vec<Vec<Saved>> = lists.iter().map(|list| list.iter().map(saved).collect()).collect();
        Some(in_common(&lists, needs_same_step)?.iter().map(|saved| saved.step).collect())
    }

    #[test]
    fn folders_go_on_from_a_step_or_at_least_a_part_that_all_have() {
        assert_eq!(steps(&[&[(300, 1), (200, 1)], &[(200, 1), (100, 1)]], true), Some(vec![200, 200]));
        assert_eq!(steps(&[&[(310, 1), (190, 1)], &[(260, 1)]], true), None);
        assert_eq!(steps(&[&[(310, 1), (190, 1)], &[(260, 1)]], false), Some(vec![310, 260]));
        assert_eq!(steps(&[&[(400, 2), (310, 1)], &[(260, 1)]], false), Some(vec![310, 260]));
        assert_eq!(steps(&[&[(310, 1)], &[]], false), None);
    }
}
