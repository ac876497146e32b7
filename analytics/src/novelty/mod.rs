//! How unlike a healthy baseline each row of a table of metrics is. It knows nothing of what the columns mean.
//!
//! Each column is looked at in two ways: against a [`forecast`] from the rows just before, and against its [`season`],
//! or its mean where there is none. A residual counts once it passes what 99% of the baseline's stayed below. The
//! score is the smoothed sum of the logarithms of those excesses, so that many columns weigh more than one wild one.
//!
//! Invariants:
//! - A row's score depends on the baseline, on that row and on earlier ones alone.
//! - A missing value, which is NaN, adds nothing to a score, and is never taken for zero.

mod forecast;
mod linear;
mod season;
#[cfg(test)]
mod tests;

use forecast::{Forecast, Recent};
use season::Season;

pub const LEAST_ROWS: usize = 30;
/// The fit takes time with the square of this.
pub const MAX_COLUMNS: usize = 500;
const USUAL_SHARE: f64 = 0.99;
/// In standard deviations, for a column that hardly ever moves.
const LEAST_LIMIT: f64 = 0.05;
/// A column's scale is at least this share of its range or, if it is constant, of its size.
const LEAST_SCALE: f64 = 0.02;
/// Keeps a wild value from overflowing, or from ringing on in the forecast for long.
const MOST_DEVIATIONS: f64 = 1e4;
const SCORE_HALF_LIFE: f64 = 3.0;
/// The weight of the residuals within their limits, which only order the rows that have no excess.
const TIE_BREAK: f64 = 1e-3;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoveltyError {
    #[error("the baseline has {0} rows, and it takes at least {LEAST_ROWS}")]
    FewRows(usize),
    #[error("the baseline has {0} columns of numbers, and it takes 1 to {MAX_COLUMNS}")]
    Columns(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// Near 0 for a usual row. It has no upper bound.
    pub value: f64,
    /// The column that is furthest past its limit in this row, if one is.
    pub column: Option<usize>,
}

#[derive(Clone)]
struct Column {
    /// It only ever rises, so its rise is what is scored. This is its last value, and the rows since that.
    counter: Option<(f64, f64)>,
    mean: f64,
    scale: f64,
}

impl Column {
    fn fit(values: impl Iterator<Item = f64> + Clone) -> Self {
        let known: Vec<f64> = values.clone().filter(|value| !value.is_nan()).collect();
        let rises = known.windows(2).filter(|pair| pair[1] > pair[0]).count();
        let counter = (known.is_sorted() && 2 * rises > known.len()).then_some((f64::NAN, 0.0));
        let mut plain = Self { counter, mean: 0.0, scale: 1.0 };
        let known: Vec<f64> =
            values.map(|value| plain.level(value)).filter(|value| !value.is_nan()).collect();
        let count = known.len().max(1) as f64;
        let mean = known.iter().map(|value| value / count).sum::<f64>();
        let deviation = known.iter().map(|value| (value - mean).powi(2) / count).sum::<f64>().sqrt();
        let range = known.iter().fold(mean, |most, &value| most.max(value))
            - known.iter().fold(mean, |least, &value| least.min(value));
        let size = [range, mean.abs(), 1.0].into_iter().find(|&size| size > 1e-9 * mean.abs()).unwrap_or(1.0);
        Self { counter, mean, scale: deviation.max(LEAST_SCALE * size) }
    }

    /// A counter that falls has been reset, and says nothing in that row.
    fn level(&mut self, value: f64) -> f64 {
        let Some((last, rows)) = &mut self.counter else { return value };
        *rows += 1.0;
        if value.is_nan() {
            return value;
        }
        let rise = (value - std::mem::replace(last, value)) / std::mem::take(rows);
        if rise < 0.0 { f64::NAN } else { rise }
    }
}

fn standardise(columns: &mut [Column], row: &[f64]) -> Vec<f64> {
    let standard = |(column, &value): (&mut Column, &f64)| {
        ((column.level(value) - column.mean) / column.scale).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)
    };
    columns.iter_mut().zip(row).map(standard).collect()
}

/// What is remembered of the rows so far.
struct Run {
    recent: Option<Recent>,
    season: Option<Season>,
}

