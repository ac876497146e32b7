//! Slurm's accounting, with a header. Its times have no zone, and are all taken to be in the same one.
//!
//! sacct quotes nothing, so a job's name or command line may hold the separator, a quote or a line break. A row is
//! therefore as many lines as it takes for every column to hold what it should. Lines that make no row are left out
//! and named, and cost no other row unless they could be a part of it.

mod columns;
mod duration;
mod job;

use std::io::Read;
use std::path::Path;

use csv::StringRecord;

use super::{JobLog, SkippedLine};
use crate::recording::RecordingError;
use crate::recording::row::Header;
use crate::recording::table::{self, Table};
use columns::{Columns, Places};
use job::{Cells, Entry, is_job_id, is_step_id};

const WANTED: &str =
    "sacct -P -a -X -o JobID,User,JobName,Partition,ReqCPUS,Timelimit,Submit,Start,End,Elapsed,State";
const MOST_LINES_OF_A_ROW: usize = 200;
/// A log is refused if more lines than this cannot be read, and they are also more than a tenth of its jobs.
const FEW_LINES: usize = 10;

pub fn read(path: &Path, user: &mut dyn FnMut(&str) -> u64) -> Result<JobLog, RecordingError> {
    let Table { header, header_line, mut rest, .. } = Table::open(path, &["JobID", "JobIDRaw"])?;
    let columns = Columns::of(&header).map_err(|name| {
        RecordingError::at(path)(format!("it has no column {name}; print it with `{WANTED}`"))
    })?;
    let mut bytes = Vec::new();
    rest.read_to_end(&mut bytes).map_err(RecordingError::at(path))?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> =
        text.split(char::from(table::line_ending(&bytes))).map(|line| line.trim_end_matches('\r')).collect();

    let reader = Reader { header: &header, columns: &columns };
    let (mut log, mut at) = (JobLog::default(), 0);
    while at < lines.len() {
        let (entry, length) = reader.next(&lines[at..]);
        let first_line = header_line + 1 + at as u64;
        match entry {
            Ok(Entry::Job { job, may_be_step: true, .. })
                if log.jobs.last().is_some_and(|last| last.id == job.id) => {}
            Ok(Entry::Job { mut job, user: name, .. }) => {
                job.traits.user = user(&name);
                log.jobs.push(job);
            }
            Ok(Entry::Other) => {}
            Err(RowFault(problem)) => log.skipped.extend(
                (first_line..).take(length).map(|line| SkippedLine { line, problem: problem.clone() }),
            ),
        }
        at += length;
    }
    if let Some(SkippedLine { line, problem }) = log.skipped.first()
        && (log.jobs.is_empty() || log.skipped.len() > FEW_LINES.max(log.jobs.len() / 10))
    {
        let problem = match log.skipped.len() - 1 {
            0 => problem.clone(),
            others => format!("{problem} ({others} more of its lines cannot be read)"),
        };
        return Err(RecordingError::Line { path: path.to_owned(), line: *line, problem });
    }
    Ok(log)
}

/// What is wrong with a row, whose place in the file its reader does not know.
struct RowFault(String);

type Outcome = Result<Entry, RowFault>;

struct Reader<'a> {
    header: &'a Header,
    columns: &'a Columns,
}

