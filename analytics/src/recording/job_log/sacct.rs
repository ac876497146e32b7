//! Slurm's accounting, with a header. Its times have no zone, and are all taken to be in the same one.

use std::path::Path;

use super::{JobLog, LoggedJob, name_hash};
use crate::forecast::Traits;
use crate::recording::RecordingError;
use crate::recording::table::{self, Lines, Row};

const WANTED: &str =
    "sacct -P -a -X -o JobID,User,JobName,Partition,ReqCPUS,Timelimit,Submit,Start,End,Elapsed,State";
/// Their text is the user's own, and may hold the separator.
const FREE_TEXTS: [&str; 4] = ["JobName", "Comment", "WorkDir", "SubmitLine"];
const UNFINISHED: [&str; 4] = ["RUNNING", "PENDING", "SUSPENDED", "R"];
const NO_VALUE: [&str; 5] = ["Unknown", "None", "UNLIMITED", "Partition_Limit", "INVALID"];

pub fn read(path: &Path, user: &mut dyn FnMut(&str) -> u64) -> Result<JobLog, RecordingError> {
    let (mut log, mut columns) = (JobLog::default(), None);
    table::read(path, &["JobID", "JobIDRaw"], Lines::Unquoted, |row| {
        let columns: &Columns = match &mut columns {
            Some(columns) => columns,
            none => none.insert(Columns::of(row).map_err(|name| {
                RecordingError::at(path)(format!("it has no column {name}; print it with `{WANTED}`"))
            })?),
        };
        let id = row.text(columns.id).unwrap_or_default();
        let is_id = id.starts_with(|c: char| c.is_ascii_digit())
            && id.chars().all(|c| c.is_ascii_digit() || "_+[]%,-:".contains(c));
        let is_step = id.starts_with(|c: char| c.is_ascii_digit()) && id.contains('.');
        // A script on the command line goes on over the next lines.
        let runs_on = !is_id && row.surplus() < 0 && !columns.free.is_empty();
        if is_step || runs_on || (!is_id && row.is_remark()) {
            return Ok(());
        } else if !is_id {
            return Err(row.misread(id, columns.id, "a job's id, as in 1234 or 1234_5"));
        } else if row.surplus() < -columns.spare {
            return Err(row.fault(format!("it has {} fields too few; is it cut short?", -row.surplus())));
        }
        // The surplus fields belong to the first free text with which the rest reads right.
        let surplus = row.surplus().max(0) as usize;
        let spills = columns.free.iter().copied().filter(|_| surplus > 0).chain([usize::MAX]);
        let mut tries = spills.map(|after| Cells { row, after, surplus }.job(id, columns, user));
        let first = tries.next().unwrap_or_else(|| Err(row.fault("it cannot be read")));
        log.jobs.push(first.or_else(|error| tries.flatten().next().ok_or(error))?);
        Ok(())
    })?;
    Ok(log)
}

type Column = Option<usize>;

struct Columns {
    id: Column,
    user: Column,
    name: Column,
    partition: Column,
    asked: Column,
    got: Column,
    limit: Column,
    elapsed: Column,
    submit: Column,
    start: Column,
    end: Column,
    state: Column,
    free: Vec<usize>,
    /// How many at the end are not needed.
    spare: isize,
}

impl Columns {
    /// Fails with the name of one that is missing.
    fn of(row: &Row) -> Result<Self, &'static str> {
        let any = |names: &[&str]| names.iter().find_map(|name| row.column(name));
        let needed = |names: &[&'static str]| any(names).map(Some).ok_or(names[0]);
        let mut it = Self {
            id: needed(&["JobID", "JobIDRaw"])?,
            submit: needed(&["Submit"])?,
            user: needed(&["User", "UID", "Account"])?,
            start: any(&["Start"]),
            end: any(&["End"]),
            elapsed: any(&["ElapsedRaw", "Elapsed"]),
            limit: any(&["Timelimit", "TimelimitRaw"]),
            name: any(&["JobName"]),
            partition: any(&["Partition"]),
            asked: any(&["ReqCPUS"]),
            got: any(&["AllocCPUS", "NCPUS"]),
            state: any(&["State"]),
            free: FREE_TEXTS.iter().filter_map(|name| row.column(name)).collect(),
            spare: 0,
        };
        if [it.start, it.end, it.elapsed].iter().flatten().count() < 2 {
            return Err(if it.start.is_none() { "Start" } else { "End" });
        }
        let last_needed = [it.submit, it.user, it.start, it.end, it.elapsed, it.limit, it.state]
            .into_iter()
            .max()
            .flatten();
        it.spare = last_needed.map_or(0, |last| (row.titles.len() - 1 - last) as isize);
        Ok(it)
    }
}

