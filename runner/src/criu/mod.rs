//! Saving and restoring a job that knows nothing of it, through CRIU.
//!
//! The runner starts its own binary for each piece of work. As the [`cradle`], that is the attempt's first process, and
//! the job's processes are one session below it. As [`dump`], it is the request command.
//!
//! Invariants:
//! - A dump has a manifest only once its images are on disk, and the job is killed only after that.
//! - A dump that fails leaves the job running.
//! - Only folders that hold [`MARK`] are ever deleted, and no file of the job's is cut back for a restore.

mod cradle;
mod dump;
mod grown;
mod trial;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

pub use trial::{CriuError, trial};

/// The first argument with which either binary does this work.
pub const SUBCOMMAND: &str = "criu-helper";
/// The first file in each dump.
const MARK: &str = "made-by-relume";

/// Does what the arguments after [`SUBCOMMAND`] say.
pub fn help(args: &[OsString]) -> ExitCode {
    let _ = rustix::thread::set_name(c"relume-criu");
    let result = match args {
        [verb, command @ ..] if verb == "start" => cradle::start(command),
        [verb, folder] if verb == "restore" => cradle::restore(Path::new(folder)),
        [verb, folder, cradle, then] if verb == "dump" => {
            dump::dump(Path::new(folder), &cradle.to_string_lossy(), then == "kill")
                .map(|()| ExitCode::SUCCESS)
        }
        _ => Err(io::Error::other("only relume itself runs this command")),
    };
    result.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "relume: {}", relume_protocol::text::Plain(error));
        ExitCode::FAILURE
    })
}

/// Not the binary's path, which an upgrade may have given to another release.
fn helper(words: &[&str]) -> Vec<String> {
    ["/proc/self/exe", SUBCOMMAND].iter().chain(words).map(|&word| word.to_owned()).collect()
}

/// The command of an attempt.
pub(crate) fn attempt_command(command: &[String], resume: Option<&Path>) -> Vec<String> {
    match resume {
        Some(folder) => helper(&["restore", &folder.to_string_lossy()]),
        None => [&helper(&["start"]), command].concat(),
    }
}

/// The command that saves the attempt whose first process is `cradle`.
pub(crate) fn dump_command(folder: &Path, cradle: u32, then_kill: bool) -> Vec<String> {
    helper(&[
        "dump",
        &folder.to_string_lossy(),
        &cradle.to_string(),
        if then_kill { "kill" } else { "continue" },
    ])
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Distributions keep it where a user's PATH does not lead. `path` stands for this process's own.
fn program(path: Option<&String>) -> Command {
    let mut command = Command::new("criu");
    let mut path = path.map(Into::into).or_else(|| std::env::var_os("PATH")).unwrap_or_default();
    path.push(":/usr/local/sbin:/usr/sbin");
    command.env("PATH", path).stdin(Stdio::null());
    command
}

/// Runs `criu VERB` on a folder of images, with its log in `work`.
fn run(verb: &str, images: &Path, work: &Path, adapt: impl FnOnce(&mut Command)) -> io::Result<()> {
    let mut command = program(None);
    command.arg(verb).arg("--images-dir").arg(images).arg("--work-dir").arg(work).args(["--log-file", "log"]);
    // The cgroups are the batch system's, and locking the network would need the host's firewall.
    command.args(["--manage-cgroups=ignore", "--network-lock", "skip", "--tcp-established", "--file-locks"]);
    command.args(["--ghost-limit", "64M"]).args((!is_root()).then_some("--unprivileged"));
    adapt(&mut command);
    // It logs errors when it succeeds, too.
    let status = command.status()?;
    if status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&std::fs::read(work.join("log")).unwrap_or_default()).into_owned();
    let errors: Vec<_> =
        log.lines().filter_map(|line| Some(line.split_once("Error (")?.1.split_once("): ")?.1)).collect();
    let cause = if errors.is_empty() {
        status.to_string()
    } else {
        errors[errors.len().saturating_sub(4)..].join("; ")
    };
    Err(io::Error::other(format!("criu {verb} failed: {cause}")))
}
