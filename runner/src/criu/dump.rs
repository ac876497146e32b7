//! One save of a CRIU job, into the next numbered folder.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use relume_host::process::with_descendants;
use relume_protocol::event::json_line;
use relume_protocol::job_file::DUMP_PREFIX;

use super::{MARK, cradle};
use crate::checkpoint::formats::criu::{MANIFEST, Manifest, VERSION};

/// The newest, and one to fall back on.
const KEPT: usize = 2;

pub fn dump(parent: &Path, cradle: &str, then_kill: bool) -> io::Result<()> {
    let root = cradle::root_below(cradle).ok_or_else(|| io::Error::other("the job is not up yet"))?;
    let pipe = |descriptor| {
        fs::read_link(format!("/proc/{cradle}/fd/{descriptor}")).map(|it| it.display().to_string())
    };
    let pipes = [pipe(1)?, pipe(2)?];
    fs::create_dir_all(parent)?;
    // The dump that this attempt came from may lie elsewhere, and its number must not come again.
    let resumed = std::env::var_os("RELUME_CHECKPOINT").and_then(|path| number_of(Path::new(&path)));
    let last = dumps(parent)?.into_keys().next_back().max(resumed);
    let folder = parent.join(format!("{DUMP_PREFIX}{}", last.unwrap_or(0) + 1));
    // It holds the job's memory.
    DirBuilder::new().mode(0o700).create(&folder)?;
    File::create(folder.join(MARK))?;

    // A job that is to end must do nothing more, or its files would get ahead of the dump.
    let work = tempfile::tempdir()?;
    let dumped = super::run("dump", &folder, work.path(), |criu| {
        criu.args([
            "--tree",
            &root.pid.to_string(),
            if then_kill { "--leave-stopped" } else { "--leave-running" },
        ]);
    });
    let is_stopped = then_kill && dumped.is_ok();
    let sealed = dumped.and_then(|()| seal(&folder, pipes));
    if is_stopped {
        let signal = if sealed.is_ok() { libc::SIGKILL } else { libc::SIGCONT };
        with_descendants(vec![root]).iter().for_each(|member| member.signal(signal));
    }
    sealed.inspect_err(|_| drop(fs::remove_dir_all(&folder)))?;
    prune(parent)
}

fn seal(folder: &Path, pipes: [String; 2]) -> io::Result<()> {
    let mut images = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        File::open(entry.path())?.sync_all()?;
        images.insert(entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len());
    }
    let mut manifest = File::create(folder.join(MANIFEST))?;
    manifest.write_all(&json_line(&Manifest { version: VERSION, pipes, images }))?;
    manifest.sync_all()?;
    File::open(folder)?.sync_all()
}

fn number_of(folder: &Path) -> Option<u64> {
    folder.file_name()?.to_str()?.strip_prefix(DUMP_PREFIX)?.parse().ok()
}

fn dumps(parent: &Path) -> io::Result<BTreeMap<u64, PathBuf>> {
    let paths = fs::read_dir(parent)?.flatten().map(|entry| entry.path());
    Ok(paths.filter_map(|path| Some((number_of(&path)?, path))).collect())
}

/// Removes the dumps that are unfinished, or older than those to keep.
fn prune(parent: &Path) -> io::Result<()> {
    let ours = dumps(parent)?.into_values().rev().filter(|folder| folder.join(MARK).exists());
    let (finished, unfinished): (Vec<_>, Vec<_>) = ours.partition(|folder| folder.join(MANIFEST).exists());
    finished.iter().skip(KEPT).chain(&unfinished).try_for_each(fs::remove_dir_all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use relume_host::testing::write;

    #[test]
    fn two_finished_dumps_stay_and_so_does_what_is_not_ours() {
        let parent = tempfile::tempdir().unwrap();
        for number in [8, 9, 10, 11] {
            write(&parent.path().join(format!("dump-{number}/{MARK}")), "");
        }
        for number in [1, 8, 9, 11] {
            write(&parent.path().join(format!("dump-{number}/{MANIFEST}")), "");
        }
        prune(parent.path()).unwrap();
        assert_eq!(dumps(parent.path()).unwrap().into_keys().collect::<Vec<_>>(), [1, 9, 11]);
    }
}
