//! Columns that grow row by row.

use std::collections::HashMap;

use polars_arrow::array::{Array, BooleanArray, DictionaryArray, PrimitiveArray, Utf8ViewArray};
use polars_arrow::bitmap::MutableBitmap;
use polars_arrow::datatypes::{ArrowDataType, TimeUnit};
use polars_arrow::types::NativeType;

pub struct Column {
    pub name: &'static str,
    pub kind: ArrowDataType,
    /// `None` if no row has a value.
    pub cells: Option<Box<dyn Array>>,
}

/// It ends at its last known value, so that one without any costs nothing.
#[derive(Default)]
pub struct Cells<T> {
    values: Vec<T>,
    known: MutableBitmap,
}

impl<T: NativeType> Cells<T> {
    /// Sets rows that come after all that were set before.
    pub fn put(&mut self, first_row: usize, cells: impl Iterator<Item = Option<T>>) {
        let (mut row, mut cells) = (first_row, cells.fuse());
        // Runs of known values are far longer than one.
        while let Some(cell) = cells.next() {
            let Some(value) = cell else {
                row += 1;
                continue;
            };
            self.pad(row);
            self.values.push(value);
            self.values.extend(cells.by_ref().map_while(|cell| cell));
            self.known.extend_constant(self.values.len() - row, true);
            row = self.values.len() + 1;
        }
    }

    fn pad(&mut self, rows: usize) {
        self.known.extend_constant(rows - self.values.len(), false);
        self.values.resize(rows, T::default());
    }

    pub fn retain(&mut self, rows: &[bool]) {
        let Self { values, known } = std::mem::take(self);
        let cells = values.into_iter().zip(known.iter()).map(|(value, is_known)| is_known.then_some(value));
        self.put(0, cells.zip(rows).filter_map(|(cell, is_kept)| is_kept.then_some(cell)));
    }

    /// Its memory stays for the next rows: fresh pages would cost more than the copy.
    fn take_array(&mut self, rows: usize) -> Option<PrimitiveArray<T>> {
        if self.values.is_empty() {
            return None;
        }
        self.pad(rows);
        let array =
            PrimitiveArray::from_slice(&self.values).with_validity(std::mem::take(&mut self.known).into());
        self.values.clear();
        Some(array)
    }
}

impl Cells<u64> {
    pub fn take(&mut self, name: &'static str, rows: usize) -> Column {
        Column { name, kind: ArrowDataType::UInt64, cells: self.take_array(rows).map(PrimitiveArray::boxed) }
    }
}

#[derive(Default)]
pub struct Texts {
    pub keys: Cells<u32>,
    words: HashMap<Box<str>, u32>,
}

impl Texts {
    pub fn put<'a>(&mut self, first_row: usize, cells: impl Iterator<Item = Option<&'a str>>) {
        let mut last = None;
        let mut key = |text: &'a str| {
            last = last.filter(|&(word, _)| std::ptr::eq(word, text) || word == text).or_else(|| {
                let next = self.words.len() as u32;
                let known = self.words.get(text).copied();
                Some((text, known.unwrap_or_else(|| *self.words.entry(text.into()).or_insert(next))))
            });
            last.map(|(_, key)| key)
        };
        self.keys.put(first_row, cells.map(|cell| key(cell?)));
    }

    pub fn take(&mut self, name: &'static str, rows: usize) -> Column {
        let mut words: Vec<_> = self.words.drain().collect();
        words.sort_unstable_by_key(|&(_, key)| key);
        let words = Utf8ViewArray::from_slice_values(Vec::from_iter(words.into_iter().map(|(word, _)| word)));
        let cells = self.keys.take_array(rows).map(|keys| {
            DictionaryArray::try_from_keys(keys, words.boxed(), false).expect("each key has its word").boxed()
        });
        Column { name, kind: ArrowDataType::Utf8View, cells }
    }
}

pub fn numbers<R, N: Into<Option<u64>>>(name: &'static str, rows: &[R], value: impl Fn(&R) -> N) -> Column {
    let mut cells = Cells::default();
    cells.put(0, rows.iter().map(|row| value(row).into()));
    cells.take(name, rows.len())
}

pub fn texts<'a, R, T: Into<Option<&'a str>>>(
    name: &'static str,
    rows: &'a [R],
    value: impl Fn(&'a R) -> T,
) -> Column {
    let mut cells = Texts::default();
    cells.put(0, rows.iter().map(|row| value(row).into()));
    cells.take(name, rows.len())
}

pub fn flags<R>(name: &'static str, rows: &[R], value: impl Fn(&R) -> bool) -> Column {
    let cells = BooleanArray::from_trusted_len_values_iter(rows.iter().map(value));
    Column { name, kind: ArrowDataType::Boolean, cells: Some(cells.boxed()) }
}

pub fn times<R>(name: &'static str, rows: &[R], micros: impl Fn(&R) -> i64) -> Column {
    let kind = ArrowDataType::Timestamp(TimeUnit::Microsecond, None);
    let cells = PrimitiveArray::from_vec(rows.iter().map(micros).collect()).to(kind.clone());
    Column { name, kind, cells: Some(cells.boxed()) }
}
