//! The jobs of a log that a simulated machine can run.

use relume_analytics::forecast::Traits;
use relume_analytics::recording::JobLog;

#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub submit: f64,
    pub runtime_s: f64,
    pub size: u32,
    pub traits: Traits,
}

impl Task {
    /// What a scheduler without forecasts goes by. A job without a request may run for a week, for all it knows.
    pub fn request_s(&self) -> f64 {
        self.traits.request_s.unwrap_or(7.0 * 86_400.0)
    }
}

pub struct Workload {
    /// In the order of their submission.
    pub(super) tasks: Vec<Task>,
    pub processors: u32,
    /// Those that never ran, or that are larger than the machine.
    pub left_out: usize,
}

impl Workload {
    /// The machine has `processors`, or else what the log says, or else the most that it shows in use at once.
    pub fn of(log: &JobLog, processors: Option<u32>) -> Self {
        let processors = processors.or(log.processors).unwrap_or_else(|| peak(log));
        let tasks = log.jobs.iter().filter(|job| job.size <= processors).filter_map(|job| {
            let runtime_s = job.runtime_s.filter(|&seconds| seconds > 0.0)?;
            Some(Task { submit: job.submit as f64, runtime_s, size: job.size.max(1), traits: job.traits })
        });
        let mut tasks: Vec<_> = tasks.collect();
        tasks.sort_by(|a, b| a.submit.total_cmp(&b.submit));
        Self { left_out: log.jobs.len() - tasks.len(), tasks, processors }
    }

    pub fn jobs(&self) -> usize {
        self.tasks.len()
    }
}

fn peak(log: &JobLog) -> u32 {
    let spans = log
        .jobs
        .iter()
        .filter_map(|job| Some([(job.start?, i64::from(job.size)), (job.end?, -i64::from(job.size))]));
    let mut changes: Vec<_> = spans.flatten().collect();
    changes.sort_unstable();
    let in_use = changes.iter().scan(0, |used, change| {
        *used += change.1;
        Some(*used)
    });
    in_use.max().unwrap_or(0).clamp(1, u32::MAX.into()) as u32
}
