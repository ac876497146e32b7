//! Which job a command means, and which other jobs share its folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use relume_protocol::id::{self, is_name_char};
use relume_protocol::job_file::Job;

use crate::applications::AdaptedJob;
use crate::checkpoint::{JobNames, OtherJob, Ownership, Standing};
use crate::journal::{self, Past};

/// The folder in a job's folder that holds the state folders.
pub const STATE_FOLDERS: &str = ".relume";

/// A job without a name is known by its checkpoints, so that it stays the same job when an argument changes, or else by
/// its command.
pub fn state_folder(adapted: &AdaptedJob) -> PathBuf {
    let job = &adapted.job;
    let folder = |name: &str| job.folder.join(STATE_FOLDERS).join(name);
    let task = adapted.file.task().map_or_else(String::new, |task| format!("\0{}", task.0));
    let hashed = |label: &str, identity: &str| {
        folder(&format!("{label}_{:08x}", id::stable_hash([identity, &task].concat().as_bytes()) >> 32))
    };
    let plain: String =
        job.name.trim_start_matches('.').chars().filter(|&c| is_name_char(c)).take(64).collect();
    let by_command = hashed(&plain, &job.command.join("\0"));
    match job.checkpoint.as_ref().filter(|spec| !spec.paths.is_empty()) {
        _ if adapted.file.is_named() && plain == job.name => folder(&plain),
        _ if adapted.file.is_named() => hashed(&plain, &job.name),
        _ if let Some(identity) = adapted.identity() => hashed(&plain, &identity),
        None => by_command,
        Some(spec) => {
            let by_paths = hashed("job", &spec.paths.join("\0"));
            // All the scripts in a folder get the same guess.
            let is_taken = spec.are_paths_guessed && (has_saves(&by_command) || is_anothers(job, &by_paths));
            if is_taken { by_command } else { by_paths }
        }
    }
}

fn has_saves(state: &Path) -> bool {
    journal::is_live(state) || !journal::peek(state).standings.is_empty()
}

/// Whether another command runs from this state folder, or has saved under a name that only its arguments explain.
fn is_anothers(job: &Job, state: &Path) -> bool {
    let past = journal::peek(state);
    if past.command.as_ref().is_none_or(|command| *command == job.command) {
        return false;
    }
    let other = as_other_job(past, journal::is_live(state));
    let (paths, names) = (|| other.saves.iter().map(|save| save.path()), names_of(job));
    other.is_running
        || paths().any(|path| other.names.distinguish(path, &names))
        || (!other.saves.is_empty() && paths().all(|path| other.names.distinguish_by_number(path, &names)))
}

fn names_of(job: &Job) -> JobNames {
    JobNames { name: job.name.clone(), command: job.command.clone() }
}

fn as_other_job(past: Past, is_running: bool) -> OtherJob {
    let latest: HashMap<_, _> = past.standings.into_iter().collect();
    let is_its_own = |standing: &Standing| standing.is_usable() && *standing != Standing::Chosen;
    OtherJob {
        names: JobNames { name: past.name.unwrap_or_default(), command: past.command.unwrap_or_default() },
        is_running,
        saves: latest
            .into_iter()
            .filter(|(_, standing)| is_its_own(standing))
            .map(|(save, _)| save)
            .collect(),
    }
}

/// The state folders beside this job's, with those of the placements of submitted jobs.
fn state_folders(job: &Job, state: &Path) -> Vec<PathBuf> {
    let below = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut folders: Vec<_> = below(&job.folder.join(STATE_FOLDERS)).collect();
    let is_placement =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().parse::<u32>().is_ok());
    let placements: Vec<_> = folders.iter().flat_map(|folder| below(folder)).filter(is_placement).collect();
    folders.extend(placements);
    let own = state.canonicalize().ok();
    folders.retain(|folder| folder.canonicalize().ok() != own);
    folders
}

/// Tells the job's own checkpoints from those of the other jobs in its folder.
pub fn ownership(adapted: &AdaptedJob, state: &Path, past: &Past) -> Ownership {
    let (job, state, is_named) = (adapted.job.clone(), state.to_owned(), adapted.file.is_named());
    let is_guessed = job.checkpoint.as_ref().is_some_and(|spec| spec.are_paths_guessed);
    let is_for_one_job = |path: &String| {
        !Path::new(path).parent().is_some_and(|it| it.to_string_lossy().contains(['*', '?', '[']))
    };
    let has_own_path = !is_guessed && job.checkpoint.iter().flat_map(|spec| &spec.paths).all(is_for_one_job);
    let names = names_of(&job);
    let find_others = move || {
        // A job that was submitted again, or was given another name, goes on from its own saves.
        let is_this_job = |other: &OtherJob| {
            let has_same_command = other.names.command.is_empty() || other.names.command == job.command;
            let has_same_name = other.names.name == job.name && (is_named || has_same_command);
            has_same_name || (has_same_command && has_own_path && !other.is_running)
        };
        let read = |folder: PathBuf| {
            let past = journal::peek(&folder);
            past.name.is_some().then(|| as_other_job(past, journal::is_live(&folder)))
        };
        state_folders(&job, &state).into_iter().filter_map(read).filter(|other| !is_this_job(other)).collect()
    };
    Ownership::new(names, past.began.map(|time| time.as_microsecond()), find_others)
}

/// How a command differs from the one before, if it does.
pub fn change_of_command(before: &[String], now: &[String]) -> Option<String> {
    let same_start = before.iter().zip(now).take_while(|(a, b)| a == b).count();
    let rests = (before[same_start..].iter().rev()).zip(now[same_start..].iter().rev());
    let same_end = rests.take_while(|(a, b)| a == b).count();
    let differing = |words: &[String], from: usize| words[from..words.len() - same_end].join(" ");
    let is_value =
        same_start > 0 && now[same_start - 1].starts_with('-') && !now[same_start - 1].contains('=');
    let with_flag = same_start - usize::from(is_value);
    Some(match (differing(before, same_start), differing(now, same_start)) {
        _ if before == now => return None,
        (removed, added) if removed.is_empty() => format!("`{added}` is new"),
        (removed, added) if added.is_empty() => format!("`{removed}` is gone"),
        _ => format!("`{}` is now `{}`", differing(before, with_flag), differing(now, with_flag)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_named_with_its_flag() {
        let words = |line: &str| line.split(' ').map(String::from).collect::<Vec<_>>();
        for (now, expected) in [
            ("train --lr 0.1 data", None),
            ("train --lr 0.2 data", Some("`--lr 0.1` is now `--lr 0.2`")),
            ("train --lr 0.1 --fast data", Some("`--fast` is new")),
            ("train data", Some("`--lr 0.1` is gone")),
        ] {
            assert_eq!(change_of_command(&words("train --lr 0.1 data"), &words(now)).as_deref(), expected);
        }
    }
}
