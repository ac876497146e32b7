//! The rules by which a simulated job chooses its next save.

use relume_analytics::cadence::{self, Hazard, Stakes};

/// What the two rules of Chtepen et al. (2009) take an endless job's length to be.
const NOMINAL_LENGTH_S: f64 = 86_400.0;
/// The second of them lets the interval grow to this share of the job's length.
const LONGEST_SHARE: f64 = 0.25;

/// What a rule may know.
#[derive(Clone, Copy)]
pub struct View {
    pub now: f64,
    pub save_s: f64,
    pub unsaved_s: f64,
    /// Since the trace began.
    pub saved_s: f64,
    pub length_s: Option<f64>,
    /// Since the last failure on the job's nodes, as of the last save.
    pub uptime_s: f64,
    /// Between those failures, so far.
    pub mean_uptime_s: f64,
}

impl View {
    /// As of the last save.
    pub fn left_s(&self, length_s: f64) -> f64 {
        // Sums of intervals fall just short of a whole number of jobs.
        length_s - (self.saved_s + 1e-3) % length_s + 1e-3
    }
}

pub enum Rule {
    /// With the job's nodes, unless it has them all.
    Adaptive(Box<Hazard<u32>>, Option<Vec<u32>>),
    Fixed(f64),
    /// Every other save is skipped on nodes that have been up for longer than the job runs.
    LastFailure(f64),
    /// The interval grows by its first value while the time left is below the mean time to failure, and shrinks otherwise.
    MeanFailure {
        step_s: f64,
        interval_s: f64,
    },
}

impl Rule {
    /// The work between the last save and the next.
    pub fn interval_s(&self, view: &View) -> f64 {
        match self {
            Self::Adaptive(hazard, nodes) => {
                let local_rate = match nodes {
                    Some(nodes) => hazard.rate(view.now, nodes.len(), nodes),
                    None => hazard.site_rate(view.now),
                };
                let left_s = view.length_s.map(|length_s| view.left_s(length_s) - view.unsaved_s);
                cadence::plan(&Stakes {
                    save_s: view.save_s,
                    local_rate,
                    store: None,
                    unsaved_s: view.unsaved_s,
                    left_s,
                })
                .interval_s
            }
            Self::LastFailure(interval_s)
                if view.uptime_s + interval_s > view.length_s.unwrap_or(NOMINAL_LENGTH_S) =>
            {
                2.0 * interval_s
            }
            Self::Fixed(interval_s)
            | Self::LastFailure(interval_s)
            | Self::MeanFailure { interval_s, .. } => *interval_s,
        }
    }

    pub fn saved(&mut self, view: &View) {
        if let Self::MeanFailure { step_s, interval_s } = self {
            let length_s = view.length_s.unwrap_or(NOMINAL_LENGTH_S);
            let grows = view.left_s(length_s) < view.mean_uptime_s;
            *interval_s = (*interval_s + if grows { *step_s } else { -*step_s })
                .min(LONGEST_SHARE * length_s)
                .max(*step_s);
        }
    }
}
