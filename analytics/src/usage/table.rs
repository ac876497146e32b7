//! Questions to one file of the table `usage`.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use jiff::Timestamp;
use polars_core::prelude::{BooleanChunked, Column, DataFrame, NewChunkedArray, PolarsResult};
use polars_io::prelude::{ParquetReader, SerReader};
use relume_protocol::word_enum;
use serde::{Deserialize, Serialize};

use super::{Amount, Attempt, Totals, Use};
use crate::history::HistoryError;

pub const PEAK: &str = "peak_memory_bytes";

word_enum! {
    #[derive(Default)]
    Grouping {
        #[default]
        User = "user",
        Job = "job",
        Node = "node",
    }
}

/// The sums for each uid, job id or node.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Groups {
    pub totals: HashMap<String, Totals>,
    /// By job id.
    pub names: HashMap<String, String>,
}

impl Groups {
    pub fn add(&mut self, by: Grouping, Use { node, attempt, totals, .. }: &Use) {
        let key = match (by, attempt) {
            (Grouping::Node, None) => node.to_string(),
            (Grouping::User, Some(attempt)) => attempt.job_id.owner().unwrap_or_default().to_string(),
            (Grouping::Job, Some(Attempt { job_id, job, .. })) => {
                self.names.insert(job_id.to_string(), job.clone());
                job_id.to_string()
            }
            _ => return,
        };
        self.totals.entry(key).or_default().add(totals);
    }

    pub fn merge(&mut self, other: Self) {
        other.totals.into_iter().for_each(|(key, totals)| self.totals.entry(key).or_default().add(&totals));
        self.names.extend(other.names);
    }
}

pub struct Table(DataFrame);

/// Each column gives one value for each of `count` totals. One that an earlier release did not write counts as zero.
fn totals(count: usize, column: impl Fn(&str) -> Option<Column>) -> PolarsResult<Vec<Totals>> {
    let mut all = vec![Totals::default(); count];
    for (amount, column) in Amount::ALL.iter().filter_map(|&amount| Some((amount, column(amount.as_str())?)))
    {
        let values = column.f64()?.downcast_iter().flat_map(|chunk| chunk.values().iter());
        all.iter_mut().zip(values).for_each(|(totals, value)| totals[amount] = *value);
    }
    if let Some(peaks) = column(PEAK) {
        all.iter_mut()
            .zip(peaks.u64()?.iter())
            .for_each(|(totals, peak)| totals.peak_memory_bytes = peak.unwrap_or(0));
    }
    Ok(all)
}

impl Table {
    pub fn read<T>(path: &Path, ask: impl FnOnce(Self) -> PolarsResult<T>) -> Result<T, HistoryError> {
        let file = File::open(path).map_err(HistoryError::at(path))?;
        ParquetReader::new(file).finish().map(Self).and_then(ask).map_err(HistoryError::at(path))
    }

    /// Only the rows from that time on, and whose job's id is wanted. A node's own rows have none.
    pub fn keep(&self, since: Timestamp, is_wanted: impl Fn(Option<&str>) -> bool) -> PolarsResult<Self> {
        let rows =
            self.0.column("time")?.datetime()?.physical().iter().zip(self.0.column("job_id")?.str()?.iter());
        let kept = rows.map(|(time, id)| time >= Some(since.as_microsecond()) && is_wanted(id));
        self.0.filter(&BooleanChunked::from_iter_values("kept".into(), kept)).map(Self)
    }

    pub fn rows(&self) -> PolarsResult<Vec<Use>> {
        let texts = |name| self.0.column(name)?.str();
        let (nodes, ids, names) = (texts("node")?, texts("job_id")?, texts("job")?);
        let (times, numbers) =
            (self.0.column("time")?.datetime()?.physical(), self.0.column("attempt")?.u64()?);
        let row = |(at, totals)| {
            let attempt = |id: &str| {
                Some(Attempt {
                    job_id: id.parse().ok()?,
                    number: numbers.get(at)? as u32,
                    job: names.get(at)?.into(),
                })
            };
            let attempt = ids.get(at).map_or(Some(None), |id| attempt(id).map(Some))?;
            Some(Use {
                time: Timestamp::from_microsecond(times.get(at)?).ok()?,
                node: nodes.get(at)?.parse().ok()?,
                attempt,
                totals,
            })
        };
        let totals = totals(self.0.height(), |name| self.0.column(name).ok().cloned())?;
        Ok(totals.into_iter().enumerate().filter_map(row).collect())
    }

    pub fn group(&self, since: Timestamp, by: Grouping) -> PolarsResult<Groups> {
        let Self(frame) = self.keep(since, |id| id.is_none() == (by == Grouping::Node))?;
        let key = match by {
            Grouping::User => "uid",
            Grouping::Job => "job_id",
            Grouping::Node => "node",
        };
        let grouped = frame.group_by([key])?;
        let groups = grouped.get_groups();
        let aggregate = |name: &str| {
            let column = frame.column(name).ok()?;
            // SAFETY: the groups are of this frame's rows.
            Some(unsafe {
                match name {
                    PEAK => column.agg_max(groups),
                    "job" => column.agg_first(groups),
                    _ => column.agg_sum(groups),
                }
            })
        };
        let texts = |column: &Column| -> PolarsResult<Vec<String>> {
            Ok(match column.u64() {
                Ok(numbers) => numbers.iter().map(|it| it.unwrap_or_default().to_string()).collect(),
                Err(_) => column.str()?.iter().map(|it| it.unwrap_or_default().into()).collect(),
            })
        };
        let keys = texts(&grouped.keys()[0])?;
        let names =
            if by == Grouping::Job { aggregate("job").as_ref().map(texts).transpose()? } else { None };
        let totals = totals(keys.len(), aggregate)?;
        Ok(Groups {
            names: keys.iter().cloned().zip(names.unwrap_or_default()).collect(),
            totals: keys.into_iter().zip(totals).collect(),
        })
    }
}
