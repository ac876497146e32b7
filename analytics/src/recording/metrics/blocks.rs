//! Finds the headers in a file of metrics, and the rows that belong to each.
//!
//! Monitoring tools write a preamble, repeat their header, or begin another table with another header. So every run
//! of lines without numbers is searched for a header that fits the line of numbers after it.

use std::path::Path;

use csv::StringRecord;

use super::quantity::{Quantity, present};
use super::roles::is_time_name;
use crate::recording::row::{Header, plain, real};
use crate::recording::table::{self, NO_HEADER, SEPARATORS};
use crate::recording::{RecordingError, time};

/// Stands for any run of white space, as between the columns of vmstat.
const SPACES: u8 = b' ';
/// The separator is chosen from this many lines.
const TOP_LINES: usize = 100;
/// Lines that begin so are neither headers nor rows: Excel's hint, and InfluxDB's annotations.
const ANNOTATIONS: [&str; 4] = ["sep=", "#group", "#datatype", "#default"];

pub struct Line {
    pub number: u64,
    pub cells: StringRecord,
}

/// The rows that have one header, wherever they are in the file.
pub struct Block {
    pub header: Header,
    pub lines: Vec<Line>,
}

impl Block {
    /// With an empty text for a cell that has no value.
    pub fn texts(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        self.lines.iter().map(move |line| line.cells.get(column).and_then(present).unwrap_or_default())
    }

    pub fn first_text(&self, column: usize) -> &str {
        self.texts(column).find(|text| !text.is_empty()).unwrap_or_default()
    }
}

/// There is at least one.
pub fn read(path: &Path, bytes: &[u8], warnings: &mut Vec<String>) -> Result<Vec<Block>, RecordingError> {
    let width_with = |separator: u8| {
        let mut finder = Finder::new(path, separator);
        let _ = lines(bytes, separator).take(TOP_LINES).try_for_each(|line| finder.push(line));
        finder.blocks.first().map(|block| (separator, block.header.titles.len()))
    };
    // The separator that makes the most of the header is the file's. Names may hold spaces, so those come last.
    let delimited = SEPARATORS.into_iter().rev().filter_map(width_with).max_by_key(|&(_, width)| width);
    let spaced = || width_with(SPACES).filter(|&(_, width)| width > 1);
    let (separator, _) =
        delimited.filter(|&(_, width)| width > 1).or_else(spaced).or(delimited).ok_or_else(|| {
            RecordingError::at(path)(format!("{NO_HEADER} above rows of numbers; is it UTF-8 CSV?"))
        })?;

    let mut finder = Finder::new(path, separator);
    let mut lines = lines(bytes, separator).peekable();
    while let Some(line) = lines.next() {
        let is_unfinished = lines.peek().is_none() && (separator == SPACES || !bytes.ends_with(b"\n"));
        let is_short = finder.header().is_some_and(|header| line.cells.len() < header.width());
        if is_unfinished && is_short && finder.texts.is_empty() && finder.has_values(&line) {
            warnings.push(format!("its last line, {}, is cut short, and was left out", line.number));
        } else {
            finder.push(line)?;
        }
    }
    for line in std::mem::take(&mut finder.texts) {
        finder.add_text(line)?;
    }
    Ok(finder.blocks)
}

/// Those that are not blank.
fn lines(bytes: &[u8], separator: u8) -> Box<dyn Iterator<Item = Line> + '_> {
    let ending = table::line_ending(bytes);
    let is_filled = |line: &Line| line.cells.iter().any(|cell| !cell.trim().is_empty());
    if separator == SPACES {
        let words = |(number, line): (u64, &[u8])| {
            let mut cells: Vec<String> = Vec::new();
            for word in String::from_utf8_lossy(line).split_whitespace() {
                match cells.last_mut() {
                    Some(clock) if ["AM", "PM"].contains(&word) => clock.extend([" ", word]),
                    _ => cells.push(word.to_owned()),
                }
            }
            Line { number, cells: cells.into() }
        };
        return Box::new((1..).zip(bytes.split(move |&byte| byte == ending)).map(words).filter(is_filled));
    }
    // The library's own count of lines is from before the empty ones that it skips.
    let (mut counted, mut number) = (0, 1);
    let numbered = move |record: csv::ByteRecord| {
        let position = record.position().map_or(counted, |at| at.byte() as usize);
        let start = position + bytes[position..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        number += bytes[counted..start].iter().filter(|&&byte| byte == ending).count() as u64;
        counted = start;
        Line { number, cells: StringRecord::from_byte_record_lossy(record) }
    };
    Box::new(
        table::csv(separator)
            .from_reader(bytes)
            .into_byte_records()
            .flatten()
            .map(numbered)
            .filter(is_filled),
    )
}

