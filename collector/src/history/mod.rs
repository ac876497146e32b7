//! Writes history, in the format that [`relume_analytics::history`] describes and reads.

mod column;
mod ledger;
mod parquet;
mod process_rows;
mod retention;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use relume_analytics::history::{GPUS, HistoryError, JOBS, NODES, PROCESSES, VERSION, segments};
use relume_protocol::counters::{GpuCounter, NodeCounter};
use relume_protocol::id::NodeName;
use relume_protocol::sample::{self, JobSample, Sample};
use relume_protocol::units::micros;

use column::{Column, flags, numbers, texts, times};
pub use ledger::{Ledger, is_among};
use process_rows::ProcessRows;
use retention::Retention;

use crate::lock;

const SEGMENT_ROWS: usize = 250_000;
/// Of segments that wait for the disk. Past it, the oldest go.
const UNWRITTEN_BYTES: u64 = 256 << 20;

/// Collects samples, and writes them as segments.
pub struct Writer {
    folder: PathBuf,
    /// These two are shared with the writers beside it.
    retention: Arc<Mutex<Retention>>,
    next_number: Arc<AtomicU64>,
    open: Segment,
    processes: ProcessRows,
    /// Oldest first.
    unwritten: VecDeque<Encoded>,
    max_unwritten_bytes: u64,
    /// Samples that were given up, until the caller takes the count.
    pub dropped_samples: u64,
}

/// A segment as its files will hold it.
struct Encoded {
    name: PathBuf,
    samples: u64,
    /// In the order in which they are written.
    tables: Vec<(&'static str, Vec<u8>)>,
}

impl Encoded {
    fn bytes(&self) -> u64 {
        self.tables.iter().map(|(_, file)| file.len() as u64).sum()
    }
}

#[derive(Default)]
struct Segment {
    /// Without their processes and jobs.
    samples: Vec<Sample>,
    /// Those that came from a spool, after samples that were made later.
    late: HashSet<usize>,
    jobs: Vec<(usize, JobSample)>,
    latest: HashMap<NodeName, Arc<Sample>>,
}

impl Writer {
    /// Past `max_bytes`, the oldest segments go.
    pub fn open(folder: &Path, max_bytes: u64) -> Result<Self, HistoryError> {
        fs::create_dir_all(folder.join(NODES)).map_err(HistoryError::at(folder))?;
        let segments = segments(folder)?;
        Ok(Self {
            folder: folder.to_owned(),
            next_number: Arc::new(segments.last().map_or(1, |(number, _)| number + 1).into()),
            retention: Arc::new(
                Retention::new(folder, max_bytes, segments.into_iter().map(|(_, path)| path)).into(),
            ),
            open: Segment::default(),
            processes: ProcessRows::default(),
            unwritten: VecDeque::new(),
            max_unwritten_bytes: max_bytes.min(UNWRITTEN_BYTES),
            dropped_samples: 0,
        })
    }

