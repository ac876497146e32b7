//! Durations, as Slurm writes them and as a spreadsheet saves them.

use super::columns::Column;
use crate::recording::RecordingError;
use crate::recording::row::{Header, Row, unsigned};
use crate::recording::time::DAY_S;

/// A column of durations.
pub struct Durations {
    pub column: Column,
    /// What a bare number counts in. `None` if that is not clear.
    unit_s: Option<f64>,
}

impl Durations {
    /// Slurm's bare numbers are whole, and count in `unit_s`. A spreadsheet turns 06:00:00 into 0.25 of a day, and
    /// leaves 1-06:00:00 as it is.
    pub fn of(header: &Header, column: Column, unit_s: f64) -> Self {
        let cells = header.first_cells(column.as_slice());
        let numbers: Vec<f64> =
            cells.iter().filter_map(|it| unsigned(it, header.has_decimal_comma())).collect();
        let unit_s = if numbers.iter().all(|number| number.fract() == 0.0) {
            Some(unit_s)
        } else if numbers.iter().all(|&number| number < 1.0) || header.time_style().has_serials {
            Some(DAY_S)
        } else {
            // Days would be below 1 for some job, unless all are long.
            (numbers.iter().all(|&number| number == 0.0 || number >= 1.0)
                && numbers.iter().any(|&it| it > 366.0))
            .then_some(unit_s)
        };
        Self { column, unit_s }
    }

    pub fn is_ambiguous(&self) -> bool {
        self.unit_s.is_none()
    }

    pub fn seconds(&self, row: &Row, place: Column) -> Result<Option<f64>, RecordingError> {
        let Some(text) = row.text(place) else { return Ok(None) };
        let seconds = match (unsigned(text, row.header.has_decimal_comma()), self.unit_s) {
            (Some(days), Some(DAY_S)) => Some((days * DAY_S).round()),
            (Some(number), Some(unit_s)) => Some(number * unit_s),
            (Some(_), None) => {
                let wanted =
                    "a duration as in 1-02:30:00: this column's numbers may be a spreadsheet's days, or not";
                return Err(row.misread(text, place, wanted));
            }
            (None, _) => with_separators(text),
        };
        let seconds = seconds.filter(|&seconds| seconds < 1e12);
        seconds.map(Some).ok_or_else(|| row.misread(text, place, "a duration, as in 1-02:30:00"))
    }
}

/// `[DAYS-][HOURS:]MINUTES:SECONDS`, or `DAYS-HOURS[:MINUTES]`.
fn with_separators(text: &str) -> Option<f64> {
    let number = |text: &str| text.parse().ok().filter(|number: &f64| (0.0..1e10).contains(number));
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let parts = clock.split(':').map(number).collect::<Option<Vec<_>>>()?;
    let units: &[f64] = match (days, parts.len()) {
        (None, 1) | (_, 4..) => return None,
        (None, 2) => &[60.0, 1.0],
        _ => &[3600.0, 60.0, 1.0],
    };
    let within_day: f64 = parts.iter().zip(units).map(|(part, unit)| part * unit).sum();
    Some(DAY_S * days.map_or(Some(0.0), number)? + within_day)
}
