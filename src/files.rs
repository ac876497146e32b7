//! Writing the files that a command is asked for.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::daemon::Wrong;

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
    File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
}

/// Refuses a `flag` that names one of the command's other files, which need not exist yet.
pub fn spare<'a>(flag: &str, out: &Path, others: impl IntoIterator<Item = &'a PathBuf>) -> Result<(), Wrong> {
    let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    others
        .into_iter()
        .find(|other| real(other) == real(out))
        .map_or(Ok(()), |other| Err(Wrong(format!("{flag} would replace {other:?}; name another file"))))
}
