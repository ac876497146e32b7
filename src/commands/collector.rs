//! `relume collector` and `relume up`.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Context;
use relume_agent::daemon::Agent;
use relume_agent::sampler::Scope;
use relume_analytics::history::Writer;
use relume_bus::Bus;
use relume_collector::{Collector, History, Http, Settings};
use relume_protocol::config::{Config, Mode, parse_address};
use relume_protocol::units::parse_size;

use super::model::ModelChoice;
use crate::daemon::{self, Wrong};
use crate::node_agent::Sampling;

const USUAL_ADDRESS: &str = "127.0.0.1:9470";
const SEGMENT_SAMPLES: u32 = 60;

/// Run the collector: it diagnoses every node, keeps the journal and history, and decides on actions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume collector --config /etc/relume/relume.toml")]
pub struct Args {
    /// The settings that `relume init` wrote
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    collecting: Collecting,
}

/// Run an agent and a collector in one process, for one machine
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume up &\n  relume status --url 127.0.0.1:9470")]
pub struct UpArgs {
    /// How far the controller may go: observe, approve or auto
    #[arg(long, value_name = "M", default_value = "auto")]
    mode: Mode,
    #[command(flatten)]
    collecting: Collecting,
    #[command(flatten)]
    sampling: Sampling,
}

#[derive(clap::Args)]
struct Collecting {
    /// Serve /metrics and the API here [default: as in the settings; for `up`, 127.0.0.1:9470]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<String>,
    /// The folder for the journal and history [default: below /var/lib/relume for root, else ~/.local/state/relume]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Past this size, the oldest history goes
    #[arg(long, value_name = "SIZE", default_value = "10GiB", value_parser = parse_size)]
    history_limit: u64,
    #[command(flatten)]
    model: ModelChoice,
}

impl Collecting {
    fn settings(
        &self,
        state: &Path,
        mode: Mode,
        address: &str,
        token: Option<String>,
    ) -> anyhow::Result<Settings> {
        let writer = Writer::open(&state.join("history"), self.history_limit)?;
        Ok(Settings {
            mode,
            model: self.model.load()?,
            journal: Some(state.join("journal.sqlite")),
            history: Some(History { writer, segment_samples: SEGMENT_SAMPLES }),
            http: Some(Http { listener: listen(self.listen.as_deref().unwrap_or(address))?, token }),
        })
    }
}

pub fn listen(address: &str) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(address)
        .with_context(|| Wrong(format!("cannot listen on {address}; choose another --listen")))?;
    tracing::info!("serving http://{}", listener.local_addr()?);
    Ok(listener)
}

pub fn run(Args { config, collecting }: Args) -> anyhow::Result<()> {
    let config = Config::load(&config)?;
    let token = std::fs::read_to_string(&config.token_file).with_context(|| {
        Wrong(format!("cannot read the token {:?} that `relume init` wrote", config.token_file))
    })?;
    let state = daemon::state_dir(collecting.state_dir.clone(), "collector")?;
    let settings = collecting.settings(&state, config.mode, &config.listen, Some(token.trim().to_owned()))?;
    let stopping = daemon::stop_signal()?;
    serve(Collector::start(daemon::connect(&config)?, settings)?, None, &stopping)
}

pub fn up(UpArgs { mode, collecting, sampling }: UpArgs) -> anyhow::Result<()> {
    let state = daemon::state_dir(collecting.state_dir.clone(), "up")?;
    let settings = collecting.settings(&state, mode, USUAL_ADDRESS, None)?;
    let stopping = daemon::stop_signal()?;
    // Before the collector is ready, so that a job which is started then finds the agent.
    let listener = sampling.listen(&state)?;
    let bus = Bus::in_memory();
    let collector = Collector::start(bus.clone(), settings)?;
    let agent = Agent::start(bus, relume_agent::host_name(), sampling.interval, Scope::Node)?;
    agent.listen(listener);
    serve(collector, Some(agent), &stopping)
}

/// A part that fails ends the process, so that a supervisor starts it afresh.
fn serve(collector: Collector, agent: Option<Agent>, stopping: &Receiver<()>) -> anyhow::Result<()> {
    while stopping.recv_timeout(Duration::from_secs(5)).is_err() {
        let is_alive = collector.is_alive() && agent.as_ref().is_none_or(Agent::is_alive);
        anyhow::ensure!(is_alive, "a thread has failed; the log above says why");
    }
    agent.into_iter().for_each(Agent::stop);
    collector.stop();
    Ok(())
}
