//! The commands of a script in the order in which LAMMPS executes them, with includes and branches followed.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use super::syntax::{self, is_name_char, unquoted};
use super::variables::Variables;
use super::{Refusal, formula, refusal};

/// As in LAMMPS.
const MOST_NESTED_FILES: usize = 16;
const LOOP_EDIT: &str = "Write the passes out one after another, or give each its own job with -var";

#[derive(Clone, Debug)]
pub struct Command {
    /// The file and the line.
    pub place: String,
    /// As it is written.
    pub text: String,
    /// With their quotes, and with variables substituted. `${name}` stands for the value of a capture.
    pub words: Vec<String>,
    pub captures: Vec<Capture>,
}

/// A value that only the running simulation knows, such as `$(lx)`. LAMMPS notes it down for later attempts.
#[derive(Clone, Debug)]
pub struct Capture {
    /// Of the variable that holds it. An edit elsewhere in the script seldom changes it.
    pub name: String,
    pub substitution: String,
}

impl Command {
    /// Without its quotes. Empty if there is none.
    pub fn word(&self, index: usize) -> &str {
        self.words.get(index).map_or("", |word| unquoted(word))
    }

    pub fn name(&self) -> &str {
        self.word(0)
    }

    /// The index of the word after a keyword.
    pub fn after(&self, keyword: &str) -> Option<usize> {
        // A command's name and an ID are no keywords, nor is a fix's group or style.
        let skipped = if matches!(self.name(), "fix" | "compute") { 4 } else { 1 };
        self.words.iter().skip(skipped).rposition(|word| word == keyword).map(|index| skipped + index + 1)
    }

    pub fn option(&self, keyword: &str) -> Option<&str> {
        self.after(keyword).map(|index| self.word(index))
    }

    pub fn refuse(&self, problem: impl Display, edit: &str) -> Refusal {
        refusal(format_args!("{}: {problem}", self.place), edit)
    }
}

/// A branch of an `if`: its condition unless it is the `else`, and its commands.
type Branch<'a> = (Option<&'a str>, &'a [String]);

fn branches(words: &[String]) -> Vec<Branch<'_>> {
    let mut branches = Vec::new();
    let mut rest = words;
    while !rest.is_empty() {
        let end = rest[1..]
            .iter()
            .position(|word| word == "elif" || word == "else")
            .map_or(rest.len(), |at| at + 1);
        branches.extend(match &rest[..end] {
            [keyword, commands @ ..] if keyword == "else" => Some((None, commands)),
            [_, condition, then, commands @ ..] if then == "then" => {
                Some((Some(unquoted(condition)), commands))
            }
            [_, condition, commands @ ..] => Some((Some(unquoted(condition)), commands)),
            _ => None,
        });
        rest = &rest[end..];
    }
    branches
}

/// The text of each command in each branch of an `if`.
pub fn branch_commands(words: &[String]) -> impl Iterator<Item = &str> {
    branches(words).into_iter().flat_map(|(_, commands)| commands).map(|command| unquoted(command))
}

pub fn read_text(path: &Path) -> std::io::Result<String> {
    std::fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// `file` is what messages call the script.
pub fn commands(
    file: &str,
    text: &str,
    folder: &Path,
    variables: Variables,
) -> Result<Vec<Command>, Refusal> {
    let mut reader = Reader { folder, variables, commands: Vec::new(), captured: BTreeMap::new(), depth: 0 };
    reader.read_file(file, text)?;
    Ok(reader.commands)
}

/// Where LAMMPS goes after a command.
enum Next {
    Line,
    Label(Command),
    End,
}

struct Reader<'a> {
    folder: &'a Path,
    variables: Variables<'a>,
    commands: Vec<Command>,
    /// How often each name has been given to a capture.
    captured: BTreeMap<String, usize>,
    depth: usize,
}

