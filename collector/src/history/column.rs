//! Columns that grow row by row.

use std::collections::HashMap;

use polars_arrow::array::{Array, BooleanArray, DictionaryArray, PrimitiveArray, Utf8ViewArray};
use polars_arrow::bitmap::{Bitmap, MutableBitmap};
use polars_arrow::datatypes::{ArrowDataType, TimeUnit};
use polars_arrow::types::NativeType;

pub struct Column {
    pub name: &'static str,
    pub kind: ArrowDataType,
    pub cells: Content,
}

pub enum Content {
    Array(Box<dyn Array>),
    /// The values of the rows that have one, and which rows those are. Most columns of processes have few, or none.
    Sparse(Vec<u64>, Bitmap),
}

/// Only known values take room, and it ends at the last of them.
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
            let count = self.values.len();
            self.values.push(value);
            self.values.extend(cells.by_ref().map_while(|cell| cell));
            self.known.extend_constant(self.values.len() - count, true);
            row = self.known.len() + 1;
        }
    }

    fn pad(&mut self, rows: usize) {
        self.known.extend_constant(rows - self.known.len(), false);
    }

    pub fn retain(&mut self, rows: &[bool]) {
        let Self { values, known } = std::mem::take(self);
        self.put(
            0,
            spread(values, known.iter()).zip(rows).filter_map(|(cell, is_kept)| is_kept.then_some(cell)),
        );
    }

    /// Its memory stays for the next rows: fresh pages would cost more than the copy.
    fn take_rows(&mut self, rows: usize) -> (Vec<T>, Bitmap) {
        self.pad(rows);
        (self.values.drain(..).as_slice().to_vec(), std::mem::take(&mut self.known).freeze())
    }
}

fn spread<T>(values: Vec<T>, known: impl Iterator<Item = bool>) -> impl Iterator<Item = Option<T>> {
    let mut values = values.into_iter();
    known.map(move |is_known| if is_known { values.next() } else { None })
}

pub fn array<T: NativeType>(values: Vec<T>, known: &Bitmap) -> PrimitiveArray<T> {
    if known.unset_bits() == 0 {
        PrimitiveArray::from_vec(values)
    } else {
        spread(values, known.iter()).collect()
    }
}

impl Cells<u64> {
    pub fn take(&mut self, name: &'static str, rows: usize) -> Column {
        let (values, known) = self.take_rows(rows);
        Column { name, kind: ArrowDataType::UInt64, cells: Content::Sparse(values, known) }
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
        let cells = match self.keys.take_rows(rows) {
            (keys, known) if keys.is_empty() => Content::Sparse(Vec::new(), known),
            (keys, known) => Content::Array(
                DictionaryArray::try_from_keys(array(keys, &known), words.boxed(), false)
                    .expect("each key has its word")
                    .boxed(),
            ),
        };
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

pub fn floats<R>(name: &'static str, rows: &[R], value: impl Fn(&R) -> f64) -> Column {
    let cells = PrimitiveArray::from_vec(rows.iter().map(value).collect());
    Column { name, kind: ArrowDataType::Float64, cells: Content::Array(cells.boxed()) }
}

pub fn flags<R>(name: &'static str, rows: &[R], value: impl Fn(&R) -> bool) -> Column {
    let cells = BooleanArray::from_trusted_len_values_iter(rows.iter().map(value));
    Column { name, kind: ArrowDataType::Boolean, cells: Content::Array(cells.boxed()) }
}

pub fn times<R>(name: &'static str, rows: &[R], micros: impl Fn(&R) -> i64) -> Column {
    let kind = ArrowDataType::Timestamp(TimeUnit::Microsecond, None);
    let cells = PrimitiveArray::from_vec(rows.iter().map(micros).collect()).to(kind.clone());
    Column { name, kind, cells: Content::Array(cells.boxed()) }
}
