//! The rows of `processes` that await their segment. They are most of history, so their counters are held as columns.

use std::sync::Arc;

use polars::prelude::{Column, DataType, IntoColumn, NewChunkedArray, UInt64Chunked};
use relume_protocol::counters::ProcessCounter;
use relume_protocol::sample::{Identity, Process};

pub struct Row {
    pub sample: usize,
    pub identity: Arc<Identity>,
    pub state: u8,
    pub has_ended: bool,
    /// Bit n says that counter n is.
    known: u64,
}

pub struct ProcessRows {
    pub rows: Vec<Row>,
    /// For each counter, its values in the rows that know it.
    values: Vec<Vec<u64>>,
}

impl Default for ProcessRows {
    fn default() -> Self {
        Self { rows: Vec::new(), values: vec![Vec::new(); ProcessCounter::ALL.len()] }
    }
}

impl ProcessRows {
    pub fn push(&mut self, sample: usize, Process { identity, state, counters }: &Process, has_ended: bool) {
        let mut known = 0;
        for (at, (values, &counter)) in self.values.iter_mut().zip(ProcessCounter::ALL).enumerate() {
            if let Some(value) = counters.get(counter) {
                values.push(value);
                known |= 1 << at;
            }
        }
        self.rows.push(Row { sample, identity: identity.clone(), state: *state, has_ended, known });
    }

    /// Gives each row's sample a new number, or drops the row.
    pub fn renumber(&mut self, new: impl Fn(usize) -> Option<usize>) {
        for (at, values) in self.values.iter_mut().enumerate() {
            let mut owners = self.rows.iter().filter(|row| row.known >> at & 1 == 1);
            values.retain(|_| owners.next().is_some_and(|row| new(row.sample).is_some()));
        }
        self.rows.retain_mut(|row| new(row.sample).map(|sample| row.sample = sample).is_some());
    }

    pub fn take_counters(&mut self) -> impl Iterator<Item = Column> {
        let rows = &self.rows;
        std::mem::take(&mut self.values).into_iter().zip(ProcessCounter::ALL).enumerate().map(
            move |(at, (values, counter))| {
                let name = counter.as_str().into();
                if values.is_empty() {
                    return Column::full_null(name, rows.len(), &DataType::UInt64);
                } else if values.len() == rows.len() {
                    return UInt64Chunked::from_vec(name, values).into_column();
                }
                let mut values = values.into_iter();
                UInt64Chunked::from_iter_options(
                    name,
                    rows.iter().map(|row| (row.known >> at & 1 == 1).then(|| values.next())?),
                )
                .into_column()
            },
        )
    }
}
