//! Whether CRIU works here. Its own checks pass on hosts where it does not, so a small process is saved and restored.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use relume_host::process::with_descendants;
use relume_protocol::job_file::DUMP_PREFIX;

use super::{attempt_command, cradle, dump_command, is_root};

/// The first with `--unprivileged` and `--network-lock skip`.
const OLDEST: (u32, u32) = (3, 19);
const PATIENCE: Duration = Duration::from_secs(30);

type Environment<'a> = Option<&'a BTreeMap<String, String>>;

#[derive(Debug, thiserror::Error)]
pub enum CriuError {
    #[error("CRIU is not installed; install {}.{} or later, on the PATH", OLDEST.0, OLDEST.1)]
    NotInstalled,
    #[error("CRIU cannot be started: {0}; check who may run `criu`")]
    NotStarted(io::Error),
    #[error("`criu --version` gives no version; check which `criu` is on the PATH")]
    NoVersion,
    #[error("CRIU {version} is too old; install {}.{} or later", OLDEST.0, OLDEST.1)]
    TooOld { version: String },
    #[error("CRIU {version} is not permitted or does not work here ({cause}); {remedy}")]
    DoesNotWork { version: String, cause: io::Error, remedy: &'static str },
}

/// Returns CRIU's version. `environment` is the job's, if it has its own.
pub fn trial(environment: Environment) -> Result<String, CriuError> {
    let mut asking = super::program(environment.and_then(|it| it.get("PATH")));
    let version = match asking.arg("--version").output() {
        Ok(output) => usable(&String::from_utf8_lossy(&output.stdout))?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(CriuError::NotInstalled),
        Err(error) => return Err(CriuError::NotStarted(error)),
    };
    let remedy = if is_root() {
        "it needs CAP_SYS_ADMIN, which a container may lack, and a release as new as the kernel"
    } else {
        "run the job as root, or have an administrator run `setcap cap_checkpoint_restore,cap_sys_ptrace+eip` on criu"
    };
    match save_and_restore(environment) {
        Ok(()) => Ok(version),
        Err(cause) => Err(CriuError::DoesNotWork { version, cause, remedy }),
    }
}

/// From the line `Version: 4.1.1`.
fn usable(printed: &str) -> Result<String, CriuError> {
    let version = printed.split_whitespace().nth(1).unwrap_or_default();
    let mut numbers = version.split(['.', '-']).map(|number| number.parse::<u32>().ok());
    match numbers.next().flatten().zip(numbers.next().flatten()) {
        Some(found) if found >= OLDEST => Ok(version.to_owned()),
        Some(_) => Err(CriuError::TooOld { version: version.to_owned() }),
        None => Err(CriuError::NoVersion),
    }
}

/// A helper, and whatever it holds, which end with the trial.
struct Helper(Child);

impl Helper {
    fn start(words: &[String], environment: Environment) -> io::Result<Self> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(environment.into_iter().flatten()).current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map(Self)
    }

    /// Waits until it has succeeded, or holds a sleeping process.
    fn wait(&mut self) -> io::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            let held = with_descendants(cradle::root_below(&self.0.id().to_string()).into_iter().collect());
            if held.iter().any(|member| member.stat.name == "sleep" && member.stat.state == b'S') {
                return Ok(());
            } else if let Some(status) = self.0.try_wait()? {
                let mut said = String::new();
                self.0.stderr.take().map(|mut stderr| stderr.read_to_string(&mut said)).transpose()?;
                let said = said.trim().replace("relume: ", "").replace('\n', "; ");
                return if status.success() { Ok(()) } else { Err(io::Error::other(said)) };
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if !matches!(self.0.try_wait(), Ok(None)) {
            return;
        }
        let held = with_descendants(cradle::root_below(&self.0.id().to_string()).into_iter().collect());
        // Children first, so that each is reaped by its parent and its pid is free for the restore.
        match held.last() {
            Some(sleeper) => sleeper.signal(libc::SIGKILL),
            None => drop(self.0.kill()),
        }
        let _ = self.0.wait();
    }
}

fn save_and_restore(environment: Environment) -> io::Result<()> {
    let folder = tempfile::tempdir()?;
    let sleep = ["sleep".to_owned(), (2 * PATIENCE).as_secs().to_string()];
    let run = |resume: Option<&Path>| Helper::start(&attempt_command(&sleep, resume), environment);
    let mut first = run(None)?;
    first.wait()?;
    let mut dump = Helper::start(&dump_command(folder.path(), first.0.id(), false), environment)?;
    dump.wait()?;
    drop(first);
    let saved = std::fs::read_dir(folder.path())?
        .flatten()
        .find(|it| it.file_name().to_string_lossy().starts_with(DUMP_PREFIX));
    run(Some(&saved.ok_or(io::ErrorKind::NotFound)?.path()))?.wait()
}

#[cfg(test)]
mod tests {
    use super::usable;

    #[test]
    fn versions_compare_as_numbers() {
        assert_eq!(usable("Version: 4.1.1\nGitID: v4.1.1\n").unwrap(), "4.1.1");
        assert_eq!(usable("Version: 3.19\n").unwrap(), "3.19");
        assert!(usable("Version: 3.9\n").unwrap_err().to_string().contains("3.9 is too old"));
        assert!(usable("").unwrap_err().to_string().contains("no version"));
    }
}
