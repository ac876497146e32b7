//! Reads one file of metrics into series.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use super::blocks::{self, Block};
use super::roles::{self, Reason};
use super::series::{self, Key, Series};
use super::timeline::Timeline;
use super::{Dropped, ScoredRow, prometheus};
use crate::recording::{RecordingError, table};

#[derive(Default)]
pub struct File {
    pub series: Vec<Series>,
    pub moments: usize,
    /// In the file's order.
    pub rows: Vec<ScoredRow>,
    /// Each moment's, for a file that has no rows of its own.
    pub times: Option<Vec<String>>,
    pub dropped: Vec<Dropped>,
    pub warnings: Vec<String>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self, RecordingError> {
        let mut bytes = Vec::new();
        table::open(path)?.read_to_end(&mut bytes).map_err(RecordingError::at(path))?;
        let content = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let is_json = content
            .trim_ascii_start()
            .strip_prefix(b"{")
            .is_some_and(|it| it.trim_ascii_start().starts_with(b"\""));
        let mut file = Self::default();
        let blocks = if is_json {
            vec![prometheus::read(path, content)?]
        } else {
            blocks::read(path, content, &mut file.warnings)?
        };
        drop(bytes);

        let mut roles: Vec<_> = blocks.iter().map(roles::roles).collect();
        if is_json {
            roles[0][2..].fill(Some(Reason::Text));
            for column in prometheus::naming_columns(&blocks[0]) {
                roles[0][column] = Some(Reason::Device);
            }
        }
        let timeline = Timeline::of(&blocks, &roles, &mut file.warnings);
        for (roles, devices) in roles.iter_mut().zip(&timeline.devices) {
            for &column in &devices.columns {
                roles[column] = Some(Reason::Device);
            }
        }
        file.moments = timeline.moments.count;
        file.add_series(&blocks, &roles, &timeline);
        for (block, roles) in blocks.iter().zip(&roles) {
            file.name_dropped(block, roles);
        }
        if is_json {
            file.times = Some(times_of_moments(&blocks[0], &timeline));
            file.rows = (0..file.moments).map(|moment| ScoredRow { moment, label: None }).collect();
        } else {
            file.rows = rows(&blocks, &timeline);
        }
        Ok(file)
    }

    fn add_series(&mut self, blocks: &[Block], roles: &[Vec<Option<Reason>>], timeline: &Timeline) {
        let (mut indices, mut namesakes) = (HashMap::<Key, usize>::new(), HashMap::<Key, usize>::new());
        let (mut rest, mut latest) = (&timeline.moments.of_row[..], None);
        for ((block, roles), devices) in blocks.iter().zip(roles).zip(&timeline.devices) {
            let (moments, later) = rest.split_at(block.lines.len());
            rest = later;
            // A block after all the others continues their series, as when a tool is started again with other columns.
            if moments.iter().min() > latest {
                namesakes.clear();
            }
            latest = latest.max(moments.iter().max());
            let metrics: Vec<usize> = (0..roles.len()).filter(|&column| roles[column].is_none()).collect();
            let mut of_device: Vec<Vec<usize>> = vec![Vec::new(); devices.groups.count];
            for (at, line) in block.lines.iter().enumerate() {
                let own = &mut of_device[devices.groups.of_row[at]];
                for &column in &metrics[own.len()..] {
                    let (mut key, name) = series::name(block, devices, at, column);
                    let count = namesakes.entry(key.clone()).or_default();
                    key.namesakes = *count;
                    *count += 1;
                    own.push(*indices.entry(key.clone()).or_insert_with(|| {
                        self.series.push(Series::new(
                            key,
                            name,
                            devices.groups.count > 1,
                            &block.header.titles[column],
                        ));
                        self.series.len() - 1
                    }));
                }
                let row = block.header.row(line.number, &line.cells);
                for (&column, &index) in metrics.iter().zip(own.iter()) {
                    self.series[index].add(&row, line.number, column, moments[at]);
                }
            }
        }
    }

    fn name_dropped(&mut self, block: &Block, roles: &[Option<Reason>]) {
        for (column, (title, role)) in block.header.titles.iter().zip(roles).enumerate() {
            // A separator at the end of each line makes no column.
            if let Some(reason) = *role
                && (!title.is_empty() || !block.first_text(column).is_empty())
            {
                let column = if title.is_empty() { format!("column {}", column + 1) } else { title.clone() };
                self.dropped.push(Dropped { column, reason });
            }
        }
    }
}

fn rows(blocks: &[Block], timeline: &Timeline) -> Vec<ScoredRow> {
    let (mut numbered, mut moments) = (Vec::new(), timeline.moments.of_row.iter());
    for block in blocks {
        let column = block.header.column("label");
        for (line, &moment) in block.lines.iter().zip(&mut moments) {
            let label =
                column.and_then(|column| block.header.row(line.number, &line.cells).real(column).ok()?);
            numbered.push((line.number, ScoredRow { moment, label: label.map(|label| label != 0.0) }));
        }
    }
    numbered.sort_by_key(|&(number, _)| number);
    numbered.into_iter().map(|(_, row)| row).collect()
}

fn times_of_moments(block: &Block, timeline: &Timeline) -> Vec<String> {
    let mut times = vec![String::new(); timeline.moments.count];
    for (time, &moment) in block.texts(0).zip(&timeline.moments.of_row) {
        time.clone_into(&mut times[moment]);
    }
    times
}