    /// Another writer into the same folder, for another thread's nodes.
    pub fn beside(&self) -> Self {
        Self {
            folder: self.folder.clone(),
            retention: self.retention.clone(),
            next_number: self.next_number.clone(),
            open: Segment::default(),
            processes: ProcessRows::default(),
            unwritten: VecDeque::new(),
            max_unwritten_bytes: self.max_unwritten_bytes,
            dropped_samples: 0,
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Removes the segments that were written before then.
    pub fn expire(&mut self, before: Timestamp) {
        lock(&self.retention).expire(before);
    }

    /// On disk.
    pub fn bytes(&self) -> u64 {
        lock(&self.retention).bytes
    }

    pub fn push(&mut self, sample: &Arc<Sample>) {
        let Segment { samples, jobs, latest, .. } = &mut self.open;
        let index = samples.len();
        let before = latest.insert(sample.node.clone(), sample.clone());
        let (before, now) = (before.as_ref().map_or(&[][..], |before| &before.processes), &sample.processes);
        self.processes.push(index, &Vec::from_iter(sample::gone(before, now)), true);
        self.processes.push(index, &Vec::from_iter(sample::changed(before, now).map(|pair| pair.1)), false);
        jobs.extend(sample.jobs.iter().map(|job| (index, job.clone())));
        samples.push(Sample {
            node: sample.node.clone(),
            processes: Vec::new(),
            jobs: Vec::new(),
            gpus: sample.gpus.clone(),
            ..**sample
        });
    }

    pub fn push_late(&mut self, sample: &Arc<Sample>) {
        self.open.late.insert(self.open.samples.len());
        self.push(sample);
    }

    /// Drops what has not been written of these nodes, because another collector will write it.
    pub fn discard(&mut self, nodes: &HashSet<NodeName>) {
        let Segment { samples, late, jobs, latest } = &mut self.open;
        let kept = samples.iter().enumerate().filter(|(_, sample)| !nodes.contains(&sample.node));
        let rows: HashMap<usize, usize> = kept.map(|(old, _)| old).zip(0..).collect();
        let renumber = |row: &mut usize| rows.get(row).map(|&new| *row = new).is_some();
        self.processes.renumber(|row| rows.get(&row).copied());
        jobs.retain_mut(|(row, _)| renumber(row));
        *late = late.iter().filter_map(|row| rows.get(row).copied()).collect();
        samples.retain(|sample| !nodes.contains(&sample.node));
        latest.retain(|node, _| !nodes.contains(node));
    }

    /// Rows that are held in memory.
    pub fn rows(&self) -> usize {
        self.open.samples.len() + self.processes.samples.len() + self.open.jobs.len()
    }

    /// Whether it holds so much in memory that it should be flushed early.
    pub fn is_full(&self) -> bool {
        self.rows() >= SEGMENT_ROWS
    }

    /// Whether all that was pushed is on disk, or has been given up.
    pub fn is_flushed(&self) -> bool {
        self.rows() == 0 && self.unwritten.is_empty()
    }

    /// Writes what was pushed, under the day of `now`. What the disk does not take waits for the next flush.
    pub fn flush(&mut self, now: Timestamp) -> Result<(), HistoryError> {
        self.close_segment(now)?;
        lock(&self.retention).remove_unfinished();
        while let Some(Encoded { name, tables, .. }) = self.unwritten.front() {
            let written = tables.iter().try_for_each(|(table, bytes)| {
                let path = self.folder.join(table).join(name);
                parquet::write(&path, bytes).map_err(HistoryError::at(&path))
            });
            if written.is_err() {
                lock(&self.retention).remove(name);
                self.bound_unwritten();
                return written;
            }
            lock(&self.retention).add(name.clone());
            self.unwritten.pop_front();
        }
        Ok(())
    }

    fn bound_unwritten(&mut self) {
        let mut bytes: u64 = self.unwritten.iter().map(Encoded::bytes).sum();
        while let Some(oldest) = self.unwritten.pop_front_if(|_| bytes > self.max_unwritten_bytes) {
            bytes -= oldest.bytes();
            self.dropped_samples += oldest.samples;
        }
    }

    fn close_segment(&mut self, now: Timestamp) -> Result<(), HistoryError> {
        let segment = std::mem::take(&mut self.open);
        if segment.samples.is_empty() {
            return Ok(());
        }
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let name = PathBuf::from(format!("day={}/{number:08}.parquet", now.strftime("%Y-%m-%d")));
        let (rows, heads) = (self.processes.samples.len(), segment.heads(&self.processes.samples));
        let processes = parquet::encode(rows, heads.into_iter().chain(self.processes.take_columns()));
        let others = segment.gpus().into_iter().chain([segment.jobs(), segment.nodes()]);
        let others = others.map(|(table, rows, columns)| (table, parquet::encode(rows, columns.into_iter())));
        let tables = [(PROCESSES, processes)]
            .into_iter()
            .chain(others)
            .map(|(table, file)| file.map(|it| (table, it)));
        let samples = segment.samples.len() as u64;
        let tables = tables.collect::<Result<_, _>>().map_err(HistoryError::at(&name)).inspect_err(|_| {
            self.processes = ProcessRows::default();
            self.dropped_samples += samples;
        })?;
        self.unwritten.push_back(Encoded { name, samples, tables });
        Ok(())
    }
}

/// Its name, its count of rows, and its columns.
type Table = (&'static str, usize, Vec<Column>);

impl Segment {
    /// The columns that every table begins with, for rows that belong to these samples.
    fn heads(&self, indices: &[usize]) -> Vec<Column> {
        let micros: Vec<_> = self.samples.iter().map(|sample| sample.time.as_microsecond()).collect();
        vec![
            times("time", indices, |&index| micros[index]),
            texts("node", indices, |&index| self.samples[index].node.as_str()),
            numbers("sample", indices, |&index| index as u64),
        ]
    }

    fn nodes(&self) -> Table {
        let rows = &self.samples;
        let mut columns = self.heads(&Vec::from_iter(0..rows.len()));
        columns.extend([
            numbers("version", rows, |_| VERSION),
            flags("late", &Vec::from_iter(0..rows.len()), |row| self.late.contains(row)),
            numbers("agent_run", rows, |sample| sample.agent_run),
            numbers("sequence", rows, |sample| sample.sequence),
            numbers("monotonic_micros", rows, |sample| micros(sample.monotonic)),
            numbers("interval_micros", rows, |sample| micros(sample.interval)),
        ]);
        columns.extend(
            NodeCounter::ALL.iter().map(|&c| numbers(c.as_str(), rows, |sample| sample.counters.get(c))),
        );
        (NODES, rows.len(), columns)
    }

    fn gpus(&self) -> Option<Table> {
        let cards = self
            .samples
            .iter()
            .enumerate()
            .flat_map(|(index, it)| it.gpus.iter().map(move |gpu| (index, gpu)));
        let (indices, rows): (Vec<_>, Vec<_>) = cards.unzip();
        let mut columns = (!rows.is_empty()).then(|| self.heads(&indices))?;
        columns.extend([
            texts("uuid", &rows, |gpu| gpu.uuid.as_str()),
            texts("name", &rows, |gpu| gpu.name.as_str()),
        ]);
        columns
            .extend(GpuCounter::ALL.iter().map(|&c| numbers(c.as_str(), &rows, |gpu| gpu.counters.get(c))));
        Some((GPUS, rows.len(), columns))
    }

    fn jobs(&self) -> Table {
        let mut columns = self.heads(&Vec::from_iter(self.jobs.iter().map(|row| row.0)));
        let rows: Vec<&JobSample> = self.jobs.iter().map(|row| &row.1).collect();
        columns.extend([
            texts("job_id", &rows, |job| job.id.as_str()),
            texts("job", &rows, |job| job.name.as_str()),
            numbers("attempt", &rows, |job| u64::from(job.attempt)),
            texts("phase", &rows, |job| job.phase.as_str()),
            numbers("step", &rows, |job| job.step),
            numbers("total", &rows, |job| job.total),
            numbers("advances", &rows, |job| job.advances),
            flags("output_only", &rows, |job| job.output_only),
            numbers("quiet_micros", &rows, |job| micros(job.quiet)),
            numbers("quiet_limit_micros", &rows, |job| job.quiet_limit.map(micros)),
            numbers("memory_limit_bytes", &rows, |job| job.memory_limit_bytes),
            numbers("save_micros", &rows, |job| job.save_time.map(micros)),
        ]);
        (JOBS, rows.len(), columns)
    }
}
