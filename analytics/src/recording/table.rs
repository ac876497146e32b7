//! CSV files as people save them: any usual separator and letter case, empty rows, and lines above the header.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::RecordingError;
pub use super::row::Row;
use super::row::plain;

const SEPARATORS: [u8; 4] = *b",;\t|";
const LINES_BEFORE_HEADER: u64 = 50;
/// The header must end within this many bytes.
const TOP_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Lines {
    Whole,
    /// A recorder that is stopped leaves the last unfinished, and then it is dropped.
    LastMayBeCut,
    /// As `sacct -P` writes them: between `|`, nothing is quoted, so a cell may run over several fields or lines.
    Unquoted,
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
