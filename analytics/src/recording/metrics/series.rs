//! The values of one column for one device, and the name by which two files' series are matched.

use std::fmt;

use super::blocks::Block;
use super::devices::Devices;
use super::quantity::{Quantity, Unit, present};
use crate::recording::RecordingError;
use crate::recording::row::{Row, THOUSANDS, plain};

/// In a table whose numbers are all in a column `value`, these say what is measured.
const METRIC_NAMES: [&str; 6] = ["measurement", "field", "name", "metric", "series", "variable"];
/// sysstat's names for all processors together, which is what it shows unless it is asked for each.
const ALL_PROCESSORS: [&str; 2] = ["-1", "all"];

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub metric: String,
    device: Vec<String>,
    /// How many series before it have the same name.
    pub namesakes: usize,
}

/// A series' name, which is shown as `%idle[CPU=1]`.
pub struct Name {
    pub metric: String,
    labels: Vec<String>,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.metric)?;
        if self.labels.is_empty() { Ok(()) } else { write!(f, "[{}]", self.labels.join(",")) }
    }
}

/// The key and the name of the series to which a cell of row `at` belongs.
pub fn name(block: &Block, devices: &Devices, at: usize, column: usize) -> (Key, Name) {
    let (header, cells) = (&block.header, &block.lines[at].cells);
    // pandas writes GPU 1 as 1.0 if the column has a gap.
    let value = |column: usize| {
        let text = cells.get(column).and_then(present).unwrap_or_default();
        text.strip_suffix(".0").filter(|whole| whole.parse::<i64>().is_ok()).unwrap_or(text)
    };
    let (mut words, mut device) = (Vec::new(), Vec::new());
    for &key in &devices.columns {
        let rank = METRIC_NAMES.iter().position(|name| header.names[key] == *name);
        let is_total = header.names[key] == "cpu" && ALL_PROCESSORS.contains(&value(key));
        if rank.is_some() && header.names[column] == "value" {
            words.push((rank, value(key)));
        } else if !is_total && !value(key).is_empty() {
            device.push((header.titles[key].as_str(), value(key).to_owned()));
        }
    }
    if devices.columns.is_empty() && devices.groups.count > 1 {
        device.push(("place", devices.groups.of_row[at].to_string()));
    }
    words.sort();
    device.sort();
    let words: Vec<&str> = words.into_iter().map(|(_, word)| word).collect();
    let metric = if words.is_empty() { header.titles[column].clone() } else { words.join(".") };
    let values = device.iter().map(|(_, value)| value.to_lowercase()).collect();
    let key = Key { metric: plain(&metric), device: values, namesakes: 0 };
    let label =
        |(title, value): (&str, String)| if title.is_empty() { value } else { format!("{title}={value}") };
    (key, Name { metric, labels: device.into_iter().map(label).collect() })
}

pub struct Series {
    pub key: Key,
    pub name: Name,
    /// Each with its moment.
    pub values: Vec<(usize, f64)>,
    /// The base unit of its values, once it has one that is not 0. That of plain numbers is empty.
    pub unit: Option<String>,
    /// It is of one device among several, which may come and go.
    pub is_of_device: bool,
    /// The first cell that is no number like the others.
    pub problem: Option<RecordingError>,
    /// The first lines with a point in a number, and with a comma.
    pub marks: [Option<u64>; 2],
    unit_of_title: Option<Unit>,
    /// Some cell is a plain number, or is meant as one.
    has_numbers: bool,
    problems: usize,
}

impl Series {
    pub fn new(key: Key, name: Name, is_of_device: bool, title: &str) -> Self {
        Self {
            key,
            name,
            values: Vec::new(),
            unit: None,
            is_of_device,
            problem: None,
            marks: [None; 2],
            unit_of_title: Unit::of_title(title),
            has_numbers: false,
            problems: 0,
        }
    }

    pub fn add(&mut self, row: &Row, line: u64, column: usize, moment: usize) {
        let Some(text) = row.cells.get(column).and_then(present) else { return };
        let Some(quantity) = Quantity::parse(text, row.header.has_decimal_comma()) else {
            self.has_numbers |= is_grouped(text);
            return self.refuse(|| row.misread(text, Some(column), "a plain number, as in -1234567.5"));
        };
        self.has_numbers |= quantity.is_plain();
        let (value, unit) = quantity.value(self.unit_of_title.as_ref());
        if value != 0.0 && self.unit.get_or_insert_with(|| unit.to_owned()) != unit {
            return self.refuse(|| row.misread(text, Some(column), "it in the unit of the rows above"));
        }
        if let Some(mark) = text.bytes().find(|byte| b".,".contains(byte)) {
            self.marks[usize::from(mark == b',')].get_or_insert(line);
        }
        self.values.push((moment, value));
    }

    fn refuse(&mut self, problem: impl FnOnce() -> RecordingError) {
        self.problem.get_or_insert_with(problem);
        self.problems += 1;
    }

    /// A column of text may have a cell such as `5 retries`. Text among plain numbers is a mistake, though.
    pub fn is_text(&self) -> bool {
        !self.has_numbers && self.problems > 0 && self.problems >= self.values.len()
    }
}

/// Such as `54,117` or `1 234.5`, which is meant as a number, and is no name.
fn is_grouped(text: &str) -> bool {
    let mut groups = text.trim_start_matches('-').split(THOUSANDS);
    groups.clone().all(|group| group.parse::<u64>().is_ok())
        && groups.nth(1).is_some_and(|group| group.len() == 3)
        // An address, or a driver's version such as 535.104.05.
        && text.matches('.').count() != 3
        && (text.contains([',', ' ']) || text.split('.').skip(1).all(|group| group.len() == 3))
}
