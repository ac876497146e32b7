//! The journal in SQLite. For `relume up` it is the durable record. Beside Kafka it is a copy of the events topic,
//! which a collector with an empty state folder builds again.
//!
//! Beside the entries it has up to two snapshots, each as of some row:
//! - The *base* stands for the entries that have been trimmed. A journal that has one is of format 2, which an earlier
//!   release refuses.
//! - The *latest* only spares a collector the replay of earlier rows when it starts, and may be dropped at any time.

mod find;
mod follow;
pub mod parts;
mod snapshot;
#[cfg(test)]
mod tests;
pub mod trim;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use relume_analytics::forecast::Forecaster;
use relume_protocol::event::{Entry, Event, json_line};
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};
use serde::{Deserialize, Serialize};

pub use find::Filter;
pub use follow::{Follower, LastStored, RESTORED_KEY, Step};
use parts::EntryId;
pub use snapshot::{Snapshot, SnapshotError, SnapshotOf};

const WHOLE_VERSION: u32 = 1;
const TRIMMED_VERSION: u32 = 2;
/// A journal that is only in memory keeps this many of its last entries.
const MEMORY_ENTRIES: u32 = 10_000;
/// At a time, so that the controller waits for no more than some tens of milliseconds.
const TRIMMED_ROWS: u32 = 5000;
/// The latest snapshot is renewed once the entries after it are larger than it is, and than this.
const LEAST_REPLAY_BYTES: usize = 4 << 20;
const BASE: &str = "base";
/// Another release may fold the same entries in another way.
const LATEST: &str = concat!("latest ", env!("CARGO_PKG_VERSION"));
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, kafka_offset INTEGER, json TEXT NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS snapshots (kind TEXT PRIMARY KEY, row INTEGER NOT NULL, json TEXT) STRICT;
    CREATE TABLE IF NOT EXISTS replaced_topic (noticed TEXT NOT NULL) STRICT;";

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("the journal {path:?}: {cause}")]
    Sqlite { path: PathBuf, cause: rusqlite::Error },
    #[error("another collector is using {0:?}; give this one its own --state-dir")]
    InUse(PathBuf),
    #[error("{path:?} was written by a newer relume (format {version}); use that release")]
    Newer { path: PathBuf, version: u32 },
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
}

/// Part of the journal, as the API gives it.
#[derive(Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct EventPage {
    /// As they were written, with any fields of newer releases.
    #[schema(value_type = Vec<relume_protocol::event::Event>)]
    pub events: Vec<serde_json::Value>,
    /// What to pass as `after` for the next page.
    pub next: i64,
    /// The time of the journal's first event, if earlier ones have been trimmed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trimmed_before: Option<jiff::Timestamp>,
}

/// Where the journal begins.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Base {
    /// What to pass as `after` for the entries that follow it.
    pub after: i64,
    /// The state that the trimmed entries have left, as JSON. Null if none were.
    pub snapshot: Option<String>,
}

/// Shows `each` every event of a collector that is not running.
pub fn read_stored(path: &Path, mut each: impl FnMut(&Event)) -> Result<(), JournalError> {
    let journal = Journal::open(Some(path))?;
    journal.replay(0, |entry| each(&entry.event)).map(drop).map_err(|cause| journal.error(cause))
}

/// What waits to be stored.
pub enum Change {
    /// With its offset in Kafka.
    Entry(Option<i64>, String),
    /// Everything goes, and this snapshot is the base.
    Begin(Option<String>),
    /// This snapshot stands for the entries up to that one.
    Trim(EntryId, String),
    Latest(String),
    TopicReplaced,
}

pub struct Journal {
    database: Connection,
    /// `None` for one that is only in memory.
    path: Option<PathBuf>,
    backlog: VecDeque<Change>,
    is_bounded: bool,
    /// The size of the latest snapshot, and of the entries after it.
    snapshot_bytes: usize,
    replay_bytes: usize,
    /// The events topic lacks entries that this copy has. It holds until the copy is made anew.
    pub is_topic_replaced: bool,
}

fn error_at(path: Option<&Path>, cause: rusqlite::Error) -> JournalError {
    let path = path.unwrap_or(Path::new(":memory:")).to_owned();
    match cause.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy) => JournalError::InUse(path),
        _ => JournalError::Sqlite { path, cause },
    }
}

