//! Writes columns as one Parquet file.
//!
//! This is polars' own writer, one level below `ParquetWriter`. That one tries a dictionary on every column, which took
//! half of a busy collector's time; here a large table's numbers are packed as differences instead.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use polars_arrow::array::PrimitiveArray;
use polars_arrow::bitmap::Bitmap;
use polars_arrow::bitmap::utils::SlicesIterator;
use polars_arrow::datatypes::{ArrowDataType, Field};
use polars_core::prelude::{PolarsError, PolarsResult};
use polars_parquet::parquet::CowBuffer;

use polars_parquet::parquet::encoding::hybrid_rle::Encoder;
use polars_parquet::parquet::page::{DataPage, DataPageHeader, DataPageHeaderV1};
use polars_parquet::write::{
    CompressedPage, CompressionOptions, Descriptor, DynIter, DynStreamingIterator, Encoding, FileWriter,
    Page, StatisticsOptions, Version, WriteOptions, ZstdLevel, array_to_columns, compress,
    fallible_streaming_iterator, to_parquet_leaves, to_parquet_type,
};

use super::column::{self, Column, Content};

/// A table with fewer rows has few processes, many times over. A dictionary packs those better, and there is time for it.
const LARGE_ROWS: usize = 100_000;

pub fn encode(rows: usize, columns: impl Iterator<Item = Column>) -> PolarsResult<Vec<u8>> {
    let options = WriteOptions {
        statistics: StatisticsOptions::empty(),
        version: Version::V1,
        compression: CompressionOptions::Zstd(Some(ZstdLevel::try_new(1)?)),
        data_page_size: None,
    };
    let (mut fields, mut chunks) = (Vec::new(), Vec::new());
    for column in columns {
        let field = Field::new(column.name.into(), column.kind.clone(), true);
        chunks.push(if rows > 0 { pages(&field, column, rows, options)? } else { Vec::new() });
        fields.push(field);
    }
    let mut writer = FileWriter::try_new(Vec::new(), fields.into_iter().collect(), options)?;
    if rows > 0 {
        let chunks = chunks.iter().map(|pages| {
            Ok(DynStreamingIterator::new(fallible_streaming_iterator::convert(
                pages.iter().map(Ok::<_, PolarsError>),
            )))
        });
        writer.write(rows as u64, DynIter::new(chunks))?;
    }
    writer.end(None)?;
    Ok(writer.into_inner())
}

/// The file has its name only once it is whole, and keeps it through a power cut.
pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("draft");
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::create(&draft)?;
    file.write_all(bytes).and_then(|()| file.sync_all())?;
    fs::rename(draft, path)?;
    // The day's folder may be new too.
    path.ancestors().skip(1).take(2).try_for_each(|folder| File::open(folder)?.sync_all())
}

fn pages(
    field: &Field,
    column: Column,
    rows: usize,
    options: WriteOptions,
) -> PolarsResult<Vec<CompressedPage>> {
    // A query skips files by their times and names.
    let (encoding, statistics) = match column.kind {
        ArrowDataType::UInt64 if rows < LARGE_ROWS => (Encoding::RleDictionary, StatisticsOptions::empty()),
        ArrowDataType::UInt64 => (Encoding::DeltaBinaryPacked, StatisticsOptions::empty()),
        ArrowDataType::Timestamp(..) => (Encoding::DeltaBinaryPacked, StatisticsOptions::default()),
        ArrowDataType::Utf8View => (Encoding::RleDictionary, StatisticsOptions::default()),
        _ => (Encoding::Plain, StatisticsOptions::empty()),
    };
    let of_array = |array| {
        PolarsResult::Ok(
            array_to_columns(
                array,
                to_parquet_type(field)?,
                WriteOptions { statistics, ..options },
                &[encoding],
            )?
            .remove(0),
        )
    };
    let pages = match column.cells {
        Content::Sparse(values, known) if values.is_empty() || rows >= LARGE_ROWS => {
            DynIter::new(std::iter::once(sparse_page(field, values, &known, options)))
        }
        Content::Sparse(values, known) => of_array(column::array(values, &known).boxed())?,
        Content::Array(array) => of_array(array)?,
    };
    pages.map(|page| Ok(compress(page?, Vec::new(), options.compression)?)).collect()
}

/// The library would walk through every row, and half of all columns are empty on a usual node.
fn sparse_page(field: &Field, values: Vec<u64>, known: &Bitmap, options: WriteOptions) -> PolarsResult<Page> {
    let (rows, mut levels, mut next) = (known.len(), Vec::new(), 0);
    for (first, length) in SlicesIterator::new(known).chain([(rows, 0)]) {
        for (count, is_known) in [(first - next, false), (length, true)].into_iter().filter(|run| run.0 > 0) {
            bool::run_length_encode(&mut levels, count, is_known, 1)?;
        }
        next = first + length;
    }
    let mut body = [&(levels.len() as u32).to_le_bytes(), &levels[..]].concat();
    let encoding = if values.is_empty() { Encoding::Plain } else { Encoding::DeltaBinaryPacked };
    if !values.is_empty() {
        // The page of a column that can have no gaps is its packed values and nothing else.
        let dense = to_parquet_type(&Field { is_nullable: false, ..field.clone() })?;
        let options = WriteOptions { data_page_size: Some(i32::MAX as usize), ..options };
        let page = array_to_columns(PrimitiveArray::from_vec(values).boxed(), dense, options, &[encoding])?
            .remove(0)
            .next();
        if let Some(Page::Data(page)) = page.transpose()? {
            body.extend_from_slice(page.buffer());
        }
    }
    let header = DataPageHeaderV1 {
        num_values: rows as i32,
        encoding: encoding.into(),
        definition_level_encoding: Encoding::Rle.into(),
        repetition_level_encoding: Encoding::Rle.into(),
        statistics: None,
    };
    let primitive_type = to_parquet_leaves(to_parquet_type(field)?).remove(0);
    Ok(Page::Data(DataPage::new(
        DataPageHeader::V1(header),
        CowBuffer::Owned(body),
        Descriptor { primitive_type, max_def_level: 1, max_rep_level: 0 },
        rows,
    )))
}