/// A row whose `surplus` fields come right `after` a column.
struct Cells<'a> {
    row: &'a Row<'a>,
    after: usize,
    surplus: usize,
}

impl Cells<'_> {
    /// Where the column's value is, unless Slurm says that there is none.
    fn place(&self, column: Column) -> Column {
        let place = column.map(|column| if column > self.after { column + self.surplus } else { column });
        place.filter(|_| {
            !self
                .row
                .text(place)
                .is_some_and(|text| NO_VALUE.iter().any(|word| text.eq_ignore_ascii_case(word)))
        })
    }

    fn text(&self, column: Column) -> &str {
        self.row.text(self.place(column)).unwrap_or_default()
    }

    fn time(&self, column: Column) -> Result<Option<i64>, RecordingError> {
        Ok(self.row.time(self.place(column))?.map(|time| time.as_second()))
    }

    /// A bare number counts in `unit_s`.
    fn duration(&self, column: Column, unit_s: f64) -> Result<Option<f64>, RecordingError> {
        let text = self.text(column);
        let misread = || self.row.misread(text, self.place(column), "a duration, as in 1-02:30:00");
        (!text.is_empty()).then(|| duration(text, unit_s).ok_or_else(misread)).transpose()
    }

    /// Older releases write 2048 as `2K`.
    fn count(&self, column: Column) -> Result<Option<u32>, RecordingError> {
        let count = match self.text(column).strip_suffix(['K', 'k']).and_then(|kibi| kibi.parse::<f64>().ok())
        {
            Some(kibi) => Some((1024.0 * kibi) as u64),
            None => self.row.count(self.place(column))?,
        };
        Ok(count.and_then(|count| count.try_into().ok()).filter(|&count| count > 0))
    }

    fn job(
        &self,
        id: &str,
        columns: &Columns,
        user: &mut dyn FnMut(&str) -> u64,
    ) -> Result<LoggedJob, RecordingError> {
        let submit = self.time(columns.submit)?.ok_or_else(|| self.row.fault("it has no submit time"))?;
        let (start, end, elapsed) =
            (self.time(columns.start)?, self.time(columns.end)?, self.duration(columns.elapsed, 1.0)?);
        let is_unfinished = UNFINISHED.iter().any(|word| self.text(columns.state).eq_ignore_ascii_case(word));
        let is_over = !is_unfinished && (end.is_some() || columns.end.is_none());
        // Clocks go back for an hour each year.
        let start = start
            .or(end
                .zip(elapsed)
                .filter(|_| columns.start.is_none())
                .map(|(end, elapsed)| end - elapsed as i64))
            .map(|start| start.max(submit));
        let runtime_s = start
            .filter(|_| is_over)
            .and_then(|start| elapsed.or_else(|| Some((end? - start).max(0) as f64)));
        let earliest_end = start.unwrap_or(submit) + runtime_s.unwrap_or(0.0).ceil() as i64;
        let (asked, got) = (self.count(columns.asked)?, self.count(columns.got)?);
        let traits = Traits {
            user: user(self.text(columns.user)),
            program: name_hash(self.text(columns.name)),
            queue: name_hash(self.text(columns.partition)),
            processors: asked.or(got).unwrap_or(1),
            request_s: self.duration(columns.limit, 60.0)?.filter(|&seconds| seconds > 0.0),
        };
        let end = is_over.then(|| earliest_end.max(end.unwrap_or(earliest_end)));
        Ok(LoggedJob {
            id: id.to_owned(),
            traits,
            submit,
            start,
            end,
            runtime_s,
            size: got.or(asked).unwrap_or(1),
        })
    }
}

/// `[DAYS-][HOURS:]MINUTES:SECONDS`, `DAYS-HOURS[:MINUTES]`, or a bare number.
fn duration(text: &str, unit_s: f64) -> Option<f64> {
    let number = |text: &str| text.parse().ok().filter(|number: &f64| (0.0..1e10).contains(number));
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let parts = clock.split(':').map(number).collect::<Option<Vec<_>>>()?;
    let units: &[f64] = match (days, parts.len()) {
        (None, 1) => &[unit_s],
        (None, 2) => &[60.0, 1.0],
        (_, ..=3) => &[3600.0, 60.0, 1.0],
        _ => return None,
    };
    Some(
        86_400.0 * days.map_or(Some(0.0), number)?
            + parts.iter().zip(units).map(|(part, unit)| part * unit).sum::<f64>(),
    )
}
