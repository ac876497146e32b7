//! Runs with known faults.
//!
//! A data set is a folder with one recording in each of `runs/NAME`. Faults stand in `labels.csv`, either beside
//! `runs` with a `run` column, or in a run's own folder. A row gives the `kind`, and either `start` and `end` as
//! times or `start_s` and `end_s` as seconds from the run's first sample. It may name the `node` and the
//! `job`, and the `culprit` by its pid. A file `application` in a run's folder says what ran.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use relume_protocol::event::FindingKind;
use relume_protocol::id::NodeName;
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

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub kind: FindingKind,
    pub start: Timestamp,
    pub end: Timestamp,
    /// Its name or its id.
    pub job: Option<String>,
    /// The process to blame, or an ancestor of it.
    pub culprit: Option<u32>,
}

/// A recording of one node, which is healthy outside its faults.
pub struct Run {
    pub path: PathBuf,
    pub application: String,
    pub samples: Vec<Arc<Sample>>,
    pub faults: Vec<Fault>,
}

pub fn labelled_runs(data_set: &Path) -> Result<Vec<Run>, RecordingError> {
    let mut recordings = Vec::new();
    for path in entries(&data_set.join("runs"))?.into_iter().filter(|path| path.is_dir()) {
        let mut nodes = BTreeMap::<NodeName, Vec<Arc<Sample>>>::new();
        replay(&path, |sample| nodes.entry(sample.node.clone()).or_default().push(sample))?;
        if nodes.is_empty() {
            return Err(RecordingError::at(&path)("it holds no samples"));
        }
        let run = |samples: Vec<_>| Run {
            application: application(data_set, &path, &samples),
            path: path.clone(),
            samples,
            faults: Vec::new(),
        };
        let mut recording: Vec<_> = nodes.into_values().map(run).collect();
        read(&path.join(FILE_NAME), |row| label(&mut recording, row))?;
        recordings.push(recording);
    }
    read(&data_set.join(FILE_NAME), |row| {
        let name = row.text(row.column("run")).ok_or_else(|| row.fault("it names no run"))?;
        let exact = recordings.iter().position(|runs| runs[0].path.ends_with(name));
        // A spreadsheet saves run 07 as 7.
        let number = |run: &Run| run.path.file_name()?.to_str()?.parse::<f64>().ok();
        let same_number =
            || recordings.iter().position(|runs| number(&runs[0]).is_some_and(|it| name.parse() == Ok(it)));
        let index =
            exact.or_else(same_number).ok_or_else(|| row.fault(format!("there is no folder runs/{name}")))?;
        label(&mut recordings[index], row)
    })?;
    Ok(recordings.into_iter().flatten().collect())
}

/// Without a file that names it, the first job's name serves, or else the data set's.
fn application(data_set: &Path, run: &Path, samples: &[Arc<Sample>]) -> String {
    let named = std::fs::read_to_string(run.join("application")).ok().map(|name| name.trim().to_owned());
    let job = || samples.iter().find_map(|sample| Some(sample.jobs.first()?.name.clone()));
    let folder = || data_set.file_name().map_or("unnamed".into(), |name| name.to_string_lossy().into_owned());
    named.filter(|name| !name.is_empty()).or_else(job).unwrap_or_else(folder)
}

/// `recording` has a run for each node.
fn label(recording: &mut [Run], row: &Row) -> Result<(), RecordingError> {
    let word =
        row.text(row.column("kind").or(row.column("anomaly"))).ok_or_else(|| row.fault("it has no kind"))?;
    let kind = match HPAS.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)) {
        Some(&(_, kind)) => kind,
        None if word.eq_ignore_ascii_case("none") => return Ok(()),
        None => word.replace([' ', '-'], "_").parse().map_err(|problem: String| row.fault(problem))?,
    };
    let run = match (row.text(row.column("node")), recording) {
        (None, [only]) => only,
        (None, _) => {
            return Err(row.fault("the recording has several nodes, and it names none in a column `node`"));
        }
        (Some(node), runs) => {
            let run = runs.iter_mut().find(|run| run.samples[0].node.as_str().eq_ignore_ascii_case(node));
            run.ok_or_else(|| row.fault(format!("the recording has no node {node:?}")))?
        }
    };
    run.label(kind, row)
}

fn read(path: &Path, each: impl FnMut(&Row) -> Result<(), RecordingError>) -> Result<(), RecordingError> {
    if path.exists() { table::read(path, &["kind", "anomaly"], table::Lines::Whole, each) } else { Ok(()) }
}

impl Run {
    fn label(&mut self, kind: FindingKind, row: &Row) -> Result<(), RecordingError> {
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
        let job = row.text(row.column("job")).map(String::from);
        let mut jobs = self.samples.iter().flat_map(|sample| &sample.jobs);
        if let Some(named) =
            job.as_ref().filter(|&named| !jobs.any(|job| job.name == *named || job.id.as_str() == named))
        {
            return Err(row.fault(format!("the recording has no job {named:?} on that node")));
        }
        let culprit = row.count(row.column("culprit"))?.and_then(|pid| pid.try_into().ok());
        self.faults.push(Fault { kind, start, end, job, culprit });
        Ok(())
    }
}
