//! Copies of a checkpoint that the job overwrites in place. Nothing else survives a kill in mid-save.
//!
//! Copy `n` is the folder `n`, which gets that name only once it is complete and on disk.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::Set;
use super::listing::is_as_listed;

/// A file in each copy that holds the name to resume from.
const POINTER: &str = ".resume";

pub struct Kept {
    folder: PathBuf,
}

impl Kept {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    fn numbers(&self) -> impl Iterator<Item = u64> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    pub fn newest(&self) -> Option<PathBuf> {
        let copy = self.folder.join(self.numbers().max()?.to_string());
        Some(copy.join(fs::read_to_string(copy.join(POINTER)).ok()?))
    }

    /// Copies the set, and drops older copies but for the one `in_use`. `None` if the set changed meanwhile.
    pub fn keep(&self, set: &Set, in_use: Option<&Path>) -> io::Result<Option<PathBuf>> {
        let draft = self.folder.join("draft");
        let copied = copy(set, &draft);
        if !matches!(copied, Ok(true)) {
            // Half a copy may be what filled the disk.
            let _ = fs::remove_dir_all(&draft);
            return copied.map(|_| None);
        }
        let older: Vec<u64> = self.numbers().collect();
        fs::rename(&draft, self.folder.join((older.iter().max().unwrap_or(&0) + 1).to_string()))?;
        File::open(&self.folder)?.sync_all()?;
        for copy in older.iter().map(|number| self.folder.join(number.to_string())) {
            if in_use.is_none_or(|path| !path.starts_with(&copy)) {
                fs::remove_dir_all(copy)?;
            }
        }
        Ok(self.newest())
    }

    /// Makes the copies count no longer, and leaves them for the user until the next one is made.
    pub fn disown(&self) -> io::Result<()> {
        self.numbers().try_for_each(|number| {
            match fs::remove_file(self.folder.join(number.to_string()).join(POINTER)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                other => other,
            }
        })
    }
}

/// Whether the set was still as listed when the copy was done.
fn copy(set: &Set, draft: &Path) -> io::Result<bool> {
    let parent = set.path.parent().unwrap_or(Path::new(""));
    let _ = fs::remove_dir_all(draft);
    for file in &set.files {
        let target = draft.join(file.path.strip_prefix(parent).map_err(io::Error::other)?);
        fs::create_dir_all(target.parent().unwrap_or(draft))?;
        fs::copy(&file.path, &target)?;
        File::open(&target)?.sync_all()?;
    }
    fs::write(draft.join(POINTER), set.path.file_name().unwrap_or_default().as_encoded_bytes())?;
    File::open(draft.join(POINTER))?.sync_all()?;
    File::open(draft)?.sync_all()?;
    is_as_listed(set).map_err(io::Error::other)
}
