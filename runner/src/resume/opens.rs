//! Whether a checkpoint's files are opened for reading, by inotify. It sees every process of this host, on any file
//! system, and none of another host.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// A user may have as few as 8,192 watches in all.
const MOST_WATCHED: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Unopened,
    /// It is open, and may be mapped or about to be written.
    Open,
    Read,
    /// Before it was read. What reads it now reads another save.
    Overwritten,
}

pub struct Opens {
    inotify: OwnedFd,
    files: HashMap<i32, Use>,
    has_lost_events: bool,
}

/// What has happened to the files so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Opened {
    pub is_read: bool,
    pub is_overwritten: bool,
}

impl Opens {
    pub fn watch(files: &[PathBuf]) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let uses = WatchFlags::OPEN | WatchFlags::ACCESS | WatchFlags::CLOSE_NOWRITE | WatchFlags::MODIFY;
        let watch = |path| Ok((inotify::add_watch(&inotify, path, uses)?, Use::Unopened));
        let files: HashMap<_, _> = files.iter().take(MOST_WATCHED).map(watch).collect::<io::Result<_>>()?;
        if files.is_empty() {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Self { inotify, files, has_lost_events: false })
    }

    /// `None` if the kernel has dropped events.
    pub fn read(&mut self) -> Option<Opened> {
        let were_open: Vec<i32> =
            self.files.iter().filter(|(_, it)| **it == Use::Open).map(|it| *it.0).collect();
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            let flags = event.events();
            self.has_lost_events |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            let Some(file @ (Use::Unopened | Use::Open)) = self.files.get_mut(&event.wd()) else { continue };
            if flags.contains(ReadFlags::MODIFY) {
                *file = Use::Overwritten;
            } else if flags.intersects(ReadFlags::ACCESS | ReadFlags::CLOSE_NOWRITE) {
                *file = Use::Read;
            } else if flags.contains(ReadFlags::OPEN) {
                *file = Use::Open;
            }
        }
        // Reading a mapped file raises no event. A file that is opened to be replaced is truncated at once.
        let is_mapped = were_open.iter().any(|watch| self.files[watch] == Use::Open);
        let is_read = is_mapped || self.files.values().any(|it| *it == Use::Read);
        let is_overwritten = self.files.values().any(|it| *it == Use::Overwritten);
        (is_read || !self.has_lost_events).then_some(Opened { is_read, is_overwritten })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_counts_and_reading_what_has_been_overwritten_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        for overwrites in [false, true] {
            std::fs::write(&path, "old").unwrap();
            let mut opens = Opens::watch(std::slice::from_ref(&path)).unwrap();
            path.metadata().unwrap();
            assert_eq!(opens.read(), Some(Opened::default()));
            if overwrites {
                std::fs::write(&path, "new").unwrap();
            }
            std::fs::read(&path).unwrap();
            assert_eq!(opens.read(), Some(Opened { is_read: !overwrites, is_overwritten: overwrites }));
        }
    }
}
