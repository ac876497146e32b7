//! Tables of metrics, as monitoring tools and spreadsheets write them.
//!
//! A file is cut into `blocks`, each with a header. The `roles` of a block's columns say which measure nothing. The
//! `timeline` joins the rows of one moment, if there is a row for each of several `devices`. What is left is `series`.
//!
//! Invariants:
//! - Every column that is no input is named, with the reason.
//! - Rows of different devices are never read as one series without a warning.

mod blocks;
mod devices;
mod file;
mod prometheus;
mod quantity;
mod roles;
mod series;
#[cfg(test)]
mod tests;
mod timeline;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde::Serialize;

use super::RecordingError;
use crate::novelty::{MAX_COLUMNS, NoveltyError};
use file::File;
pub use roles::Reason;
use series::Series;

/// A column that is no input.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Dropped {
    pub column: String,
    pub reason: Reason,
}

/// A row of the table as it was written.
#[derive(Debug, PartialEq)]
pub struct ScoredRow {
    pub moment: usize,
    /// Whether it is part of an incident, if the table says.
    pub label: Option<bool>,
}

/// A baseline and a table, as the same metrics at each of their moments. A missing value is NaN.
#[derive(Debug)]
pub struct Tables {
    pub metrics: Vec<String>,
    pub baseline: Vec<Vec<f64>>,
    pub moments: Vec<Vec<f64>>,
    pub rows: Vec<ScoredRow>,
    /// Each row's, if the table is not made of rows that the scores could be laid beside.
    pub times: Option<Vec<String>>,
    pub dropped: Vec<Dropped>,
    pub warnings: Vec<String>,
}

impl Tables {
    /// The metrics are the baseline's columns of numbers. Text among numbers is an error.
    pub fn read(baseline_path: &Path, table_path: &Path) -> Result<Self, RecordingError> {
        let mut baseline = File::read(baseline_path)?;
        let mut dropped = baseline.dropped;
        baseline.series.retain(|series| {
            let is_empty = series.values.is_empty() && series.problem.is_none();
            let reason =
                if series.is_text() { Some(Reason::Text) } else { is_empty.then_some(Reason::Empty) };
            dropped.extend(reason.map(|reason| Dropped { column: shown(series), reason }));
            reason.is_none()
        });
        check(baseline_path, &mut baseline.series)?;
        if !(1..=MAX_COLUMNS).contains(&baseline.series.len()) {
            return Err(RecordingError::at(baseline_path)(NoveltyError::Columns(baseline.series.len())));
        }

        let mut table = File::read(table_path)?;
        dropped.extend(table.dropped);
        let (known, mut scored) = match_up(baseline.series, table.series, table_path, &mut dropped)?;
        check(table_path, &mut scored)?;
        for series in scored.iter().filter(|series| series.values.is_empty()) {
            table.warnings.push(format!("its column {:?} has no values", series.name.to_string()));
        }

        let mut named = HashSet::new();
        dropped.retain(|it| named.insert(it.column.clone()));
        let warnings =
            [(baseline_path, baseline.warnings), (table_path, table.warnings)].into_iter().flat_map(
                |(path, warnings)| warnings.into_iter().map(move |warning| format!("{path:?}: {warning}")),
            );
        Ok(Self {
            metrics: known.iter().map(|series| series.name.to_string()).collect(),
            baseline: by_moment(&known, baseline.moments),
            moments: by_moment(&scored, table.moments),
            rows: table.rows,
            times: table.times,
            dropped,
            warnings: warnings.collect(),
        })
    }
}

/// A column of text is named once, and not for each device.
fn shown(series: &Series) -> String {
    if series.is_text() { series.name.metric.clone() } else { series.name.to_string() }
}

/// The series that both have, in the same order. A device may be gone from the table, but a column may not.
fn match_up(
    baseline: Vec<Series>,
    table: Vec<Series>,
    path: &Path,
    dropped: &mut Vec<Dropped>,
) -> Result<(Vec<Series>, Vec<Series>), RecordingError> {
    let places: HashMap<_, usize> = table.iter().enumerate().map(|(at, it)| (it.key.clone(), at)).collect();
    let has_shared_device = baseline.iter().any(|it| it.is_of_device && places.contains_key(&it.key));
    let metrics: HashSet<String> = table.iter().map(|it| it.key.metric.clone()).collect();
    let of_device = table.iter().find(|it| it.is_of_device && !it.is_text()).map(|it| it.name.to_string());
    let mut table: Vec<Option<Series>> = table.into_iter().map(Some).collect();
    let (mut known, mut scored) = (Vec::new(), Vec::new());
    for series in baseline {
        let name = series.name.to_string();
        match places.get(&series.key).and_then(|&at| table[at].take()) {
            Some(other) => {
                if let (Some(wanted), Some(found)) = (&series.unit, &other.unit)
                    && wanted != found
                {
                    let [wanted, found] =
                        [wanted, found].map(|it| if it.is_empty() { "plain numbers" } else { it });
                    let problem =
                        format!("its column {name:?} is in {found}, and the baseline's is in {wanted}");
                    return Err(RecordingError::at(path)(problem));
                }
                known.push(series);
                scored.push(other);
            }
            None if series.is_of_device && has_shared_device && metrics.contains(&series.key.metric) => {
                dropped.push(Dropped { column: name, reason: Reason::NotInTable });
            }
            None => {
                let hint = of_device
                    .map_or_else(String::new, |it| format!("; it has rows for devices, as in {it:?}"));
                return Err(RecordingError::at(path)(format!(
                    "it lacks the baseline's column {name:?}{hint}"
                )));
            }
        }
    }
    let others = table.iter().flatten();
    dropped.extend(others.map(|it| Dropped { column: shown(it), reason: Reason::NotInBaseline }));
    Ok((known, scored))
}

/// Fails with the first cell that cannot be read.
fn check(path: &Path, series: &mut [Series]) -> Result<(), RecordingError> {
    let line = |error: &RecordingError| if let RecordingError::Line { line, .. } = error { *line } else { 0 };
    if let Some(problem) = series.iter_mut().filter_map(|it| it.problem.take()).min_by_key(line) {
        return Err(problem);
    }
    // With both marks in one file, one of them groups thousands, and `1.234` could be either number.
    match [0, 1].map(|mark| series.iter().filter_map(|it| it.marks[mark]).min()) {
        [Some(point), Some(comma)] => Err(RecordingError::Line {
            path: path.to_owned(),
            line: point.max(comma),
            problem: "its numbers have both points and commas; save them without marks between thousands"
                .into(),
        }),
        _ => Ok(()),
    }
}

fn by_moment(series: &[Series], moments: usize) -> Vec<Vec<f64>> {
    let mut rows = vec![vec![f64::NAN; series.len()]; moments];
    for (column, series) in series.iter().enumerate() {
        for &(moment, value) in &series.values {
            rows[moment][column] = value;
        }
    }
    rows
}