/// The last row that there has been. Rows are never numbered anew, since readers keep their places by them.
fn last_row(database: &Connection) -> rusqlite::Result<i64> {
    let query = "SELECT max(coalesce((SELECT max(id) FROM entries), 0), coalesce((SELECT max(row) FROM snapshots), 0))";
    database.prepare_cached(query)?.query_row([], |row| row.get(0))
}

impl Journal {
    /// With no path, nothing is durable.
    pub fn open(path: Option<&Path>) -> Result<Self, JournalError> {
        let failed = |cause| error_at(path, cause);
        let database = path.map_or_else(Connection::open_in_memory, Connection::open).map_err(failed)?;
        database
            .execute_batch("PRAGMA busy_timeout = 1000; PRAGMA locking_mode = EXCLUSIVE;")
            .map_err(failed)?;
        let version: u32 =
            database.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
        if let (Some(path), true) = (path, version > TRIMMED_VERSION) {
            return Err(JournalError::Newer { path: path.to_owned(), version });
        }
        let setup = format!(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {SCHEMA} {} PRAGMA user_version = {};",
            find::indexes(),
            version.max(WHOLE_VERSION),
        );
        database.execute_batch(&setup).map_err(failed)?;
        let is_topic_replaced =
            database.query_row("SELECT count(*) > 0 FROM replaced_topic", [], |row| row.get(0));
        Ok(Self {
            is_topic_replaced: is_topic_replaced.map_err(failed)?,
            database,
            path: path.map(Path::to_owned),
            backlog: VecDeque::new(),
            is_bounded: path.is_none(),
            snapshot_bytes: 0,
            replay_bytes: 0,
        })
    }

    /// In memory, to ask of runners' own journals what is asked of a site's.
    pub fn of<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Result<Self, JournalError> {
        let mut journal = Self { is_bounded: false, ..Self::open(None)? };
        for entry in entries {
            journal.push(Change::Entry(None, String::from_utf8_lossy(&json_line(entry)).into_owned()));
        }
        journal.sync().map_err(|cause| journal.error(cause))?;
        Ok(journal)
    }

    fn error(&self, cause: rusqlite::Error) -> JournalError {
        error_at(self.path.as_deref(), cause)
    }

    fn snapshot(&self, kind: &str) -> rusqlite::Result<Base> {
        let read = |row: &rusqlite::Row| Ok(Base { after: row.get(0)?, snapshot: row.get(1)? });
        let found = self.database.query_row("SELECT row, json FROM snapshots WHERE kind = ?", [kind], read);
        Ok(found.optional()?.unwrap_or_default())
    }

    pub fn base(&self) -> rusqlite::Result<Base> {
        self.snapshot(BASE)
    }

    /// Returns the size of the entries.
    fn replay(&self, after: i64, mut each: impl FnMut(&Entry)) -> rusqlite::Result<usize> {
        let mut statement = self.database.prepare("SELECT json FROM entries WHERE id > ? ORDER BY id")?;
        let mut bytes = 0;
        for json in statement.query_map([after], |row| row.get::<_, String>(0))? {
            let json = json?;
            bytes += json.len();
            match serde_json::from_str(&json) {
                Ok(entry) => each(&entry),
                Err(error) => tracing::warn!(%error, "skipping a stored entry"),
            }
        }
        Ok(bytes)
    }

    /// The state after the last stored entry. Its forecasts start from `taught`.
    pub fn load(&mut self, taught: &Forecaster) -> Result<(Snapshot, LastStored), JournalError> {
        let Base { after, snapshot } = self.snapshot(LATEST).map_err(|cause| self.error(cause))?;
        let latest = snapshot.as_deref().and_then(|json| Snapshot::decode(json).ok());
        let (after, mut state) = match latest.filter(|state| state.job_log == taught.fingerprint()) {
            Some(state) => {
                self.snapshot_bytes = snapshot.map_or(0, |json| json.len());
                (after, state)
            }
            None => {
                let base = self.base().map_err(|cause| self.error(cause))?;
                (base.after, Snapshot::before_first_entry(base.snapshot.as_deref(), taught)?)
            }
        };
        self.replay_bytes =
            self.replay(after, |entry| state.apply(entry)).map_err(|cause| self.error(cause))?;
        let read = |row: &rusqlite::Row| Ok(row.get::<_, Option<i64>>(0)?.zip(Some(row.get(1)?)));
        let last = self.database.query_row(
            "SELECT kafka_offset, json FROM entries ORDER BY id DESC LIMIT 1",
            [],
            read,
        );
        Ok((state, last.optional().map_err(|cause| self.error(cause))?.flatten()))
    }

