//! `relume backup`, and the file that it writes.
//!
//! A backup is JSON lines: a head, each entry of the journal, and a foot with their count. The head has the format's version,
//! and in version 2 the snapshot of a journal that has been trimmed.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use relume_collector::{Base, EventPage};
use relume_protocol::event::{Entry, json_line};
use serde::{Deserialize, Serialize};

use crate::daemon::Wrong;
use crate::source::Source;

const WHOLE_VERSION: u32 = 1;
const TRIMMED_VERSION: u32 = 2;

/// Write a running site's journal to a file. It takes an operator's token
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume backup journal.backup --config /etc/relume/relume.toml")]
pub struct BackupArgs {
    /// It is replaced only once the new backup is whole
    file: PathBuf,
    #[command(flatten)]
    source: Source,
}

#[derive(Serialize, Deserialize)]
struct Head {
    relume_backup: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    snapshot: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Foot {
    entries: u64,
}

pub fn backup(BackupArgs { file, source }: &BackupArgs, out: &mut impl Write) -> anyhow::Result<()> {
    let client = source.site()?;
    if file.metadata().is_ok_and(|found| found.len() > 0) {
        open(file).map(drop).with_context(|| Wrong("it would replace a file that is no backup".into()))?;
    }
    let unwritable = || Wrong(format!("cannot write {file:?}"));
    let folder = std::path::absolute(file)?.with_file_name("");
    let draft = tempfile::NamedTempFile::new_in(folder).with_context(unwritable)?;
    let mut writer = BufWriter::new(draft.as_file());
    // Each collector numbers its entries in its own way, so all pages come from the same.
    let client = client.keeping_to_one()?;
    let Base { after: first, snapshot } = client.get("journal/base")?;
    let relume_backup = if snapshot.is_some() { TRIMMED_VERSION } else { WHOLE_VERSION };
    let beginning = if snapshot.is_some() { "a snapshot and " } else { "" };
    writer.write_all(&json_line(&Head { relume_backup, snapshot })).with_context(unwritable)?;
    let (mut after, mut entries) = (first, 0);
    loop {
        let page: EventPage = client.get(&format!("journal?after={after}"))?;
        if page.events.is_empty() {
            break;
        }
        page.events
            .iter()
            .try_for_each(|entry| writer.write_all(&json_line(entry)))
            .with_context(unwritable)?;
        entries += page.events.len() as u64;
        after = page.next;
    }
    anyhow::ensure!(
        after - first == entries as i64,
        "the journal was trimmed meanwhile; take the backup again"
    );
    writer.write_all(&json_line(&Foot { entries })).and_then(|()| writer.flush()).with_context(unwritable)?;
    drop(writer);
    draft.as_file().sync_all().with_context(unwritable)?;
    draft.persist(file).with_context(unwritable)?;
    Ok(writeln!(out, "Wrote {beginning}{entries} entries to {file:?}.")?)
}

/// The head's snapshot, and the lines after the head that are not blank.
pub(super) fn open(
    path: &Path,
) -> anyhow::Result<(Option<String>, impl Iterator<Item = std::io::Result<String>>)> {
    let file = File::open(path).with_context(|| Wrong(format!("cannot read {path:?}")))?;
    let mut lines =
        BufReader::new(file).lines().filter(|line| !line.as_ref().is_ok_and(|it| it.trim().is_empty()));
    match lines.next().and_then(|line| serde_json::from_str(&line.ok()?).ok()) {
        Some(Head { relume_backup: ..=TRIMMED_VERSION, snapshot }) => Ok((snapshot, lines)),
        Some(_) => Err(Wrong(format!("{path:?} was written by a newer relume; use that release")).into()),
        None => Err(Wrong(format!("{path:?} is not a file that `relume backup` wrote")).into()),
    }
}

/// Gives `each` every entry, and returns their count. It fails for a backup that is not whole.
pub(super) fn read(path: &Path, mut each: impl FnMut(String, Entry)) -> anyhow::Result<u64> {
    let (mut count, mut foot) = (0, None);
    for line in open(path)?.1 {
        let line = line.with_context(|| Wrong(format!("cannot read {path:?}")))?;
        if let (None, Ok(entry)) = (foot, serde_json::from_str(&line)) {
            count += 1;
            each(line, entry);
        } else {
            let damaged = || Wrong(format!("{path:?} is damaged after entry {count}"));
            foot = Some(serde_json::from_str::<Foot>(&line).ok().with_context(damaged)?.entries);
        }
    }
    anyhow::ensure!(
        foot == Some(count),
        Wrong(format!("{path:?} is not whole: it has {count} entries, and no count that agrees"))
    );
    Ok(count)
}
