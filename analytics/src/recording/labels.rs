//! Runs with known faults.
//!
//! A data set is a folder with one recording in each of `runs/NAME`. Faults stand in `labels.csv`, either beside
//! `runs` with a `run` column, or in a run's own folder. A row gives the `kind`, and either `start` and `end` as
//! times or `start_s` and `end_s` as seconds from the run's first sample.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use relume_protocol::event::FindingKind;
use relume_protocol::sample::Sample;
use relume_protocol::units::seconds;

use super::table::{self, Row};
use super::{RecordingError, entries, replay};

const FILE_NAME: &str = "labels.csv";
/// HPAS's names for its anomalies. /proc cannot tell a cache hog from a CPU hog.
const HPAS: [(&str, FindingKind); 3] = [
    ("cpuoccupy", FindingKind::CpuContention),
    ("cachecopy", FindingKind::CpuContention),
    ("memleak", FindingKind::MemoryLeak),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub kind: FindingKind,
    pub start: Timestamp,
    pub end: Timestamp,
}

/// A recording of one node, which is healthy outside its faults.
pub struct Run {
    pub path: PathBuf,
    pub samples: Vec<Arc<Sample>>,
    pub faults: Vec<Fault>,
}

pub fn labelled_runs(data_set: &Path) -> Result<Vec<Run>, RecordingError> {
    let mut runs = Vec::new();
    for path in entries(&data_set.join("runs"))?.into_iter().filter(|path| path.is_dir()) {
        let mut samples = Vec::new();
        replay(&path, |sample| samples.push(sample))?;
        if samples.is_empty() || samples.iter().any(|sample| sample.node != samples[0].node) {
            return Err(RecordingError::at(&path)(
                "a labelled run must hold the samples of exactly one node",
            ));
        }
        let mut run = Run { path, samples, faults: Vec::new() };
        read(&run.path.join(FILE_NAME), |row| run.label(row))?;
        runs.push(run);
    }
    read(&data_set.join(FILE_NAME), |row| {
        let name = row.text(row.column("run")).ok_or_else(|| row.fault("it names no run"))?;
        let exact = runs.iter().position(|run| run.path.ends_with(name));
        // A spreadsheet saves run 07 as 7.
        let number = |run: &Run| run.path.file_name()?.to_str()?.parse::<f64>().ok();
        let same_number =
            || runs.iter().position(|run| number(run).is_some() && number(run) == name.parse().ok());
        let index =
            exact.or_else(same_number).ok_or_else(|| row.fault(format!("there is no folder runs/{name}")))?;
        runs[index].label(row)
    })?;
    Ok(runs)
}

fn read(path: &Path, each: impl FnMut(&Row) -> Result<(), RecordingError>) -> Result<(), RecordingError> {
    if path.exists() { table::read(path, &["kind", "anomaly"], table::LastLine::Whole, each) } else { Ok(()) }
}

impl Run {
    fn label(&mut self, row: &Row) -> Result<(), RecordingError> {
        let word = row
            .text(row.column("kind").or(row.column("anomaly")))
            .ok_or_else(|| row.fault("it has no kind"))?;
        let kind = match HPAS.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)) {
            Some(&(_, kind)) => kind,
            None if word.eq_ignore_ascii_case("none") => return Ok(()),
            None => word.parse().map_err(|problem: String| row.fault(problem))?,
        };
        let (first, last) = (self.samples[0].time, self.samples[self.samples.len() - 1].time);
        let moment = |name: &str| {
            let relative =
                row.number(row.column(&format!("{name}_s")))?.map(|offset| first + seconds(offset));
            let moment = row.time(row.column(name))?.or(relative);
            moment.ok_or_else(|| row.fault(format!("it has neither {name} nor {name}_s")))
        };
        let (start, end) = (moment("start")?, moment("end")?);
        if start >= end || end < first || start > last {
            return Err(
                row.fault(format!("{start} to {end} is no span within the run, which is {first} to {last}"))
            );
        }
        self.faults.push(Fault { kind, start, end });
        Ok(())
    }
}
