use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use polars::prelude::{
    Column, DataFrame, DataType, Int64Chunked, IntoColumn, NewChunkedArray, ParquetWriter, StringChunked,
    TimeUnit, UInt64Chunked,
};
use relume_protocol::counters::{GpuCounter, NodeCounter};
use relume_protocol::id::NodeName;
use relume_protocol::sample::{self, JobSample, Sample};
use relume_protocol::units::micros;

use super::process_rows::ProcessRows;
use super::retention::Retention;
use super::{GPUS, HistoryError, JOBS, NODES, PROCESSES, VERSION, segments};

/// Collects samples, and writes them as segments.
pub struct Writer {
    folder: PathBuf,
    retention: Retention,
    next_number: u64,
    open: Segment,
}

#[derive(Default)]
struct Segment {
    /// Without their processes and jobs.
    samples: Vec<Sample>,
    /// Those that came from a spool, after samples that were made later.
    late: HashSet<usize>,
    processes: ProcessRows,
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
            next_number: segments.last().map_or(1, |(number, _)| number + 1),
            retention: Retention::new(folder, max_bytes, segments.into_iter().map(|(_, path)| path)),
            open: Segment::default(),
        })
    }

    /// Removes the segments that were written before then.
    pub fn expire(&mut self, before: Timestamp) {
        self.retention.expire(before);
    }

    /// On disk.
    pub fn bytes(&self) -> u64 {
        self.retention.bytes
    }

    pub fn push(&mut self, sample: &Arc<Sample>) {
        let Segment { samples, processes, jobs, latest, .. } = &mut self.open;
        let index = samples.len();
        let before = latest.insert(sample.node.clone(), sample.clone());
        let (before, now) = (before.as_ref().map_or(&[][..], |before| &before.processes), &sample.processes);
        sample::gone(before, now).for_each(|process| processes.push(index, process, true));
        sample::changed(before, now).for_each(|(_, process)| processes.push(index, process, false));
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
        let Segment { samples, late, processes, jobs, latest } = &mut self.open;
        let kept = samples.iter().enumerate().filter(|(_, sample)| !nodes.contains(&sample.node));
        let rows: HashMap<usize, usize> = kept.map(|(old, _)| old).zip(0..).collect();
        let renumber = |row: &mut usize| rows.get(row).map(|&new| *row = new).is_some();
        processes.renumber(|row| rows.get(&row).copied());
        jobs.retain_mut(|(row, _)| renumber(row));
        *late = late.iter().filter_map(|row| rows.get(row).copied()).collect();
        samples.retain(|sample| !nodes.contains(&sample.node));
        latest.retain(|node, _| !nodes.contains(node));
    }

    /// Rows that are held in memory.
    pub fn rows(&self) -> usize {
        self.open.samples.len() + self.open.processes.rows.len() + self.open.jobs.len()
    }

    /// Writes what was pushed, under the day of `now`. It is dropped from memory even if that fails.
    pub fn flush(&mut self, now: Timestamp) -> Result<(), HistoryError> {
        let mut segment = std::mem::take(&mut self.open);
        if segment.samples.is_empty() {
            return Ok(());
        }
        let name = PathBuf::from(format!("day={}/{:08}.parquet", now.strftime("%Y-%m-%d"), self.next_number));
        self.next_number += 1;
        let tables = [(PROCESSES, segment.processes()), (JOBS, segment.jobs()), (NODES, segment.nodes())];
        for (table, columns) in segment.gpus().map(|columns| (GPUS, columns)).into_iter().chain(tables) {
            let path = self.folder.join(table).join(&name);
            write_table(&path, columns)
                .map_err(HistoryError::at(&path))
                .inspect_err(|_| self.retention.remove(&name))?;
        }
        self.retention.add(name);
        Ok(())
    }
}

