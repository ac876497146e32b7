//! The table `usage`, which history's limits do not touch.
//!
//! ```text
//! history/usage/day=2026-01-31/00000042.parquet          the rows of one flush
//! history/usage/day=2026-01-31/00000041-hours.parquet    all that day's files up to 41, with a row for each hour
//! history/usage/day=2026-01-29/00000017-day.parquet      the same with one row for the day
//! ```
//!
//! Invariant: a merged file stands for all of its day's files with its number or a lower one. So a crash before those
//! are deleted counts nothing twice.

use std::path::{Path, PathBuf};
use std::sync::RwLock;
use std::sync::atomic::{AtomicU64, Ordering};

use jiff::{SignedDuration, Timestamp};
use relume_analytics::history::HistoryError;
use relume_analytics::usage::table::{Grouping, Groups, PEAK, Table};
use relume_analytics::usage::{self, Amount, Use};
use relume_protocol::id::JobId;

use super::column::{floats, numbers, texts, times};
use super::parquet;

const FOLDER: &str = "usage";
const HOURS: &str = "-hours";
const DAY: &str = "-day";
/// A day's files are merged once there are more.
const MOST_FILES: usize = 24;
const HOURS_KEPT_FOR: SignedDuration = SignedDuration::from_hours(48);

pub struct Ledger {
    folder: PathBuf,
    next_number: AtomicU64,
    /// Held alone by whoever must know that no file is being written or read.
    in_use: RwLock<()>,
}

/// Its number, how far it is merged, and its path. They sort as they replace each other.
type File = (u64, u8, PathBuf);

fn day_of(time: Timestamp) -> String {
    format!("day={}", time.strftime("%Y-%m-%d"))
}

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Those that count, and those that a merged file has replaced.
fn files(day: &Path) -> (Vec<File>, Vec<File>) {
    let parse = |path: PathBuf| {
        let stem = path.file_name()?.to_str()?.strip_suffix(".parquet")?;
        let (level, number) = [DAY, HOURS, ""]
            .into_iter()
            .zip([2, 1, 0])
            .find_map(|(end, level)| Some((level, stem.strip_suffix(end)?)))?;
        Some((number.parse().ok()?, level, path))
    };
    let mut replaced: Vec<File> = list(day).filter_map(parse).collect();
    replaced.sort();
    (replaced.split_off(replaced.iter().rposition(|file| file.1 > 0).unwrap_or(0)), replaced)
}

fn write(path: &Path, rows: &[Use]) -> Result<(), HistoryError> {
    let heads = [
        times("time", rows, |row| row.time.as_microsecond()),
        texts("node", rows, |row| row.node.as_str()),
        texts("job_id", rows, |row| row.attempt.as_ref().map(|it| it.job_id.as_str())),
        texts("job", rows, |row| row.attempt.as_ref().map(|it| it.job.as_str())),
        numbers("attempt", rows, |row| row.attempt.as_ref().map(|it| u64::from(it.number))),
        numbers("uid", rows, |row| row.attempt.as_ref().and_then(|it| it.job_id.owner()).map(u64::from)),
        numbers(PEAK, rows, |row| row.totals.peak_memory_bytes),
    ];
    let amounts = Amount::ALL.iter().map(|&amount| floats(amount.as_str(), rows, |row| row.totals[amount]));
    let bytes =
        parquet::encode(rows.len(), heads.into_iter().chain(amounts)).map_err(HistoryError::at(path))?;
    parquet::write(path, &bytes).map_err(HistoryError::at(path))
}

impl Ledger {
    pub fn open(history: &Path) -> Self {
        let folder = history.join(FOLDER);
        let last = list(&folder).filter_map(|day| Some(files(&day).0.last()?.0)).max();
        Self { folder, next_number: (last.unwrap_or(0) + 1).into(), in_use: RwLock::default() }
    }

    /// Under the day of `now`.
    pub fn append(&self, rows: &[Use], now: Timestamp) -> Result<(), HistoryError> {
        let _writing = self.in_use.read();
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        write(&self.folder.join(day_of(now)).join(format!("{number:08}.parquet")), rows)
    }

    /// Merges the days that have many files, and those that are old.
    pub fn merge(&self, now: Timestamp) -> Result<(), HistoryError> {
        let recent = self.folder.join(day_of(now - HOURS_KEPT_FOR));
        for day in list(&self.folder) {
            let (counted, _) = (self.in_use.write(), files(&day)).1;
            let (ending, period_s) = match counted.last() {
                Some((_, level, _)) if day < recent && *level < 2 => (DAY, 86_400),
                _ if counted.len() > MOST_FILES => (HOURS, 3600),
                _ => continue,
            };
            let mut merged = Vec::new();
            for (_, _, path) in &counted {
                merged.extend(Table::read(path, |table| table.rows())?);
            }
            let number = counted[counted.len() - 1].0;
            write(&day.join(format!("{number:08}{ending}.parquet")), &usage::merge(merged, period_s))?;
            let _alone = self.in_use.write();
            files(&day).1.into_iter().for_each(|(_, _, path)| drop(std::fs::remove_file(path)));
        }
        Ok(())
    }

