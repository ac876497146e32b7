//! Scores a model on whole runs, through the diagnoser that runs live.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use relume_protocol::event::{FindingKind, What};
use serde::Serialize;

use crate::diagnoser::Diagnoser;
use crate::model::{self, Model, TrainError};
use crate::recording::Run;

/// A finding may open this many samples before a fault's label begins, or after it ends, and still be its finding.
const EARLY_SAMPLES: u32 = 3;
const LATE_SAMPLES: u32 = 10;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Score {
    pub runs: usize,
    pub samples: usize,
    pub kinds: BTreeMap<FindingKind, KindScore>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct KindScore {
    pub faults: usize,
    pub found: usize,
    /// The run of each fault that was not found.
    pub missed_in: Vec<String>,
    /// The run of each finding that had no fault.
    pub false_findings_in: Vec<String>,
    /// For the faults that opened a finding of their own, and did not begin under another's.
    pub delays_in_samples: Vec<u64>,
}

impl KindScore {
    pub fn median_delay(&self) -> Option<u64> {
        let mut delays = self.delays_in_samples.clone();
        delays.sort_unstable();
        delays.get(delays.len() / 2).copied()
    }
}

impl Score {
    pub fn add(&mut self, model: &Arc<Model>, run: &Run) {
        self.runs += 1;
        self.samples += run.samples.len();
        let (findings, name) = (findings(model, run), run.path.display().to_string());
        let interval = run.samples[0].interval;
        let (early, late) = (interval * EARLY_SAMPLES, interval * LATE_SAMPLES);
        for fault in &run.faults {
            let score = self.kinds.entry(fault.kind).or_default();
            score.faults += 1;
            // One that is merely fading out as the fault begins does not count.
            let middle = fault.start + fault.end.duration_since(fault.start) / 2;
            let is_its = |&&(kind, opened, closed): &&(_, Timestamp, Timestamp)| {
                kind == fault.kind
                    && opened <= fault.end + late
                    && (opened >= fault.start - early || closed >= middle)
            };
            match findings.iter().find(is_its) {
                Some(&(_, opened, _)) => {
                    score.found += 1;
                    let delay = opened.duration_since(fault.start).as_secs_f64() / interval.as_secs_f64();
                    score
                        .delays_in_samples
                        .extend((opened >= fault.start - early).then_some(delay.round() as u64));
                }
                None => score.missed_in.push(name.clone()),
            }
        }
        for (kind, opened, _) in findings {
            let mut faults = run.faults.iter().filter(|fault| fault.kind == kind);
            if !faults.any(|fault| (fault.start - early..=fault.end + late).contains(&opened)) {
                self.kinds.entry(kind).or_default().false_findings_in.push(name.clone());
            }
        }
    }
}

/// Each finding's kind, and when it opened and closed.
fn findings(model: &Arc<Model>, run: &Run) -> Vec<(FindingKind, Timestamp, Timestamp)> {
    let mut diagnoser = Diagnoser::new(model.clone());
    let (mut ids, mut findings) = (Vec::new(), Vec::new());
    for event in run.samples.iter().flat_map(|sample| diagnoser.step(sample.clone()).events) {
        match event.what {
            What::FindingOpened(finding) => {
                ids.push(finding.id);
                findings.push((finding.kind, event.time, Timestamp::MAX));
            }
            What::FindingClosed(finding) => {
                if let Some(index) = ids.iter().position(|id| *id == finding.id) {
                    findings[index].2 = event.time;
                }
            }
            _ => {}
        }
    }
    findings
}

/// Scores each data set with models that have not seen the run they are scored on. Runs are dealt into `folds`, and
/// never split: neighbouring windows are nearly the same, so a split by window would score memory.
pub fn cross_validate(data_sets: &[Vec<Run>], folds: usize) -> Result<Vec<Score>, TrainError> {
    let runs: Vec<(usize, &Run)> =
        data_sets.iter().enumerate().flat_map(|(set, runs)| runs.iter().map(move |run| (set, run))).collect();
    let examples: Vec<_> = runs.iter().map(|(_, run)| model::examples(run)).collect();
    let mut scores = vec![Score::default(); data_sets.len()];
    for fold in 0..folds.min(runs.len()) {
        let others = examples.iter().enumerate().filter(|(index, _)| index % folds != fold);
        let model = Arc::new(model::train(others.flat_map(|(_, examples)| examples))?);
        for (set, run) in runs.iter().skip(fold).step_by(folds) {
            scores[*set].add(&model, run);
        }
    }
    Ok(scores)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use relume_protocol::counters::ProcessCounter;

    use super::*;
    use crate::recording::Fault;
    use crate::testing::Node;

    #[test]
    fn a_finding_counts_for_the_fault_that_it_falls_in_and_is_false_elsewhere() {
        let mut node = Node::new(Duration::from_secs(1));
        let leaking = |second| {
            node.advance();
            node.add(0, ProcessCounter::AnonBytes, if (100..150).contains(&second) { 10 << 20 } else { 0 });
            node.next()
        };
        let samples: Vec<_> = (0..600).map(leaking).collect();
        let score = |start, end| {
            let [start, end] = [start, end].map(|second| Timestamp::from_second(second).unwrap());
            let faults = vec![Fault { kind: FindingKind::MemoryLeak, start, end }];
            let mut score = Score::default();
            score.add(
                &Arc::new(Model::shipped()),
                &Run { path: "r".into(), samples: samples.clone(), faults },
            );
            score.kinds.remove(&FindingKind::MemoryLeak).unwrap()
        };
        let right = score(100, 150);
        assert_eq!((right.found, right.false_findings_in.len()), (1, 0));
        assert!((10..25).contains(&right.median_delay().unwrap()));
        let wrong = score(500, 550);
        assert_eq!((wrong.missed_in.len(), wrong.false_findings_in.len()), (1, 1));
    }
}
