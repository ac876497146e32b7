//! What it means for `relume run` to be one task of an array.
//!
//! A batch script may put the index into a flag, so one task's settings do not show whether the others have the same
//! checkpoint paths. Each task therefore claims its paths in a file, which names its state folder and which it keeps
//! locked while it runs.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use relume_protocol::event::Outcome;
use relume_protocol::id::stable_hash;
use relume_protocol::job_file::{TASK_PLACEHOLDER, Task};
use relume_runner::applications::AdaptedJob;
use relume_runner::journal;

use crate::daemon::Wrong;
use crate::narrate;

/// Below the job's folder. No state folder's name begins with a dot.
const CLAIMS: &str = ".relume/.task-paths";
/// Tasks start together, and the one that gets the lock then writes its name.
const NAME_WRITTEN_WITHIN: Duration = Duration::from_millis(200);

/// `path` with the task's index for `{task}`.
pub fn fill(task: Option<Task>, path: PathBuf) -> PathBuf {
    task.zip(path.to_str()).map_or_else(|| path.clone(), |(task, text)| task.fill(text).into())
}

/// The task's own state folder, for the one that `--state-dir` names.
pub fn own_state_folder(task: Option<Task>, given: PathBuf) -> PathBuf {
    match (task, given.to_str()) {
        (Some(task), Some(text)) => task.distinguish(text, "/task-").into(),
        (Some(Task(index)), None) => given.join(format!("task-{index}")),
        (None, _) => given,
    }
}

pub fn describe(adapted: &AdaptedJob) -> Option<String> {
    match adapted.file.task() {
        Some(Task(index)) => {
            Some(format!("array task {index}: a job of its own, named {}", adapted.job.name))
        }
        None if adapted.file.has_unfilled_task() => Some(format!(
            "{TASK_PLACEHOLDER} is left as it is, since this is no task of a Slurm array; to act as one, set \
             SLURM_ARRAY_TASK_ID"
        )),
        None => None,
    }
}

/// A task's hold on its checkpoint paths, until this is dropped.
#[derive(Default)]
pub struct PathClaim {
    _locked: Option<File>,
    /// The task has never run, and another has used its paths: no checkpoint that they match is its own.
    pub finds_only_others: bool,
}

impl PathClaim {
    /// Fails if a task that has not succeeded has the same paths, unless they are only a format's guess.
    pub fn take(adapted: &AdaptedJob, state: &Path) -> Result<Self, Wrong> {
        let spec = adapted.job.checkpoint.as_ref().filter(|spec| !spec.paths.is_empty());
        let Some((Task(index), spec)) = adapted.file.task().zip(spec) else { return Ok(Self::default()) };
        let name = format!("{:016x}", stable_hash(spec.paths.join("\0").as_bytes()));
        let is_new = journal::peek(state).attempts == 0;
        match claim(&adapted.job.folder.join(CLAIMS).join(name), state) {
            Ok(Claimed::Free(file)) => Ok(Self { _locked: Some(file), finds_only_others: false }),
            Ok(Claimed::Inherited(file)) => Ok(Self { _locked: Some(file), finds_only_others: is_new }),
            Ok(Claimed::Held(_)) if spec.are_paths_guessed => {
                narrate::say(format_args!(
                    "the tasks of this array look for checkpoints in the same places; have each save to a place of \
                     its own, and give that as checkpoint.path with {TASK_PLACEHOLDER} in it"
                ));
                Ok(Self { _locked: None, finds_only_others: is_new })
            }
            Ok(Claimed::Held(holder)) => Err(Wrong(format!(
                "task {index} would share its checkpoints ({}) with the unfinished task in {holder:?}\n\
                 Put {TASK_PLACEHOLDER} in checkpoint.path, and where the job saves. If the tasks are to continue one \
                 job in turn, unset SLURM_ARRAY_TASK_ID. If that other task is given up, remove its folder.",
                spec.paths.join(", ")
            ))),
            Err(error) => {
                tracing::warn!("cannot make sure that no other task has the same checkpoint.path: {error}");
                Ok(Self::default())
            }
        }
    }
}

enum Claimed {
    Free(File),
    /// From a task that has succeeded, or whose state folder is gone.
    Inherited(File),
    /// By the task with this state folder.
    Held(PathBuf),
}

fn claim(path: &Path, state: &Path) -> io::Result<Claimed> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    std::fs::create_dir_all(state)?;
    let own = state.canonicalize()?.to_string_lossy().into_owned();
    let mut file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
    // Some cluster file systems have no locks, and there the name in the file must do.
    let is_running = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if is_running {
        std::thread::sleep(NAME_WRITTEN_WITHIN);
    }
    let mut holder = String::new();
    file.read_to_string(&mut holder)?;
    if holder == own {
        return Ok(Claimed::Free(file));
    }
    let past = journal::peek(Path::new(&holder));
    let is_unfinished = !holder.is_empty() && past.attempts > 0 && past.outcome != Some(Outcome::Succeeded);
    if is_running || is_unfinished {
        return Ok(Claimed::Held(holder.into()));
    }
    file.set_len(0)?;
    file.write_all_at(own.as_bytes(), 0)?;
    file.sync_data()?;
    Ok(if holder.is_empty() { Claimed::Free(file) } else { Claimed::Inherited(file) })
}