fn write_table(path: &Path, columns: Vec<Column>) -> Result<(), Box<dyn std::error::Error>> {
    let draft = path.with_extension("draft");
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::create(&draft)?;
    ParquetWriter::new(&mut file).set_parallel(false).finish(&mut DataFrame::new_infer_height(columns)?)?;
    file.sync_all()?;
    Ok(fs::rename(draft, path)?)
}

fn numbers<R, N: Into<Option<u64>>>(name: &str, rows: &[R], value: impl Fn(&R) -> N) -> Column {
    UInt64Chunked::from_iter_options(name.into(), rows.iter().map(|row| value(row).into())).into_column()
}

fn texts<'a, R, T: Into<Option<&'a str>>>(name: &str, rows: &'a [R], value: impl Fn(&'a R) -> T) -> Column {
    if rows.iter().all(|row| value(row).into().is_none()) {
        return Column::full_null(name.into(), rows.len(), &DataType::String);
    }
    StringChunked::from_iter_options(name.into(), rows.iter().map(|row| value(row).into())).into_column()
}

fn flags<R>(name: &str, rows: &[R], value: impl Fn(&R) -> bool) -> Column {
    Column::new(name.into(), rows.iter().map(value).collect::<Vec<_>>())
}

impl Segment {
    /// The columns that every table begins with, for rows that belong to these samples.
    fn heads(&self, indices: Vec<usize>) -> Vec<Column> {
        let times = indices.iter().map(|&index| self.samples[index].time.as_microsecond()).collect();
        vec![
            Int64Chunked::from_vec("time".into(), times)
                .into_datetime(TimeUnit::Microseconds, None)
                .into_column(),
            texts("node", &indices, |&index| self.samples[index].node.as_str()),
            numbers("sample", &indices, |&index| index as u64),
        ]
    }

    fn nodes(&self) -> Vec<Column> {
        let rows = &self.samples;
        let mut columns = self.heads((0..rows.len()).collect());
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
        columns
    }

    fn processes(&mut self) -> Vec<Column> {
        let rows = &self.processes.rows;
        let mut columns = self.heads(rows.iter().map(|row| row.sample).collect());
        columns.extend([
            numbers("pid", rows, |process| u64::from(process.identity.pid)),
            numbers("start_ticks", rows, |process| process.identity.start_ticks),
            numbers("parent", rows, |process| u64::from(process.identity.parent)),
            texts("name", rows, |process| process.identity.name.as_str()),
            texts("job_id", rows, |process| process.identity.job.as_ref().map(|job| job.as_str())),
            numbers("rank", rows, |process| process.identity.rank.map(u64::from)),
            numbers("slurm_job", rows, |process| process.identity.labels.slurm_job.map(u64::from)),
            texts("container", rows, |process| process.identity.labels.container.as_deref()),
            texts("pod", rows, |process| process.identity.labels.pod.as_deref()),
            texts("state", rows, |process| str::from_utf8(std::slice::from_ref(&process.state)).ok()),
            flags("ended", rows, |row| row.has_ended),
        ]);
        columns.extend(self.processes.take_counters());
        columns
    }

    fn gpus(&self) -> Option<Vec<Column>> {
        let cards = self
            .samples
            .iter()
            .enumerate()
            .flat_map(|(index, it)| it.gpus.iter().map(move |gpu| (index, gpu)));
        let (indices, rows): (Vec<_>, Vec<_>) = cards.unzip();
        let mut columns = (!rows.is_empty()).then(|| self.heads(indices))?;
        columns.extend([
            texts("uuid", &rows, |gpu| gpu.uuid.as_str()),
            texts("name", &rows, |gpu| gpu.name.as_str()),
        ]);
        columns
            .extend(GpuCounter::ALL.iter().map(|&c| numbers(c.as_str(), &rows, |gpu| gpu.counters.get(c))));
        Some(columns)
    }

    fn jobs(&self) -> Vec<Column> {
        let mut columns = self.heads(self.jobs.iter().map(|row| row.0).collect());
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
        columns
    }
}
