//! Files that CP2K appends to at each step. It would write the frames after a save a second time when it resumes.

use std::io::{self, BufRead, Read};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// A line for each step, which begins with its number.
    Rows,
    Xyz,
    Pdb,
    /// Its frames hold no step. There is one for each multiple of the stride.
    Dcd {
        stride: u64,
    },
}

/// Reads whole lines, and counts their bytes.
struct Lines<R> {
    reader: R,
    line: String,
    offset: u64,
}

impl<R: BufRead> Lines<R> {
    /// `None` at the end, also if that is in mid-line.
    fn next(&mut self) -> io::Result<Option<&str>> {
        self.line.clear();
        self.offset += self.reader.read_line(&mut self.line)? as u64;
        Ok(self.line.strip_suffix('\n'))
    }
}

fn leading_number(text: &str) -> Option<u64> {
    text.trim_start().split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn unreadable(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it has {what}"))
}

/// How many bytes of this text are whole frames up to `step`.
pub fn text_length(reader: impl BufRead, layout: Layout, step: u64) -> io::Result<u64> {
    let mut lines = Lines { reader, line: String::new(), offset: 0 };
    loop {
        let start = lines.offset;
        let Some(line) = lines.next()? else { return Ok(start) };
        let is_later = match layout {
            Layout::Xyz => {
                let atoms =
                    leading_number(line).ok_or_else(|| unreadable("a frame without a count of atoms"))?;
                let Some(title) = lines.next()? else { return Ok(start) };
                let own = title.split_once("i =").and_then(|(_, rest)| leading_number(rest));
                let is_later = own.ok_or_else(|| unreadable("a frame without a step"))? > step;
                for _ in 0..atoms {
                    if lines.next()?.is_none() {
                        return Ok(start);
                    }
                }
                is_later
            }
            Layout::Pdb => {
                let own =
                    line.strip_prefix("REMARK").and_then(|rest| leading_number(rest.split_once("Step")?.1));
                own > Some(step)
            }
            Layout::Rows | Layout::Dcd { .. } => leading_number(line) > Some(step),
        };
        if is_later {
            return Ok(start);
        }
    }
}

/// The lengths of a DCD file's header and of each frame. They are Fortran records, with their lengths on both sides.
pub fn dcd_sizes(mut reader: impl Read) -> io::Result<(u64, u64)> {
    let mut record = || {
        let mut length = [0; 4];
        reader.read_exact(&mut length)?;
        let mut bytes = vec![0; u32::from_ne_bytes(length).min(1 << 16) as usize + 4];
        reader.read_exact(&mut bytes)?;
        io::Result::Ok(bytes)
    };
    let (settings, titles, atoms) = (record()?, record()?, record()?);
    let word = |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(bytes.get(at..at + 4)?.try_into().ok()?));
    let (has_cell, count) =
        word(&settings, 44).zip(word(&atoms, 0)).ok_or_else(|| unreadable("no DCD header"))?;
    let cell = if has_cell == 0 { 0 } else { 6 * 8 + 8 };
    Ok(((settings.len() + titles.len() + atoms.len() + 12) as u64, cell + 3 * (4 * u64::from(count) + 8)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_follows_the_save_is_left_out_wherever_the_kill_has_cut_it() {
        let frame = |step| format!("  2\n i =  {step}, time = 1.0\nH 0 0 0\nH 0 0 1\n");
        for (layout, kept, later) in [
            (Layout::Rows, "# Step\n  19  1.0\n  20  2.0\n".to_owned(), "  21  3.0\n  22  4.0\n".to_owned()),
            (Layout::Xyz, frame(10) + &frame(20), frame(30) + &frame(40)),
            (
                Layout::Pdb,
                "TITLE 99\nREMARK  Step 20, E\nATOM\nEND\n".into(),
                "REMARK  Step 21, E\nATOM\nEND\n".into(),
            ),
        ] {
            for length in 0..=later.len() {
                let text = format!("{kept}{}", &later[..length]);
                assert_eq!(text_length(text.as_bytes(), layout, 20).unwrap(), kept.len() as u64, "{text}");
            }
        }
        assert!(text_length("  1\nno step\nH 0 0 0\n".as_bytes(), Layout::Xyz, 20).is_err());
    }
}
