//! Reading a command that may have launchers and wrappers before its program.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use relume_protocol::job_file::Target;

use super::adapter::Refusal;

/// They pass no signal on as it is.
const LAUNCHERS: [&str; 7] = ["mpirun", "mpiexec", "orterun", "srun", "aprun", "jsrun", "ibrun"];
/// With these, a launcher or `env` starts the program in another folder.
const FOLDER_FLAGS: [&str; 7] = ["-wdir", "--wdir", "-wd", "--wd", "--chdir", "-D", "-C"];

/// The last part of a path.
pub fn program_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or_default()
}

/// Where a signal must go to reach a program that has these words before it.
pub fn signal_target(wrappers: &[String]) -> Target {
    let is_launcher = |word: &String| LAUNCHERS.iter().any(|name| program_name(word).starts_with(name));
    if wrappers.iter().any(is_launcher) { Target::Ranks } else { Target::Command }
}

/// The name and the value of `NAME=VALUE`.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    word.split_once('=').filter(|(name, _)| is_name(name))
}

/// The variables of a program that has these words before it, as in `env A=1` or `mpirun -x A=1`.
pub fn environment_after(
    wrappers: &[String],
    inherited: &BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    let mut variables = inherited.clone();
    for (name, value) in wrappers.iter().filter_map(|word| assignment(word)) {
        variables.insert(name.into(), value.into());
    }
    variables
}

/// Refuses a command that does not run just one program, in the job's own folder. The program is `command[at]`.
pub fn check_launch(command: &[String], at: usize) -> Result<(), Refusal> {
    let mut wrapper = "";
    for word in &command[..at] {
        if LAUNCHERS.iter().any(|name| program_name(word).starts_with(name)) || program_name(word) == "env" {
            wrapper = program_name(word);
        }
        let flag = word.split('=').next().unwrap_or_default();
        let changes_folder = match flag {
            "-C" => wrapper == "env",
            "-D" => wrapper == "srun",
            _ => FOLDER_FLAGS.contains(&flag),
        };
        if changes_folder {
            return Err(Refusal(format!(
                "with {flag}, the job's files are in another folder; leave it out, and run relume in that folder"
            )));
        }
    }
    if command.iter().any(|word| word == ":") {
        return Err(Refusal(
            "the command starts several programs (`:`); give one program to the launcher".into(),
        ));
    }
    Ok(())
}

/// The file that a command's first word would run.
pub fn find_program(word: &str, folder: &Path, search_path: Option<&String>) -> Option<PathBuf> {
    let is_executable =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    if word.contains('/') {
        return Some(folder.join(word)).filter(is_executable);
    }
    std::env::split_paths(search_path?).map(|entry| folder.join(entry).join(word)).find(is_executable)
}

/// Text that a shell reads as this one word.
pub fn quote_for_shell(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./,:+".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapper_sets_variables_and_its_flags_do_not() {
        let variables = |pairs: &[(&str, &str)]| pairs.iter().map(|&(a, b)| (a.into(), b.into())).collect();
        let wrappers = ["env", "A=new=1", "mpirun", "--np=2", "-x", "C="].map(String::from);
        assert_eq!(
            environment_after(&wrappers, &variables(&[("A", "old"), ("B", "kept")])),
            variables(&[("A", "new=1"), ("B", "kept"), ("C", "")])
        );
    }

    #[test]
    fn a_launcher_that_changes_the_folder_is_refused() {
        for (wrappers, is_accepted) in [
            ("nice -n 5 env A=1", true),
            ("srun -C gpu", true),
            ("numactl -C 0-3", true),
            ("env -C there", false),
            ("srun --chdir=there", false),
            ("mpirun -np 2 -wdir there", false),
        ] {
            let command: Vec<String> = wrappers.split(' ').chain(["app"]).map(String::from).collect();
            assert_eq!(check_launch(&command, command.len() - 1).is_ok(), is_accepted, "{wrappers}");
        }
    }
}
