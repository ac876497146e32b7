//! Finds where an output file ended when a checkpoint was written.

use std::io::{self, BufRead, Seek, SeekFrom};
use std::ops::RangeInclusive;

use super::outputs::Layout;

/// How far from its end the search for a dump's last frames begins.
const FIRST_LOOK_BYTES: u64 = 1 << 16;

/// The steps of a run, from the one before its first.
pub struct Span {
    pub steps: RangeInclusive<u64>,
    pub is_minimization: bool,
}

pub struct Frames<R> {
    file: R,
    offset: u64,
    line: Vec<u8>,
}

impl<R: BufRead + Seek> Frames<R> {
    pub fn new(mut file: R, offset: u64) -> io::Result<Self> {
        file.seek(SeekFrom::Start(offset))?;
        Ok(Self { file, offset, line: Vec::new() })
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    fn seek(&mut self, offset: u64) -> io::Result<()> {
        self.offset = self.file.seek(SeekFrom::Start(offset))?;
        Ok(())
    }

    /// False at the end of the file, or if the line is torn.
    fn read_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        self.offset += self.file.read_until(b'\n', &mut self.line)? as u64;
        Ok(self.line.ends_with(b"\n"))
    }

    fn pass_lines(&mut self, count: u64) -> io::Result<bool> {
        for _ in 0..count {
            if !self.read_line()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A word of the present line.
    fn number(&self, index: usize) -> Option<u64> {
        str::from_utf8(&self.line).ok()?.split_whitespace().nth(index)?.parse().ok()
    }

    fn read_number(&mut self, index: usize) -> io::Result<Option<u64>> {
        Ok(if self.read_line()? { self.number(index) } else { None })
    }

    /// Reads a frame, and gives its step if it is whole.
    fn read_frame(&mut self, layout: &Layout) -> io::Result<Option<u64>> {
        let (mut step, mut rows) = (None, None);
        match layout {
            Layout::Dump => {
                while self.read_line()?
                    && !self.line.starts_with(b"ITEM: ATOMS")
                    && !self.line.starts_with(b"ITEM: ENTRIES")
                {
                    if self.line.starts_with(b"ITEM: TIMESTEP") {
                        step = self.read_number(0)?;
                    } else if self.line.starts_with(b"ITEM: NUMBER OF") {
                        rows = self.read_number(0)?;
                    }
                }
                rows.take_if(|_| !self.line.ends_with(b"\n"));
            }
            Layout::Xyz => {
                rows = self.read_number(0)?;
                step = self.read_number(2)?;
            }
            _ => {
                step = self.read_number(0)?;
                rows =
                    if *layout == (Layout::Averages { has_rows: true }) { self.number(1) } else { Some(0) };
            }
        }
        let Some(rows) = rows else { return Ok(None) };
        Ok(if self.pass_lines(rows)? { step } else { None })
    }

    fn pass_titles(&mut self) -> io::Result<()> {
        loop {
            let start = self.offset;
            if !self.read_line()? || self.number(0).is_some() {
                return self.seek(start);
            }
        }
    }

    /// Passes what one command has written in these runs.
    pub fn pass(&mut self, layout: &Layout, spans: &[Span]) -> io::Result<()> {
        match *layout {
            Layout::Lines(count) => return self.pass_lines(count as u64).map(drop),
            Layout::ForceTable => return self.pass_lines(u64::MAX).map(drop),
            Layout::Printed { period, title_lines, lines } => {
                let multiples = |span: &Span| {
                    (span.steps.end() / period + 1).saturating_sub(span.steps.start().div_ceil(period))
                };
                let count: u64 = spans.iter().filter(|span| !span.is_minimization).map(multiples).sum();
                return self.pass_lines(title_lines as u64 + count * lines as u64).map(drop);
            }
            Layout::Averages { .. } => self.pass_titles()?,
            Layout::Dump | Layout::Xyz => {}
        }
        for span in spans {
            // Where steps stop rising, the next run has begun.
            let mut before = None;
            loop {
                let start = self.offset;
                match self.read_frame(layout)? {
                    Some(step) if span.steps.contains(&step) && Some(step) > before => before = Some(step),
                    _ => break self.seek(start)?,
                }
            }
        }
        Ok(())
    }

    /// In a dump whose steps only rise, goes to one of the last frames up to `step`, without reading all before it.
    pub fn approach(&mut self, step: u64) -> io::Result<()> {
        let (start, end) = (self.offset, self.file.seek(SeekFrom::End(0))?);
        let mut distance = FIRST_LOOK_BYTES;
        while distance < end.saturating_sub(start) {
            self.seek(end - distance)?;
            while self.read_line()? && self.line != b"ITEM: TIMESTEP\n" {}
            let frame = self.offset - self.line.len() as u64;
            if self.read_number(0)?.is_some_and(|found| found <= step) {
                return self.seek(frame);
            }
            distance *= 2;
        }
        self.seek(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dump(steps: impl IntoIterator<Item = u64>) -> String {
        let frame =
            |step| format!("ITEM: TIMESTEP\n{step}\nITEM: NUMBER OF ATOMS\n2\nITEM: ATOMS id\n1\n2\n");
        steps.into_iter().map(frame).collect()
    }

    fn kept<'a>(text: &'a str, layout: Layout, steps: &[RangeInclusive<u64>]) -> &'a str {
        let spans: Vec<_> =
            steps.iter().map(|steps| Span { steps: steps.clone(), is_minimization: false }).collect();
        let mut frames = Frames::new(io::Cursor::new(text), 0).unwrap();
        frames.pass(&layout, &spans).unwrap();
        &text[..frames.offset() as usize]
    }

    #[test]
    fn a_dump_is_kept_up_to_the_save_wherever_it_is_torn() {
        let (whole, saved) = (dump([0, 10, 20, 0, 10, 20, 30]), dump([0, 10, 20, 0, 10]));
        for length in saved.len()..=whole.len() {
            assert_eq!(kept(&whole[..length], Layout::Dump, &[0..=20, 0..=15]), saved);
        }
        assert_eq!(kept(&whole, Layout::Dump, &[0..=20]), dump([0, 10, 20]));
    }

    #[test]
    fn a_long_dump_is_not_read_from_its_start() {
        let whole = dump(0..10_000);
        let mut frames = Frames::new(io::Cursor::new(&whole), 0).unwrap();
        frames.approach(8000).unwrap();
        assert!(frames.offset() > 0);
        frames.pass(&Layout::Dump, &[Span { steps: 0..=8000, is_minimization: false }]).unwrap();
        assert_eq!(frames.offset(), dump(0..=8000).len() as u64);
    }

    #[test]
    fn rows_are_not_taken_for_steps_and_printed_lines_are_counted() {
        let table = "# title\n100 2\n1 0.5\n2 0.5\n200 2\n1 0.5\n2 0.";
        assert_eq!(
            kept(table, Layout::Averages { has_rows: true }, &[0..=150]),
            "# title\n100 2\n1 0.5\n2 0.5\n"
        );
        // Each run prints at its start too.
        let layout = Layout::Printed { period: 10, title_lines: 1, lines: 1 };
        assert_eq!(kept("title\n0\n10\n10\n20\n30\n", layout, &[0..=10, 10..=25]), "title\n0\n10\n10\n20\n");
    }
}
