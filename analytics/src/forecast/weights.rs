//! How much each guess counts: a softmax over a linear score of its signs, fitted online.

use serde::{Deserialize, Serialize};

use super::guesses::{Guess, SIGNS, SOURCES};

const LEARNING_RATE: f32 = 0.12;
/// A guess is near a runtime within about one part in this many.
const SHARPNESS: f32 = 4.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Weights {
    by_source: [[f32; SIGNS]; SOURCES],
    /// A fading sum of each weight's squared gradients, which evens out their steps.
    squares: [[f32; SIGNS]; SOURCES],
}

impl Default for Weights {
    fn default() -> Self {
        let prior = |source: usize| {
            let mut weights = [0.0; SIGNS];
            weights[..3].copy_from_slice(&[if source == 0 { 0.0 } else { -2.0 }, -0.7, -0.3]);
            weights
        };
        Self { by_source: std::array::from_fn(prior), squares: [[0.1; SIGNS]; SOURCES] }
    }
}

impl Weights {
    /// They add up to 1.
    fn shares(&self, guesses: &[Guess]) -> Vec<f32> {
        let score =
            |guess: &Guess| guess.signs.iter().zip(&self.by_source[guess.source]).map(|(a, b)| a * b).sum();
        let mut shares: Vec<f32> = guesses.iter().map(score).collect();
        let top = shares.iter().copied().fold(f32::MIN, f32::max);
        shares.iter_mut().for_each(|share| *share = (*share - top).exp());
        let sum: f32 = shares.iter().sum();
        shares.iter_mut().for_each(|share| *share /= sum);
        shares
    }

    /// The value with the best expected accuracy, and the one below which `share` of the weight lies.
    pub fn summarise(&self, guesses: &[Guess], share: f64) -> (f64, f64) {
        let mut points: Vec<(f32, f32)> =
            guesses.iter().map(|guess| guess.value).zip(self.shares(guesses)).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        // Accuracy is exp(-|difference|), so its sum over each side builds up in one pass.
        let step = |(sum, last): &mut (f32, f32), &(value, weight): &(f32, f32)| {
            *sum = *sum * (-(value - *last).abs()).exp() + weight;
            *last = value;
            Some(*sum)
        };
        let above: Vec<f32> = points.iter().rev().scan((0.0, 0.0), step).collect();
        let sums = points.iter().scan((0.0, 0.0), step).zip(above.iter().rev());
        let best = sums
            .zip(&points)
            .map(|((below, above), point)| (below + above - point.1, point.0))
            .max_by(|a, b| a.0.total_cmp(&b.0));
        let mut left = share as f32;
        let high = points.iter().find(|point| {
            left -= point.1;
            left <= 0.0
        });
        (best.map_or(0.0, |it| it.1.into()), high.map_or(0.0, |point| point.0.into()))
    }

    /// Moves weight to the guesses that came near the runtime.
    pub fn learn(&mut self, guesses: &[Guess], runtime: f32) {
        let shares = self.shares(guesses);
        let nearness: Vec<f32> =
            guesses.iter().map(|guess| (-SHARPNESS * (guess.value - runtime).abs()).exp()).collect();
        let mean: f32 = shares.iter().zip(&nearness).map(|(share, near)| share * near).sum();
        let mut gradient = [[0.0; SIGNS]; SOURCES];
        for ((guess, share), near) in guesses.iter().zip(shares).zip(nearness) {
            let pull = share * (near - mean) / (mean + 0.02);
            gradient[guess.source].iter_mut().zip(guess.signs).for_each(|(sum, sign)| *sum += pull * sign);
        }
        let weights = self.by_source.as_flattened_mut().iter_mut().zip(self.squares.as_flattened_mut());
        for ((weight, square), slope) in weights.zip(gradient.as_flattened()) {
            *square = 0.9999 * *square + slope * slope;
            *weight += LEARNING_RATE * slope / (*square + 0.01).sqrt();
        }
    }
}
