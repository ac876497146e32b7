//! The cells of a table's row, as people and spreadsheets write numbers and times.

use std::path::Path;

use jiff::Timestamp;
use jiff::tz::Offset;

use super::RecordingError;

/// What may stand between groups of three digits.
pub const THOUSANDS: [char; 6] = [',', '.', ' ', '\'', '\u{a0}', '\u{202f}'];

/// One row. A column's name is compared without case, spaces, `_` and `#`.
pub struct Row<'a> {
    pub(super) path: &'a Path,
    pub(super) line: u64,
    pub(super) header: &'a [String],
    /// The same as they were written.
    pub titles: &'a [String],
    pub(super) cells: &'a csv::StringRecord,
    pub(super) has_decimal_comma: bool,
}

pub(super) fn plain(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// What a time that is not in ISO 8601 may mean.
fn readings(text: &str) -> Vec<Timestamp> {
    const DATES: [&str; 10] = [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d.%m.%Y",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d-%m-%Y",
        "%m-%d-%Y",
        "%d %b %Y",
        "%d-%b-%Y",
        "%b %d, %Y",
    ];
    const TIMES: [&str; 4] = ["%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];
    let formats = DATES.iter().flat_map(|date| TIMES.map(|time| format!("{date} {time}")));
    let parsed = formats
        .filter_map(|format| jiff::civil::DateTime::strptime(format, text.trim_end_matches(" UTC")).ok());
    let mut times: Vec<_> =
        parsed.filter(|it| it.year() >= 1970).filter_map(|it| Offset::UTC.to_timestamp(it).ok()).collect();
    times.dedup();
    times
}

impl Row<'_> {
    pub fn fault(&self, problem: impl Into<String>) -> RecordingError {
        RecordingError::Line { path: self.path.to_owned(), line: self.line, problem: problem.into() }
    }

    pub fn column(&self, name: &str) -> Option<usize> {
        let name = plain(name);
        self.header.iter().position(|found| *found == name)
    }

    /// How many more fields it has than the header.
    pub fn surplus(&self) -> isize {
        self.cells.len() as isize - self.header.len() as isize
    }

    /// Every column of that name.
    pub fn columns(&self, name: &str) -> impl Iterator<Item = usize> {
        let name = plain(name);
        (0..self.header.len()).filter(move |&column| self.header[column] == name)
    }

    /// `None` if there is no such column, or the cell is empty.
    pub fn text(&self, column: Option<usize>) -> Option<&str> {
        let text = self.cells.get(column?)?.trim().trim_matches('"');
        let is_missing =
            ["", "na", "n/a", "nan", "null", "-"].iter().any(|word| text.eq_ignore_ascii_case(word));
        (!is_missing).then_some(text)
    }

    /// A number that is not negative.
    pub fn number(&self, column: Option<usize>) -> Result<Option<f64>, RecordingError> {
        let Some(text) = self.text(column) else { return Ok(None) };
        self.parse_number(text)
            .map(Some)
            .ok_or_else(|| self.misread(text, column, "a plain number, as in 1234567.5"))
    }

    /// A line of text by itself, such as a footnote; a row of dashes; or a spreadsheet's last row of totals.
    pub fn is_remark(&self) -> bool {
        let first = self.cells.get(0).unwrap_or_default();
        let is_alone = self.cells.len() == 1
            && self.header.len() > 1
            && self.real(0).is_err()
            && self.time(Some(0)).is_err();
        is_alone
            || self.cells.iter().all(|cell| cell.trim().trim_matches('-').is_empty())
            || ["total", "totals", "grandtotal", "sum", "average", "mean"].contains(&plain(first).as_str())
    }

    /// Any finite number, to whatever precision it was saved.
    pub fn real(&self, column: usize) -> Result<Option<f64>, RecordingError> {
        let Some(text) = self.text(Some(column)) else { return Ok(None) };
        let number = self.pointed(text).parse().ok().filter(|number: &f64| number.is_finite());
        number.map(Some).ok_or_else(|| self.misread(text, Some(column), "a plain number, as in -1234567.5"))
    }

    /// A count, in which a separator followed by three digits can only group thousands.
    pub fn count(&self, column: Option<usize>) -> Result<Option<u64>, RecordingError> {
        let Some(text) = self.text(column) else { return Ok(None) };
        let mut groups = text.split(THOUSANDS);
        let is_grouped =
            groups.next().is_some_and(|first| first.len() <= 3) && groups.all(|group| group.len() == 3);
        let ungrouped = || text.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "").parse().ok();
        let whole =
            || self.parse_number(text).filter(|number| number.fract() == 0.0).map(|number| number as u64);
        let count = text.parse().ok().or_else(|| if is_grouped { ungrouped() } else { whole() });
        count
            .map(Some)
            .ok_or_else(|| self.misread(text, column, "a whole number with all its digits, as in 1234567"))
    }

    /// Unix seconds, or a date and time, which is in UTC unless it gives an offset.
    pub fn time(&self, column: Option<usize>) -> Result<Option<Timestamp>, RecordingError> {
        let Some(text) = self.text(column) else { return Ok(None) };
        let in_utc = || Offset::UTC.to_timestamp(text.parse().ok()?).ok();
        let time = match self.parse_number(text) {
            Some(seconds) => Timestamp::from_microsecond((seconds * 1e6).round() as i64).ok(),
            None => text.parse().ok().or_else(in_utc),
        };
        match time.map_or_else(|| readings(text), |time| vec![time])[..] {
            [time] => Ok(Some(time)),
            [] => Err(self.misread(text, column, "Unix seconds, or a time as in 2026-01-31T12:00:00Z")),
            _ => Err(self.misread(
                text,
                column,
                "the year first, as in 2026-01-31 12:00: here the day or the month may be first",
            )),
        }
    }

    fn pointed(&self, text: &str) -> String {
        if self.has_decimal_comma { text.replacen(',', ".", 1) } else { text.to_owned() }
    }

    fn parse_number(&self, text: &str) -> Option<f64> {
        let text = self.pointed(text);
        // An exponent that reaches past the digits means that a spreadsheet has rounded the number.
        let is_rounded = text.split_once(['e', 'E']).is_some_and(|(digits, exponent)| {
            let decimals = digits.split_once('.').map_or(0, |(_, decimals)| decimals.len());
            exponent.parse().is_ok_and(|exponent: usize| exponent > decimals + 1)
        });
        text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0 && !is_rounded)
    }

    pub fn misread(&self, text: &str, column: Option<usize>, wanted: &str) -> RecordingError {
        let number = column.map_or(0, |column| column + 1);
        self.fault(format!(
            "cannot read {:?} in column {number}; write {wanted}",
            text.chars().take(40).collect::<String>()
        ))
    }
}
