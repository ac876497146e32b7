//! Job logs: the Standard Workload Format, and what `sacct -P` prints.

mod sacct;
mod swf;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::path::Path;

use relume_protocol::id::stable_hash;

use super::{RecordingError, table};
pub use crate::forecast::LoggedJob;

/// A header is looked for in this much of a file.
const TOP_BYTES: u64 = 64 << 10;
/// A warning names this many of the lines that were left out.
const NAMED_LINES: usize = 10;

#[derive(Debug, Default, PartialEq)]
pub struct JobLog {
    /// In the file's order. There is at least one.
    pub jobs: Vec<LoggedJob>,
    /// Of the machine, if the log says.
    pub processors: Option<u32>,
    pub skipped: Vec<SkippedLine>,
}

/// A line that could not be read, and was left out.
#[derive(Debug, PartialEq, serde::Serialize)]
pub struct SkippedLine {
    pub line: u64,
    pub problem: String,
}

/// A user's, a program's or a queue's name, as [`Traits`] have it.
pub fn name_hash(name: &str) -> u64 {
    stable_hash(name.to_lowercase().as_bytes())
}

impl JobLog {
    /// Counts and names the lines that were left out, if there are any.
    pub fn warning(&self, path: &Path) -> Option<String> {
        let count = match self.skipped.len() {
            0 => return None,
            1 => "1 line".to_owned(),
            count => format!("{count} lines"),
        };
        let named: Vec<String> = self
            .skipped
            .iter()
            .take(NAMED_LINES)
            .map(|it| format!("line {}: {}", it.line, it.problem))
            .collect();
        let more = if self.skipped.len() > NAMED_LINES { "\n  and more" } else { "" };
        Some(format!("left out {count} of {path:?} that cannot be read:\n  {}{more}", named.join("\n  ")))
    }

    /// `user` gives the name under which a user of the log is to be known.
    pub fn read(path: &Path, mut user: impl FnMut(&str) -> String) -> Result<Self, RecordingError> {
        let mut top = Vec::new();
        table::open(path)?.take(TOP_BYTES).read_to_end(&mut top).map_err(RecordingError::at(path))?;
        let top = String::from_utf8_lossy(&top).to_lowercase();
        let mut lines = top.split(['\n', '\r']).filter(|line| !swf::is_comment(line));
        let is_header = |line: &str| line.replace([' ', '_'], "").contains("jobid");
        let mut hash = |name: &str| name_hash(&user(name));
        let log = if lines.clone().any(is_header) {
            sacct::read(path, &mut hash)?
        } else if lines.any(|line| line.matches('|').count() > 2) {
            let remedy =
                "print it again without --noheader, or put the names of its columns on its first line";
            return Err(RecordingError::at(path)(format!(
                "it has no header row with JobID, so its columns cannot be known; {remedy}"
            )));
        } else {
            swf::read(path, &mut hash)?
        };
        if log.jobs.is_empty() {
            let wanted = "a job log is SWF, or the output of `sacct -P`, in UTF-8, and its name ends in .gz if it is compressed";
            return Err(RecordingError::at(path)(format!("it holds no job; {wanted}")));
        }
        Ok(log)
    }
}
