//! Finds the latest step count in a stream of bytes, in bounded time and memory.

use std::sync::{Arc, Mutex};

use regex::bytes::Regex;

/// Of a longer line, only this much of its end is kept between two reads.
const LINE_BYTES: usize = 64 << 10;
/// Output past this much between two calls of [`Scanner::take`] passes through unparsed.
pub const PARSE_BYTES: u64 = 8 << 20;

/// What was written since the last [`Scanner::take`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seen {
    pub bytes: u64,
    pub shed_bytes: u64,
    pub step: Option<u64>,
    pub ends_in_mid_line: bool,
    pub is_unreadable: bool,
}

impl Seen {
    pub fn parsed_share(&self) -> f64 {
        1.0 - self.shed_bytes as f64 / self.bytes.max(1) as f64
    }
}

/// Clones share what they see, and each follows its own stream.
#[derive(Clone)]
pub struct Scanner {
    pattern: Option<Regex>,
    seen: Arc<Mutex<Seen>>,
    unfinished_line: Vec<u8>,
    /// The start of the current line was shed.
    is_in_mid_line: bool,
}

fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

impl Scanner {
    pub fn new(pattern: Option<Regex>) -> Self {
        Self { pattern, seen: Arc::default(), unfinished_line: Vec::new(), is_in_mid_line: false }
    }

    pub fn take(&self) -> Seen {
        let mut seen = crate::lock(&self.seen);
        let fresh = Seen { is_unreadable: seen.is_unreadable, ..Seen::default() };
        std::mem::replace(&mut seen, fresh)
    }

    pub fn set_unreadable(&self, is_unreadable: bool) {
        crate::lock(&self.seen).is_unreadable = is_unreadable;
    }

    /// Counts bytes that will not be parsed.
    pub fn shed(&mut self, bytes: u64) {
        self.unfinished_line.clear();
        self.is_in_mid_line = true;
        let mut seen = crate::lock(&self.seen);
        seen.bytes += bytes;
        seen.shed_bytes += bytes;
    }

    pub fn feed(&mut self, chunk: &[u8]) {
        if self.pattern.is_some() && crate::lock(&self.seen).bytes >= PARSE_BYTES {
            return self.shed(chunk.len() as u64);
        }
        let step = self.scan(chunk);
        let mut seen = crate::lock(&self.seen);
        seen.bytes += chunk.len() as u64;
        seen.step = step.or(seen.step);
        seen.ends_in_mid_line = !chunk.last().is_some_and(is_line_end);
    }

    fn scan(&mut self, mut chunk: &[u8]) -> Option<u64> {
        let pattern = self.pattern.as_ref()?;
        if self.is_in_mid_line {
            chunk = &chunk[chunk.iter().position(is_line_end)?..];
            self.is_in_mid_line = false;
        }
        let (finished, unfinished) =
            chunk.split_at(chunk.iter().rposition(is_line_end).map_or(0, |end| end + 1));
        let mut step = None;
        if !finished.is_empty() {
            self.unfinished_line.extend_from_slice(finished);
            step = last_step(pattern, &self.unfinished_line);
            self.unfinished_line.clear();
        }
        self.unfinished_line.extend_from_slice(unfinished);
        self.unfinished_line.drain(..self.unfinished_line.len().saturating_sub(LINE_BYTES));
        step
    }
}

fn last_step(pattern: &Regex, lines: &[u8]) -> Option<u64> {
    // One pass settles the common case of a flood with no step in it.
    if !pattern.is_match(lines) {
        return None;
    }
    lines.split_inclusive(is_line_end).rev().find_map(|line| {
        let count = pattern.captures_iter(line).last()?.iter().skip(1).flatten().next()?;
        str::from_utf8(count.as_bytes()).ok()?.replace([',', '_'], "").trim().parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scanner() -> Scanner {
        Scanner::new(Some(r"(?mR)^step ([\d,]+)".parse().unwrap()))
    }

    #[test]
    fn the_step_is_the_same_however_the_stream_is_cut() {
        let text = b"step 1\n\xff\xfe\nstep 20\rstep 1,300\r\nwarning 9\nstep 14";
        for size in 1..text.len() {
            let mut scanner = scanner();
            text.chunks(size).for_each(|chunk| scanner.feed(chunk));
            assert_eq!(scanner.take().step, Some(1300), "{size}");
        }
    }

    #[test]
    fn an_endless_line_costs_bounded_memory_and_a_flood_is_shed() {
        let mut scanner = scanner();
        for _ in 0..16 {
            scanner.feed(&vec![b'x'; 1 << 20]);
            assert!(scanner.unfinished_line.len() <= LINE_BYTES);
        }
        assert_eq!(scanner.take().parsed_share(), 0.5);
        scanner.feed(b"step 4\nstep 5\n");
        assert_eq!(scanner.take().step, Some(5));
    }
}
