//! A job log, told to a forecaster in the order in which it happened.

use serde::Serialize;

use super::LoggedJob;
use super::{Forecast, Forecaster};

/// Within one second, a submission comes first, and so knows nothing of that second.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Submit,
    Start,
    End,
}

impl Forecaster {
    /// Returns each job's forecast as of its submission. Jobs that the log leaves unfinished are then forgotten.
    pub fn replay(&mut self, jobs: &[LoggedJob]) -> Vec<Forecast> {
        let mut steps = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            steps.push((job.submit, Step::Submit, index));
            steps.extend(job.start.map(|time| (time, Step::Start, index)));
            steps.push((job.end.unwrap_or(i64::MAX), Step::End, index));
        }
        steps.sort_unstable();
        let mut made = vec![None; jobs.len()];
        for (time, step, index) in steps {
            match (step, made[index]) {
                (Step::Submit, _) => made[index] = Some(self.submit(time as f64, jobs[index].traits)),
                (Step::Start, Some((ticket, _))) => self.start(time as f64, ticket),
                (Step::End, Some((ticket, _))) => self.end(time as f64, ticket, jobs[index].runtime_s),
                (_, None) => {}
            }
        }
        made.into_iter().flatten().map(|(_, forecast)| forecast).collect()
    }
}

/// How forecasts did, on the jobs with a runtime above zero.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Score {
    pub jobs: usize,
    /// The mean of the smaller of forecast and runtime over the larger.
    pub accuracy: f64,
    /// The median of the error as a share of the runtime.
    pub median_error: f64,
    /// The share of jobs that ended within their bound.
    pub coverage: f64,
}

impl Score {
    /// From each job's runtime, forecast and bound.
    pub fn of(rows: impl Iterator<Item = (f64, f64, f64)>) -> Option<Self> {
        let (mut accuracy, mut covered, mut errors) = (0.0, 0.0, Vec::new());
        for (runtime, expected, upper) in rows.filter(|row| row.0 > 0.0) {
            accuracy += runtime.min(expected) / runtime.max(expected);
            covered += f64::from(runtime <= upper);
            errors.push((expected - runtime).abs() / runtime);
        }
        errors.sort_by(f64::total_cmp);
        let (jobs, median_error) = (errors.len(), *errors.get(errors.len() / 2)?);
        Some(Self { jobs, accuracy: accuracy / jobs as f64, median_error, coverage: covered / jobs as f64 })
    }
}
