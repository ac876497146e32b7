//! Samples on disk, as Parquet.
//!
//! ```text
//! history/{nodes,processes,jobs,gpus}/day=2026-01-31/00000042.parquet
//! ```
//!
//! The files with one number are a segment; one without cards has no `gpus`. `nodes` has a row for each sample; the others name
//! their sample by its row there. A process has a row in its node's first sample of the segment, whenever it has
//! changed, and when it has ended.
//!
//! Invariants:
//! - A segment can be read without any other, and gives back exactly the samples that went in.
//! - Each file gets its name only when it is complete, and `nodes` last, so a crash leaves nothing unreadable.

mod column;
mod parquet;
mod process_rows;
mod read;
mod retention;
#[cfg(test)]
mod tests;
mod write;

use std::path::{Path, PathBuf};

pub use read::replay;
pub use write::Writer;

const VERSION: u64 = 1;
const NODES: &str = "nodes";
const PROCESSES: &str = "processes";
const JOBS: &str = "jobs";
const GPUS: &str = "gpus";

#[derive(Debug, thiserror::Error)]
#[error("history file {path:?}: {cause}")]
pub struct HistoryError {
    path: PathBuf,
    cause: String,
}

impl HistoryError {
    fn at<E: ToString>(path: &Path) -> impl FnOnce(E) -> Self {
        move |cause| Self { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// Whether a folder holds history.
pub fn is_history(folder: &Path) -> bool {
    folder.join(NODES).is_dir()
}

/// Each segment's number and its path below a table's folder, oldest first.
fn segments(folder: &Path) -> Result<Vec<(u64, PathBuf)>, HistoryError> {
    let list = |path: &Path| -> Result<Vec<_>, HistoryError> {
        path.read_dir().and_then(Iterator::collect).map_err(HistoryError::at(path))
    };
    let mut segments = Vec::new();
    for day in list(&folder.join(NODES))?.iter().filter(|day| day.path().is_dir()) {
        for file in list(&day.path())? {
            let name = file.file_name();
            let number = name.to_str().and_then(|name| name.strip_suffix(".parquet")?.parse().ok());
            segments.extend(number.map(|number| (number, Path::new(&day.file_name()).join(&name))));
        }
    }
    segments.sort();
    Ok(segments)
}
