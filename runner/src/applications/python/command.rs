//! What the words of a command, or of a line in a shell script, say of the Python that it runs.

use std::sync::LazyLock;

use regex::Regex;

use crate::applications::command_line::program_name;

static INTERPRETER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^python[\d.]*t?$").unwrap());
/// They run a command where neither the workspace nor the runner's socket is.
const ELSEWHERE: [&str; 4] = ["docker", "podman", "ssh", "sbatch"];
const PYTHON_PATH: &str = "PYTHONPATH=";

pub fn is_interpreter(word: &str) -> bool {
    INTERPRETER.is_match(program_name(word))
}

/// Why the Python that these words start would not load a `sitecustomize` from `PYTHONPATH`, and what to change.
pub fn obstacle(words: &[String]) -> Option<String> {
    let starts_python = |word: &String| is_interpreter(word) || word.ends_with(".py");
    let (before, rest) = words.split_at(words.iter().position(starts_python)?);
    if let Some(option) = isolating_option(&rest[1..])
        && is_interpreter(&rest[0])
    {
        return Some(format!("it is started with -{option}; leave that option out"));
    }
    before.iter().enumerate().find_map(|(at, word)| {
        let previous = at.checked_sub(1).map_or("", |at| program_name(&before[at]));
        let clears = match word.as_str() {
            "-i" | "-" | "--ignore-environment" => previous == "env",
            "PYTHONPATH" => previous == "-u",
            "--cleanenv" | "--containall" | "--unset=PYTHONPATH" => true,
            _ => word.strip_prefix("--export=").is_some_and(|list| !list.to_uppercase().starts_with("ALL")),
        };
        if clears {
            Some(format!("{word} takes PYTHONPATH away from it; leave that out"))
        } else {
            let is_elsewhere = ELSEWHERE.contains(&program_name(word));
            is_elsewhere.then(|| format!("{word} starts it elsewhere; put `relume run` there instead"))
        }
    })
}

/// The interpreter's options end at its script, its `-m` or its `-c`.
fn isolating_option(arguments: &[String]) -> Option<char> {
    let mut arguments = arguments.iter();
    while let Some(letters) = arguments.next()?.strip_prefix('-') {
        for (at, letter) in letters.char_indices() {
            match letter {
                'I' | 'E' | 'S' => return Some(letter),
                'm' | 'c' => return None,
                '-' => break,
                'W' | 'X' => {
                    if at + 1 == letters.len() {
                        arguments.next();
                    }
                    break;
                }
                _ => {}
            }
        }
    }
    None
}

/// The value that a word gives to `PYTHONPATH`.
pub fn python_path(word: &str) -> Option<&str> {
    word.strip_prefix(PYTHON_PATH)
}

/// An empty entry would put the working directory on the path.
pub fn prepended(folder: &str, path: &str) -> String {
    if path.is_empty() { folder.to_owned() } else { format!("{folder}:{path}") }
}

/// For a command such as `env PYTHONPATH=src python train.py`.
pub fn keep_on_python_path(command: &mut [String], folder: &str) {
    for word in command.iter_mut().filter(|word| !word.contains(char::is_whitespace)) {
        if let Some(path) = python_path(word) {
            *word = format!("{PYTHON_PATH}{}", prepended(folder, path));
        }
    }
}

/// The commands of a shell script, each as its words without their quotes. Nothing is expanded.
pub fn shell_commands(script: &str) -> Vec<Vec<String>> {
    let joined = script.replace("\\\n", " ");
    let code = joined.lines().filter(|line| !line.trim_start().starts_with('#'));
    let commands = code.flat_map(|line| line.split(" #").next().unwrap_or_default().split([';', '&', '|']));
    commands.map(|text| text.split_whitespace().map(|word| word.replace(['"', '\''], "")).collect()).collect()
}
