//! A sweep's task, whose row fills the `{column}`s of a job file.
//!
//! A value stays one argument. In the script of `sh -c` it would be read as code, so there a value that means anything
//! to a shell is given by way of a variable.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{JobFile, MAX_NAME_BYTES, PLACEHOLDER, Task};

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];
const INDEX: &str = "task";

/// A task, with the values of its row if it has one.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub task: Task,
    pub columns: &'a [String],
    pub values: &'a [String],
}

/// A column's title as it is compared: by its letters and digits, without case.
pub fn plain_title(title: &str) -> String {
    title.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Each `{name}` in the text, with its plain name. `${name}` is a shell's variable.
fn placeholders(text: &str) -> impl Iterator<Item = (Range<usize>, String)> {
    let is_of_title = |c: char| c.is_alphanumeric() || " _-.()/%".contains(c);
    text.match_indices('{').filter_map(move |(start, _)| {
        let rest = &text[start + 1..];
        let name = &rest[..rest.find(|c| !is_of_title(c))?];
        let is_placeholder =
            rest[name.len()..].starts_with('}') && name.trim() == name && !text[..start].ends_with('$');
        (is_placeholder && !name.is_empty()).then(|| (start..start + name.len() + 2, plain_title(name)))
    })
}

/// `value` gets each placeholder's plain name and the text before it, and gives what takes its place.
fn replace(text: &str, mut value: impl FnMut(&str, &str) -> Option<String>) -> String {
    let (mut filled, mut done) = (String::new(), 0);
    for (range, name) in placeholders(text) {
        if let Some(value) = value(&name, &text[..range.start]) {
            filled += &text[done..range.start];
            filled += &value;
            done = range.end;
        }
    }
    filled + &text[done..]
}

/// The place of the word that a shell in this command runs as a script.
fn script_at(words: &[String]) -> Option<usize> {
    let shell =
        words.iter().position(|word| SHELLS.contains(&word.rsplit('/').next().unwrap_or_default()))?;
    let is_c = |word: &String| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    let flag = shell + 1 + words[shell + 1..].iter().position(is_c)?;
    let is_option = |pair: &[String]| pair[1].starts_with(['-', '+']) || pair[0].ends_with('o');
    words[shell..=flag].windows(2).all(is_option).then_some(flag + 1)
}

/// The quote that is open at the end of a piece of shell script.
fn open_quote(script: &str) -> Option<char> {
    let (mut open, mut chars) = (None, script.chars());
    while let Some(c) = chars.next() {
        match (open, c) {
            (None | Some('"'), '\\') => _ = chars.next(),
            (None, '"' | '\'') => open = Some(c),
            (Some(quote), _) if quote == c => open = None,
            _ => {}
        }
    }
    open
}

fn variable_of(title: &str) -> String {
    let words = title.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name = Vec::from_iter(words).join("_");
    format!("RELUME_VALUE_{}", name.to_ascii_uppercase())
}

impl Row<'_> {
    fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|title| plain_title(title) == name).filter(|&at| at < self.values.len())
    }

    fn value(&self, name: &str) -> Option<String> {
        let index = || (name == INDEX).then(|| self.task.0.to_string());
        self.column(name).map(|at| self.values[at].clone()).or_else(index)
    }

    pub fn fill(&self, text: &str) -> String {
        replace(text, |name, _| self.value(name))
    }

    /// Titles that differ only in letters beyond ASCII would share a name, so each column also has one by its number.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let by_title = self.columns.iter().map(|title| variable_of(title));
        let by_number = (1..).map(|number| format!("RELUME_COLUMN_{number}"));
        let values = || self.values.iter().cloned();
        let index = ("RELUME_TASK".into(), self.task.0.to_string());
        by_title.zip(values()).chain(by_number.zip(values())).chain([index]).collect()
    }

    fn in_script(&self, name: &str, before: &str) -> Option<String> {
        let value = self.value(name)?;
        let is_inert = |c: char| c.is_alphanumeric() || "_-+.,/:=@%".contains(c);
        if !value.is_empty() && value.chars().all(is_inert) {
            return Some(value);
        }
        let variable = format!("${{RELUME_COLUMN_{}}}", self.column(name)? + 1);
        Some(match open_quote(before) {
            None => format!("\"{variable}\""),
            Some('"') => variable,
            Some(_) => format!("'\"{variable}\"'"),
        })
    }

    /// `kept` is the plain name of a placeholder that is left.
    fn fill_words(&self, words: &mut [String], kept: &str) {
        let script = script_at(words);
        for (at, word) in words.iter_mut().enumerate() {
            // A script that is one placeholder comes from a column of commands.
            let is_code =
                script == Some(at) && placeholders(word).next().is_some_and(|it| it.0 != (0..word.len()));
            *word = replace(word, |name, before| match name {
                _ if name == kept => None,
                _ if is_code => self.in_script(name, before),
                _ => self.value(name),
            });
        }
    }
}

/// The name of a sweep whose tasks' names are made of this one: `melt` for `melt-{temp}`.
pub fn sweep_name(name: &str) -> String {
    let bare = replace(name, |_, _| Some(String::new()));
    let bare = bare.trim_matches(|c: char| "-_.= ".contains(c));
    if bare.is_empty() { "sweep".into() } else { bare.into() }
}