impl Run {
    /// Those of the forecast, and then those of the season.
    fn residuals(&mut self, forecast: &Forecast, row: &[f64]) -> Vec<f64> {
        let recent = self.recent.get_or_insert_with(|| Recent::at(row));
        let mut residuals = forecast.residuals(recent, row);
        recent.push(row);
        residuals.extend(self.season.as_mut().map_or_else(|| row.to_vec(), |season| season.residuals(row)));
        residuals
    }
}

pub struct Novelty {
    columns: Vec<Column>,
    forecast: Forecast,
    limits: Vec<f64>,
    run: Run,
    smoothed: f64,
    /// In rows.
    pub cycle: Option<usize>,
}

impl Novelty {
    /// Every row has the same columns.
    pub fn fit(baseline: &[Vec<f64>]) -> Result<Self, NoveltyError> {
        let width = baseline.first().map_or(0, Vec::len);
        if baseline.len() < LEAST_ROWS {
            return Err(NoveltyError::FewRows(baseline.len()));
        } else if !(1..=MAX_COLUMNS).contains(&width) {
            return Err(NoveltyError::Columns(width));
        }
        let columns: Vec<_> =
            (0..width).map(|column| Column::fit(baseline.iter().map(move |row| row[column]))).collect();
        let mut running = columns.clone();
        let rows: Vec<_> = baseline.iter().map(|row| standardise(&mut running, row)).collect();
        let (forecast, cycle) = (Forecast::fit(&rows), season::find_cycle(&rows));

        let mut rehearsal = Run { recent: None, season: cycle.map(|cycle| Season::after(&[], cycle)) };
        let mut sizes = vec![Vec::new(); 2 * width];
        for row in &rows {
            let known = sizes
                .iter_mut()
                .zip(rehearsal.residuals(&forecast, row))
                .filter(|(_, residual)| !residual.is_nan());
            known.for_each(|(sizes, residual)| sizes.push(residual.abs()));
        }
        let limit = |mut sizes: Vec<f64>| {
            sizes.sort_by(f64::total_cmp);
            sizes
                .get((USUAL_SHARE * sizes.len() as f64) as usize)
                .map_or(f64::INFINITY, |usual| usual.max(LEAST_LIMIT))
        };
        let run = Run { recent: None, season: cycle.map(|cycle| Season::after(&rows, cycle)) };
        Ok(Self {
            columns,
            forecast,
            limits: sizes.into_iter().map(limit).collect(),
            run,
            smoothed: 0.0,
            cycle,
        })
    }

    /// Takes the next row.
    pub fn score(&mut self, row: &[f64]) -> Score {
        let row = standardise(&mut self.columns, row);
        let residuals = self.run.residuals(&self.forecast, &row);
        let sizes = residuals
            .iter()
            .zip(&self.limits)
            .map(|(residual, limit)| residual.abs() / limit)
            .enumerate()
            .filter(|(_, size)| !size.is_nan());
        let sum: f64 = sizes
            .clone()
            .map(|(_, size)| size.max(1.0).ln() + TIE_BREAK * size.min(1.0) / residuals.len() as f64)
            .sum();
        let kept = 0.5f64.powf(1.0 / SCORE_HALF_LIFE);
        self.smoothed = kept * self.smoothed + (1.0 - kept) * sum;
        let furthest = sizes.filter(|(_, size)| *size > 1.0).max_by(|a, b| a.1.total_cmp(&b.1));
        Score { value: self.smoothed, column: furthest.map(|(at, _)| at % row.len()) }
    }
}

/// The area under the curve of precision against recall, as average precision. Rows with one score are taken together.
/// `None` if no row is an incident.
pub fn average_precision(mut rows: Vec<(f64, bool)>) -> Option<f64> {
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (mut taken, mut found, mut sum) = (0, 0, 0.0);
    for tied in rows.chunk_by(|a, b| a.0 == b.0) {
        let incidents = tied.iter().filter(|(_, is_incident)| *is_incident).count();
        taken += tied.len();
        found += incidents;
        sum += incidents as f64 * found as f64 / taken as f64;
    }
    (found > 0).then(|| sum / found as f64)
}
