//! CSV files as people save them: any usual separator and letter case, empty rows, and lines above the header.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use jiff::Timestamp;
use jiff::tz::Offset;

use super::RecordingError;

const SEPARATORS: [u8; 4] = *b",;\t|";
const LINES_BEFORE_HEADER: u64 = 50;
/// The header must end within this many bytes.
const TOP_BYTES: u64 = 1 << 20;

/// One row. A column's name is compared without case, spaces, `_` and `#`.
pub struct Row<'a> {
    path: &'a Path,
    line: u64,
    header: &'a [String],
    /// The same as they were written.
    pub titles: &'a [String],
    cells: &'a csv::StringRecord,
    has_decimal_comma: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lines {
    Whole,
    /// A recorder that is stopped leaves the last unfinished, and then it is dropped.
    LastMayBeCut,
    /// As `sacct -P` writes them: between `|`, nothing is quoted, so a cell may run over several fields or lines.
    Unquoted,
}

fn plain(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub fn is_gzip(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"))
}

pub fn open(path: &Path) -> Result<Box<dyn Read>, RecordingError> {
    let file = File::open(path).map_err(RecordingError::at(path))?;
    Ok(if is_gzip(path) { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// Calls `each` for every row below the first line that has one of the `telling` columns. With none given, that is
/// the fullest line of names above the first line of numbers.
pub fn read(
    path: &Path,
    telling: &[&str],
    lines_are: Lines,
    mut each: impl FnMut(&Row) -> Result<(), RecordingError>,
) -> Result<(), RecordingError> {
    let mut source = open(path)?;
    let mut top = Vec::new();
    source.by_ref().take(TOP_BYTES).read_to_end(&mut top).map_err(RecordingError::at(path))?;
    let (header_line, header_end, separator, titles) = find_header(&top, telling).ok_or_else(|| {
        let wanted = if telling.is_empty() {
            "above rows of numbers".into()
        } else {
            format!("with a column {}", telling.join(" or "))
        };
        RecordingError::at(path)(format!("no line near its top is a header {wanted}; is it UTF-8 CSV?"))
    })?;
    let header: Vec<String> = titles.iter().map(|title| plain(title)).collect();
    let source = top[header_end..].chain(source);
    let width = header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);

    let is_unquoted = lines_are == Lines::Unquoted && separator == b'|';
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .quoting(!is_unquoted)
        .from_reader(source);
    let mut bytes = csv::ByteRecord::new();
    let mut cut_short = None;
    while reader.read_byte_record(&mut bytes).map_err(RecordingError::at(path))? {
        // The library counts line feeds, of which a file from an old Mac has none.
        let line = header_line + bytes.position().map_or(0, |at| at.line().max(at.record() + 1));
        let cells = csv::StringRecord::from_byte_record_lossy(bytes);
        let row = Row {
            path,
            line,
            header: &header,
            titles: &titles,
            cells: &cells,
            has_decimal_comma: separator != b',',
        };
        let is_header_again = || cells.iter().zip(&header).all(|(cell, name)| plain(cell) == *name);
        if cells.iter().all(|cell| cell.trim().is_empty()) || is_header_again() {
            bytes = cells.into_byte_record();
            continue;
        }
        if let Some(error) = cut_short.take() {
            return Err(error);
        }
        let misfit = || row.fault(format!("it has {} fields, and the header has {width}", cells.len()));
        if cells.len() < width && lines_are == Lines::LastMayBeCut {
            cut_short = Some(misfit());
        } else if !is_unquoted && cells.iter().skip(header.len()).any(|cell| !cell.trim().is_empty()) {
            return Err(misfit());
        } else {
            each(&row)?;
        }
        bytes = cells.into_byte_record();
    }
    Ok(())
}

/// The header's line number, the offset of the line after it, its separator, and its names.
fn find_header(top: &[u8], telling: &[&str]) -> Option<(u64, usize, u8, Vec<String>)> {
    let ending = if top.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut offset = 0;
    let mut lines = Vec::new();
    for (number, line) in (1..=LINES_BEFORE_HEADER).zip(top.split_inclusive(|&byte| byte == ending)) {
        offset += line.len();
        lines.push((number, offset, line));
    }
    let header_with = |separator: u8| {
        let split =
            |&(number, end, line): &(u64, usize, &[u8])| (number, end, separator, cells_of(line, separator));
        let is_telling = |names: &[String]| {
            names.len() > 1 && telling.iter().any(|name| names.iter().any(|it| plain(it) == plain(name)))
        };
        if !telling.is_empty() {
            return lines.iter().map(split).find(|(.., names)| is_telling(names));
        }
        let filled: Vec<_> =
            lines.iter().map(split).filter(|(.., cells)| cells.iter().any(|cell| !cell.is_empty())).collect();
        let is_number = |cell: &String| cell.replacen(',', ".", 1).parse::<f64>().is_ok_and(f64::is_finite);
        let has_numbers = |cells: &[String]| cells.iter().any(is_number);
        let count = |cells: &[String]| cells.iter().filter(|cell| !cell.is_empty()).count();
        let first = filled.windows(2).position(|pair| {
            !has_numbers(&pair[0].3) && has_numbers(&pair[1].3) && pair[0].3.len() >= count(&pair[1].3)
        })?;
        // A title has fewer names than the header, and a row of units comes after it.
        let above = filled[..=first].iter().rev().take_while(|line| !has_numbers(&line.3));
        above.max_by_key(|line| count(&line.3)).cloned()
    };
    // The separator that makes the most of the header is the file's.
    SEPARATORS.into_iter().rev().filter_map(header_with).max_by_key(|(.., names)| names.len())
}

fn cells_of(line: &[u8], separator: u8) -> Vec<String> {
    let mut reader = csv::ReaderBuilder::new().delimiter(separator).has_headers(false).from_reader(line);
    let record = reader.byte_records().next().and_then(Result::ok).unwrap_or_default();
    record.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()).collect()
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
        let pointed = if self.has_decimal_comma { text.replacen(',', ".", 1) } else { text.to_owned() };
        let number = pointed.parse().ok().filter(|number: &f64| number.is_finite());
        number.map(Some).ok_or_else(|| self.misread(text, Some(column), "a plain number, as in -1234567.5"))
    }

    /// A count, in which a separator followed by three digits can only group thousands.
    pub fn count(&self, column: Option<usize>) -> Result<Option<u64>, RecordingError> {
        let Some(text) = self.text(column) else { return Ok(None) };
        let mut groups = text.split([',', '.', ' ', '\'', '\u{a0}', '\u{202f}']);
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

    fn parse_number(&self, text: &str) -> Option<f64> {
        let text = if self.has_decimal_comma { text.replacen(',', ".", 1) } else { text.to_owned() };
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
