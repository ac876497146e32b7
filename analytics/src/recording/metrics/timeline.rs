//! Puts the rows of a file in order of time, and joins those of one moment.

use super::blocks::Block;
use super::devices::{self, Devices, Groups};
use super::roles::{self, Reason};
use crate::recording::time::{self, TimeStyle};

/// This many rows' times show how the others are written.
const STYLE_ROWS: usize = 50_000;

/// Rows are counted through the first block, and then through the next.
pub struct Timeline {
    /// For each block.
    pub devices: Vec<Devices>,
    pub moments: Groups,
}

impl Timeline {
    /// `roles` are those of each block's columns.
    pub fn of(blocks: &[Block], roles: &[Vec<Option<Reason>>], warnings: &mut Vec<String>) -> Self {
        let (times, are_known) = times(blocks, roles);
        let mut rest = &times[..];
        let mut devices = Vec::new();
        for (block, roles) in blocks.iter().zip(roles) {
            let (own, later) = rest.split_at(block.lines.len());
            devices.push(devices::find(block, roles, own));
            rest = later;
        }
        let mut doubts: Vec<&String> = devices.iter().filter_map(|it| it.doubt.as_ref()).collect();
        doubts.dedup();
        warnings.extend(
            doubts.iter().map(|doubt| format!("{doubt}; each row was taken for a moment of its own")),
        );

        let rows = devices
            .iter()
            .enumerate()
            .flat_map(|(block, it)| it.groups.of_row.iter().map(move |it| (block, it)));
        let all = Groups::by(rows);
        let moments = if all.count > 1 {
            let tolerance_s = devices.iter().map(|it| it.tolerance_s).fold(0.0, f64::max);
            devices::moments(&devices::in_order_of(&times), &times, tolerance_s, Some(&all))
        } else if are_known && times.first() > times.last() && times.iter().rev().is_sorted() {
            Groups { of_row: (0..times.len()).rev().collect(), count: times.len() }
        } else {
            if let Some(row) = times.windows(2).position(|pair| are_known && pair[1] < pair[0])
                && let Some(line) = blocks.iter().flat_map(|block| &block.lines).nth(row + 1)
            {
                warnings.push(format!(
                    "its time goes back at line {}; rows were taken in the file's order",
                    line.number
                ));
            }
            Groups { of_row: (0..times.len()).collect(), count: times.len() }
        };
        Self { devices, moments }
    }
}

/// Each row's time in seconds, and `true`. If times cannot be read, as dstat's without a year, they are numbered as
/// they appear, which still shows the rows that share one.
fn times(blocks: &[Block], roles: &[Vec<Option<Reason>>]) -> (Vec<f64>, bool) {
    let written: Option<Vec<Vec<String>>> =
        blocks.iter().zip(roles).map(|(block, roles)| roles::times(block, roles)).collect();
    let Some(texts) = written.map(|blocks| blocks.concat()) else {
        return (
            blocks.iter().flat_map(|block| &block.lines).map(|line| line.number as f64).collect(),
            false,
        );
    };
    let has_decimal_comma = blocks.iter().any(|block| block.header.has_decimal_comma());
    let style = TimeStyle::of(texts.iter().take(STYLE_ROWS).map(String::as_str), has_decimal_comma);
    // A row whose time is left out or damaged has that of the row above.
    let (mut seconds, mut damaged) = (Vec::<f64>::new(), 0);
    for (row, text) in texts.iter().enumerate() {
        let is_as_above = row > 0 && (text.is_empty() || *text == texts[row - 1]);
        let parsed = if is_as_above { None } else { time::parse(text, has_decimal_comma, || style).ok() };
        damaged += usize::from(parsed.is_none() && !is_as_above);
        match parsed.map(|time| time.as_duration().as_secs_f64()).or(seconds.last().copied()) {
            Some(time) if damaged <= 1 + texts.len() / 1000 => seconds.push(time),
            _ => {
                let numbered =
                    Groups::by(texts.iter().enumerate().map(|(row, it)| (it, it.is_empty().then_some(row))));
                return (numbered.of_row.into_iter().map(|number| number as f64).collect(), false);
            }
        }
    }
    (seconds, true)
}
