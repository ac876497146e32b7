//! Trims the journal by age. The controller folds the old entries into a snapshot, appends that to the events topic, and
//! then deletes them there. Every collector trims its own copy when it reads the snapshot.

use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use relume_analytics::forecast::Forecaster;
use relume_bus::{Bus, BusError, Received, Start, Topic};
use relume_protocol::event::Entry;

use super::parts::{self, Cut, SNAPSHOT_KEY};
use super::{Journal, Snapshot, SnapshotError};
use crate::lock;

const READ_WITHIN: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum TrimError {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error("{0}; deleting entries takes the right Delete on the events topic")]
    Bus(#[from] BusError),
    #[error("the events topic does not give the entries that this collector has stored")]
    OtherTopic,
    #[error("the copy of the journal has changed meanwhile")]
    Overtaken,
}

/// The old entries, folded.
pub(super) struct Folded {
    pub snapshot: String,
    pub cut: Cut,
    /// The last of them, with its offset in Kafka.
    last: (Option<i64>, String),
}

/// `None` if no entry is that old. The journal's last entry always stays, since collectors find their place by it.
pub(super) fn fold(
    journal: &Mutex<Journal>,
    taught: &Forecaster,
    before: Timestamp,
) -> Result<Option<Folded>, TrimError> {
    let (base, last_row) = {
        let journal = lock(journal);
        let base = journal.base()?;
        // A node's clock may be wrong, so times do not rise with the rows. A count is off by no more than its entries.
        let last_row = (base.after + journal.count_older(base.after, before)?).min(journal.end()? - 1);
        (base, last_row)
    };
    let mut state = Snapshot::before_first_entry(base.snapshot.as_deref(), taught)?;
    let (mut after, mut last) = (base.after, None);
    'pages: while after < last_row {
        let page = lock(journal).stored(after, last_row)?;
        if page.first().is_none_or(|(row, ..)| *row != after + 1) {
            return Err(TrimError::Overtaken);
        }
        for (row, offset, json) in page {
            after = row;
            let Ok(entry) = serde_json::from_str::<Entry>(&json) else { continue };
            // The controller's clock is trusted, so nothing after a young entry of its own is old.
            if entry.in_term.is_some() && entry.event.time >= before {
                break 'pages;
            }
            state.apply(&entry);
            last = Some((entry, offset, json));
        }
    }
    let Some((entry, offset, json)) = last else { return Ok(None) };
    let snapshot = state.encode();
    // It is about to be the only record.
    Snapshot::decode(&snapshot)?;
    let cut = Cut { last: Some(entry.into()), next_offset: offset.map_or(0, |offset| offset + 1) };
    Ok(Some(Folded { snapshot, cut, last: (offset, json) }))
}

fn topic_has(bus: &Bus, offset: i64, json: &str) -> Result<bool, BusError> {
    let (mut topic, began) =
        (bus.subscribe(Topic::Events, Start::Offset(offset))?, std::time::Instant::now());
    loop {
        match topic.next(READ_WITHIN) {
            Received::Idle if began.elapsed() < READ_WITHIN => {}
            Received::Message(it) => {
                return Ok(it.place.is_some_and(|place| place.offset == offset)
                    && it.payload.trim_ascii_end() == json.as_bytes());
            }
            _ => return Ok(false),
        }
    }
}

pub fn trim(
    bus: &Bus,
    journal: &Mutex<Journal>,
    taught: &Forecaster,
    before: Timestamp,
) -> Result<(), TrimError> {
    let Some(Folded { snapshot, cut, last: (offset, json) }) = fold(journal, taught, before)? else {
        return Ok(());
    };
    if let Some(offset) = offset
        && !topic_has(bus, offset, &json)?
    {
        return Err(TrimError::OtherTopic);
    }
    // One at a time, so that the controller's entries find room in the producer's queue.
    if parts::split(&cut, &snapshot).all(|part| bus.deliver(Topic::Events, SNAPSHOT_KEY, &[part])) {
        bus.trim_journal(cut.next_offset)?;
        tracing::info!(
            snapshot_bytes = snapshot.len(),
            "trimmed the journal's entries from before {before:.0}"
        );
    }
    Ok(())
}
