//! Slurm, through its own commands.
//!
//! Invariants:
//! - A job is requeued only just after Slurm has said that it runs or was preempted: a requeue revives a cancelled job.
//! - A job is named to Slurm as Slurm's own record names it, so that no other task of an array is touched.
//! - Only a step whose `srun` ran on this node is signalled, and only one whose `srun` is gone is ended.
//! - A node's drain is changed only if its reason is relume's.

mod allocation;
pub(crate) mod drain;
mod fate;
mod script;
mod term_probe;
mod view;

use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};

pub(crate) use allocation::Grace;
pub use allocation::{Allocation, array_task};
pub use fate::Fate;
pub use script::BatchScript;
pub(crate) use term_probe::TermProbe;

use crate::runner::family::Family;

/// A requeue sends TERM to every process of the job, also to the command that asks for it. And a runner reaps all its
/// children, so the status comes with the output.
const WRAPPER: &str = r#"trap '' TERM INT HUP USR1 USR2; "$@" 2>&1; printf '\n%s' "$?""#;

/// Runs Slurm's commands: in a runner, apart from the job's `family`.
#[derive(Clone, Default)]
struct Client {
    family: Option<Family>,
}

impl Client {
    /// What the command printed, whether it succeeded or not.
    fn run(&self, words: &[&str], input: &str) -> Result<String, String> {
        let mut command = Command::new("sh");
        command.args(["-c", WRAPPER, "sh"]).args(words).env("SLURM_TIME_FORMAT", "%s");
        // A user's defaults would filter what is shown, or ask questions.
        for (name, _) in std::env::vars_os() {
            if ["SINFO_", "SCANCEL_", "SCONTROL_"]
                .iter()
                .any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let child = match &self.family {
            Some(family) => family.spawn_stranger(&mut command),
            None => command.spawn(),
        };
        let printed = child
            .and_then(|child| converse(child, input))
            .map_err(|error| format!("{}: {error}", words[0]))?;
        match printed.rsplit_once('\n').unwrap_or_default() {
            (output, "0") => Ok(output.to_owned()),
            (_, "127") => Err(format!("{} is not on the PATH", words[0])),
            (output, _) => {
                // `scontrol` echoes what it reads.
                let said = output.lines().rfind(|line| {
                    !line.is_empty() && !line.starts_with("scontrol: ") || line.contains("error")
                });
                Err(format!("{}: {}", words[0], said.unwrap_or("it failed").trim()))
            }
        }
    }

    fn ask(&self, words: &[&str]) -> Result<String, String> {
        self.run(words, "")
    }
}

fn converse(mut child: Child, input: &str) -> io::Result<String> {
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let mut printed = Vec::new();
    let read = child.stdout.take().map(|mut stdout| stdout.read_to_end(&mut printed));
    let _ = child.wait();
    read.transpose().map(|_| String::from_utf8_lossy(&printed).into_owned())
}
