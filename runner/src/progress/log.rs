//! Follows a log file that the job writes, on a thread of its own in case the file system stalls.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use super::Scanner;
use super::scanner::PARSE_BYTES;

/// How long the end of an attempt waits for the log's last lines.
const LAST_LOOK: Duration = Duration::from_millis(200);
/// An attempt's first steps show whether it has resumed, so for a while they are looked for this often.
const FIRST_PERIOD: Duration = Duration::from_millis(100);
const FIRST_STEPS_WITHIN: Duration = Duration::from_secs(60);

pub struct Log {
    stop: Option<Sender<()>>,
    stopped: Receiver<()>,
}

impl Log {
    /// What the file holds now is an earlier attempt's, and is passed over.
    pub fn follow(path: PathBuf, scanner: Scanner, period: Duration) -> Self {
        let (inode, offset) =
            std::fs::metadata(&path).map_or((0, 0), |metadata| (metadata.ino(), metadata.len()));
        let mut reader = Reader { path, scanner, inode, offset };
        let ((stop, stopping), (running, stopped)) = (channel(), channel());
        crate::spawn("log", move || {
            let _running: Sender<()> = running;
            let started = Instant::now();
            loop {
                let is_early = reader.scanner.awaits_first_steps() && started.elapsed() < FIRST_STEPS_WITHIN;
                let period = if is_early { period.min(FIRST_PERIOD) } else { period };
                let is_last = stopping.recv_timeout(period) != Err(RecvTimeoutError::Timeout);
                // This stands for as long as the read stalls.
                reader.scanner.set_unreadable(true);
                let failed = reader.read().is_err_and(|error| error.kind() != ErrorKind::NotFound);
                reader.scanner.set_unreadable(failed);
                if is_last {
                    return;
                }
            }
        });
        Self { stop: Some(stop), stopped }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.stopped.recv_timeout(LAST_LOOK);
    }
}

struct Reader {
    path: PathBuf,
    scanner: Scanner,
    inode: u64,
    offset: u64,
}

impl Reader {
    /// Opens the file anew each time, which is what makes NFS show another host's writes.
    fn read(&mut self) -> io::Result<()> {
        let mut file = File::open(&self.path)?;
        let metadata = file.metadata()?;
        if metadata.ino() != self.inode || metadata.len() < self.offset {
            self.inode = metadata.ino();
            self.offset = 0;
        }
        let excess = (metadata.len() - self.offset).saturating_sub(PARSE_BYTES);
        if excess == 0 && metadata.len() == self.offset {
            return Ok(());
        }
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(self.offset))?;
        self.offset += file.take(PARSE_BYTES).read_to_end(&mut bytes)? as u64 + excess;
        self.scanner.feed(&bytes);
        if excess > 0 {
            self.scanner.shed(excess);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use relume_host::testing::wait_for;

    #[test]
    fn an_earlier_attempts_lines_do_not_count_and_a_truncated_log_does() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        std::fs::write(&path, "step 800\nstep 900\n").unwrap();
        let scanner = Scanner::new(Some(r"step (\d+)".parse().unwrap()));
        drop(Log::follow(path.clone(), scanner.clone(), Duration::from_millis(1)));
        assert_eq!(scanner.take().step, None);

        let _log = Log::follow(path.clone(), scanner.clone(), Duration::from_millis(1));
        std::fs::write(&path, "step 5\n").unwrap();
        assert_eq!(wait_for(|| scanner.take().step), 5);
    }
}
