//! `relume backup` and `relume restore`.
//!
//! A backup is JSON lines: a head, each entry of the journal, and a foot with their count. The head has the format's version,
//! and in version 2 the snapshot of a journal that has been trimmed.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use relume_bus::{Bus, ClusterKey, Message, Received, Start, Topic};
use relume_collector::snapshot_parts::{self, Cut, SNAPSHOT_KEY};
use relume_collector::{Base, EventPage, RESTORED_KEY, Snapshot};
use relume_protocol::config::Config;
use relume_protocol::event::{Entry, Submitted, json_line};
use relume_protocol::id::JobId;
use serde::{Deserialize, Serialize};

use crate::client::Client;
use crate::daemon::Wrong;
use crate::source::Source;

const WHOLE_VERSION: u32 = 1;
const TRIMMED_VERSION: u32 = 2;
/// Entries that are on their way at once.
const BATCH: usize = 200;
const TRIES: usize = 10;
const SILENCE: Duration = Duration::from_secs(30);

/// Write a running site's journal to a file. It takes an operator's token
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume backup journal.backup --config /etc/relume/relume.toml")]
pub struct BackupArgs {
    /// It is replaced only once the new backup is whole
    file: PathBuf,
    #[command(flatten)]
    source: Source,
}

/// Put a backup into an events topic that was lost. Stop the collectors first; jobs run on
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume restore journal.backup --config /etc/relume/relume.toml")]
pub struct RestoreArgs {
    /// As `relume backup` wrote it
    file: PathBuf,
    /// The site's settings, with the cluster key that it had
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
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
fn open(path: &Path) -> anyhow::Result<(Option<String>, impl Iterator<Item = std::io::Result<String>>)> {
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
fn read(path: &Path, mut each: impl FnMut(String, Entry)) -> anyhow::Result<u64> {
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

/// The entries at these offsets of the events topic, with their keys.
fn read_topic(
    bus: &Bus,
    offsets: Range<i64>,
    mut each: impl FnMut(&str, Vec<u8>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    if offsets.is_empty() {
        return Ok(());
    }
    let mut topic = bus.subscribe(Topic::Events, Start::Offset(offsets.start))?;
    let mut heard_at = std::time::Instant::now();
    while heard_at.elapsed() < SILENCE {
        match topic.next(SILENCE) {
            Received::Message(Message { key, payload, place: Some(place) })
                if offsets.contains(&place.offset) =>
            {
                each(&key, payload)?;
                if place.offset + 1 == offsets.end {
                    return Ok(());
                }
            }
            Received::Message(_) | Received::CaughtUp => return Ok(()),
            Received::Unauthenticated => {
                anyhow::bail!("the events topic has entries that this cluster key does not open")
            }
            _ => continue,
        }
        heard_at = std::time::Instant::now();
    }
    anyhow::bail!("Kafka has stopped answering")
}

/// Writes from `offset` on, unless others write meanwhile. Returns the offset after the snapshot.
fn write_backup(bus: &Bus, offset: i64, file: &Path, later: &[Vec<u8>]) -> anyhow::Result<i64> {
    let snapshot = open(file)?.0.unwrap_or_default();
    let cut = Cut { last: None, next_offset: offset + snapshot_parts::count_parts(&snapshot) as i64 };
    for part in snapshot_parts::split(&cut, &snapshot) {
        bus.deliver(Topic::Events, SNAPSHOT_KEY, &[part]);
    }
    let mut batch = Vec::new();
    read(file, |line, _| {
        batch.push(line.into_bytes());
        if batch.len() == BATCH {
            bus.deliver(Topic::Events, RESTORED_KEY, &std::mem::take(&mut batch));
        }
    })?;
    batch.extend_from_slice(later);
    bus.deliver(Topic::Events, RESTORED_KEY, &batch);
    Ok(cut.next_offset)
}

/// Agents write to a new topic at once, and a writer's earlier entries count only before its later ones. So what the
/// topic holds is written again behind the backup, and then deleted.
pub fn restore(RestoreArgs { file, config }: &RestoreArgs, out: &mut impl Write) -> anyhow::Result<()> {
    let config = Config::load(config)?;
    let key = ClusterKey::load(&config.key_file)?;
    let snapshot = open(file)?
        .0
        .as_deref()
        .map(Snapshot::decode)
        .transpose()
        .with_context(|| Wrong(format!("cannot use {file:?}")))?;
    let is_closed = |job: &JobId, it: &Submitted| {
        !it.sealed.is_empty() && key.decrypt(job.as_str(), &it.sealed).is_none()
    };
    let mut jobs = snapshot.iter().flat_map(|it| &it.cluster.jobs);
    let mut is_foreign = jobs.any(|(id, job)| job.submitted.as_ref().is_some_and(|it| is_closed(id, it)));
    let mut last_of_writer = HashMap::new();
    let count = read(file, |_, Entry { mut event, origin, sequence, .. }| {
        last_of_writer.insert(origin, sequence);
        is_foreign |= event
            .what
            .submitted_mut()
            .zip(event.about)
            .is_some_and(|(it, about)| is_closed(&about.job_id, it));
    })?;
    anyhow::ensure!(
        !is_foreign,
        Wrong(format!(
            "{:?} does not open the jobs in {file:?}; is that another site's backup?",
            config.key_file
        ))
    );
    if let Some(address) = Client::new(None, Some(&config), None)?.first_listening() {
        anyhow::bail!("a collector is running at {address}; stop them all first. Jobs run on");
    }
    relume_bus::create_topics(&config.kafka, &Topic::ALL, Default::default())?;
    let bus = Bus::kafka(&config.kafka, key)?;
    bus.check()?;
    let (mut later, mut read_to) = (Vec::new(), bus.journal_offsets()?.start);
    for _ in 0..TRIES {
        let end = bus.journal_offsets()?.end;
        read_topic(&bus, read_to..end, |key, payload| {
            if key == SNAPSHOT_KEY {
                return Ok(());
            }
            let Entry { origin, sequence, .. } = serde_json::from_slice(&payload)?;
            let last = last_of_writer.entry(origin).or_insert(0);
            if sequence > *last {
                *last = sequence;
                later.push(payload);
            }
            Ok(())
        })?;
        read_to = end;
        if bus.journal_offsets()?.end != end {
            continue;
        }
        let first_entry = write_backup(&bus, end, file, &later)?;
        let mut is_unbroken = true;
        read_topic(&bus, end..first_entry + count as i64 + later.len() as i64, |key, _| {
            is_unbroken &= [SNAPSHOT_KEY, RESTORED_KEY].contains(&key);
            Ok(())
        })?;
        if is_unbroken {
            if end > 0 {
                bus.trim_journal(end)
                    .context("cannot delete the entries before the backup, which takes the right Delete")?;
            }
            return Ok(writeln!(
                out,
                "Restored {count} entries, and kept {} later ones. Start the collectors.",
                later.len()
            )?);
        }
    }
    anyhow::bail!(
        "others keep writing to the events topic; stop the collectors and the agents, and restore again. Jobs run on"
    )
}
