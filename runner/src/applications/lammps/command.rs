//! LAMMPS's command line, behind whatever launches it.

use std::path::Path;

use super::{Refusal, refusal};
use crate::applications::command_line::program_name;

/// With these, LAMMPS would not find the script's files where relume does.
const FOLDER_FLAGS: [&str; 5] = ["-wdir", "--wdir", "-wd", "--chdir", "--pwd"];
/// Of a wrapper, which is looked at only to choose a message.
const MOST_WRAPPER_BYTES: u64 = 64 << 10;

#[derive(Debug, Default, PartialEq)]
pub struct CommandLine {
    /// The launcher, the program, and the options that are not among the other fields.
    pub words: Vec<String>,
    /// Where the program stands among `words`.
    pub program_at: usize,
    pub input: Option<String>,
    pub log: Option<String>,
    pub screen: Option<String>,
    pub variables: Vec<(String, String)>,
    /// The first option under which relume cannot resume the job.
    unsupported: Option<String>,
}

fn is_lammps(word: &str) -> bool {
    let name = program_name(word);
    let is_script = [".sh", ".py"].iter().any(|ending| name.ends_with(ending));
    (name.starts_with("lmp") || name == "lammps") && !is_script && !word.contains(char::is_whitespace)
}

impl CommandLine {
    /// `None` unless one of the words is LAMMPS, and those after it are its options.
    pub fn parse(command: &[String]) -> Option<Self> {
        // In `srun -J lmp -n 2 lmp`, the first only seems to be the program.
        let found: Vec<_> = (0..command.len()).filter_map(|at| Self::with_program_at(command, at)).collect();
        found.into_iter().min_by_key(|line| line.unsupported.is_some())
    }

    fn with_program_at(command: &[String], at: usize) -> Option<Self> {
        let (launcher, mut options) = command.split_at(at + 1);
        let is_input = at > 0 && matches!(command[at - 1].as_str(), "-i" | "-in");
        if !is_lammps(&command[at]) || is_input {
            return None;
        }
        let changes_folder =
            |word: &&String| FOLDER_FLAGS.contains(&word.split('=').next().unwrap_or_default());
        let unsupported = launcher.iter().find(changes_folder).cloned();
        let mut line = Self { words: launcher.to_vec(), program_at: at, unsupported, ..Self::default() };
        while let [flag, rest @ ..] = options {
            // A variable's first value may be negative.
            let least = if matches!(flag.as_str(), "-v" | "-var") { 2 } else { 0 };
            let count = least + rest.get(least..)?.iter().take_while(|word| !word.starts_with('-')).count();
            let (option, rest) = options.split_at(1 + count);
            match (flag.strip_prefix('-')?, &option[1..]) {
                ("i" | "in", [file]) => line.input = Some(file.clone()),
                ("l" | "log", [file]) => line.log = Some(file.clone()),
                ("sc" | "screen", [file]) => line.screen = Some(file.clone()),
                ("v" | "var", [name, value, ..]) => {
                    line.variables.push((name.clone(), value.clone()));
                    line.words.extend_from_slice(option);
                }
                ("sf" | "suffix" | "pk" | "package" | "k" | "kokkos" | "e" | "echo", _)
                | ("c" | "cite" | "nc" | "nocite" | "nb" | "nonbuf", _) => {
                    line.words.extend_from_slice(option)
                }
                _ => line.unsupported = line.unsupported.or(Some(flag.clone())),
            }
            options = rest;
        }
        Some(line)
    }

    pub fn check(&self) -> Result<(), Refusal> {
        let Some(flag) = &self.unsupported else { return Ok(()) };
        Err(refusal(
            format!("relume cannot derive a script that resumes under {flag}"),
            "Leave that option out",
        ))
    }
}

/// Whether a shell's command line, or a script that the command names, starts LAMMPS.
pub fn is_wrapped(command: &[String], folder: &Path) -> bool {
    let starts_lammps = |text: &str| {
        let mut lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        lines.any(|line| {
            let mut after = line.split_whitespace().skip_while(|word| !is_lammps(word));
            after.any(|word| matches!(word, "-i" | "-in") || word.starts_with('<'))
        })
    };
    command.iter().any(|word| {
        let path = folder.join(word);
        let is_small_file = path.metadata().is_ok_and(|it| it.is_file() && it.len() <= MOST_WRAPPER_BYTES);
        starts_lammps(word)
            || (is_small_file && std::fs::read_to_string(path).is_ok_and(|it| starts_lammps(&it)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(command: &str) -> Option<CommandLine> {
        CommandLine::parse(&command.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn the_program_is_found_behind_a_launcher() {
        let line =
            parse("srun -J lmp -n 2 /opt/lmp_mpi -v T -5 -i lmp.in -sf omp -pk omp 2 -log none").unwrap();
        assert_eq!(line.words.join(" "), "srun -J lmp -n 2 /opt/lmp_mpi -v T -5 -sf omp -pk omp 2");
        assert_eq!((line.input.as_deref(), line.log.as_deref()), (Some("lmp.in"), Some("none")));
        assert_eq!(line.variables, [("T".to_owned(), "-5".to_owned())]);
        assert!(line.check().is_ok());
    }

    #[test]
    fn other_programs_are_not_lammps_and_partitions_are_refused() {
        assert_eq!([parse("python3 lmp_plot.py"), parse("lmp2arc in.x")], [None, None]);
        for command in ["lmp -p 4x1 -in in.neb", "mpirun -wdir a lmp -in in.x"] {
            assert!(parse(command).unwrap().check().is_err(), "{command}");
        }
    }
}
