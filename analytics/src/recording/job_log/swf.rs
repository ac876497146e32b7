//! The Standard Workload Format: 18 numbers on each line, with -1 for unknown, and comments after `;`.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use super::{JobLog, LoggedJob, name_hash};
use crate::forecast::Traits;
use crate::recording::{RecordingError, table};

const FIELDS: usize = 18;
const LONGEST_LINE_BYTES: u64 = 64 << 20;
/// No time or count is larger, so sums of them do not overflow.
const LARGEST: f64 = 1e11;

pub fn is_comment(line: &str) -> bool {
    line.trim_start_matches(['\u{feff}', ' ', '\t', '"']).starts_with([';', '#'])
}

pub fn read(path: &Path, user: &mut dyn FnMut(&str) -> u64) -> Result<JobLog, RecordingError> {
    let (mut reader, mut log) = (BufReader::new(table::open(path)?), JobLog::default());
    let (mut bytes, mut number) = (Vec::new(), 0);
    while reader
        .by_ref()
        .take(LONGEST_LINE_BYTES)
        .read_until(b'\n', &mut bytes)
        .map_err(RecordingError::at(path))?
        > 0
    {
        for line in String::from_utf8_lossy(bytes.trim_ascii_end()).split('\r') {
            number += 1;
            let fault = |problem| RecordingError::Line { path: path.to_owned(), line: number, problem };
            if is_comment(line) {
                log.processors = log.processors.or_else(|| max_procs(line));
                continue;
            }
            let fields = fields(line);
            let numbers = fields.iter().filter(|field| parse(field).is_some()).count();
            // A title, or the names of the columns.
            if fields.is_empty() || (2 * numbers <= fields.len() && parse(fields[0]).is_none()) {
                continue;
            }
            log.jobs.push(job(&fields, user).map_err(|cause| fault(cause.to_string()))?);
        }
        bytes.clear();
    }
    Ok(log)
}

fn max_procs(comment: &str) -> Option<u32> {
    let comment = comment.to_lowercase();
    comment
        .split_once("maxprocs:")?
        .1
        .split(|c: char| !c.is_ascii_digit())
        .find(|word| !word.is_empty())?
        .parse()
        .ok()
}

/// A spreadsheet saves them between commas or semicolons. A comma between spaces or tabs is a decimal one.
fn fields(line: &str) -> Vec<&str> {
    let split = |separator: char| line.matches(separator).count() >= FIELDS - 1;
    let mut fields: Vec<_> = match [';', ','].into_iter().find(|&separator| split(separator)) {
        Some(separator) => line.split(separator).collect(),
        None => line.split(';').next().unwrap_or_default().split_whitespace().collect(),
    };
    fields.iter_mut().for_each(|field| *field = field.trim_matches(['\u{feff}', ' ', '"']));
    while fields.pop_if(|last| last.is_empty()).is_some() {}
    fields
}

fn parse(field: &str) -> Option<f64> {
    field.parse().ok().filter(|number: &f64| number.abs() < LARGEST)
}

#[derive(Debug, thiserror::Error)]
enum LineFault {
    #[error("it has {0} fields, and a job in SWF has {FIELDS}")]
    Fields(usize),
    #[error("cannot read {text:?} in field {number}; write a plain number, or -1")]
    Number { text: String, number: usize },
    #[error("it has no submit time in field 2")]
    NoSubmission,
}

fn job(fields: &[&str], user: &mut dyn FnMut(&str) -> u64) -> Result<LoggedJob, LineFault> {
    if fields.len() != FIELDS {
        return Err(LineFault::Fields(fields.len()));
    }
    // By its number in the format's own description.
    let known = |number: usize| {
        let text = fields[number - 1];
        let value =
            parse(text).ok_or_else(|| LineFault::Number { text: text.chars().take(40).collect(), number })?;
        Ok::<_, LineFault>(Some(value).filter(|&value| value >= 0.0))
    };
    let name = |number| Ok::<_, LineFault>(known(number)?.map_or_else(String::new, |id| id.to_string()));
    let positive = |number| Ok::<_, LineFault>(known(number)?.filter(|&value| value > 0.0));
    let submit = known(2)?.ok_or(LineFault::NoSubmission)? as i64;
    let (wait, runtime_s, got, asked) = (known(3)?, known(4)?, positive(5)?, positive(8)?);
    let start = (wait.is_some() || runtime_s.is_some()).then(|| submit + wait.unwrap_or(0.0) as i64);
    // Without a runtime, a job that has a status was cancelled in the queue, and any other is not over.
    let is_over = runtime_s.is_some() || known(11)?.is_some();
    let traits = Traits {
        user: user(&name(12)?),
        program: name_hash(&name(14)?),
        queue: name_hash(&format!("{} {}", name(15)?, name(16)?)),
        processors: asked.or(got).unwrap_or(1.0) as u32,
        request_s: positive(9)?,
    };
    let end = is_over.then(|| start.unwrap_or(submit) + runtime_s.unwrap_or(0.0).ceil() as i64);
    Ok(LoggedJob {
        id: name(1)?,
        traits,
        submit,
        start,
        end,
        runtime_s,
        size: got.or(asked).unwrap_or(1.0) as u32,
    })
}