impl Reader<'_> {
    /// What begins at the first of `lines`, and how many of them it takes.
    fn next(&self, lines: &[&str]) -> (Outcome, usize) {
        // With enough separators in a name, the line before a break in it has all its fields, but the wrong ones.
        if lines.get(1).is_some_and(|line| self.is_rest_of_row(line))
            && let cells = self.splits(lines[0]).swap_remove(0).0
            && self.has_id(&cells)
            && let Some(joined) = self.join(lines, &cells)
        {
            return joined;
        } else if let Ok(entry) = self.entry(lines[0], false) {
            return (Ok(entry), 1);
        }
        let cells = self.splits(lines[0]).swap_remove(0).0;
        let row = self.header.row(0, &cells);
        let is_short = cells.len() < self.header.names.len();
        if row.is_blank_or_header() || (row.is_remark() && !self.has_id(&cells)) {
            return (Ok(Entry::Other), 1);
        }
        if is_short
            && (self.has_id(&cells) || self.columns.first_free() < self.columns.id)
            && let Some(joined) = self.join(lines, &cells)
        {
            return joined;
        }
        // Where free text is last, a row is whole before that text ends.
        let goes_on = self.columns.ends_in_free_text && is_short && !self.begins_row(&cells);
        (
            self.entry(lines[0], true)
                .or_else(|problem| if goes_on { Ok(Entry::Other) } else { Err(problem) }),
            1,
        )
    }

    /// The row that the first line makes with the lines after it. `first` are that line's cells.
    fn join(&self, lines: &[&str], first: &StringRecord) -> Option<(Outcome, usize)> {
        let mut text = lines[0].to_owned();
        for (length, line) in (2..=MOST_LINES_OF_A_ROW).zip(&lines[1..]) {
            text.extend(["\n", line]);
            let joined = self.entry(&text, false);
            let begins_row = self.begins_row(&self.splits(line)[0].0);
            // A name that imitates the start of a row looks the same as a row that is cut within its name.
            let ends_in_name = self.has_id(first) && first.len() == self.columns.first_free() + 1;
            if begins_row && self.entry(line, !ends_in_name).is_ok() {
                let problem =
                    "it may be a row that is cut short, or part of a job's name that imitates a row";
                return ends_in_name.then(|| (Err(RowFault(problem.into())), length));
            } else if joined.is_ok() {
                return Some((joined, length));
            } else if begins_row {
                break;
            }
        }
        None
    }

    fn is_rest_of_row(&self, line: &str) -> bool {
        let separators = line.bytes().filter(|&byte| byte == self.header.separator).count();
        let is_short = (1..self.header.names.len() - 1).contains(&separators);
        is_short && self.columns.id < self.columns.first_free() && !self.columns.ends_in_free_text && {
            let cells = self.splits(line).swap_remove(0).0;
            !self.has_id(&cells) && !self.header.row(0, &cells).is_remark()
        }
    }

    fn has_id(&self, cells: &StringRecord) -> bool {
        self.header
            .row(0, cells)
            .text(Some(self.columns.id))
            .is_some_and(|id| is_job_id(id) || is_step_id(id))
    }

    /// A line of a script may be a number too, so this takes some fields after the id as well.
    fn begins_row(&self, cells: &StringRecord) -> bool {
        self.has_id(cells) && cells.len() > self.columns.first_free().min(2)
    }

    /// The ways to cut `text` into cells, the likelier first, and whether each heeds quotes.
    fn splits(&self, text: &str) -> Vec<(StringRecord, bool)> {
        let separator = self.header.separator;
        let mut splits = vec![(text.split(char::from(separator)).collect(), false)];
        if text.contains('"') {
            // Bars are sacct's own separator. Any other is more likely that of a spreadsheet, which quotes.
            splits.insert(
                usize::from(separator == b'|'),
                (table::cells_of(text.as_bytes(), separator).into(), true),
            );
        }
        splits
    }

    /// With `may_be_short`, a row may lack columns at its end that are not needed.
    fn entry(&self, text: &str, may_be_short: bool) -> Outcome {
        let mut first_problem = None;
        for (cells, is_quoted) in self.splits(text) {
            match self.read_cells(&cells, is_quoted, may_be_short) {
                Ok(entry) => return Ok(entry),
                Err(RecordingError::Line { problem, .. }) => first_problem.get_or_insert(problem),
                Err(other) => first_problem.get_or_insert(other.to_string()),
            };
        }
        Err(RowFault(first_problem.unwrap_or_default()))
    }

    fn read_cells(
        &self,
        cells: &StringRecord,
        is_quoted: bool,
        may_be_short: bool,
    ) -> Result<Entry, RecordingError> {
        let (row, columns) = (self.header.row(0, cells), self.columns);
        let width = self.header.names.len();
        if cells.len() < width && (!may_be_short || cells.len() <= columns.last_needed) {
            return Err(row.fault(format!("it has {} fields too few; is it cut short?", width - cells.len())));
        }
        let read = |places: &Places| {
            if !is_quoted && columns.has_stray_line_break(&row, places) {
                return Err(row.fault("it has a line break outside of its free text"));
            }
            Cells { row: &row, columns, places }.entry()
        };
        let unshifted = Places::unshifted(width);
        match columns.shifted(&row)? {
            // Fields that belong to no column may also be notes at a row's end.
            Some(places) => read(&places).or_else(|error| read(&unshifted).map_err(|_| error)),
            None => read(&unshifted),
        }
    }
}
