//! CSV files as people save them: any usual separator and letter case, empty rows, and lines above the header.

use std::fs::File;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use super::RecordingError;
pub use super::row::Row;
use super::row::{Header, plain};

pub const SEPARATORS: [u8; 4] = *b",;\t|";
const LINES_BEFORE_HEADER: u64 = 50;
/// The header must end within this many bytes.
const TOP_BYTES: u64 = 1 << 20;
pub const NO_HEADER: &str = "no line near its top is a header";

#[derive(Clone, Copy, PartialEq)]
pub enum Lines {
    Whole,
    /// A recorder that is stopped leaves the last unfinished, and then it is dropped.
    LastMayBeCut,
}

pub fn is_gzip(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"))
}

pub fn open(path: &Path) -> Result<Box<dyn Read>, RecordingError> {
    let file = File::open(path).map_err(RecordingError::at(path))?;
    Ok(if is_gzip(path) { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) })
}

pub fn csv(separator: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true);
    builder
}

/// A file from an old Mac has no line feeds.
pub fn line_ending(bytes: &[u8]) -> u8 {
    if bytes.contains(&b'\n') { b'\n' } else { b'\r' }
}

/// The cells of the first record, which may be quoted.
pub fn cells_of(line: &[u8], separator: u8) -> Vec<String> {
    let record =
        csv(separator).from_reader(line).byte_records().next().and_then(Result::ok).unwrap_or_default();
    record.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()).collect()
}

/// Calls `each` for every row below the first line that has one of the `telling` columns.
pub fn read(
    path: &Path,
    telling: &[&str],
    lines_are: Lines,
    each: impl FnMut(&Row) -> Result<(), RecordingError>,
) -> Result<(), RecordingError> {
    Table::open(path, telling)?.rows(lines_are, each)
}

/// A file whose header has been read.
pub struct Table {
    path: PathBuf,
    pub header: Header,
    /// The number of the header's line, or 0 if that is in another file.
    pub header_line: u64,
    pub rest: Box<dyn Read>,
}

impl Table {
    /// Its header is the first line that has one of the `telling` columns.
    pub fn open(path: &Path, telling: &[&str]) -> Result<Self, RecordingError> {
        let (top, rest) = top(path)?;
        let (header_line, header_end, separator, titles) = find_header(&top, telling).ok_or_else(|| {
            let wanted = telling.iter().take(3).copied().collect::<Vec<_>>().join(" or ");
            RecordingError::at(path)(format!("{NO_HEADER} with a column {wanted}; is it UTF-8 CSV?"))
        })?;
        let first_rows = top[header_end..].to_vec();
        let header = Header::new(path, separator, titles, first_rows.clone());
        Ok(Self {
            path: path.to_owned(),
            header,
            header_line,
            rest: Box::new(Cursor::new(first_rows).chain(rest)),
        })
    }

    /// For a file of rows alone, whose header is in another.
    pub fn open_below(header: &Path, path: &Path, telling: &[&str]) -> Result<Self, RecordingError> {
        let Header { separator, titles, .. } = Self::open(header, telling)?.header;
        let (top, rest) = top(path)?;
        let header = Header::new(path, separator, titles, top.clone());
        Ok(Self {
            path: path.to_owned(),
            header,
            header_line: 0,
            rest: Box::new(Cursor::new(top).chain(rest)),
        })
    }

    pub fn rows(
        self,
        lines_are: Lines,
        mut each: impl FnMut(&Row) -> Result<(), RecordingError>,
    ) -> Result<(), RecordingError> {
        let width = self.header.width();
        let mut reader = csv(self.header.separator).from_reader(self.rest);
        let mut bytes = csv::ByteRecord::new();
        let mut cut_short = None;
        while reader.read_byte_record(&mut bytes).map_err(RecordingError::at(&self.path))? {
            // The library counts line feeds, of which a file from an old Mac has none.
            let line = self.header_line + bytes.position().map_or(0, |at| at.line().max(at.record() + 1));
            let cells = csv::StringRecord::from_byte_record_lossy(bytes);
            let row = self.header.row(line, &cells);
            if !row.is_blank_or_header() {
                if let Some(error) = cut_short.take() {
                    return Err(error);
                } else if cells.len() < width && lines_are == Lines::LastMayBeCut {
                    cut_short = Some(row.misfit());
                } else if row.is_too_long() {
                    return Err(row.misfit());
                } else {
                    each(&row)?;
                }
            }
            bytes = cells.into_byte_record();
        }
        Ok(())
    }
}

/// A file's first bytes, and the rest.
fn top(path: &Path) -> Result<(Vec<u8>, Box<dyn Read>), RecordingError> {
    let (mut top, mut source) = (Vec::new(), open(path)?);
    source.by_ref().take(TOP_BYTES).read_to_end(&mut top).map_err(RecordingError::at(path))?;
    Ok((top, source))
}

/// The header's line number, the offset of the line after it, its separator, and its names.
fn find_header(top: &[u8], telling: &[&str]) -> Option<(u64, usize, u8, Vec<String>)> {
    let ending = line_ending(top);
    let mut offset = 0;
    let mut lines = Vec::new();
    for (number, line) in (1..=LINES_BEFORE_HEADER).zip(top.split_inclusive(|&byte| byte == ending)) {
        offset += line.len();
        lines.push((number, offset, line));
    }
    let telling: Vec<String> = telling.iter().map(|name| plain(name)).collect();
    let header_with = |separator: u8| {
        let split =
            |&(number, end, line): &(u64, usize, &[u8])| (number, end, separator, cells_of(line, separator));
        let is_telling =
            |names: &[String]| names.len() > 1 && names.iter().any(|it| telling.contains(&plain(it)));
        lines.iter().map(split).find(|(.., names)| is_telling(names))
    };
    // The separator that makes the most of the header is the file's.
    SEPARATORS.into_iter().rev().filter_map(header_with).max_by_key(|(.., names)| names.len())
}
