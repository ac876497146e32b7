//! Where this user's `relume up` listens. It keeps the file that says so locked for as long as it runs.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;

use relume_protocol::event::json_line;
use serde::{Deserialize, Serialize};

use crate::daemon::state_home;

#[derive(Serialize, Deserialize)]
pub struct RunningUp {
    pub address: SocketAddr,
    pub token_file: PathBuf,
}

/// A home folder may be shared among hosts, each with its own `relume up`.
fn path() -> PathBuf {
    state_home().join(format!("up-{}.json", relume_host::host_name()))
}

impl RunningUp {
    /// It holds until the file is dropped. It fails if another `relume up` of this user's has come first.
    pub fn announce(&self) -> io::Result<File> {
        fs::create_dir_all(state_home())?;
        let mut file = File::options().write(true).create(true).truncate(false).open(path())?;
        // A command that looks for it holds the lock for an instant.
        file.try_lock().or_else(|_| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            file.try_lock()
        })?;
        file.set_len(0)?;
        file.write_all(&json_line(self)).map(|()| file)
    }

    /// For the end of a sentence which says that a job is not there.
    pub fn absence() -> &'static str {
        let has_stopped = path().exists() && Self::find().is_none();
        if has_stopped {
            ". Your `relume up` is not running, and only that knows the jobs that were submitted to it"
        } else {
            ""
        }
    }

    pub fn find() -> Option<Self> {
        let file = File::open(path()).ok()?;
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
            .then(|| serde_json::from_reader(file).ok())?
    }
}
