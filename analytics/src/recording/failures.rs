//! Node failures, as CSV with the columns `time` and `node`, and perhaps `repaired`.

use std::collections::HashMap;
use std::path::Path;

use super::RecordingError;
use super::table::{self, Lines};

/// A longer trace is surely in other units than seconds.
const LONGEST_S: f64 = 50.0 * 365.0 * 86_400.0;

/// Times are in Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Failure {
    pub time: f64,
    /// From 0, in the order of their first failures.
    pub node: u32,
    pub repaired: Option<f64>,
}

/// In order of time. There are at least two, at different times.
pub fn failures(path: &Path) -> Result<Vec<Failure>, RecordingError> {
    let mut rows = Vec::new();
    table::read(path, &["time"], Lines::Whole, |row| {
        let seconds =
            |name| row.time(row.column(name)).map(|time| time.map(|it| it.as_duration().as_secs_f64()));
        if row.column("node").is_none() {
            return Err(RecordingError::at(path)(
                "it has no column `node`; its header must name `time` and `node`",
            ));
        } else if let Some(name) =
            ["time", "node", "repaired"].into_iter().find(|name| row.columns(name).count() > 1)
        {
            return Err(RecordingError::at(path)(format!("it has two columns `{name}`; keep one")));
        } else if row.is_remark() {
            return Ok(());
        }
        let time = seconds("time")?.ok_or_else(|| row.fault("it has no time"))?;
        let node = row.text(row.column("node")).ok_or_else(|| row.fault("it names no node"))?.to_lowercase();
        rows.push((time, node, seconds("repaired")?.map(|repaired| repaired.max(time))));
        Ok(())
    })?;
    rows.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    let length = rows.first().zip(rows.last()).map_or(0.0, |(first, last)| last.0 - first.0);
    if length == 0.0 || length > LONGEST_S {
        let problem = if length == 0.0 {
            "it takes failures at two different times at least"
        } else {
            "it spans over 50 years; is a time wrong?"
        };
        return Err(RecordingError::at(path)(problem));
    }
    let mut numbers = HashMap::new();
    let numbered = rows.into_iter().map(|(time, name, repaired)| {
        let next = numbers.len() as u32;
        Failure { time, node: *numbers.entry(name).or_insert(next), repaired }
    });
    Ok(numbered.collect())
}
