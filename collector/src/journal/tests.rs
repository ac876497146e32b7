use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use relume_protocol::event::{EventKind, JobRef, Origin, Outcome};
use relume_protocol::id::JobId;

use super::*;
use crate::lock;

fn at(second: u64) -> Timestamp {
    Timestamp::UNIX_EPOCH + Duration::from_secs(1_000_000 + second)
}

/// Each job starts in the second of its number, and all but the first finish in it.
fn run_jobs(journal: &mut Journal, jobs: std::ops::Range<u64>) {
    for number in jobs {
        let about =
            JobRef { job: format!("j{}", number % 3), job_id: JobId::new(7, number << 16), attempt: 1 };
        let mut origin = Origin::new(about.job_id.as_str(), 1);
        let started = serde_json::from_str(
            r#"{"event": "attempt_started", "node": "n1", "pid": 5, "checkpoint": null}"#,
        )
        .unwrap();
        let finished =
            EventKind::JobFinished { outcome: Outcome::Succeeded, attempts: 1, detail: String::new() };
        for (what, millis) in
            [(started, 0), (finished, 500)].into_iter().take(if number == 0 { 1 } else { 2 })
        {
            let entry = origin.stamp(Event {
                time: at(number) + Duration::from_millis(millis),
                what,
                about: Some(about.clone()),
            });
            journal.push(Change::Entry(None, serde_json::to_string(&entry).unwrap()));
        }
    }
    journal.sync().unwrap();
}

fn load(journal: &mut Journal) -> Snapshot {
    journal.load(&Forecaster::default()).unwrap().0
}

fn rows(journal: &Journal) -> usize {
    journal.stored(0, i64::MAX).unwrap().len()
}

#[track_caller]
fn assert_same(a: &Snapshot, b: &Snapshot) {
    assert!(a.cluster == b.cluster);
    assert_eq!(serde_json::to_value(&a.tally).unwrap(), serde_json::to_value(&b.tally).unwrap());
    let first = &a.cluster.jobs[&JobId::new(7, 0)];
    assert_eq!(a.predictors.forecast(first), b.predictors.forecast(first));
}

#[test]
fn a_start_from_the_latest_snapshot_replays_only_later_rows_and_ends_in_the_same_state() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Journal::open(Some(&folder.path().join("journal"))).unwrap();
    let (mut journal, mut whole) = (open(), Journal::open(None).unwrap());
    run_jobs(&mut journal, 0..50);
    let latest = load(&mut journal).encode();
    journal.push(Change::Latest(latest));
    run_jobs(&mut journal, 50..60);
    run_jobs(&mut whole, 0..60);
    drop(journal);
    let mut journal = open();
    assert_same(&load(&mut journal), &load(&mut whole));
    assert!(5 * journal.replay_bytes < whole.replay_bytes);

    journal.push(Change::Latest("damaged".into()));
    journal.sync().unwrap();
    assert_same(&load(&mut journal), &load(&mut whole));
}

#[test]
fn a_trimmed_journal_keeps_its_state_and_its_numbers() {
    let (journal, mut whole) = (Mutex::new(Journal::open(None).unwrap()), Journal::open(None).unwrap());
    run_jobs(&mut lock(&journal), 0..60);
    run_jobs(&mut whole, 0..60);
    for (second, left) in [(0, 119), (20, 80), (50, 20), (1000, 1), (2000, 1)] {
        let folded = trim::fold(&journal, &Forecaster::default(), at(second)).unwrap();
        let mut journal = lock(&journal);
        if let Some(trim::Folded { snapshot, cut, .. }) = folded {
            journal.push(Change::Trim(cut.last.unwrap(), snapshot));
        }
        journal.sync().and_then(|()| journal.delete_trimmed()).unwrap();
        assert_eq!((rows(&journal), journal.end().unwrap()), (left, 119));
        assert_same(&load(&mut journal), &load(&mut whole));
    }
    let mut journal = lock(&journal);
    assert_eq!(journal.database.pragma_query_value(None, "user_version", |row| row.get(0)), Ok(2));
    journal.push(Change::Begin(None));
    run_jobs(&mut journal, 70..71);
    assert_eq!((load(&mut journal).cluster.jobs.len(), journal.end().unwrap()), (1, 121));
}

#[test]
fn a_snapshot_of_a_newer_release_is_refused() {
    let newer = Snapshot::default().encode().replacen(r#""version":1"#, r#""version":2"#, 1);
    assert!(matches!(Snapshot::decode(&newer), Err(SnapshotError::Newer(2))));
}
