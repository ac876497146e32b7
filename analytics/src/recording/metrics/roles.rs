//! Which columns measure nothing, and so are no input.

use super::blocks::Block;
use crate::recording::row::unsigned;
use crate::recording::time::{self, LEAST_UNIX_S};

/// Why a column is no input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Time,
    Label,
    RowNumber,
    Unnamed,
    Device,
    Bookkeeping,
    Text,
    Empty,
    NotInBaseline,
    NotInTable,
}

impl Reason {
    /// Follows "left out as".
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Time => "a time",
            Self::Label => "the label of incidents",
            Self::RowNumber => "a row's number",
            Self::Unnamed => "having no name",
            Self::Device => "the name of a device or series",
            Self::Bookkeeping => "the recording tool's own bookkeeping",
            Self::Text => "text",
            Self::Empty => "having no values in the baseline",
            Self::NotInBaseline => "not in the baseline",
            Self::NotInTable => "a device's that only the baseline has",
        }
    }
}

const TIMES: [&str; 4] = ["time", "timestamp", "datetime", "date"];
/// These, perhaps with a unit after them, are times only if they hold Unix times: `time_ms` may be a latency.
const UNIX_TIMES: [&str; 8] = ["time", "timestamp", "ts", "t", "epoch", "unix", "unixtime", "epochtime"];
const TIME_UNITS: [&str; 10] = ["", "s", "sec", "seconds", "ms", "msec", "us", "usec", "ns", "utc"];

/// A tool is known by the columns on the left, and those on the right are its bookkeeping.
const BOOKKEEPING: [(&[&str], &[&str]); 4] = [
    // sadf, and pmrep's extended CSV
    (&["hostname", "interval", "timestamp"], &["interval"]),
    (&["host", "interval", "time"], &["interval"]),
    // InfluxDB
    (&["result", "table", "time"], &["", "result", "table", "start", "stop"]),
    // LDMS
    (&["producername", "timeusec"], &["timeusec", "componentid", "jobid", "appid"]),
];

/// `name` is in the form in which names are compared.
pub fn is_time_name(name: &str) -> bool {
    TIMES.contains(&name)
}

/// For each column, why it is no input, as far as its name and first value tell.
pub fn roles(block: &Block) -> Vec<Option<Reason>> {
    let names = &block.header.names;
    let has_all = |wanted: &[&str]| wanted.iter().all(|it| names.iter().any(|name| name == it));
    let bookkeeping = BOOKKEEPING.iter().find(|(signs, _)| has_all(signs)).map_or(&[][..], |it| it.1);
    let role = |(column, name): (usize, &String)| {
        let (title, first) = (&block.header.titles[column], block.first_text(column));
        let is_unix_name =
            UNIX_TIMES.iter().any(|it| name.strip_prefix(it).is_some_and(|unit| TIME_UNITS.contains(&unit)));
        let is_unix =
            is_unix_name && unsigned(first, block.header.has_decimal_comma()) >= Some(10.0 * LEAST_UNIX_S);
        // sadf's fourth column, if it is in capitals, says which CPU, disk or interface the row is about.
        let is_sadf_device = column == 3
            && names[..3] == ["hostname", "interval", "timestamp"]
            && title.chars().all(|c| c.is_ascii_uppercase());
        // pidstat says whose a process is, and on which processor it last ran.
        let is_pidstat = has_all(&["pid", "command"]);
        if bookkeeping.contains(&name.as_str()) || (is_pidstat && ["UID", "CPU"].contains(&title.as_str())) {
            Some(Reason::Bookkeeping)
        } else if is_time_name(name) || is_unix || time::is_date(first) || time::clock(first).is_some() {
            Some(Reason::Time)
        } else if name == "label" {
            Some(Reason::Label)
        } else if name == "index" || (column == 0 && name.is_empty()) || title.starts_with("Unnamed: ") {
            Some(Reason::RowNumber)
        } else if name.is_empty() {
            Some(Reason::Unnamed)
        } else if is_sadf_device
            || (is_pidstat && title == "PID")
            || ["_measurement", "_field", "__name__"].contains(&title.as_str())
        {
            Some(Reason::Device)
        } else {
            None
        }
    };
    names.iter().enumerate().map(role).collect()
}

/// Each row's time as it is written, with the date if that is in another column. `None` if there is no time.
pub fn times(block: &Block, roles: &[Option<Reason>]) -> Option<Vec<String>> {
    let mut columns: Vec<usize> =
        (0..roles.len()).filter(|&column| roles[column] == Some(Reason::Time)).collect();
    let rank = |&column: &usize| TIMES.iter().position(|name| block.header.names[column] == *name);
    columns.sort_by_key(|column| rank(column).unwrap_or(TIMES.len()));
    let is_time_of_day = |column: usize| {
        let first = block.first_text(column);
        time::clock(first).is_some() || unsigned(first, true).is_some_and(|day_share| day_share < 1.0)
    };
    let (date, clock) = match columns[..] {
        [] => return None,
        [first, second, ..] if is_time_of_day(first) => (second, first),
        [first, second, ..] if is_time_of_day(second) && rank(&first) == Some(3) => (first, second),
        [first, ..] => return Some(block.texts(first).map(String::from).collect()),
    };
    Some(block.texts(date).zip(block.texts(clock)).map(|(date, clock)| format!("{date} {clock}")).collect())
}
