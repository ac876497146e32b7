//! The folders of a replicated job's copies. No copy writes to the job's own folder. What the first to succeed has made
//! or changed is moved there, and all copies' folders then go.
//!
//! ```text
//! .relume/ID/copies/2/        the folder of copy 2
//! .relume/ID/copies/2.json    its files as they were copied; with it, the folder is whole
//! .relume/ID/kept             the result is in the job's folder
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use relume_protocol::id::JobId;
use relume_protocol::submission::{output_folder, output_path};
use relume_protocol::units::size;

use crate::identity::STATE_FOLDERS;

/// A runner has a minute to get going.
const MOST_BYTES: u64 = 1 << 30;
const MOST_FILES: usize = 10_000;

/// Each file's length, and when it was last written.
type Listing = BTreeMap<String, (u64, SystemTime)>;

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("{0:?} holds more than {limit} or {MOST_FILES} files, which is too much to copy for a replica; give the job a folder of its own, and link to large inputs", limit = size(MOST_BYTES))]
    TooLarge(PathBuf),
    #[error("the files of copy {0}, which has finished first, are not on this node")]
    Elsewhere(u32),
    #[error("cannot use {path:?}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> CopyError {
    move |cause| CopyError::Io { path: path.to_owned(), cause }
}

fn is_ours(name: &std::ffi::OsStr) -> bool {
    let id =
        name.to_str().and_then(|name| name.strip_prefix("relume-")).map(|id| id.trim_end_matches(".out"));
    name == STATE_FOLDERS || id.and_then(|id| id.parse::<JobId>().ok()).is_some_and(|id| id.is_drawn())
}

/// Shows `each` all that is below `root`, by its path from there, and each folder before what it holds.
fn walk(
    root: &Path,
    mut each: impl FnMut(&Path, &Metadata) -> Result<(), CopyError>,
) -> Result<(), CopyError> {
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        let entries = root
            .join(&folder)
            .read_dir()
            .and_then(Iterator::collect::<io::Result<Vec<_>>>)
            .map_err(at(&root.join(&folder)))?;
        for entry in entries.iter().filter(|entry| !is_ours(&entry.file_name())) {
            let (path, metadata) =
                (folder.join(entry.file_name()), entry.metadata().map_err(at(&entry.path()))?);
            each(&path, &metadata)?;
            folders.extend(metadata.is_dir().then_some(path));
        }
    }
    Ok(())
}

/// Fails for a folder that is too large to copy.
pub fn check(folder: &Path) -> Result<(), CopyError> {
    let (mut files, mut bytes) = (0, 0);
    walk(folder, |_, metadata| {
        files += 1;
        bytes += metadata.len();
        if files > MOST_FILES || bytes > MOST_BYTES {
            Err(CopyError::TooLarge(folder.to_owned()))
        } else {
            Ok(())
        }
    })
}

fn stamp(metadata: &Metadata) -> (u64, SystemTime) {
    (metadata.len(), metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH))
}

pub struct Copies<'a> {
    /// The job's own.
    pub folder: &'a Path,
    pub job: &'a JobId,
}

