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
/// A copy is made only where this many times its size is free.
const ROOM_TO_MAKE: u64 = 5;
/// It is given up once less than this many times its size is free.
const ROOM_TO_KEEP: u64 = 2;
/// With more than this many times its size free, no job fills the disk between two looks.
const AMPLE_ROOM: u64 = 50;

/// How much is free beside a copy.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Room {
    /// The job may need the copy's space.
    Exhausted,
    TooLittleForAnother,
    Tight,
    Ample,
}

impl Room {
    fn of(free_bytes: u64, copy_bytes: u64) -> Self {
        match free_bytes / copy_bytes.max(1) {
            ..ROOM_TO_KEEP => Self::Exhausted,
            ROOM_TO_KEEP..ROOM_TO_MAKE => Self::TooLittleForAnother,
            ROOM_TO_MAKE..AMPLE_ROOM => Self::Tight,
            _ => Self::Ample,
        }
    }
}

pub struct Kept {
    folder: PathBuf,
}

impl Kept {
    pub fn new(state: &Path) -> Self {
        Self { folder: state.join("kept") }
    }

    fn numbers(&self) -> impl Iterator<Item = u64> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    pub fn newest(&self) -> Option<PathBuf> {
        let copy = self.folder.join(self.numbers().max()?.to_string());
        Some(copy.join(fs::read_to_string(copy.join(POINTER)).ok()?))
    }

    /// A file system that reports no size is taken to have room.
    pub fn room_for(&self, copy_bytes: u64) -> Room {
        let disk = self.folder.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
        disk.filter(|disk| disk.f_blocks > 0)
            .map_or(Room::Ample, |disk| Room::of(disk.f_bavail.saturating_mul(disk.f_frsize), copy_bytes))
    }

    pub fn remove_all(&self) {
        let _ = fs::remove_dir_all(&self.folder);
    }

    /// Copies the set, and drops older copies. `None` if the set changed meanwhile.
    pub fn keep(&self, set: &Set) -> io::Result<Option<PathBuf>> {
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
        for number in older {
            // NFS cannot remove a file that the job still has open. The next copy tries again.
            let _ = fs::remove_dir_all(self.folder.join(number.to_string()));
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