fn filled_cells(line: &Line) -> usize {
    line.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
}

fn first_cell(line: &Line) -> &str {
    line.cells.get(0).unwrap_or_default().trim()
}

fn has_clock(line: &Line) -> bool {
    line.cells.iter().any(|cell| cell.contains(':') && time::clock(cell).is_some())
}

fn has_time_name(line: &Line) -> bool {
    line.cells.iter().any(|cell| is_time_name(&plain(cell)))
}

struct Finder<'a> {
    path: &'a Path,
    separator: u8,
    blocks: Vec<Block>,
    /// The block that the next row belongs to.
    current: usize,
    /// The lines without values since the last line with some.
    texts: Vec<Line>,
}

impl<'a> Finder<'a> {
    fn new(path: &'a Path, separator: u8) -> Self {
        Self { path, separator, blocks: Vec::new(), current: 0, texts: Vec::new() }
    }

    fn header(&self) -> Option<&Header> {
        self.blocks.get(self.current).map(|block| &block.header)
    }

    fn push(&mut self, line: Line) -> Result<(), RecordingError> {
        if ANNOTATIONS.iter().any(|start| first_cell(&line).starts_with(start)) {
            return Ok(());
        } else if !self.has_values(&line) {
            self.texts.push(line);
            return Ok(());
        }
        let texts = std::mem::take(&mut self.texts);
        let header = self.header_among(&texts, &line).filter(|(at, titles)| {
            let could_be_row =
                texts[*at].cells.iter().any(|cell| !cell.is_empty() && present(cell).is_none());
            let names_time = titles.iter().any(|title| is_time_name(&plain(title)));
            self.blocks.is_empty() || self.block_of(titles).is_some() || (names_time && !could_be_row)
        });
        let Some((header_at, titles)) = header else {
            return texts.into_iter().try_for_each(|text| self.add_text(text)).and_then(|()| self.add(line));
        };
        for (at, text) in texts.into_iter().enumerate() {
            if at == header_at {
                self.current = self.block_of(&titles).unwrap_or(self.blocks.len());
                if self.current == self.blocks.len() {
                    let header = Header::new(self.path, self.separator, titles.clone(), Vec::new());
                    self.blocks.push(Block { header, lines: Vec::new() });
                }
            } else if self.is_row_without_values(&text) {
                self.add_text(text)?;
            }
        }
        self.add(line)
    }

    fn block_of(&self, titles: &[String]) -> Option<usize> {
        let names: Vec<String> = titles.iter().map(|title| plain(title)).collect();
        self.blocks.iter().position(|block| block.header.names == names)
    }

    fn has_values(&self, line: &Line) -> bool {
        let has_decimal_comma = self.separator != b',';
        let above = self.header().map(|it| it.titles.len()).or(self.texts.last().map(|it| it.cells.len()));
        if first_cell(line).starts_with('#') && (self.separator == SPACES || above != Some(line.cells.len()))
        {
            return false;
        }
        let texts = || line.cells.iter().filter_map(present);
        if self.separator == SPACES && !has_clock(line) {
            // Spaces also split names, such as pmrep's `1 minute`.
            return 2 * texts().filter(|text| real(text, true).is_some()).count() > texts().count();
        } else if texts().any(|text| real(text, has_decimal_comma).is_some()) {
            // pandas numbers the columns that have no names.
            let is_numbering =
                || line.cells.iter().skip(1).zip(0u32..).all(|(cell, at)| cell.parse() == Ok(at));
            return above.is_some() || !first_cell(line).is_empty() || !is_numbering();
        }
        // A header may have names such as `95%` or `5 min`.
        let follows_header =
            self.header().is_some() || self.texts.iter().any(|text| filled_cells(text) >= texts().count());
        follows_header
            && !has_time_name(line)
            && texts().any(|text| Quantity::parse(text, has_decimal_comma).is_some())
    }

    /// As against a preamble, or a row of units.
    fn is_row_without_values(&self, line: &Line) -> bool {
        self.header().is_some_and(|header| {
            let time = header.names.iter().position(|name| is_time_name(name)).unwrap_or(0);
            let has_time =
                line.cells.get(time).is_some_and(|it| it.trim().starts_with(|c: char| c.is_ascii_digit()));
            has_time || line.cells.iter().all(|cell| present(cell).is_none())
        })
    }

