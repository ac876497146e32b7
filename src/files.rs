//! The files that a command is given, and those that it is asked for.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf, absolute};

use anyhow::Context;
use relume_analytics::recording::{JobLog, RecordingError};

use crate::daemon::Wrong;

/// Says on standard error what was doubtful about a file. Users' text in `warning` must be quoted.
pub fn warn(warning: &str) {
    let _ = writeln!(io::stderr(), "relume: warning: {warning}");
}

/// Reads a job log, and warns of the lines that it leaves out.
pub fn job_log(path: &Path) -> Result<JobLog, RecordingError> {
    let log = JobLog::read(path, str::to_owned)?;
    if let Some(warning) = log.warning(path) {
        warn(&warning);
    }
    Ok(log)
}

fn create(path: &Path, mode: u32, bytes: &[u8]) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    file.write_all(bytes).and_then(|()| file.sync_all())
}

pub fn write_new(path: &Path, mode: u32, text: &str) -> anyhow::Result<()> {
    create(path, mode, text.as_bytes()).with_context(|| format!("cannot write {path:?}"))
}

/// The old file stays until the new one is whole. `owner` is a uid and a gid.
pub fn replace(path: &Path, mode: u32, owner: Option<(u32, u32)>, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("draft");
    let _ = std::fs::remove_file(&draft);
    create(&draft, mode, bytes)?;
    std::os::unix::fs::chown(&draft, owner.map(|it| it.0), owner.map(|it| it.1))?;
    std::fs::rename(draft, path)?;
    File::open(absolute(path)?.parent().unwrap_or(path))?.sync_all()
}

/// Refuses a `flag` that names one of the command's other files, which need not exist yet, or a CSV file in one of its folders.
pub fn spare<'a>(flag: &str, out: &Path, others: impl IntoIterator<Item = &'a PathBuf>) -> Result<(), Wrong> {
    let inode = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    let is_same = |a: &Path, b: &Path| {
        (inode(a).is_some() && inode(a) == inode(b)) || absolute(a).ok() == absolute(b).ok()
    };
    let is_recorded = out.is_file() && out.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv"));
    let places = out.canonicalize().unwrap_or_else(|_| out.into());
    let places = places.ancestors().take(if is_recorded { usize::MAX } else { 1 });
    match others.into_iter().any(|other| places.clone().any(|place| is_same(place, other))) {
        true => {
            Err(Wrong(format!("{flag} would replace {out:?}, which this command uses; name another file")))
        }
        false => Ok(()),
    }
}