    /// Has the change stored by the next [`Self::sync`] that succeeds.
    pub fn push(&mut self, change: Change) {
        match &change {
            Change::Entry(_, json) => self.replay_bytes += json.len(),
            Change::Latest(json) => {
                self.snapshot_bytes = json.len();
                self.replay_bytes = 0;
            }
            Change::Begin(_) => self.is_topic_replaced = false,
            Change::TopicReplaced if self.is_topic_replaced => return,
            Change::TopicReplaced => self.is_topic_replaced = true,
            Change::Trim(..) => {}
        }
        self.backlog.push_back(change);
    }

    pub fn unsynced(&self) -> usize {
        self.backlog.len()
    }

    /// Whether the next start would take long enough to be worth a [`Change::Latest`].
    pub fn wants_snapshot(&self) -> bool {
        let most = self.snapshot_bytes.max(LEAST_REPLAY_BYTES);
        self.path.is_some() && self.backlog.is_empty() && self.replay_bytes > most
    }

    pub fn sync(&mut self) -> rusqlite::Result<()> {
        if self.backlog.is_empty() {
            return Ok(());
        }
        let transaction = self.database.transaction()?;
        let mut row = last_row(&transaction)?;
        self.backlog.iter().try_for_each(|change| store(&transaction, change, &mut row))?;
        if self.is_bounded {
            transaction.execute("DELETE FROM entries WHERE id <= ?", [row - i64::from(MEMORY_ENTRIES)])?;
        }
        transaction.commit()?;
        self.backlog.clear();
        Ok(())
    }

    /// Deletes some of the rows that the base stands for.
    pub fn delete_trimmed(&self) -> rusqlite::Result<()> {
        let trimmed = "SELECT id FROM entries WHERE id <= (SELECT row FROM snapshots WHERE kind = ?) ORDER BY id LIMIT ?";
        let mut delete =
            self.database.prepare_cached(&format!("DELETE FROM entries WHERE id IN ({trimmed})"))?;
        delete.execute(params![BASE, TRIMMED_ROWS]).map(drop)
    }

    /// Keeps the entries in a file of their own, if there are any, and returns that. A restored backup may lack the last of them.
    pub fn set_aside(&self) -> Result<Option<PathBuf>, JournalError> {
        let Some(path) = &self.path else { return Ok(None) };
        let aside = path
            .with_extension(format!("before-{}.sqlite", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ")));
        let copy = || match self
            .database
            .query_row("SELECT EXISTS (SELECT 1 FROM entries)", [], |row| row.get(0))?
        {
            true => {
                self.database.execute("VACUUM INTO ?", [aside.to_string_lossy()]).map(|_| Some(aside.clone()))
            }
            false => Ok(None),
        };
        copy().map_err(|cause| self.error(cause))
    }

    /// What to pass as `after` for the entries that are yet to come.
    pub fn end(&self) -> rusqlite::Result<i64> {
        last_row(&self.database)
    }
}

/// `row` is the last that there has been.
fn store(database: &Connection, change: &Change, row: &mut i64) -> rusqlite::Result<()> {
    let put = |kind: &str, row: i64, json: Option<&String>| {
        if kind == BASE && json.is_some() {
            database.pragma_update(None, "user_version", TRIMMED_VERSION)?;
        }
        database.execute("REPLACE INTO snapshots VALUES (?, ?, ?)", params![kind, row, json]).map(drop)
    };
    match change {
        Change::Entry(offset, json) => {
            *row += 1;
            database
                .prepare_cached("INSERT INTO entries VALUES (?, ?, ?)")?
                .execute(params![*row, offset, json])
                .map(drop)
        }
        Change::Begin(base) => {
            database
                .execute_batch("DELETE FROM entries; DELETE FROM snapshots; DELETE FROM replaced_topic;")?;
            put(BASE, *row, base.as_ref())
        }
        Change::Trim(last, base) => match find::row_after_base(database, last)? {
            Some(cut) => {
                database.execute("DELETE FROM snapshots WHERE row < ?", [cut])?;
                put(BASE, cut, Some(base))
            }
            None => Ok(()),
        },
        Change::Latest(json) => {
            database.execute("DELETE FROM snapshots WHERE kind != ?", [BASE])?;
            put(LATEST, *row, Some(json))
        }
        Change::TopicReplaced => {
            database.execute("INSERT INTO replaced_topic VALUES (datetime())", []).map(drop)
        }
    }
}
