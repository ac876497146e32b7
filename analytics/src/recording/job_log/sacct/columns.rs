//! Which column is which, and where each one's value is in a row whose free text holds the separator.

use std::ops::Range;

use super::duration::Durations;
use super::job::{count, is_job_id, is_step_id, known};
use crate::recording::RecordingError;
use crate::recording::row::{Header, Row};

/// Their text is a user's own, and may hold anything.
const FREE_TEXTS: [&str; 13] = [
    "jobname",
    "comment",
    "admincomment",
    "systemcomment",
    "workdir",
    "submitline",
    "constraints",
    "container",
    "extra",
    "wckey",
    "stdin",
    "stdout",
    "stderr",
];

pub type Column = Option<usize>;

pub struct Columns {
    pub id: usize,
    pub user: Column,
    pub name: Column,
    pub partition: Column,
    pub asked: Column,
    pub got: Column,
    pub limit: Durations,
    pub elapsed: Durations,
    pub submit: Column,
    pub start: Column,
    pub end: Column,
    pub state: Column,
    pub last_needed: usize,
    pub ends_in_free_text: bool,
    /// In order.
    free: Vec<usize>,
    width: usize,
}

/// For each column, the field at which it starts; and after them the field at which the last one ends.
pub struct Places(Vec<usize>);

impl Places {
    pub fn unshifted(width: usize) -> Self {
        Self((0..=width).collect())
    }

    pub fn fields(&self, column: usize) -> Range<usize> {
        self.0[column]..self.0[column + 1]
    }
}

impl Columns {
    /// Fails with the name of one that is missing.
    pub fn of(header: &Header) -> Result<Self, &'static str> {
        let any = |names: &[&str]| names.iter().find_map(|name| header.column(name));
        let needed = |names: &[&'static str]| any(names).ok_or(names[0]);
        let id = needed(&["JobID", "JobIDRaw"])?;
        let submit = Some(needed(&["Submit"])?);
        let user = Some(needed(&["User", "UID", "Account"])?);
        let (start, end, state) = (any(&["Start"]), any(&["End"]), any(&["State"]));
        let (elapsed, limit) = (any(&["ElapsedRaw", "Elapsed"]), any(&["Timelimit", "TimelimitRaw"]));
        if [start, end, elapsed].iter().flatten().count() < 2 {
            return Err(if start.is_none() { "Start" } else { "End" });
        }
        let width = header.names.len();
        let free: Vec<usize> =
            (0..width).filter(|&at| FREE_TEXTS.contains(&header.names[at].as_str())).collect();
        Ok(Self {
            id,
            user,
            name: any(&["JobName"]),
            partition: any(&["Partition"]),
            asked: any(&["ReqCPUS"]),
            got: any(&["AllocCPUS", "NCPUS"]),
            limit: Durations::of(header, limit, 60.0),
            elapsed: Durations::of(header, elapsed, 1.0),
            submit,
            start,
            end,
            state,
            last_needed: [submit, user, start, end, elapsed, limit, state]
                .into_iter()
                .flatten()
                .fold(id, usize::max),
            ends_in_free_text: free.last().is_some_and(|last| last + 1 == header.width()),
            free,
            width,
        })
    }

    /// The number of columns, if none is free text.
    pub fn first_free(&self) -> usize {
        self.free.first().copied().unwrap_or(self.width)
    }

    pub fn has_stray_line_break(&self, row: &Row, places: &Places) -> bool {
        let is_free = |field: usize| self.free.iter().any(|&column| places.fields(column).contains(&field));
        row.cells.iter().enumerate().any(|(field, cell)| cell.contains('\n') && !is_free(field))
    }

    /// Gives a row's surplus fields to its free texts. `None` if there are none, or no way to do that.
    ///
    /// The columns before the first free text stay in place, and those after the last count from the row's end. Each
    /// run of columns between two free texts is where its values fit. If that is not one place, the row is refused.
    pub fn shifted(&self, row: &Row) -> Result<Option<Places>, RecordingError> {
        let surplus = row.cells.len().saturating_sub(self.width);
        if surplus == 0 || self.free.is_empty() {
            return Ok(None);
        }
        let runs: Vec<Range<usize>> = self.free.windows(2).map(|pair| pair[0] + 1..pair[1]).collect();
        let fits = |run: &Range<usize>, shift: usize| {
            run.clone().all(|column| self.fits(row, column, column + shift))
        };
        let (mut least, mut shift) = (Vec::new(), 0);
        for run in &runs {
            let Some(first) = (shift..=surplus).find(|&it| fits(run, it)) else { return Ok(None) };
            shift = first;
            least.push(shift);
        }
        let mut most = surplus;
        for (run, &least) in runs.iter().zip(&least).rev() {
            most = (least..=most).rfind(|&it| fits(run, it)).unwrap_or(least);
            let differs = |column: usize| row.cells.get(column + least) != row.cells.get(column + most);
            if run.clone().any(|column| self.is_used(column) && differs(column)) {
                return Err(row
                    .fault("its free text holds the separator, and its fields fit the columns in two ways"));
            }
        }
        let shifts: Vec<usize> = [0].into_iter().chain(least).chain([surplus]).collect();
        let place = |column: usize| column + shifts[self.free.partition_point(|&free| free < column)];
        Ok(Some(Places((0..=self.width).map(place).collect())))
    }

    fn is_used(&self, column: usize) -> bool {
        let texts = [Some(self.id), self.user, self.partition, self.state];
        let numbers =
            [self.asked, self.got, self.limit.column, self.elapsed.column, self.submit, self.start, self.end];
        texts.contains(&Some(column)) || numbers.contains(&Some(column))
    }

    /// Whether `field` could be the value of `column`.
    fn fits(&self, row: &Row, column: usize, field: usize) -> bool {
        let (column, place) = (Some(column), known(row, field));
        let text = row.text(place).unwrap_or_default();
        if row.cells[field].contains('\n') {
            false
        } else if column == Some(self.id) {
            is_job_id(text) || is_step_id(text)
        } else if [self.submit, self.start, self.end].contains(&column) {
            row.time(place).is_ok_and(|time| time.is_some() || column != self.submit)
        } else if let Some(durations) =
            [&self.limit, &self.elapsed].into_iter().find(|it| it.column == column)
        {
            durations.seconds(row, place).is_ok()
        } else if [self.asked, self.got].contains(&column) {
            count(row, place).is_ok()
        } else {
            column != self.state || !text.starts_with(|c: char| c.is_ascii_digit())
        }
    }
}
