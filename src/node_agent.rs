//! `relume agent` and `relume-agent`.

use std::io::ErrorKind;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use relume_agent::daemon::Agent;
use relume_agent::sampler::Scope;
use relume_agent::socket::Address;
use relume_protocol::config::{Config, parse_address};
use relume_protocol::id::NodeName;
use relume_protocol::units::parse_interval;

use crate::daemon::{self, Wrong};

/// Run a node's agent: it samples every process, and connects the node's jobs to the cluster
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume agent --config /etc/relume/relume.toml")]
pub struct Args {
    /// The settings that `relume init` wrote
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// This node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    node: Option<NodeName>,
    /// The agent's own folder [default: /var/lib/relume/agent for root, else ~/.local/state/relume/agent]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Reserved for heartbeats between agents, which this release does not send
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    peer_listen: Option<String>,
    #[command(flatten)]
    sampling: Sampling,
}

#[derive(clap::Args)]
pub struct Sampling {
    /// The time between samples
    #[arg(long, value_name = "D", default_value = "1s", value_parser = parse_interval)]
    pub interval: Duration,
    /// Take jobs at this socket, instead of where `relume run` looks by itself
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Sampling {
    /// The first agent on a machine gets the well-known address, and any other a socket in its state folder.
    pub fn listen(&self, state: &Path) -> anyhow::Result<UnixListener> {
        let mut address = self.socket.clone().map_or_else(Address::own, Address::Path);
        let mut listener = address.listen();
        if self.socket.is_none() && listener.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
        {
            address = Address::Path(state.join("agent.sock"));
            listener = address.listen();
        }
        let listener = listener
            .with_context(|| Wrong(format!("cannot listen at {address}; choose another --socket")))?;
        tracing::info!("taking jobs at {address}");
        Ok(listener)
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let config = Config::load(&args.config)?;
    let state = daemon::state_dir(args.state_dir, "agent")?;
    if args.peer_listen.is_some() {
        tracing::warn!("--peer-listen has no effect: this release sends no heartbeats between agents");
    }
    let stopping = daemon::stop_signal()?;
    let bus = daemon::connect(&config)?;
    let listener = args.sampling.listen(&state)?;
    let node = args.node.unwrap_or_else(relume_agent::host_name);
    let agent = Agent::start(bus.clone(), node, args.sampling.interval, Scope::Node)?;
    agent.listen(listener);
    while agent.is_alive() && stopping.recv_timeout(Duration::from_secs(5)).is_err() {}
    let has_failed = !agent.is_alive();
    agent.stop();
    bus.close();
    anyhow::ensure!(!has_failed, "the sampler has failed; the log above says why");
    Ok(())
}
