//! Turns a forest's score into a chance, with a logistic curve (Platt, 1999).

use serde::{Deserialize, Serialize};

const ROUNDS: usize = 50;
/// Keeps the fit finite where the scores are all alike.
const RIDGE: f64 = 1e-3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    slope: f64,
    offset: f64,
}

impl Calibration {
    pub fn apply(self, score: f64) -> f64 {
        1.0 / (1.0 + (-self.slope * score - self.offset).exp())
    }

    /// `scored` are windows, and whether each shows a fault, with the scores of a forest that has not seen their runs.
    pub fn fit(scored: &[(f64, bool)]) -> Self {
        let faults = scored.iter().filter(|it| it.1).count() as f64;
        // No count of examples proves a chance of 0 or 1.
        let (low, high) = (1.0 / (scored.len() as f64 - faults + 2.0), (faults + 1.0) / (faults + 2.0));
        let mut fit = Self { slope: 0.0, offset: 0.0 };
        for _ in 0..ROUNDS {
            let [mut by_slope, mut by_offset, mut ss, mut so, mut oo] = [0.0, 0.0, RIDGE, 0.0, RIDGE];
            for &(score, is_fault) in scored {
                let chance = fit.apply(score);
                let (error, weight) = (chance - if is_fault { high } else { low }, chance * (1.0 - chance));
                by_slope += error * score;
                by_offset += error;
                ss += weight * score * score;
                so += weight * score;
                oo += weight;
            }
            let determinant = ss * oo - so * so;
            fit.slope -= ((oo * by_slope - so * by_offset) / determinant).clamp(-2.0, 2.0);
            fit.offset -= ((ss * by_offset - so * by_slope) / determinant).clamp(-2.0, 2.0);
        }
        let rounded = |value: f64| (value * 1e3).round() / 1e3;
        Self { slope: rounded(fit.slope), offset: rounded(fit.offset) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_score_becomes_the_share_of_faults_among_its_kind() {
        let scored: Vec<_> =
            (0..2000).map(|at| if at % 2 == 0 { (0.2, at % 200 == 0) } else { (0.9, at % 10 < 7) }).collect();
        let fit = Calibration::fit(&scored);
        assert!((fit.apply(0.2) - 0.01).abs() < 0.005 && (fit.apply(0.9) - 0.6).abs() < 0.01, "{fit:?}");
    }
}