    /// Two threads share the files. A damaged one is among the errors, and the others count.
    fn ask<T: Send>(
        &self,
        since: Timestamp,
        question: impl Fn(&Path) -> Result<T, HistoryError> + Sync,
    ) -> (Vec<T>, Vec<String>) {
        let (_reading, first) = (self.in_use.read(), self.folder.join(day_of(since)));
        let paths =
            Vec::from_iter(list(&self.folder).filter(|day| *day >= first).flat_map(|day| files(&day).0));
        let answer = |files: &[File]| Vec::from_iter(files.iter().map(|(_, _, path)| question(path)));
        let (own, other) = paths.split_at(paths.len() / 2);
        let answers = std::thread::scope(|scope| {
            let other = scope.spawn(|| answer(other));
            [answer(own), other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))]
        });
        let (mut found, mut errors) = (Vec::new(), Vec::new());
        for answer in answers.into_iter().flatten() {
            answer.map_or_else(|error| errors.push(error.to_string()), |it| found.push(it));
        }
        (found, errors)
    }

    /// With what could not be read, like the next.
    pub fn groups(&self, since: Timestamp, by: Grouping) -> (Groups, Vec<String>) {
        let (parts, errors) = self.ask(since, |path| Table::read(path, |table| table.group(since, by)));
        let mut all = Groups::default();
        parts.into_iter().for_each(|part| all.merge(part));
        (all, errors)
    }

    /// The rows of these jobs, which are in order, and of their tasks or copies.
    pub fn of_jobs(&self, jobs: &[JobId], since: Timestamp) -> (Vec<Use>, Vec<String>) {
        let is_wanted = |id: Option<&str>| id.is_some_and(|id| is_among(id, jobs));
        let (parts, errors) =
            self.ask(since, |path| Table::read(path, |table| table.keep(since, is_wanted)?.rows()));
        (parts.concat(), errors)
    }
}

/// Whether the job, or the sweep that it is a task of, is among these, which are in order.
pub fn is_among(id: &str, jobs: &[JobId]) -> bool {
    let has = |id: &str| jobs.binary_search_by(|job| job.as_str().cmp(id)).is_ok();
    has(id) || id.rsplit_once('_').is_some_and(|(whole, _)| has(whole))
}

#[cfg(test)]
mod tests {
    use relume_analytics::usage::{Attempt, Totals};

    use super::*;

    #[test]
    fn the_sums_stay_as_files_are_merged_also_after_a_crash_in_between() {
        let (folder, began) =
            (tempfile::tempdir().unwrap(), "2027-01-01T00:00:00Z".parse::<Timestamp>().unwrap());
        let (ledger, job) = (Ledger::open(folder.path()), JobId::new(7, 1));
        let at = |minutes| began + SignedDuration::from_mins(minutes);
        for minute in (0..300).step_by(10) {
            let mut totals = Totals::default();
            totals[Amount::CpuSeconds] = 2.0;
            totals.peak_memory_bytes = minute as u64;
            let attempt = Attempt { job_id: job.part(minute as u32 % 20), number: 1, job: "j".into() };
            let row = |attempt| Use { time: at(minute), node: "n".parse().unwrap(), attempt, totals };
            ledger.append(&[row(Some(attempt)), row(None)], at(minute)).unwrap();
        }
        let figures = |since| {
            let [users, nodes] =
                [Grouping::User, Grouping::Node].map(|by| ledger.groups(at(since), by).0.totals);
            let rows = ledger.of_jobs(std::slice::from_ref(&job), at(since)).0.len();
            (
                users["7"][Amount::CpuSeconds],
                nodes["n"][Amount::CpuSeconds],
                users["7"].peak_memory_bytes,
                rows,
            )
        };
        assert_eq!([figures(0), figures(240)], [(60.0, 60.0, 290, 30), (12.0, 12.0, 290, 6)]);
        let first = ledger.folder.join(day_of(began)).join("00000001.parquet");
        let kept = std::fs::read(&first).unwrap();
        ledger.merge(at(300)).unwrap();
        assert!(!first.exists());
        std::fs::write(&first, kept).unwrap();
        assert_eq!([figures(0), figures(240)], [(60.0, 60.0, 290, 10), (12.0, 12.0, 290, 2)]);
        ledger.merge(at(5000)).unwrap();
        assert_eq!(figures(0), (60.0, 60.0, 290, 2));
        assert_eq!(ledger.groups(began, Grouping::Job).0.names[job.part(10).as_str()], "j");
    }
}
