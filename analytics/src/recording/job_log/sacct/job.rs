//! The job in a row of sacct's.

use super::columns::{Column, Columns, Places};
use crate::forecast::Traits;
use crate::recording::table::Row;
use crate::recording::{LoggedJob, RecordingError, name_hash};

const UNFINISHED: [&str; 4] = ["RUNNING", "PENDING", "SUSPENDED", "R"];
const NO_VALUE: [&str; 5] = ["Unknown", "None", "UNLIMITED", "Partition_Limit", "INVALID"];

pub enum Entry {
    Job {
        job: LoggedJob,
        /// Its name, which is not yet in the job's traits.
        user: String,
        /// A spreadsheet saves step 7.0 as 7, and pandas saves job 7 as 7.0. The row is a step if it follows job 7.
        may_be_step: bool,
    },
    /// A step, a remark, or the rest of a job's free text.
    Other,
}

pub fn is_job_id(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || "_+[]%,-:".contains(c))
}

/// Such as `7.batch` or `7_1.0`, but not `1.2E+07`, which a spreadsheet makes of a job's id.
pub fn is_step_id(text: &str) -> bool {
    text.split_once('.').is_some_and(|(job, step)| is_job_id(job) && !step.to_lowercase().contains("e+"))
}

/// The field, unless Slurm says in it that there is no value.
pub fn known(row: &Row, field: usize) -> Column {
    let is_unknown = |text: &str| NO_VALUE.iter().any(|word| text.eq_ignore_ascii_case(word));
    (!row.text(Some(field)).is_some_and(is_unknown)).then_some(field)
}

/// Older releases write 2048 as `2K`.
pub fn count(row: &Row, place: Column) -> Result<Option<u32>, RecordingError> {
    let kibi = row.text(place).and_then(|text| text.strip_suffix(['K', 'k'])?.parse::<f64>().ok());
    let count = match kibi {
        Some(kibi) => Some((1024.0 * kibi) as u64),
        None => row.count(place)?,
    };
    Ok(count.and_then(|count| count.try_into().ok()).filter(|&count| count > 0))
}

pub struct Cells<'a> {
    pub row: &'a Row<'a>,
    pub columns: &'a Columns,
    pub places: &'a Places,
}

impl Cells<'_> {
    fn place(&self, column: Column) -> Column {
        known(self.row, self.places.fields(column?).start)
    }

    fn text(&self, column: Column) -> &str {
        self.row.text(self.place(column)).unwrap_or_default()
    }

    /// All of it, even if it holds the separator.
    fn name(&self) -> String {
        let fields = self.columns.name.map_or(0..0, |column| self.places.fields(column));
        let parts: Vec<&str> =
            fields.map(|field| self.row.text(known(self.row, field)).unwrap_or_default()).collect();
        parts.join("|")
    }

    fn time(&self, column: Column) -> Result<Option<i64>, RecordingError> {
        Ok(self.row.time(self.place(column))?.map(|time| time.as_second()))
    }

    pub fn entry(&self) -> Result<Entry, RecordingError> {
        let (row, columns) = (self.row, self.columns);
        let (written, user) = (self.text(Some(columns.id)), self.text(columns.user));
        // sacct gives a step no user, though it does give it an account.
        let has_user = !user.is_empty() && columns.user.is_some_and(|it| row.header.names[it] != "account");
        let id = if has_user { written.strip_suffix(".0").unwrap_or(written) } else { written };
        if is_step_id(id) {
            return Ok(Entry::Other);
        } else if !is_job_id(id) {
            return Err(row.misread(id, Some(columns.id), "a job's id, as in 1234 or 1234_5"));
        }
        let submit = self.time(columns.submit)?.ok_or_else(|| row.fault("it has no submit time"))?;
        let (start, end) = (self.time(columns.start)?, self.time(columns.end)?);
        let elapsed = if columns.elapsed.is_ambiguous() && columns.start.is_some() && columns.end.is_some() {
            None
        } else {
            columns.elapsed.seconds(row, self.place(columns.elapsed.column))?
        };
        let is_unfinished = UNFINISHED.iter().any(|word| self.text(columns.state).eq_ignore_ascii_case(word));
        let is_over = !is_unfinished && (end.is_some() || columns.end.is_none());
        // Clocks go back for an hour each year.
        let start = match (columns.start, end, elapsed) {
            (None, Some(end), Some(elapsed)) => start.or(Some(end - elapsed as i64)),
            _ => start,
        };
        let start = start.map(|start| start.max(submit));
        let runtime_s = match start {
            Some(start) if is_over => elapsed.or_else(|| Some((end? - start).max(0) as f64)),
            _ => None,
        };
        let earliest_end = start.unwrap_or(submit) + runtime_s.unwrap_or(0.0).ceil() as i64;
        let (asked, got) = (count(row, self.place(columns.asked))?, count(row, self.place(columns.got))?);
        let traits = Traits {
            user: 0,
            program: name_hash(&self.name()),
            queue: name_hash(self.text(columns.partition)),
            processors: asked.or(got).unwrap_or(1),
            request_s: columns.limit.seconds(row, self.place(columns.limit.column))?.filter(|&it| it > 0.0),
        };
        let end = is_over.then(|| earliest_end.max(end.unwrap_or(earliest_end)));
        let size = got.or(asked).unwrap_or(1);
        let job = LoggedJob { id: id.to_owned(), traits, submit, start, end, runtime_s, size };
        Ok(Entry::Job { job, user: user.to_owned(), may_be_step: user.is_empty() || id != written })
    }
}
