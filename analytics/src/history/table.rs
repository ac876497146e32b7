//! One file of a segment, and the rows of all but `processes`.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use polars_core::prelude::{Column, DataFrame, PolarsResult, StaticArray};
use polars_io::prelude::{ParquetReader, SerReader};
use relume_protocol::counters::{GpuCounter, NodeCounter};
use relume_protocol::sample::{Gpu, JobSample, Phase, Sample};

use super::{HistoryError, VERSION};

pub struct Table {
    pub path: PathBuf,
    pub frame: DataFrame,
}

pub type Read<T> = Result<T, HistoryError>;
type Cells<T> = Read<Vec<Option<T>>>;

impl Table {
    pub fn read(path: PathBuf) -> Result<Self, HistoryError> {
        let file = File::open(&path).map_err(HistoryError::at(&path))?;
        let frame = ParquetReader::new(file).finish().map_err(HistoryError::at(&path))?;
        Ok(Self { path, frame })
    }

    /// A column that an older release did not write is unknown in every row.
    fn cells<'a, T: Clone>(
        &'a self,
        name: &str,
        read: impl Fn(&'a Column) -> PolarsResult<Vec<Option<T>>>,
    ) -> Cells<T> {
        match self.frame.column(name) {
            Ok(column) => read(column).map_err(HistoryError::at(&self.path)),
            Err(_) => Ok(vec![None; self.frame.height()]),
        }
    }

    fn numbers(&self, name: &str) -> Cells<u64> {
        self.cells(name, |column| Ok(column.u64()?.iter().collect()))
    }

    fn texts(&self, name: &str) -> Cells<&str> {
        self.cells(name, |column| Ok(column.str()?.iter().collect()))
    }

    pub fn flags(&self, name: &str) -> Cells<bool> {
        self.cells(name, |column| Ok(column.bool()?.iter().collect()))
    }

    fn several<const N: usize>(&self, names: [&str; N]) -> Result<[Vec<Option<u64>>; N], HistoryError> {
        let mut columns = [const { Vec::new() }; N];
        for (column, name) in columns.iter_mut().zip(names) {
            *column = self.numbers(name)?;
        }
        Ok(columns)
    }

    /// Returns a function that gives the known counters of a row.
    fn counters<C: Copy + Into<&'static str>, Set: FromIterator<(C, u64)>>(
        &self,
        all: &'static [C],
    ) -> Result<impl Fn(usize) -> Set, HistoryError> {
        let mut columns = Vec::new();
        for &counter in all {
            let Some(column) =
                self.frame.column(counter.into()).ok().filter(|column| column.null_count() < column.len())
            else {
                continue;
            };
            columns.push((
                counter,
                column.u64().map_err(HistoryError::at(&self.path))?.rechunk().downcast_as_array().clone(),
            ));
        }
        Ok(move |row: usize| {
            columns.iter().filter_map(|(counter, column)| Some((*counter, column.get(row)?))).collect()
        })
    }

    pub fn damaged(&self, row: usize) -> HistoryError {
        HistoryError::at(&self.path)(format!("row {row} is not one that relume wrote"))
    }

    fn rows<T>(&self, row: impl Fn(usize) -> Option<T>) -> Result<Vec<T>, HistoryError> {
        (0..self.frame.height()).map(|index| row(index).ok_or_else(|| self.damaged(index))).collect()
    }

    pub fn samples(&self) -> Result<Vec<Sample>, HistoryError> {
        let [version, run, sequence, monotonic, interval] =
            self.several(["version", "agent_run", "sequence", "monotonic_micros", "interval_micros"])?;
        if version.iter().any(|&version| version > Some(VERSION)) {
            let error = HistoryError::at(&self.path)("a newer relume wrote it; read it with that release");
            return Err(HistoryError { is_newer: true, ..error });
        }
        let time = self.cells("time", |column| Ok(column.datetime()?.physical().iter().collect()))?;
        let (node, counters) = (self.texts("node")?, self.counters(NodeCounter::ALL)?);
        self.rows(|row| {
            Some(Sample {
                sequence: sequence[row]?,
                time: Timestamp::from_microsecond(time[row]?).ok()?,
                monotonic: Duration::from_micros(monotonic[row]?),
                counters: counters(row),
                ..Sample::empty(node[row]?.parse().ok()?, run[row]?, Duration::from_micros(interval[row]?))
            })
        })
    }

    pub fn gpus(&self) -> Result<Vec<(u64, Gpu)>, HistoryError> {
        let (sample, uuid, name) = (self.numbers("sample")?, self.texts("uuid")?, self.texts("name")?);
        let counters = self.counters(GpuCounter::ALL)?;
        self.rows(|row| {
            Some((
                sample[row]?,
                Gpu { uuid: uuid[row]?.into(), name: name[row]?.into(), counters: counters(row) },
            ))
        })
    }

    pub fn jobs(&self) -> Result<Vec<(u64, JobSample)>, HistoryError> {
        let [sample, attempt, step, total, advances] =
            self.several(["sample", "attempt", "step", "total", "advances"])?;
        let [quiet, quiet_limit, memory_limit, save] =
            self.several(["quiet_micros", "quiet_limit_micros", "memory_limit_bytes", "save_micros"])?;
        let (id, name, phase) = (self.texts("job_id")?, self.texts("job")?, self.texts("phase")?);
        let output_only = self.flags("output_only")?;
        self.rows(|row| {
            let job = JobSample {
                id: id[row]?.parse().ok()?,
                name: name[row]?.to_owned(),
                attempt: attempt[row]?.try_into().ok()?,
                phase: phase[row]?.parse().unwrap_or(Phase::Unknown),
                step: step[row],
                total: total[row],
                advances: advances[row]?,
                output_only: output_only[row]?,
                quiet: Duration::from_micros(quiet[row]?),
                quiet_limit: quiet_limit[row].map(Duration::from_micros),
                memory_limit_bytes: memory_limit[row],
                save_time: save[row].map(Duration::from_micros),
            };
            Some((sample[row]?, job))
        })
    }
}
