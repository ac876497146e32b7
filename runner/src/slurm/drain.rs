//! Draining this node in Slurm.
//!
//! A file in the agent's state folder says that a drain may be ours, so that the next run can take it back. Whether it
//! is ours still, only its reason says.

use std::path::PathBuf;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use relume_protocol::health::SlurmDrain;
use relume_protocol::id::NodeName;
use relume_protocol::text::Plain;

use super::SlurmError;
use super::commands::Commands;
use super::view::is_closed;

const OURS: &str = "relume: ";
/// The controller repeats its request every second.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(20);

pub struct Drainer {
    requests: Sender<Option<String>>,
    state: Arc<Mutex<SlurmDrain>>,
}

impl Drainer {
    pub fn start(node: NodeName, mark: PathBuf) -> Self {
        let state =
            Arc::new(Mutex::new(if mark.exists() { SlurmDrain::Unsure } else { SlurmDrain::NotAsked }));
        let (requests, inbox) = channel::<Option<String>>();
        let worker = Worker { node, mark, state: state.clone(), client: Commands::default() };
        crate::spawn("drain", move || {
            let mut last: Option<(Option<String>, Instant)> = None;
            while let Ok(request) = inbox.recv() {
                let request = inbox.try_iter().last().unwrap_or(request);
                if last.as_ref().is_none_or(|(done, at)| *done != request || at.elapsed() > ASK_AGAIN_AFTER) {
                    worker.grant(request.as_deref());
                    last = Some((request, Instant::now()));
                }
            }
        });
        Self { requests, state }
    }

    pub fn request(&self, reason: Option<String>) {
        let _ = self.requests.send(reason);
    }

    pub fn state(&self) -> SlurmDrain {
        crate::lock(&self.state).clone()
    }
}

/// A node as `sinfo -o '%N|%T|%E'` has it.
#[derive(Debug, PartialEq)]
struct Listed {
    name: String,
    /// Why it takes no jobs.
    closed_for: Option<String>,
}

impl Listed {
    fn parse(printed: &str) -> Option<Self> {
        let mut fields = printed.lines().find(|line| line.contains('|'))?.splitn(3, '|');
        let (name, state, reason) = (fields.next()?, fields.next()?, fields.next()?);
        Some(Self { name: name.to_owned(), closed_for: is_closed(state).then(|| reason.trim().to_owned()) })
    }
}

struct Worker {
    node: NodeName,
    mark: PathBuf,
    state: Arc<Mutex<SlurmDrain>>,
    client: Commands,
}

impl Worker {
    fn grant(&self, reason: Option<&str>) {
        let set = |state| *crate::lock(&self.state) = state;
        let Some(reason) = reason else {
            return match self.undrain() {
                Ok(()) => set(SlurmDrain::NotAsked),
                Err(cause) => tracing::warn!("the node is still drained in Slurm: {cause}"),
            };
        };
        // Commands that find no Slurm may look for a minute, and nobody should wait for that.
        let has_slurmd = has_slurmd();
        if !has_slurmd && !self.mark.exists() {
            set(SlurmDrain::NoSlurm);
        }
        match self.drain(reason) {
            Ok(state) => set(state),
            Err(cause) if has_slurmd || self.mark.exists() => set(SlurmDrain::Failed(cause.to_string())),
            Err(_) => {}
        }
    }

    fn listed(&self) -> Result<Option<Listed>, SlurmError> {
        let name = self.node.as_str();
        let names = format!("--nodes={name},{}", name.split('.').next().unwrap_or(name));
        Ok(Listed::parse(&self.client.ask(&["sinfo", "-a", "-h", "-N", &names, "-o", "%N|%T|%E"])?))
    }

    fn update(&self, name: &str, settings: &[&str]) -> Result<(), SlurmError> {
        self.client.ask(&[&["scontrol", "update", &format!("NodeName={name}")], settings].concat()).map(drop)
    }

    fn drain(&self, reason: &str) -> Result<SlurmDrain, SlurmError> {
        let Listed { name, closed_for } =
            self.listed()?.ok_or_else(|| SlurmError::UnknownNode(self.node.clone()))?;
        if let Some(theirs) = closed_for.clone().filter(|reason| !reason.starts_with(OURS)) {
            return Ok(SlurmDrain::Others(theirs));
        }
        std::fs::File::create(&self.mark)
            .and_then(|file| file.sync_all())
            .map_err(|cause| SlurmError::DrainMark { path: self.mark.clone(), cause })?;
        if closed_for.is_none() {
            self.update(&name, &["State=DRAIN", &format!("Reason={OURS}{}", Plain(reason))])?;
        }
        Ok(SlurmDrain::Ours)
    }

    fn undrain(&self) -> Result<(), SlurmError> {
        if !self.mark.exists() {
            return Ok(());
        }
        if let Some(Listed { name, closed_for: Some(reason) }) = self.listed()?
            && reason.starts_with(OURS)
        {
            self.update(&name, &["State=UNDRAIN"])?;
        }
        std::fs::remove_file(&self.mark)
            .map_err(|cause| SlurmError::DrainMark { path: self.mark.clone(), cause })
    }
}

fn has_slurmd() -> bool {
    relume_host::process::everyone().iter().any(|process| process.stat.name == "slurmd")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_counts_only_while_the_node_is_closed() {
        let closed_for = |printed| Listed::parse(printed).unwrap().closed_for;
        assert_eq!(closed_for("n1|mixed|none\nn1|mixed|none\n"), None);
        assert_eq!(closed_for("n1|draining|fan | left\n").as_deref(), Some("fan | left"));
        assert_eq!(closed_for("n1|down*|Not responding\n").as_deref(), Some("Not responding"));
        assert_eq!(Listed::parse(""), None);
    }
}
