//! What `mdrun` writes in its log, and `gmx dump` prints of a run input.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

/// Covers the parameters at a log's beginning, and the averages and timings at its end.
const WINDOW_BYTES: u64 = 2 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    /// Minimisers and the like write no checkpoints.
    pub is_dynamics: bool,
    pub first_step: u64,
    /// `None` for a run without end.
    pub steps: Option<u64>,
}

impl Parameters {
    pub fn parse(text: &str) -> Option<Self> {
        let value = |name: &str| {
            text.lines()
                .filter_map(|line| line.split_once('='))
                .find(|it| it.0.trim() == name)
                .map(|it| it.1.trim())
        };
        Some(Self {
            is_dynamics: !["steep", "cg", "l-bfgs", "nm", "tpi", "tpic"].contains(&value("integrator")?),
            first_step: value("init-step")?.parse().ok()?,
            steps: value("nsteps")?.parse::<i64>().ok()?.try_into().ok(),
        })
    }
}

/// How the last run in a log ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finished,
    OutOfTime,
    Signalled,
    /// The log breaks off, or is not there.
    Unknown,
}

impl Ending {
    pub fn parse(text: &str) -> Self {
        let last_run = text.rsplit("Started mdrun").next().unwrap_or_default();
        if last_run.contains("Run time exceeded") {
            Self::OutOfTime
        } else if last_run.lines().any(|line| line.starts_with("Received the ") && line.contains("signal")) {
            Self::Signalled
        } else if last_run.contains("Finished mdrun") {
            Self::Finished
        } else {
            Self::Unknown
        }
    }
}

fn window(path: &Path, start: impl FnOnce(u64) -> u64) -> std::io::Result<String> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(start(file.metadata()?.len())))?;
    file.take(WINDOW_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn head(path: &Path) -> String {
    window(path, |_| 0).unwrap_or_default()
}

pub fn tail(path: &Path) -> String {
    window(path, |length| length.saturating_sub(WINDOW_BYTES)).unwrap_or_default()
}

/// The command of the run that began the log.
pub fn command(head: &str) -> Vec<String> {
    let line = head.lines().skip_while(|line| !line.starts_with("Command line:")).nth(1);
    line.unwrap_or_default().split_whitespace().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_run_in_a_log_says_how_it_ended() {
        let stopped = "Started mdrun\nStep 810: Run time exceeded 0.990 hours\nFinished mdrun\n";
        assert_eq!(Ending::parse(stopped), Ending::OutOfTime);
        assert_eq!(Ending::parse(&format!("{stopped}Started mdrun\n")), Ending::Unknown);
        assert_eq!(Ending::parse(&format!("{stopped}Started mdrun\nFinished mdrun\n")), Ending::Finished);
        assert_eq!(Ending::parse("Received the TERM signal, stopping\nFinished mdrun\n"), Ending::Signalled);
    }
}
