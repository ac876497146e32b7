//! Tells whether a script sees to its own resuming, in which case relume leaves it as it is.

use std::collections::BTreeSet;
use std::path::Path;

use super::script::{branch_commands, read_text};
use super::syntax::{self, is_named_by, unquoted};
use super::variables::Variables;

#[derive(Debug, PartialEq)]
pub enum SelfResuming {
    /// It reads the checkpoint that relume passes as `${from}`.
    FromVariable,
    /// It looks for the restart files that it writes under these names.
    FromFiles(Vec<String>),
}

/// The names of the files that a `restart` command writes, with `*` for the step.
pub fn restart_files(words: &[String]) -> Vec<String> {
    let name = |index: usize| unquoted(&words[index]).to_owned();
    match words.len() {
        0..=2 => Vec::new(),
        // Keywords come in pairs.
        count if count % 2 == 0 => vec![name(2), name(3)],
        _ if words[2].contains('*') => vec![name(2)],
        _ => vec![name(2) + ".*"],
    }
}

/// Looks at every line, whichever branches LAMMPS would take.
pub fn find(text: &str, folder: &Path, variables: Variables) -> Option<SelfResuming> {
    let mut seen = Seen::default();
    seen.look_at(text, folder, &mut variables.clone());
    if seen.reads_from && !seen.computes_from {
        return Some(SelfResuming::FromVariable);
    }
    let is_read = |written: &String| {
        seen.read
            .iter()
            .any(|read| is_named_by(read, written) || is_named_by(written, read) || read.contains('$'))
    };
    // With neither, it would run all of its steps again after the save.
    let takes_up = seen.has_conditional_read || seen.has_upto;
    (takes_up && seen.written.iter().any(is_read)).then_some(SelfResuming::FromFiles(seen.written))
}

#[derive(Default)]
struct Seen {
    files: BTreeSet<String>,
    reads_from: bool,
    /// `from` is a number of the script's own, such as the start of a ramp.
    computes_from: bool,
    /// What it reads before its first run or save.
    read: Vec<String>,
    written: Vec<String>,
    has_branched: bool,
    has_conditional_read: bool,
    has_upto: bool,
}

impl Seen {
    fn look_at(&mut self, text: &str, folder: &Path, variables: &mut Variables) {
        for (_, line) in syntax::lines(text) {
            let line = syntax::without_comment(&line);
            self.reads_from |= line.contains("${from}");
            let words = syntax::words(&variables.substituted(line));
            let word = |index: usize| words.get(index).map_or("", |word| unquoted(word));
            match word(0) {
                "variable" => {
                    self.computes_from |= (word(1), word(2)) == ("from", "equal");
                    variables.define(&words);
                }
                "if" => {
                    for command in branch_commands(&words) {
                        self.has_branched |= ["read_restart", "jump", "include"]
                            .iter()
                            .any(|name| command.trim().starts_with(name));
                        self.look_at(command, folder, variables);
                    }
                }
                "include" | "jump" if word(1) != "SELF" && self.files.insert(word(1).to_owned()) => {
                    self.look_at(&read_text(&folder.join(word(1))).unwrap_or_default(), folder, variables);
                }
                "read_restart" if self.written.is_empty() || self.has_branched => {
                    self.has_conditional_read |= self.has_branched;
                    self.read.push(word(1).to_owned());
                }
                "restart" => self.written.extend(restart_files(&words)),
                "write_restart" => self.written.push(word(1).to_owned()),
                "run" => self.has_upto |= words.iter().any(|word| word == "upto"),
                _ => {}
            }
        }
    }
}
