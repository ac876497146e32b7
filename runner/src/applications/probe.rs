//! Asks one of an application's own programs a question that starts no work, such as for its help.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::command_line::find_program;

/// A large program's libraries may come cold from a busy shared file system.
const PATIENCE: Duration = Duration::from_secs(90);
const MOST_BYTES: u64 = 16 << 10;
/// A program that found these could take the place of the job's own rank.
const LAUNCHER_VARIABLES: [&str; 5] = ["PMI", "OMPI_", "SLURM", "PALS_", "ALPS_"];

/// The beginning of what the command prints. `None` if it is not there, or takes too long.
pub fn first_output(words: &[&str], folder: &Path, environment: &BTreeMap<String, String>) -> Option<String> {
    let is_launchers = |name: &str| LAUNCHER_VARIABLES.iter().any(|prefix| name.starts_with(prefix));
    let mut child = Command::new(find_program(words[0], folder, environment.get("PATH"))?)
        .args(&words[1..])
        .current_dir(folder)
        .env_clear()
        .envs(environment.iter().filter(|(name, _)| !is_launchers(name)))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .ok()?;
    let (output, (sender, receiver)) = (child.stdout.take()?, std::sync::mpsc::channel());
    crate::spawn("probe", move || {
        let mut bytes = Vec::new();
        let _ = output.take(MOST_BYTES).read_to_end(&mut bytes);
        let _ = sender.send(bytes);
    });
    let bytes = receiver.recv_timeout(PATIENCE);
    let _ = child.kill();
    let _ = child.wait();
    Some(String::from_utf8_lossy(&bytes.ok()?).into_owned())
}
