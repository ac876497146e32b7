//! `relume agent` and `relume-agent`.

use std::io::ErrorKind;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use relume_agent::{Agent, Site};
use relume_host::sampler::power::Rating;
use relume_protocol::config::{Config, parse_address};
use relume_protocol::id::NodeName;
use relume_protocol::power::parse_watts;
use relume_protocol::units::{parse_interval, parse_size};
use relume_runner::socket::Address;

use crate::daemon::{self, Wrong};

/// Run a node's agent: it samples every process, watches its peers, and runs and connects the node's jobs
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
    /// Answer other agents' UDP heartbeats here [default: port 9471, or else any, of the interface that leads to Kafka]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    peer_listen: Option<String>,
    /// How much of its frames to keep while Kafka is away
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = parse_size)]
    spool_limit: u64,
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
    /// Room for submitted jobs, each of which takes one slot unless it says otherwise [default: the number of CPUs]
    #[arg(long, value_name = "N")]
    slots: Option<u32>,
    /// The memory that submitted jobs may reserve [default: all that this process may use]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// The GPUs that submitted jobs may get, by index or UUID, with commas [default: CUDA_VISIBLE_DEVICES, else all]
    #[arg(long, value_name = "LIST")]
    gpus: Option<String>,
    /// What this node draws while it is idle [default: the least that it is measured to draw while calm]
    #[arg(long, value_name = "WATTS", value_parser = parse_watts)]
    idle_watts: Option<f64>,
    /// What it draws with all its CPUs busy, without its GPUs. Where nothing measures its power, that is estimated from these two
    #[arg(long, value_name = "WATTS", value_parser = parse_watts, requires = "idle_watts")]
    full_watts: Option<f64>,
}

impl Sampling {
    pub fn rating(&self) -> Result<Rating, Wrong> {
        if self.full_watts.is_some() && self.full_watts <= self.idle_watts {
            return Err(Wrong("--full-watts must be above --idle-watts".into()));
        }
        Ok(Rating { idle_watts: self.idle_watts, full_watts: self.full_watts })
    }

    pub fn slots(&self) -> u32 {
        self.slots.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32))
    }

    pub fn gpus(&self) -> Option<String> {
        self.gpus.clone().or_else(|| std::env::var("CUDA_VISIBLE_DEVICES").ok())
    }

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

/// systemd sets this variable for every service.
fn is_service() -> bool {
    std::env::var_os("INVOCATION_ID").is_some()
}

fn systemctl_says(arguments: &[&str], answer: &str) -> bool {
    std::process::Command::new("systemctl")
        .args(arguments)
        .output()
        .is_ok_and(|output| output.stdout.trim_ascii() == answer.as_bytes())
}

fn unit_spares_jobs() -> bool {
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let unit = cgroups.split(['/', '\n']).rfind(|name| name.ends_with(".service"));
    unit.is_some_and(|unit| systemctl_says(&["show", "--property=KillMode", "--value", unit], "process"))
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (config, per_user) = Config::load_with_users(&args.config)?;
    let state = daemon::state_dir(args.state_dir, "agent")?;
    if is_service() && config.launcher.is_empty() && args.sampling.slots() > 0 && !unit_spares_jobs() {
        tracing::warn!(
            "submitted jobs stay in this service's cgroup; give its unit KillMode=process, or set `launcher`"
        );
    }
    let told = daemon::signals()?;
    let bus = daemon::connect(&config)?;
    let peer_socket = match relume_agent::peer::bind(args.peer_listen.as_deref(), &config.kafka.brokers) {
        Ok(bound) => Some(bound),
        Err(error) => match &args.peer_listen {
            Some(address) => {
                return Err(Wrong(format!(
                    "cannot listen on {address}: {error}; choose another --peer-listen"
                ))
                .into());
            }
            None => {
                tracing::warn!("no peer can watch this node: {error}; give --peer-listen");
                None
            }
        },
    };
    // Sampling needs no store, so the agent runs on without one.
    let store = daemon::store(&config)
        .inspect_err(|cause| tracing::error!("{cause}; this node takes no submitted job"));
    let node = args.node.unwrap_or_else(relume_host::host_name);
    let site = Site {
        // Several agents on one machine may share the usual state folder.
        state: state.join("nodes").join(node.as_str()),
        slots: if store.is_ok() { args.sampling.slots() } else { 0 },
        memory_bytes: args.sampling.memory,
        gpus: args.sampling.gpus(),
        allow_root_jobs: config.allow_root_jobs,
        launcher: config.launcher,
        store: store.unwrap_or_default(),
        spool_bytes: Some(args.spool_limit),
        peer_socket,
        gpu: config.gpu,
        users: per_user.users,
        rating: args.sampling.rating()?,
    };
    let agent = Agent::start(bus.clone(), node, args.sampling.interval, Some(site))?;
    let listener = args.sampling.listen(&state)?;
    agent.listen(listener);
    let reload =
        || tracing::warn!("an agent reads its settings only when it starts; restart it, and jobs run on");
    let has_failed = !daemon::serve(&told, || agent.is_alive(), reload);
    // The agent's unit is stopped before the network. Runners outlast the unit, so systemd itself would tell them too late.
    if !has_failed && is_service() && systemctl_says(&["is-system-running"], "stopping") {
        agent.vacate();
    }
    agent.stop();
    bus.close();
    anyhow::ensure!(!has_failed, "the sampler or the bus has failed; the log above says why");
    Ok(())
}
