//! Columns for a terminal.

use std::io::Write;

pub fn table(
    out: &mut impl Write,
    header: impl IntoIterator<Item: Into<String>>,
    rows: impl Iterator<Item: IntoIterator<Item = String>>,
) -> std::io::Result<()> {
    let header: Vec<String> = header.into_iter().map(Into::into).collect();
    let rows: Vec<Vec<String>> = std::iter::once(header).chain(rows.map(Vec::from_iter)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    rows.iter().try_for_each(|row| {
        let line: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        writeln!(out, "{}", line.trim_end())
    })
}
