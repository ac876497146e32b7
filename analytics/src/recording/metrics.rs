//! Any table of metrics: a header, and then a row for each moment.

use std::path::Path;

use super::RecordingError;
use super::table::{self, Lines, Row};

/// Says which rows are incidents, and so is no input.
const LABEL: &str = "label";
/// These name a row, and measure nothing.
const NOT_METRICS: [&str; 7] = [LABEL, "", "time", "timestamp", "date", "datetime", "index"];

pub struct Baseline {
    /// Each with the number of columns of that name before it.
    pub columns: Vec<(String, usize)>,
    /// A missing value is NaN.
    pub rows: Vec<Vec<f64>>,
}

#[derive(Default)]
struct Tally {
    numbers: usize,
    first_text: Option<RecordingError>,
}

/// With both marks in one file, one of them groups thousands, and `1.234` could be either number.
#[derive(Default)]
struct DecimalMark(Option<char>);

impl DecimalMark {
    fn check(&mut self, row: &Row, column: usize) -> Result<(), RecordingError> {
        let mark = row.text(Some(column)).and_then(|text| text.chars().find(|c| matches!(c, '.' | ',')));
        match mark {
            Some(mark) if *self.0.get_or_insert(mark) != mark => Err(row
                .fault("its numbers have both points and commas; save them without marks between thousands")),
            _ => Ok(()),
        }
    }
}

/// Such as `54,117` or `1 234.5`, which is meant as a number, and is no name.
fn is_grouped(text: &str) -> bool {
    let mut groups = text.trim_start_matches('-').split(super::row::THOUSANDS);
    groups.clone().all(|group| group.parse::<u64>().is_ok())
        && groups.nth(1).is_some_and(|group| group.len() == 3)
        && text.matches('.').count() != 3
}

/// Its metrics are the columns that hold numbers. A column of text is passed over, and text among numbers is an error.
pub fn read_baseline(path: &Path) -> Result<Baseline, RecordingError> {
    let (mut columns, mut rows, mut mark) = (Vec::new(), Vec::new(), DecimalMark::default());
    table::read(path, &[], Lines::Whole, |row| {
        if row.is_remark() {
            return Ok(());
        } else if rows.is_empty() {
            let is_metric = |column: &usize| {
                NOT_METRICS.iter().all(|name| row.columns(name).all(|other| other != *column))
            };
            let named = |column: usize| {
                (
                    row.titles[column].clone(),
                    row.columns(&row.titles[column]).take_while(|&other| other < column).count(),
                )
            };
            columns = (0..row.titles.len())
                .filter(is_metric)
                .map(|column| (column, named(column), Tally::default()))
                .collect();
        }
        let value = |(column, _, tally): &mut (usize, _, Tally)| match row.real(*column) {
            Ok(number) => {
                mark.check(row, *column).map(|()| number.inspect(|_| tally.numbers += 1).unwrap_or(f64::NAN))
            }
            Err(error) if row.text(Some(*column)).is_some_and(is_grouped) => Err(error),
            Err(error) => {
                tally.first_text.get_or_insert(error);
                Ok(f64::NAN)
            }
        };
        rows.push(columns.iter_mut().map(value).collect::<Result<Vec<f64>, _>>()?);
        Ok(())
    })?;
    let is_metric: Vec<bool> = columns.iter().map(|(.., tally)| tally.numbers > 0).collect();
    for row in &mut rows {
        let mut kept = is_metric.iter();
        row.retain(|_| kept.next() == Some(&true));
    }
    columns.retain(|(.., tally)| tally.numbers > 0);
    let columns = columns
        .into_iter()
        .map(|(_, name, tally)| tally.first_text.map_or(Ok(name), Err))
        .collect::<Result<_, _>>()?;
    Ok(Baseline { columns, rows })
}

/// Gives `each` the values of the baseline's columns, and the row's label if it has one.
pub fn read_like(
    baseline: &[(String, usize)],
    path: &Path,
    mut each: impl FnMut(&[f64], Option<bool>),
) -> Result<(), RecordingError> {
    let mut places: Option<(Vec<usize>, Option<usize>)> = None;
    let mut mark = DecimalMark::default();
    table::read(path, &[], Lines::Whole, |row: &Row| {
        if row.is_remark() {
            return Ok(());
        }
        let find = |(name, before): &(String, usize)| {
            row.columns(name)
                .nth(*before)
                .ok_or_else(|| RecordingError::at(path)(format!("it lacks the baseline's column {name:?}")))
        };
        let (columns, label) = match &mut places {
            Some(places) => places,
            None => places.insert((baseline.iter().map(find).collect::<Result<_, _>>()?, row.column(LABEL))),
        };
        let values = columns
            .iter()
            .map(|&column| Ok(row.real(column)?.unwrap_or(f64::NAN)))
            .collect::<Result<Vec<_>, RecordingError>>()?;
        columns.iter().try_for_each(|&column| mark.check(row, column))?;
        each(&values, label.and_then(|column| row.real(column).ok().flatten()).map(|label| label != 0.0));
        Ok(())
    })
}