    /// Which of `texts` is the header of `row`, and its titles.
    fn header_among(&self, texts: &[Line], row: &Line) -> Option<(usize, Vec<String>)> {
        let fitting = |at: usize| Some((at, self.titles(&texts[at], row)?));
        let last = texts.len().checked_sub(1)?;
        if last > 0 && texts.iter().any(|line| first_cell(line).ends_with("CSV output")) {
            return fitting(last).map(|(at, titles)| (at, under_groups(&texts[last - 1], titles)));
        } else if first_cell(&texts[last]).starts_with('#') && has_time_name(&texts[last]) {
            // sadf and collectl mark their header as they do the comments above it.
            if let Some(found) = fitting(last) {
                return Some(found);
            }
        }
        // A title has fewer names than the header, and a row of units comes after it.
        let names = |&(at, _): &(usize, Vec<String>)| texts[at].cells.iter().filter_map(present).count();
        (0..=last).rev().filter_map(fitting).max_by_key(names)
    }

    /// `None` if `line` cannot be the header of `row`.
    fn titles(&self, line: &Line, row: &Line) -> Option<Vec<String>> {
        let mut titles: Vec<String> = line.cells.iter().map(|cell| cell.trim().to_owned()).collect();
        titles[0] = titles[0].trim_start_matches('#').trim_start().to_owned();
        if self.separator != SPACES {
            // sadf writes `CPU*` for a column for each processor.
            if let Some(last) = titles.pop_if(|last| last == "CPU*") {
                let count = row.cells.len().saturating_sub(titles.len());
                titles.extend((0..count).map(|at| last.replace('*', &at.to_string())));
            }
            return (titles.len() >= filled_cells(row) || titles.iter().any(|it| it.ends_with("[...]")))
                .then_some(titles);
        }
        titles.retain(|title| !title.is_empty());
        match row.cells.iter().position(|cell| time::clock(cell).is_some()) {
            // pmrep has no title for the time, and vmstat has the zone's name for both the date and the time.
            Some(0) if titles.len() + 1 == row.cells.len() => titles.insert(0, "time".into()),
            Some(at) if titles.len() + 1 == row.cells.len() => {
                titles[at - 1] = "date".into();
                titles.insert(at, "time".into());
            }
            // sar has the time of day in its header too.
            Some(0) if titles.first().is_some_and(|it| time::clock(it).is_some()) => {
                titles[0] = "time".into()
            }
            _ => {}
        }
        let has_numbers = titles.iter().any(|title| real(title, true).is_some());
        (titles.len() == row.cells.len() && !has_numbers).then_some(titles)
    }

    /// A line without values is a row, unless it is a comment or does not fit.
    fn add_text(&mut self, line: Line) -> Result<(), RecordingError> {
        let Some(header) = self.header() else { return Ok(()) };
        let is_comment = first_cell(&line).starts_with('#') && present(first_cell(&line)).is_some();
        let lacks_time = header.column("time").is_some() && !has_clock(&line);
        let misfits = self.separator == SPACES && (line.cells.len() != header.titles.len() || lacks_time);
        if is_comment || misfits || header.row(line.number, &line.cells).is_blank_or_header() {
            return Ok(());
        }
        self.add(line)
    }

    fn add(&mut self, line: Line) -> Result<(), RecordingError> {
        let Some(Block { header, lines }) = self.blocks.get_mut(self.current) else { return Ok(()) };
        let row = header.row(line.number, &line.cells);
        // sadf's marks for a restart and for a comment.
        let is_event =
            header.names.get(1).is_some_and(|name| name == "interval") && row.text(Some(1)) == Some("-1");
        // sar ends a table with a row that has a word, such as `Summary:`, in the place of the time.
        let is_summary = self.separator == SPACES && first_cell(&line).ends_with(':');
        if is_event || is_summary || row.is_remark() || line.cells.iter().any(|cell| cell == "LINUX") {
            return Ok(());
        } else if line.cells.len() != header.titles.len() {
            if header.titles.iter().any(|title| title.ends_with("[...]")) {
                return Err(row.fault("its header does not name all of its fields; run sadf without -h"));
            } else if header.titles.iter().any(|title| title == "measurement") {
                return Err(
                    row.fault("it has other fields than the header; write a file for each measurement")
                );
            } else if row.is_too_long() || self.separator == SPACES {
                return Err(row.misfit());
            }
        }
        lines.push(line);
        Ok(())
    }
}

/// dstat names a group of columns above the first of them, as in `dsk/total` above `read` and `writ`.
fn under_groups(groups: &Line, titles: Vec<String>) -> Vec<String> {
    let mut group = "";
    let named = titles.into_iter().enumerate().map(|(column, title)| {
        group = groups.cells.get(column).and_then(present).unwrap_or(group);
        // pcp's dstat writes the group into some titles itself.
        if is_time_name(&title) || title.starts_with(&format!("{group}:")) {
            title
        } else {
            format!("{group}:{title}")
        }
    });
    named.collect()
}
