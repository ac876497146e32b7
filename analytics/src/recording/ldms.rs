//! The CSV files that LDMS's `store_csv` writes for its `meminfo`, `procstat` and `vmstat` samplers.
//!
//! A row has `#Time` in Unix seconds, `ProducerName`, and the fields of the /proc file. Each sampler has a file of
//! its own, and they need not begin or end together. With `time_format=1` the first column is `#Time_msec`. With
//! `altheader=1` the header is in `NAME.HEADER`, and after a rollover that of `NAME.TIME` is in `NAME.HEADER.TIME`.
//! With `userdata=1` a field's column is `FIELD.value`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use relume_protocol::counters::{NodeCounter as N, NodeCounters};
use relume_protocol::id::NodeName;
use relume_protocol::sample::Sample;
use relume_protocol::units::INTERVALS;

use super::RecordingError;
use super::table::{self, Row, Table};

const KIB: u64 = 1024;
/// `USER_HZ` is 100 on every architecture that LDMS runs on.
const TICK_MICROS: u64 = 10_000;

/// A recording does not say, and only the size in a finding's evidence depends on it.
const PAGE_BYTES: u64 = 4096;

/// No counter is this high, and sums of those below it cannot overflow.
const ABSURD: u64 = 1 << 62;

/// Each counter is the sum of some columns, times a unit.
const COLUMNS: [(N, &[&str], u64); 19] = [
    (N::Cpus, &["cores_up"], 1),
    (N::CpuUserMicros, &["user", "nice"], TICK_MICROS),
    (N::CpuSystemMicros, &["sys", "irq", "softirq"], TICK_MICROS),
    (N::CpuIdleMicros, &["idle"], TICK_MICROS),
    (N::CpuIowaitMicros, &["iowait"], TICK_MICROS),
    (N::CpuStealMicros, &["steal"], TICK_MICROS),
    (N::ContextSwitches, &["context_switches"], 1),
    (N::Forks, &["processes"], 1),
    (N::Runnable, &["procs_running"], 1),
    (N::Blocked, &["procs_blocked"], 1),
    (N::MemoryTotalBytes, &["MemTotal"], KIB),
    (N::MemoryAvailableBytes, &["MemAvailable"], KIB),
    (N::AnonBytes, &["AnonPages"], KIB),
    (N::CachedBytes, &["Cached"], KIB),
    (N::DirtyBytes, &["Dirty"], KIB),
    (N::SwapTotalBytes, &["SwapTotal"], KIB),
    (N::SwapFreeBytes, &["SwapFree"], KIB),
    (N::MajorFaults, &["pgmajfault"], 1),
    (N::RefaultBytes, &["workingset_refault_file", "workingset_refault_anon"], PAGE_BYTES),
];

/// A file is of use only if it has all of one of these sets of columns.
const NEEDED: [&[&str]; 3] =
    [&["AnonPages", "MemAvailable"], &["procs_running", "cores_up", "user", "sys"], &["pgmajfault"]];

/// The header is the line that has one of these.
const TELLING: [&str; 6] = [
    "AnonPages",
    "procs_running",
    "pgmajfault",
    "AnonPages.value",
    "procs_running.value",
    "pgmajfault.value",
];

/// Those of `paths` that are named for a sampler that diagnosis reads.
pub fn files(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_beside_the_data =
            name.starts_with(['.', '~']) || name.contains(".header") || name.contains(".kind");
        ["meminfo", "procstat", "vmstat"].iter().any(|sampler| name.contains(sampler))
            && !is_beside_the_data
            && path.is_file()
    });
    paths
}

type Readings = BTreeMap<NodeName, Vec<(Timestamp, NodeCounters)>>;

/// The samples of all nodes, in order of time.
pub fn read(files: &[PathBuf]) -> Result<Vec<Sample>, RecordingError> {
    let mut all = Readings::new();
    let mut gaps = Vec::new();
    for path in files {
        for (node, mut readings) in read_file(path)? {
            readings.sort_by_key(|&(time, _)| time);
            gaps.extend(readings.windows(2).map(|pair| pair[1].0.duration_since(pair[0].0).unsigned_abs()));
            all.entry(node).or_default().append(&mut readings);
        }
    }
    gaps.sort();
    let interval =
        gaps.get(gaps.len() / 2).map(|gap| Duration::from_millis((gap.as_secs_f64() * 1e3).round() as u64));
    let Some(interval) = interval.filter(|interval| INTERVALS.contains(interval)) else {
        let problem = "its rows are too few, or their times are not between 10 ms and 5 min apart";
        return Err(RecordingError::at(&files[0])(problem));
    };
    let mut samples: Vec<Sample> =
        all.into_iter().flat_map(|(node, readings)| merge(node, readings, interval)).collect();
    samples.sort_by_key(|sample| sample.time);
    Ok(samples)
}

/// Readings within half an interval of the first are one sample.
fn merge(node: NodeName, mut readings: Vec<(Timestamp, NodeCounters)>, interval: Duration) -> Vec<Sample> {
    readings.sort_by_key(|&(time, _)| time);
    let mut samples: Vec<Sample> = Vec::new();
    for &(time, counters) in &readings {
        let monotonic = time.duration_since(readings[0].0).unsigned_abs();
        match samples.last_mut().filter(|last| monotonic - last.monotonic < interval / 2) {
            Some(last) => last.counters.merge(&counters),
            None => {
                let sequence = samples.len() as u64;
                samples.push(Sample {
                    sequence,
                    time,
                    monotonic,
                    counters,
                    ..Sample::empty(node.clone(), 0, interval)
                });
            }
        }
    }
    samples
}

