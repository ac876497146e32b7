//! What is usual for an application, as far as its format and its command line tell.

use super::{Format, PLACEHOLDER, Request, RequestBy, Target};

/// They pass no signal on as it is, so a request goes to their ranks.
const LAUNCHERS: [&str; 7] = ["mpirun", "mpiexec", "orterun", "srun", "aprun", "jsrun", "ibrun"];
/// LAMMPS's three layouts: the step and another number, the heading of `thermo_style multi`, and a row of YAML.
const THERMO_STEP: &str = r"^(?:\s*(\d+)\s+[-+.\d]|-+ Step +(\d+) -| +- \[ *(\d+),)";
const PRINTED_STEP: &str = r"(?i-u)(?:\b|_)(?:step|iter|iteration)[ :=\[#]{1,4}(\d+)";

/// The settings that apply where a job file has none.
#[derive(Clone, Debug, Default)]
pub struct Defaults {
    pub paths: Vec<String>,
    pub are_paths_guessed: bool,
    /// The last word stands for the checkpoint. If the command has the first already, it is replaced.
    pub resume_args: &'static [&'static str],
    pub request: Option<Request>,
    pub log: Option<String>,
    pub pattern: Option<&'static str>,
    pub is_pattern_guessed: bool,
    pub total: Option<u64>,
}

impl Defaults {
    pub fn of(format: Format, command: &[String]) -> Self {
        match format {
            Format::Files
            | Format::Criu
            | Format::Auto
            | Format::Lightning
            | Format::OpenMm
            | Format::OpenFoam
            | Format::Cp2k => Self::default(),
            Format::Lammps => Self {
                paths: owned(&["*.rst", "*restart*", "*/*.rst", "*/*restart*"]),
                resume_args: &["-var", "from", PLACEHOLDER],
                pattern: Some(THERMO_STEP),
                ..Self::default()
            },
            Format::Gromacs => gromacs(command),
            Format::Torch => script(&[
                "*ckpt*.pt*",
                "*checkpoint*.pt*",
                "snapshot*.pt*",
                "*.ckpt",
                "*/*ckpt*.pt*",
                "*/*checkpoint*.pt*",
                "*/*.ckpt",
                "ck*/*.pt*",
                "checkpoint*/*.pt*",
                "lightning_logs/*/checkpoints/*.ckpt",
            ]),
            Format::TorchDcp => script(&["ck*", "checkpoint*", "ck*/*", "checkpoint*/*", "*/checkpoint*/*"]),
            Format::Orbax => script(&["ck*/*[0-9]*", "checkpoint*/*[0-9]*", "*/checkpoint*/*[0-9]*"]),
            Format::HuggingFace => huggingface(command),
        }
    }

    /// The command of an attempt that resumes.
    pub fn resume(&self, command: &[String]) -> Vec<String> {
        let mut words = command.to_vec();
        if let [flag, PLACEHOLDER] = self.resume_args {
            while let Some(at) = words.iter().position(|word| word.split('=').next() == Some(flag)) {
                let has_value =
                    words[at] == *flag && words.get(at + 1).is_some_and(|next| !next.starts_with('-'));
                words.drain(at..=at + usize::from(has_value));
            }
        }
        [words, owned(self.resume_args)].concat()
    }
}

fn owned(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.to_owned()).collect()
}

/// The value of `FLAG VALUE` or `FLAG=VALUE`.
fn option<'a>(command: &'a [String], flag: &str) -> Option<&'a str> {
    command.iter().enumerate().rev().find_map(|(at, word)| match word.strip_prefix(flag)? {
        "" => command.get(at + 1).map(String::as_str).filter(|value| !value.starts_with('-')),
        rest => rest.strip_prefix('='),
    })
}

/// A program of the user's own, of which only the library is known.
fn script(paths: &[&str]) -> Defaults {
    Defaults {
        paths: owned(paths),
        are_paths_guessed: true,
        pattern: Some(PRINTED_STEP),
        is_pattern_guessed: true,
        ..Defaults::default()
    }
}

fn huggingface(command: &[String]) -> Defaults {
    let defaults = Defaults {
        resume_args: &["--resume_from_checkpoint", PLACEHOLDER],
        // The Trainer's progress bar.
        pattern: Some(r"^ *\d+%\|[^|]*\| *(\d+)/\d+"),
        ..script(&["checkpoint-*", "*/checkpoint-*"])
    };
    match option(command, "--output_dir").or_else(|| option(command, "--output-dir")) {
        Some(folder) => Defaults {
            paths: vec![format!("{}/checkpoint-*", glob::Pattern::escape(folder.trim_end_matches('/')))],
            are_paths_guessed: false,
            ..defaults
        },
        None => defaults,
    }
}

fn gromacs(command: &[String]) -> Defaults {
    let defaults = Defaults { resume_args: &["-cpi", PLACEHOLDER], ..Defaults::default() };
    let program = |word: &String| word.rsplit('/').next().unwrap_or_default().to_owned();
    // A script hides the names of the files, and would die of the signal.
    let Some(at) = command.iter().position(|word| program(word).starts_with("mdrun")) else {
        return Defaults { paths: owned(&["*.cpt"]), ..defaults };
    };
    let (launcher, flags) = command.split_at(at);
    let stem = |flag, ending, default| {
        let name = option(flags, flag).or_else(|| option(flags, "-deffnm")).unwrap_or(default);
        name.strip_suffix(ending).unwrap_or(name)
    };
    let state = glob::Pattern::escape(stem("-cpo", ".cpt", "state"));
    let is_launched =
        launcher.iter().any(|word| LAUNCHERS.iter().any(|name| program(word).starts_with(name)));
    let to = if is_launched { Target::Ranks } else { Target::Command };
    // With `-noappend`, each attempt has a log of another name.
    let has_one_log = !flags.iter().any(|word| word == "-noappend");
    Defaults {
        paths: ["", "_prev", "_step*"].map(|ending| format!("{state}{ending}.cpt")).into(),
        request: Some(Request { by: RequestBy::Signal { number: libc::SIGTERM, to }, stops: true }),
        log: has_one_log.then(|| format!("{}.log", stem("-g", ".log", "md"))),
        // The line below "Step Time".
        pattern: has_one_log.then_some(r"^ +(\d+) +\d+\.\d{5}$"),
        ..defaults
    }
}
