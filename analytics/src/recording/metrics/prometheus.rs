//! The answer of Prometheus's `/api/v1/query_range`, as a table with a row for each series and time.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::blocks::{Block, Line};
use crate::recording::RecordingError;
use crate::recording::row::Header;

#[derive(Deserialize)]
struct Answer {
    data: Matrix,
}

#[derive(Deserialize)]
struct Matrix {
    result: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    metric: BTreeMap<String, String>,
    values: Vec<(f64, String)>,
}

/// A line's number is that of its series.
pub fn read(path: &Path, bytes: &[u8]) -> Result<Block, RecordingError> {
    let answer: Answer = serde_json::from_slice(bytes).map_err(|error| {
        RecordingError::at(path)(format!("it is JSON, but no answer of Prometheus's query_range: {error}"))
    })?;
    let all = answer.data.result;
    let labels: BTreeSet<&String> = all.iter().flat_map(|series| series.metric.keys()).collect();
    let mut lines = Vec::new();
    for (number, series) in (1..).zip(&all) {
        let names: Vec<&str> =
            labels.iter().map(|&label| series.metric.get(label).map_or("", String::as_str)).collect();
        for (time, value) in &series.values {
            // A rate that is divided by 0 is not known.
            let value = if value.ends_with("Inf") { "" } else { value.as_str() };
            let time = time.to_string();
            lines.push(Line { number, cells: [time.as_str(), value].iter().chain(&names).collect() });
        }
    }
    let titles =
        ["time", "value"].into_iter().chain(labels.iter().map(|label| label.as_str())).map(String::from);
    Ok(Block { header: Header::new(path, b',', titles.collect(), Vec::new()), lines })
}

/// The labels that name a series: the metric's name, and those that differ between the series of one name. The
/// others, such as the only host, need not be the same in the baseline and the table.
pub fn naming_columns(block: &Block) -> Vec<usize> {
    let name = block.header.titles.iter().position(|title| title == "__name__");
    let differs = |column: usize| {
        let mut values = BTreeMap::new();
        block.lines.iter().any(|Line { cells, .. }| {
            *values.entry(name.map(|name| &cells[name])).or_insert(&cells[column]) != &cells[column]
        })
    };
    (2..block.header.titles.len()).filter(|&column| Some(column) == name || differs(column)).collect()
}