impl JobFile {
    /// The plain names of the placeholders in the settings that a row fills.
    pub fn placeholders(&self) -> Vec<String> {
        let mut written = self.written.clone();
        let texts = super::task::texts(&mut written);
        let texts = texts.iter().map(|text| text.as_str()).chain(self.written.name.as_deref());
        let mut names: Vec<_> = texts.flat_map(placeholders).map(|(_, name)| name).collect();
        names.sort();
        names.dedup();
        names
    }

    /// Makes this the file of one task of the sweep that has this name.
    pub fn assign_row(&mut self, sweep: &str, row: Row) {
        let written = &mut self.written;
        let own_name = written
            .name
            .as_deref()
            .map(|name| row.fill(name))
            .filter(|name| Some(name) != written.name.as_ref());
        let name = own_name.filter(|name| !name.trim().is_empty() && name.len() <= MAX_NAME_BYTES);
        written.name = Some(name.unwrap_or_else(|| task_name(sweep, row.task.0)));
        row.fill_words(&mut written.command, "");
        for words in written.resume.iter_mut().chain(&mut written.resume_args) {
            row.fill_words(words, &plain_title(PLACEHOLDER));
        }
        if let Some(log) = &mut written.progress.log {
            *log = row.fill(log);
        }
        if let Some(checkpoint) = &mut written.checkpoint {
            for glob in checkpoint.path.iter_mut().flat_map(super::Paths::as_mut_slice) {
                *glob = replace(glob, |name, _| row.value(name).map(|value| glob::Pattern::escape(&value)));
            }
            if let Some(request) = &mut checkpoint.request {
                if let Some(words) = &mut request.command {
                    row.fill_words(words, "");
                }
                if let Some(file) = &mut request.file {
                    *file = row.fill(file);
                }
            }
        }
        self.task = Some(row.task);
        self.is_name_final = true;
    }
}

/// That of a task whose job file makes it none.
pub fn task_name(sweep: &str, task: u32) -> String {
    let ending = format!("-{task}");
    format!("{}{ending}", &sweep[..sweep.floor_char_boundary(MAX_NAME_BYTES - ending.len())])
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const ODD: &str = "a b'\"; $(touch x) `id` \\ * {seed} {task}\n";

    fn filled(text: &str, value: &str) -> (JobFile, BTreeMap<String, String>) {
        let mut file = JobFile::from_text(Path::new("/job.toml"), text).unwrap();
        let (columns, values) = (["Learning Rate".into(), "seed".into()], [value.into(), "7".into()]);
        let row = Row { task: Task(3), columns: &columns, values: &values };
        file.assign_row("job", row);
        (file, row.variables())
    }

    #[test]
    fn a_value_stays_one_argument_and_is_filled_in_once() {
        let (file, _) =
            filled("command = ['p', '--lr={learning_rate}', '{SEED}{task}', '${seed}', '{print}']", ODD);
        assert_eq!(file.written.command, ["p", &format!("--lr={ODD}"), "73", "${seed}", "{print}"]);
    }

    #[test]
    fn in_a_shells_script_a_value_stays_text_whatever_quotes_are_around_it() {
        let script = r#"printf '<%s>' {learning rate} "x{learning rate}" 'y{learning rate}' $(({seed} + 1))"#;
        for (shell, value) in
            [("'sh', '-ec'", ODD), ("'bash', '-o', 'pipefail', '-c'", ""), ("'env', 'sh', '-c'", "0.1")]
        {
            let (file, variables) =
                filled(&format!("command = [{shell}, {}]", toml::Value::from(script)), value);
            let words = file.written.command;
            let output =
                std::process::Command::new(&words[0]).args(&words[1..]).envs(variables).output().unwrap();
            assert_eq!(
                String::from_utf8(output.stdout).unwrap(),
                format!("<{value}><x{value}><y{value}><8>")
            );
        }
        assert_eq!(
            filled("command = ['sh', '-c', '{learning rate}']", "a | b").0.written.command[2],
            "a | b"
        );
        assert_eq!(
            filled("command = ['sh', 'run.sh', '-c', 'x{learning rate}']", "a b").0.written.command[3],
            "xa b"
        );
    }

    #[test]
    fn a_value_is_no_wildcard_in_a_checkpoints_path() {
        let job = filled("command = ['p']\ncheckpoint.path = '{learning rate}/s.*'", "[1]")
            .0
            .resolve_by_format()
            .unwrap();
        assert!(glob::Pattern::new(&job.checkpoint.unwrap().paths[0]).unwrap().matches("[1]/s.5"));
    }

    #[test]
    fn each_task_has_a_name() {
        let name =
            |line: &str| filled(&format!("{line}\ncommand = ['p']"), "").0.resolve_by_format().unwrap().name;
        assert_eq!(
            ["", "name = 'm-{seed}'", "name = '{learning rate}'"].map(name),
            ["job-3", "m-7", "job-3"]
        );
        assert_eq!(["m-{seed}", "{seed}", "m"].map(sweep_name), ["m", "sweep", "m"]);
    }
}
