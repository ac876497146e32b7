//! The job file: what to run, how it saves, and how it shows progress.

mod defaults;
mod file;
mod layout;
mod needs;
mod notify;
mod resolve;
mod row;
mod task;
#[cfg(test)]
mod tests;
mod written;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use regex::bytes::Regex;

use crate::event::Allows;
use crate::settings_file::SettingsError;
use crate::text::word_enum;
pub use defaults::Defaults;
pub use file::JobFile;
pub use layout::{Launch, Layout, OnLagging, WrittenLayout};
pub use needs::{WrittenNeeds, WrittenResources};
pub use notify::{Notify, Occasion};
pub use row::{Row, plain_title, sweep_name, task_name};
pub use task::{TASK_PLACEHOLDER, Task};
pub use written::{Paths, Written, WrittenCheckpoint, WrittenRequest};

/// Stands for the checkpoint's path in `resume` and `resume_args`.
pub const PLACEHOLDER: &str = "{checkpoint}";

/// With a number, the name of a folder that CRIU has saved into.
pub const DUMP_PREFIX: &str = "dump-";

pub const MAX_NAME_BYTES: usize = 200;

/// A job with every default filled in.
#[derive(Clone, Debug)]
pub struct Job {
    pub name: String,
    /// The working directory, and where relative paths start.
    pub folder: PathBuf,
    pub command: Vec<String>,
    /// The whole command of an attempt that resumes.
    pub resume: Vec<String>,
    pub memory_limit_bytes: Option<u64>,
    /// Restarts in a row without progress. `None` if the job is never restarted.
    pub max_restarts: Option<u32>,
    /// From the TERM that ends an attempt to the KILL.
    pub stop_timeout: Duration,
    pub checkpoint: Option<Checkpoint>,
    pub progress: Progress,
    pub slurm_requeue: bool,
    /// In place of the runner's own.
    pub environment: Option<BTreeMap<String, String>>,
}

word_enum! {
    Format {
        Files = "files",
        Lammps = "lammps",
        Gromacs = "gromacs",
        Torch = "torch",
        TorchDcp = "torch-dcp",
        HuggingFace = "huggingface",
        Orbax = "orbax",
        Criu = "criu",
        Lightning = "lightning",
        OpenMm = "openmm",
        OpenFoam = "openfoam",
        Cp2k = "cp2k",
        /// That of the application which the command runs. A runner replaces it before the job starts.
        Auto = "auto",
    }
}

word_enum! {
    /// What becomes of an attempt that was given a checkpoint, and was seen to begin again.
    #[derive(Default)]
    IfIgnored {
        #[default]
        Stop = "stop",
        Continue = "continue",
    }
}

#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub format: Format,
    /// Globs. With none, the job announces its checkpoints on the notify socket.
    pub paths: Vec<String>,
    /// They are the format's guess, and may match the checkpoints of other runs too.
    pub are_paths_guessed: bool,
    pub request: Option<Request>,
    pub interval: Interval,
    /// How long plain files must be at rest.
    pub settle: Duration,
    /// The longest that a save may show no sign of life.
    pub save_within: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub by: RequestBy,
    /// The job exits after such a save.
    pub stops: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RequestBy {
    Signal {
        number: i32,
        to: Target,
    },
    Command(Vec<String>),
    File(PathBuf),
    /// CRIU saves the job's processes into a new folder below this one.
    Dump(PathBuf),
}

word_enum! {
    Target {
        /// The process that `command` started.
        Command = "command",
        Ranks = "ranks",
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interval {
    Auto,
    Every(Duration),
    Never,
}

#[derive(Clone, Debug)]
pub struct Progress {
    pub log: Option<PathBuf>,
    /// Matches line by line; its first group is a step count.
    pub pattern: Option<Regex>,
    /// The format's guess at what a script prints, so that other output counts as progress too.
    pub is_pattern_guessed: bool,
    pub total: Option<u64>,
    /// `None` leaves it to the diagnoser to learn the job's rhythm.
    pub stall_after: Option<Duration>,
    /// The limit on the time to an attempt's first progress.
    pub start_within: Option<Duration>,
}

impl Job {
    /// Reads a job file, if there is one, lets `overrides` apply the command line, and checks the whole.
    pub fn load(path: Option<&Path>, overrides: impl FnOnce(&mut Written)) -> Result<Self, SettingsError> {
        let mut file = JobFile::read(path)?;
        overrides(&mut file.written);
        file.resolve_by_format()
    }

    /// Checks a job file and gives its text too, for a node to run it from.
    pub fn load_with_text(path: &Path) -> Result<(Self, String), SettingsError> {
        let file = JobFile::read(Some(path))?;
        Ok((file.resolve_by_format()?, file.text().to_owned()))
    }

    /// The job whose file at `path` held `text`. Its folder must exist.
    pub fn from_text(path: &Path, text: &str) -> Result<Self, SettingsError> {
        JobFile::from_text(path, text)?.resolve_by_format()
    }

    /// The command of an attempt that resumes from `checkpoint`, or of one that starts from the beginning.
    pub fn command_from(&self, checkpoint: Option<&str>) -> Vec<String> {
        match checkpoint {
            Some(path) => self.resume.iter().map(|word| word.replace(PLACEHOLDER, path)).collect(),
            None => self.command.clone(),
        }
    }

    pub fn format(&self) -> Format {
        self.checkpoint.as_ref().map_or(Format::Files, |checkpoint| checkpoint.format)
    }

    pub fn request(&self) -> Option<&Request> {
        self.checkpoint.as_ref()?.request.as_ref()
    }

    pub fn allows(&self, observe: bool) -> Allows {
        Allows {
            actions: !observe,
            by_hand: true,
            requeue: false,
            gpu_fault: true,
            auto_interval: self
                .checkpoint
                .as_ref()
                .is_some_and(|it| it.interval == Interval::Auto && it.request.is_some()),
            restart: self.max_restarts.is_some_and(|restarts| restarts > 0),
            resume: self.checkpoint.is_some(),
            checkpoint: self.request().is_some_and(|request| !request.stops),
            stop_to_save: self.request().is_some_and(|request| request.stops),
        }
    }
}
