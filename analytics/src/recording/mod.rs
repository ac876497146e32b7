//! What users have recorded: telemetry, as relume's own history or the CSV files of LDMS, and labels for it; job logs; and
//! node failures.

mod failures;
mod job_log;
mod labels;
mod ldms;
pub mod metrics;
mod row;
pub(crate) mod table;
#[cfg(test)]
mod tests;
mod time;
mod values;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use relume_protocol::sample::Sample;

use crate::history::{self, HistoryError};
pub use failures::{Failure, failures};
pub use job_log::{JobLog, LoggedJob, SkippedLine, name_hash};
pub use labels::{Fault, Run, labelled_runs};
pub use values::Values;

/// History lies at most this deep below a job's folder: `.relume/NAME/history`.
const HISTORY_DEPTH: usize = 3;

#[derive(Debug, thiserror::Error)]
pub enum RecordingError {
    #[error("{path:?}: {problem}")]
    File { path: PathBuf, problem: String },
    #[error("{path:?}, line {line}: {problem}")]
    Line { path: PathBuf, line: u64, problem: String },
    #[error(transparent)]
    History(#[from] HistoryError),
}

impl RecordingError {
    fn at<E: ToString>(path: &Path) -> impl FnOnce(E) -> Self {
        move |problem| Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// The entries of a folder, by name.
fn entries(folder: &Path) -> Result<Vec<PathBuf>, RecordingError> {
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.map_err(RecordingError::at(folder))?;
    paths.sort();
    Ok(paths)
}

/// Gives `each` the samples at `path`, each node's in order. `path` is a folder of LDMS files, one such file, or a
/// folder that holds history.
pub fn replay(path: &Path, each: impl FnMut(Arc<Sample>)) -> Result<(), RecordingError> {
    replay_past_damage(path, each)?.into_iter().next().map_or(Ok(()), |damage| Err(damage.into()))
}

/// The same, but that damaged segments of history are passed over, and returned.
pub fn replay_past_damage(
    path: &Path,
    mut each: impl FnMut(Arc<Sample>),
) -> Result<Vec<HistoryError>, RecordingError> {
    let (samples, histories) = open(path)?;
    samples.into_iter().map(Arc::new).for_each(&mut each);
    let damaged = histories.iter().map(|folder| history::replay(folder, &mut each));
    Ok(damaged.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
}

/// The same as [`history::replay_shared`] does it. LDMS files all go to the first worker.
pub fn replay_shared<T: Send>(
    path: &Path,
    workers: &mut [impl FnMut(Arc<Sample>) -> T + Send],
    mut each: impl FnMut(T),
) -> Result<Vec<HistoryError>, RecordingError> {
    let (samples, histories) = open(path)?;
    samples.into_iter().map(Arc::new).map(&mut workers[0]).for_each(&mut each);
    let damaged = histories.iter().map(|folder| history::replay_shared(folder, workers, &mut each));
    Ok(damaged.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
}

/// The samples of the LDMS files at `path`, or else its folders of history.
fn open(path: &Path) -> Result<(Vec<Sample>, Vec<PathBuf>), RecordingError> {
    let files = if path.is_file() { vec![path.to_owned()] } else { ldms::files(entries(path)?) };
    if !files.is_empty() {
        return Ok((ldms::read(&files)?, Vec::new()));
    }
    let histories = histories(path, HISTORY_DEPTH);
    if histories.is_empty() {
        let problem = "it holds neither relume's history nor LDMS files; give a state folder, or the folder that \
                       holds meminfo.csv and procstat.csv";
        return Err(RecordingError::at(path)(problem));
    }
    Ok((Vec::new(), histories))
}

fn histories(folder: &Path, depth: usize) -> Vec<PathBuf> {
    match depth.checked_sub(1) {
        _ if history::is_history(folder) => vec![folder.to_owned()],
        Some(below) => {
            entries(folder).into_iter().flatten().flat_map(|path| histories(&path, below)).collect()
        }
        None => Vec::new(),
    }
}
