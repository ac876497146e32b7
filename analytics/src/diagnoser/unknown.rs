//! The node behaves as it has not before under this subject, in a way that no other finding explains.

use relume_protocol::counters::NodeCounter as N;

use super::Harm;
use super::reading::Reading;
use crate::features::Features;
use crate::novelty::Novelty;
use crate::signals::Signals;

const BASELINE_SAMPLES: usize = 300;
/// What has gone on for this many samples is the new baseline.
const LONGEST_SAMPLES: u32 = 900;
const NOVEL: f64 = 1.0;
/// Some rate must also be this many times its highest in the baseline.
const SURGE: f64 = 2.0;
/// No labels say how often a novelty is a fault.
const CONFIDENCE: f64 = 0.6;

/// Each with its rate for one CPU below which nothing matters, its scale, and its words.
const RATES: [(N, f64, f64, &str); 6] = [
    (N::ContextSwitches, 2000.0, 1.0, "context switches a second"),
    (N::Forks, 20.0, 1.0, "forks a second"),
    (N::CpuSystemMicros, 1e5, 1e-6, "CPUs in the kernel"),
    (N::CpuStealMicros, 5e4, 1e-6, "CPUs taken by the hypervisor"),
    (N::MajorFaults, 50.0, 1.0, "major page faults a second"),
    (N::NetworkFaults, 5.0, 1.0, "network errors and drops a second"),
];

#[derive(Default)]
pub struct Unknown {
    baseline: Vec<Vec<f64>>,
    /// With each column's high value in the baseline.
    fitted: Option<(Box<Novelty>, [f64; RATES.len()])>,
    novel_samples: u32,
}

impl Unknown {
    pub fn read(&mut self, signals: &Signals, features: &Features, is_explained: bool) -> Option<Reading> {
        if is_explained || (signals.job.is_none() && !signals.sample.jobs.is_empty()) {
            return None;
        }
        let cpus = signals.sample.counters.get(N::Cpus)? as f64;
        let row = RATES.map(|(counter, floor, ..)| {
            signals.node_rate(counter).map_or(f64::NAN, |rate| (rate + floor * cpus).ln())
        });
        let Some((novelty, highs)) = &mut self.fitted else {
            self.learn(row.into());
            return None;
        };
        let score = novelty.score(&row).value;
        let surges = (0..RATES.len()).map(|at| (at, row[at] - highs[at])).filter(|it| it.1 >= SURGE.ln());
        let (Some((at, _)), true) = (surges.max_by(|a, b| a.1.total_cmp(&b.1)), score >= NOVEL) else {
            self.novel_samples = 0;
            return None;
        };
        let (_, floor, scale, words) = RATES[at];
        let [now, high] = [row[at], highs[at]].map(|value| (value.exp() - floor * cpus).max(0.0) * scale);
        let digits = if scale < 1.0 { 2 } else { 0 };
        let evidence = format!(
            "the node has {now:.digits$} {words}; usually at most {high:.digits$} (novelty {score:.1})"
        );
        self.novel_samples += 1;
        if self.novel_samples >= LONGEST_SAMPLES {
            *self = Self::default();
        }
        let harm = Harm::Reported { share: features.window.lost_pace() };
        Some(Reading::new(CONFIDENCE, harm, None, evidence).with_pace(&features.window))
    }

    fn learn(&mut self, row: Vec<f64>) {
        self.baseline.push(row);
        if self.baseline.len() >= BASELINE_SAMPLES {
            let rows = std::mem::take(&mut self.baseline);
            let high = |at: usize| {
                crate::features::quantile(
                    rows.iter().map(|row| row[at]).filter(|value| !value.is_nan()),
                    0.95,
                )
            };
            self.fitted =
                Novelty::fit(&rows).ok().map(|novelty| (Box::new(novelty), std::array::from_fn(high)));
        }
    }
}