impl Copies<'_> {
    fn state(&self, name: &str) -> PathBuf {
        self.folder.join(STATE_FOLDERS).join(self.job.as_str()).join(name)
    }

    /// A copy's folder, and its listing.
    fn paths(&self, copy: u32) -> (PathBuf, PathBuf) {
        (self.state(&format!("copies/{copy}")), self.state(&format!("copies/{copy}.json")))
    }

    /// Gives the copy's folder, which an earlier placement may have made.
    pub fn provide(&self, copy: u32) -> Result<PathBuf, CopyError> {
        let (folder, listing_path) = self.paths(copy);
        if listing_path.exists() {
            return Ok(folder);
        }
        check(self.folder)?;
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).map_err(at(&folder))?;
        let mut listing = Listing::new();
        walk(self.folder, |path, metadata| {
            let (from, to) = (self.folder.join(path), folder.join(path));
            if let Some(copied) = self.copy_one(&from, &to, metadata).map_err(at(&from))? {
                listing.insert(path.to_string_lossy().into_owned(), stamp(&copied));
            }
            Ok(())
        })?;
        crate::replace_file(&listing_path, &relume_protocol::event::json_line(&listing))
            .map_err(at(&listing_path))?;
        Ok(folder)
    }

    /// `None` for a socket or the like, which is left out.
    fn copy_one(&self, from: &Path, to: &Path, metadata: &Metadata) -> io::Result<Option<Metadata>> {
        if metadata.is_dir() {
            fs::create_dir(to)?;
        } else if metadata.is_symlink() {
            // A link within the folder leads to the copy's own file, and any other where it led before.
            let target = from.canonicalize().or_else(|_| from.read_link())?;
            let within = target
                .strip_prefix(self.folder)
                .ok()
                .zip(to.ancestors().nth(from.strip_prefix(self.folder).map_or(1, |it| it.iter().count())));
            std::os::unix::fs::symlink(within.map_or(target.clone(), |(path, copy)| copy.join(path)), to)?;
        } else if metadata.is_file() {
            fs::copy(from, to)?;
            // Programs such as make go by the times, and so does the order of checkpoints.
            File::open(to)?.set_modified(metadata.modified()?)?;
        } else {
            return Ok(None);
        }
        to.symlink_metadata().map(Some)
    }

    /// It may be cut short at any point, and be called again.
    pub fn keep(&self, winner: u32) -> Result<(), CopyError> {
        let ((folder, listing_path), kept) = (self.paths(winner), self.state("kept"));
        if !kept.exists() {
            let listing = fs::read(&listing_path).map_err(|_| CopyError::Elsewhere(winner))?;
            let listing: Listing =
                serde_json::from_slice(&listing).map_err(|error| at(&listing_path)(error.into()))?;
            walk(&folder, |path, metadata| {
                let (from, to) = (folder.join(path), self.folder.join(path));
                let is_unchanged = listing.get(&*path.to_string_lossy()) == Some(&stamp(metadata));
                match metadata.is_dir() {
                    true => fs::create_dir_all(&to).map_err(at(&to)),
                    false if is_unchanged => Ok(()),
                    false => fs::rename(from, &to).map_err(at(&to)),
                }
            })?;
            let _ = fs::rename(
                output_path(self.folder, &self.job.part(winner)),
                output_path(self.folder, self.job),
            );
            rustix::fs::syncfs(File::open(self.folder).map_err(at(self.folder))?)
                .map_err(|error| at(self.folder)(error.into()))?;
            fs::write(&kept, "").map_err(at(&kept))?;
        }
        for losers in [self.state("copies"), output_folder(self.folder, self.job)] {
            let _ = fs::remove_dir_all(losers);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_winner_has_made_or_changed_reaches_the_jobs_folder() {
        let outer = tempfile::tempdir().unwrap();
        let folder = outer.path().canonicalize().unwrap().join("job");
        let shell = |within: &Path, line: &str| {
            let output =
                std::process::Command::new("sh").args(["-ec", line]).current_dir(within).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        shell(
            outer.path(),
            "mkdir job; echo big > data; cd job; echo in > input; echo old > log; ln -s ../data; ln -s log alias",
        );
        let copies = Copies { folder: &folder, job: &JobId::new(1, 1) };
        for copy in [1, 2] {
            shell(
                &copies.provide(copy).unwrap(),
                &format!("mkdir out; cat input data > out/of{copy}; echo {copy} >> alias; rm input"),
            );
        }
        assert_eq!(shell(&folder, "cat log; echo edited > input"), "old\n");
        assert!(matches!(copies.keep(3), Err(CopyError::Elsewhere(3))));
        copies.keep(2).unwrap();
        copies.keep(2).unwrap();
        assert_eq!(
            shell(&folder, "ls out .relume/*; cat out/of2 alias input; readlink data"),
            format!(".relume/{}:\nkept\n\nout:\nof2\nin\nbig\nold\n2\nedited\n../data\n", copies.job)
        );
    }
}
