//! What a line of a script's output says, where relume only guesses at how it prints its steps.

use std::collections::VecDeque;
use std::sync::LazyLock;

use regex::bytes::{Match, Regex};
use relume_protocol::id::stable_hash;

/// A message of up to this many lines is known when it comes again.
const REMEMBERED: usize = 64;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is sound")
}

static COMPLAINT: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i-u)warn|\bretry|\bwaiting\b|timed out|^\W*error\b|\w+Error\b:|\[error"));
static TIME: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?-u)\d+[-/]\d+[-/]\d+|\d+:\d\d(:\d\d)?([.,]\d+)?|\b1\d{9}(\.\d+)?"));
static FILE_NAME: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?-u)\.[A-Za-z][A-Za-z0-9]*\W*$|^\W*/[A-Za-z]|[A-Za-z_.]/|/[A-Za-z_]"));
static EPOCH: LazyLock<Regex> = LazyLock::new(|| regex(r"(?i-u)\bepoch[ :=\[#]{0,4}(\d+)"));

/// Whether the number is part of a path, as in `ckpt/epoch=1-step=500.ckpt`.
pub fn is_in_file_name(line: &[u8], number: Match) -> bool {
    let is_apart = |byte: &u8| byte.is_ascii_whitespace() || b",;|".contains(byte);
    let start = line[..number.start()].iter().rposition(is_apart).map_or(0, |at| at + 1);
    let end = line[number.end()..].iter().position(is_apart).map_or(line.len(), |at| number.end() + at);
    FILE_NAME.is_match(&line[start..end])
}

pub fn epoch(line: &[u8]) -> Option<u64> {
    str::from_utf8(&EPOCH.captures(line)?[1]).ok()?.parse().ok()
}

/// The latest lines, without their times.
#[derive(Clone, Default)]
pub struct RecentLines(VecDeque<u64>);

impl RecentLines {
    /// Whether the line may tell of work: it is no complaint, and no repeat.
    pub fn is_news(&mut self, line: &[u8]) -> bool {
        let line = line.trim_ascii();
        if line.is_empty() || COMPLAINT.is_match(line) {
            return false;
        }
        let hash = stable_hash(&TIME.replace_all(line, &b""[..]));
        let is_new = !self.0.contains(&hash);
        if is_new {
            self.0.push_back(hash);
            self.0.drain(..self.0.len().saturating_sub(REMEMBERED));
        }
        is_new
    }
}