/// Where the wanted columns are in one file.
struct Layout {
    time: usize,
    is_in_milliseconds: bool,
    micros: Option<usize>,
    producer: Option<usize>,
    counters: Vec<(N, Vec<usize>, u64)>,
}

impl Layout {
    fn of(row: &Row) -> Result<Self, RecordingError> {
        let column = |name: &str| row.column(name).or_else(|| row.column(&format!("{name}.value")));
        let missing = |name: &str| row.fault(format!("the header above has no column {name}"));
        let lacking =
            |names: &'static [&'static str]| names.iter().copied().filter(|name| column(name).is_none());
        let nearest = NEEDED.iter().find(|names| lacking(names).count() < names.len()).unwrap_or(&NEEDED[0]);
        let (milliseconds, micros) = (row.column("Time_msec"), row.column("Time_usec"));
        // Alone, Time_usec is a time only if it counts from 1970, and not from the last whole second.
        let whole_micros =
            || micros.filter(|&column| row.number(Some(column)).is_ok_and(|it| it >= Some(1e14)));
        let time =
            row.column("Time").or(milliseconds).or_else(whole_micros).ok_or_else(|| missing("Time"))?;
        if let Some(name) = lacking(nearest).next() {
            return Err(missing(name));
        }
        let located = |&(counter, names, unit): &(N, &[&str], u64)| {
            column(names[0]).map(|_| (counter, names.iter().filter_map(|name| column(name)).collect(), unit))
        };
        Ok(Self {
            time,
            is_in_milliseconds: milliseconds == Some(time),
            micros: micros.filter(|&micros| micros != time),
            producer: row.column("ProducerName"),
            counters: COLUMNS.iter().filter_map(located).collect(),
        })
    }

    /// `Time_usec` repeats the fraction of `Time`, or holds what is left over from `Time_msec`.
    fn time(&self, row: &Row) -> Result<Timestamp, RecordingError> {
        let column = Some(self.time);
        let (time, unit_micros) = match self.is_in_milliseconds.then(|| row.count(column)) {
            Some(Ok(Some(count))) => (Timestamp::from_millisecond(count.min(ABSURD) as i64).ok(), 1_000),
            _ => (row.time(column)?, 1_000_000),
        };
        let time = time.ok_or_else(|| row.fault("it has no time"))?;
        let micros =
            row.count(self.micros).ok().flatten().filter(|&micros| micros < unit_micros).unwrap_or(0);
        let lacks_micros = time.as_microsecond().unsigned_abs().is_multiple_of(unit_micros);
        let rest = SignedDuration::from_micros(if lacks_micros { micros as i64 } else { 0 });
        Ok(time.checked_add(rest).unwrap_or(time))
    }
}

/// A file's name without `.HEADER`, its endings and its time of rollover; that time; and whether it is a header.
fn name_parts(path: &Path) -> (String, Option<u64>, bool) {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let mut parts: Vec<&str> =
        name.split('.').filter(|part| !["header", "csv", "gz"].contains(part)).collect();
    let rollover = parts.pop_if(|last| last.parse::<u64>().is_ok()).and_then(|last| last.parse().ok());
    (parts.join("."), rollover, name.contains(".header"))
}

/// The header of the same rollover, or else the last one before it, or else the first one after it.
fn header_file(path: &Path) -> Option<PathBuf> {
    let (schema, rollover, _) = name_parts(path);
    let beside = super::entries(std::path::absolute(path).ok()?.parent()?).ok()?;
    let distances = beside.into_iter().filter_map(|other| {
        let (other_schema, written, is_header) = name_parts(&other);
        let distance = (written > rollover, written.unwrap_or(0).abs_diff(rollover.unwrap_or(0)));
        (is_header && other_schema == schema).then_some((distance, other))
    });
    distances.min().map(|(_, header)| header)
}

fn open(path: &Path) -> Result<Table, RecordingError> {
    Table::open(path, &TELLING).or_else(|error| match header_file(path) {
        Some(header) => Table::open_below(&header, path, &TELLING),
        None => Err(match error {
            RecordingError::File { path, problem } if problem.starts_with(table::NO_HEADER) => {
                let problem =
                    format!("{problem} If LDMS wrote its header apart, put the .HEADER file beside it");
                RecordingError::File { path, problem }
            }
            other => other,
        }),
    })
}

fn read_file(path: &Path) -> Result<Readings, RecordingError> {
    let mut readings = Readings::new();
    // LDMS makes the next file at a rollover, and writes even its header only with the first row.
    if path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) && name_parts(path).1.is_some() {
        return Ok(readings);
    }
    let mut known = None;
    open(path)?.rows(table::Lines::LastMayBeCut, |row| {
        if row.is_remark() {
            return Ok(());
        }
        let layout = match &known {
            Some(layout) => layout,
            None => known.insert(Layout::of(row)?),
        };
        let time = layout.time(row)?;
        let name = row.text(layout.producer).unwrap_or("node");
        let node = name.parse::<NodeName>().map_err(|error| row.fault(error.to_string()))?;
        let mut counters = NodeCounters::default();
        for (counter, columns, unit) in &layout.counters {
            let mut sum = Some(0u64);
            for &column in columns {
                sum = sum.zip(row.count(Some(column))?).and_then(|(sum, value)| sum.checked_add(value));
            }
            counters
                .set(*counter, sum.and_then(|sum| sum.checked_mul(*unit)).filter(|&value| value < ABSURD));
        }
        readings.entry(node).or_default().push((time, counters));
        Ok(())
    })?;
    Ok(readings)
}
