//! The commands of a script that write to files, and in which layout.

use super::plan::{Entry, Role};
use super::script::Command;
use super::{Refusal, styles};

#[derive(Clone, Debug, PartialEq)]
pub enum Layout {
    /// So many lines, written when the command is given.
    Lines(usize),
    /// A table of forces, written before the first run.
    ForceTable,
    /// Frames that begin with `ITEM: TIMESTEP`.
    Dump,
    Xyz,
    /// Of `fix print`: a title, and a text at each multiple of the period.
    Printed {
        period: u64,
        title_lines: usize,
        lines: usize,
    },
    /// Of `fix ave/*`: titles, and lines that begin with the step. With rows, their number comes second.
    Averages {
        has_rows: bool,
    },
}

#[derive(Debug)]
pub struct Writer {
    /// The index of its command.
    pub at: usize,
    /// In a dump's, `%` stands for a rank.
    pub path: String,
    /// Otherwise it empties the file.
    pub appends: bool,
    pub layout: Layout,
}

impl Layout {
    /// LAMMPS cannot make such a fix go on in its file.
    pub fn is_of_fix(&self) -> bool {
        matches!(self, Self::Printed { .. } | Self::Averages { .. })
    }

    pub fn is_written_in_runs(&self) -> bool {
        !matches!(self, Self::Lines(_) | Self::ForceTable)
    }
}

/// The index of the word that names the file of a `print` or a fix.
pub fn file_word(command: &Command) -> Option<usize> {
    command.after("file").max(command.after("append"))
}

pub fn writers(entries: &[Entry]) -> Result<Vec<Writer>, Refusal> {
    let mut writers: Vec<Writer> = Vec::new();
    for (at, Entry { command, .. }) in entries.iter().enumerate() {
        let writer = |path: &str, appends, layout| Writer {
            at,
            path: path.trim_start_matches("./").into(),
            appends,
            layout,
        };
        let with_file = |layout| {
            file_word(command)
                .map(|index| writer(command.word(index), command.word(index - 1) == "append", layout))
        };
        let lines_of = |text: &str| text.split('\n').count();
        match command.name() {
            "print" => writers.extend(with_file(Layout::Lines(lines_of(command.word(1))))),
            "shell" if command.word(1) == "rm" => {
                writers.extend(
                    (2..command.words.len()).map(|it| writer(command.word(it), false, Layout::Lines(0))),
                );
            }
            "pair_write" | "bond_write" if !entries[..at].iter().any(|entry| entry.role == Role::Run) => {
                let file = command.word(if command.name() == "pair_write" { 7 } else { 5 });
                writers.push(writer(file, true, Layout::ForceTable));
            }
            "pair_write" | "bond_write" => {
                return Err(command.refuse("it would add its table twice", "Move it before the first run"));
            }
            "write_dump" if command.option("append") == Some("yes") => {
                return Err(command.refuse("it would add its frame twice", "Leave out `append yes`"));
            }
            "fix" if styles::style(command) == "print" && file_word(command).is_some() => {
                let problem = "relume cannot count the lines that this fix has written";
                let period = command.word(4).parse().ok().filter(|&period| period > 0);
                writers.extend(with_file(Layout::Printed {
                    period: period.ok_or_else(|| command.refuse(problem, "Give its period as a number"))?,
                    title_lines: lines_of(command.option("title").unwrap_or_default()),
                    lines: lines_of(command.word(5)),
                }));
            }
            "fix" if styles::style(command).starts_with("ave/") => {
                let has_rows =
                    styles::style(command) != "ave/time" || command.option("mode") == Some("vector");
                writers.extend(with_file(Layout::Averages { has_rows }));
            }
            // With `*`, each frame has a file of its own, which is simply written again.
            "dump" if !command.word(5).contains('*') => {
                let appends = dump_option(entries, at, "append").is_some_and(|(_, value)| value == "yes");
                writers.push(writer(command.word(5), appends, dump_layout(entries, at)?));
            }
            _ => {}
        }
    }
    check_turns(entries, &writers)?;
    Ok(writers)
}

/// The last `dump_modify` that has this keyword for the dump at `at`, and its value.
fn dump_option<'a>(entries: &'a [Entry], at: usize, keyword: &str) -> Option<(&'a Command, &'a str)> {
    let later = &entries[at + 1..entries[at].until.unwrap_or(entries.len())];
    let modifications = later.iter().filter(|entry| entry.subject == entries[at].subject);
    modifications.filter_map(|entry| Some((&entry.command, entry.command.option(keyword)?))).next_back()
}

fn dump_layout(entries: &[Entry], at: usize) -> Result<Layout, Refusal> {
    for keyword in ["flush", "header"] {
        if let Some((command, "no")) = dump_option(entries, at, keyword) {
            let problem = "relume could not tell which frames a killed job has written";
            return Err(command.refuse(problem, &format!("Leave out `{keyword} no`")));
        }
    }
    let dump = &entries[at].command;
    let is_text = ![".gz", ".zst", ".bin", ".lammpsbin"].iter().any(|ending| dump.word(5).ends_with(ending));
    match dump.word(3) {
        "atom" | "custom" | "local" if is_text => Ok(Layout::Dump),
        "xyz" if is_text => Ok(Layout::Xyz),
        _ => Err(dump.refuse(
            "relume can go on only in a dump of style atom, custom, local or xyz that is plain text",
            "Use one of those, or put * in the file's name",
        )),
    }
}

/// Lines can be told apart only if one command writes to a file at a time.
fn check_turns(entries: &[Entry], writers: &[Writer]) -> Result<(), Refusal> {
    for (index, writer) in writers.iter().enumerate().filter(|(_, writer)| writer.path != "/dev/null") {
        let is_rival = |earlier: &&Writer| {
            earlier.path == writer.path
                && earlier.layout.is_written_in_runs()
                && entries[earlier.at].is_in_effect_at(writer.at)
        };
        if let Some(earlier) = writers[..index].iter().find(is_rival) {
            let problem =
                format!("{} is still writing to {:?}", entries[earlier.at].command.place, writer.path);
            return Err(entries[writer.at].command.refuse(problem, "Give each a file of its own"));
        }
    }
    Ok(())
}