impl Reader<'_> {
    fn read_file(&mut self, file: &str, text: &str) -> Result<Next, Refusal> {
        let mut lines = syntax::lines(text).into_iter();
        let mut labels = Vec::new();
        let label = |line: &str| match &syntax::words(syntax::without_comment(line))[..] {
            [name, label] if name == "label" => Some(label.clone()),
            _ => None,
        };
        while let Some((number, line)) = lines.next() {
            labels.extend(label(&line));
            match self.read_line(&format!("{file}:{number}"), &line)? {
                Next::Line => {}
                Next::End => return Ok(Next::End),
                Next::Label(jump) => {
                    let is_own = [file, "SELF"].contains(&jump.word(1));
                    let is_target = |label: &String| label == jump.word(2);
                    if !is_own {
                        return Err(
                            jump.refuse("relume does not follow a jump to another file", "Use `include`")
                        );
                    }
                    let mut skipped = lines.by_ref().filter_map(|(_, line)| label(&line));
                    if labels.iter().any(is_target) || !skipped.any(|label| is_target(&label)) {
                        return Err(jump.refuse(
                            "this jump makes a loop, and no restart file says which pass it is from",
                            LOOP_EDIT,
                        ));
                    }
                    labels.push(jump.word(2).to_owned());
                }
            }
        }
        Ok(Next::Line)
    }

    fn parse(&mut self, place: &str, text: &str) -> Command {
        let mut captures = Vec::new();
        let line = syntax::substitute(syntax::without_comment(text), |found| {
            self.variables.value(found).unwrap_or_else(|| {
                let stem: String = found.chars().filter(|&c| is_name_char(c)).take(32).collect();
                let count = self.captured.entry(stem.clone()).or_default();
                *count += 1;
                let name = format!("relume_{stem}_{count}");
                captures.push(Capture { name: name.clone(), substitution: found.to_owned() });
                format!("${{{name}}}")
            })
        });
        Command { place: place.to_owned(), text: text.to_owned(), words: syntax::words(&line), captures }
    }

    fn read_line(&mut self, place: &str, text: &str) -> Result<Next, Refusal> {
        let command = self.parse(place, text);
        match command.name() {
            "include" => return self.include(&command),
            "jump" => return Ok(Next::Label(command)),
            "next" => {
                return Err(command
                    .refuse("`next` counts the passes of a loop, which no restart file holds", LOOP_EDIT));
            }
            "quit" if matches!(command.word(1), "" | "0") => return Ok(Next::End),
            "if" if let Some(branch) = self.taken_branch(&command) => {
                for text in branch {
                    let next = self.read_line(place, unquoted(text))?;
                    if !matches!(next, Next::Line) {
                        return Ok(next);
                    }
                }
                return Ok(Next::Line);
            }
            "variable" => self.define(&command)?,
            _ => {}
        }
        self.commands.push(command);
        Ok(Next::Line)
    }

    fn define(&mut self, command: &Command) -> Result<(), Refusal> {
        if !self.variables.define(&command.words) {
            let problem = format!("relume cannot restore a variable of style `{}`", command.word(2));
            return Err(command.refuse(problem, "Use an index, string or equal variable"));
        }
        let hides_unknown = command.word(2) == "string"
            && self.variables.substituted(command.word(3)).replace("${relume_", "").contains('$');
        match hides_unknown {
            true => Err(command
                .refuse("relume cannot note a value that stands within quotes", "Leave out the quotes")),
            false => Ok(()),
        }
    }

    /// `None` if it depends on the simulation.
    fn taken_branch<'c>(&self, command: &'c Command) -> Option<&'c [String]> {
        if !command.captures.is_empty() {
            return None;
        }
        for (condition, commands) in branches(&command.words) {
            if condition.map_or(Some(true), |it| formula::holds(&self.variables.substituted(it)))? {
                return Some(commands);
            }
        }
        Some(&[])
    }

    fn include(&mut self, command: &Command) -> Result<Next, Refusal> {
        let file = command.word(1);
        let writes_it = |it: &Command| {
            it.name() != "shell" && [it.option("file"), it.option("append")].contains(&Some(file))
        };
        let is_written =
            self.commands.iter().any(|it| writes_it(it) || (it.name(), it.word(1)) == ("write_coeff", file));
        let text = match read_text(&self.folder.join(file)) {
            _ if is_written => Err("the script itself writes it".to_owned()),
            _ if self.depth == MOST_NESTED_FILES => Err("includes are nested too deeply".to_owned()),
            text => text.map_err(|cause| cause.to_string()),
        };
        let edit = "Put its commands in the place of this line";
        let text =
            text.map_err(|cause| command.refuse(format!("relume cannot read {file:?}: {cause}"), edit))?;
        self.depth += 1;
        let next = self.read_file(file, &text);
        self.depth -= 1;
        next
    }
}
