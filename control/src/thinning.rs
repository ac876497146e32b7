//! Which of a node's summaries go to the controller. On a large site it hears of changes, and of a calm node only now and then.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use crate::health::Summary;

/// Of calm nodes, from one thread of a collector.
const SUMMARIES_A_SECOND: f64 = 250.0;
/// An action's deadline is three times as long, and is put off by each summary that shows the job at work on it.
const LONGEST_PERIOD: Duration = Duration::from_secs(10);

/// Follows one node.
#[derive(Default)]
pub struct Thinning {
    /// Of the last summary that was sent.
    outline: u64,
    skips_left: u32,
}

/// How many samples a calm node leaves out, where one thread diagnoses this many nodes.
pub fn skips(nodes: usize, interval: Duration) -> u32 {
    let period = Duration::from_secs_f64(nodes as f64 / SUMMARIES_A_SECOND).min(LONGEST_PERIOD);
    (period.div_duration_f64(interval) as u32).saturating_sub(1)
}

/// All of a summary that a decision turns on at once. The rest is figures.
fn outline(summary: &Summary) -> u64 {
    let mut hasher = DefaultHasher::new();
    (summary.made.agent_run, summary.is_live, summary.open_findings.len(), summary.cohorts.len())
        .hash(&mut hasher);
    for part in &summary.jobs {
        (&part.job.id, part.job.attempt, part.job.phase.as_str(), part.job.save_time).hash(&mut hasher);
    }
    hasher.finish()
}

impl Thinning {
    pub fn is_due(&mut self, summary: &Summary) -> bool {
        let outline = outline(summary);
        if self.skips_left > 0 && outline == self.outline && summary.open_findings.is_empty() {
            self.skips_left -= 1;
            return false;
        }
        *self = Self { outline, skips_left: summary.skips };
        true
    }
}

#[cfg(test)]
mod tests {
    use relume_analytics::diagnoser::Assessment;
    use relume_protocol::command::Expiry;
    use relume_protocol::id::{FindingId, JobId};
    use relume_protocol::sample::{JobSample, Phase};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_small_site_leaves_nothing_out_and_a_large_one_no_more_than_ten_seconds() {
        assert_eq!([1, 499, 1000, 20_000].map(|nodes| skips(nodes, SECOND)), [0, 0, 3, 9]);
        assert_eq!(skips(20_000, 30 * SECOND), 0);
    }

    #[test]
    fn a_change_or_a_finding_is_told_at_once() {
        let mut summary = Summary {
            skips: 3,
            jobs: vec![Assessment::of(JobSample::starting(JobId::new(1, 1), "j".into(), 1))],
            ..Summary::idle("n1".parse().unwrap(), Expiry { agent_run: 1, monotonic: SECOND }, SECOND)
        };
        let mut thinning = Thinning::default();
        let mut sent = |summary: &Summary, samples| {
            String::from_iter((0..samples).map(|_| if thinning.is_due(summary) { 'x' } else { '.' }))
        };
        assert_eq!(sent(&summary, 6), "x...x.");
        summary.jobs[0].job.phase = Phase::Saving;
        assert_eq!(sent(&summary, 2), "x.");
        summary.open_findings.push(FindingId::derive("f"));
        assert_eq!(sent(&summary, 3), "xxx");
        summary.open_findings.clear();
        assert_eq!(sent(&summary, 2), "x.");
    }
}
