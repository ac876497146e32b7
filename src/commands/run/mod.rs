//! `relume run`.

mod check;
mod detach;
mod flags;
pub mod plan;
mod slurm;
mod task;

use std::fs::OpenOptions;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use relume_agent::Agent;
use relume_analytics::model::Model;
use relume_bus::{Bus, Topic};
use relume_collector::history::Writer;
use relume_collector::{Collector, History, Http, Settings};
use relume_control::controller::Rules;
use relume_protocol::config::{Guards, Mode, parse_address};
use relume_protocol::event::Event;
use relume_protocol::id::JobId;
use relume_protocol::units::parse_interval;
use relume_runner::applications::AdaptedJob;
use relume_runner::socket::Address;
use relume_runner::{Begin, Connection, Runner};

use crate::daemon::Wrong;
use crate::event_printer::EventPrinter;
use crate::model_choice::ModelChoice;
use crate::{local_jobs, narrate};
pub use flags::{JobChoice, JobFlags};
use slurm::Batch;
use task::PathClaim;

/// A job's own history lies on its owner's quota.
const HISTORY_BYTES: u64 = 256 << 20;
const SEGMENT_SAMPLES: u32 = 600;

/// Run a job under protection. Its output passes through, and its last exit status is relume's
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relume run job.toml\n  \
    relume run --checkpoint 'ck/*.pt' --resume-arg=--from --resume-arg '{checkpoint}' -- python3 train.py")]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    job: JobChoice,
}

#[derive(clap::Parser)]
#[group(id = "RunOptions")]
pub struct Options {
    /// The time between samples, unless a local agent sets it
    #[arg(long, value_name = "D", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Diagnose, and take no action at all
    #[arg(long)]
    observe: bool,
    /// Append the job's events to this file, as JSON lines
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Start from the beginning, and ignore the checkpoints that exist
    #[arg(long)]
    fresh: bool,
    /// Resume from this checkpoint, and ignore the others that exist
    #[arg(long, value_name = "PATH", conflicts_with = "fresh")]
    from: Option<PathBuf>,
    /// Check the settings and the host, say what they mean and which checkpoints match, and start nothing
    #[arg(long)]
    check: bool,
    /// Run in the background, past a logout, with the output in the state folder
    #[arg(long, conflicts_with = "check")]
    detach: bool,
    /// This is the process that --detach has started
    #[arg(long, hide = true)]
    detached: bool,
    /// Attach to the agent at this socket [default: RELUME_AGENT, else this user's or root's agent if one answers]
    #[arg(long, value_name = "PATH")]
    agent: Option<PathBuf>,
    /// Diagnose in this process, even if an agent answers
    #[arg(long, conflicts_with = "agent")]
    no_agent: bool,
    /// Serve /metrics, the API and the pages here; implies --no-agent
    #[arg(long, value_name = "ADDR", conflicts_with = "agent", value_parser = parse_address)]
    listen: Option<String>,
    #[command(flatten)]
    model: ModelChoice,
}

pub fn run(Args { options, job }: Args) -> anyhow::Result<ExitCode> {
    let (adapted, state) = job.load()?;
    protect(options, adapted, state, |_| {})
}

/// `on_event` sees each of the job's events.
pub fn protect(
    args: Options,
    mut adapted: AdaptedJob,
    state: PathBuf,
    mut on_event: impl FnMut(&Event),
) -> anyhow::Result<ExitCode> {
    let model = args.model.load()?;
    let for_this_task = |path| task::fill(adapted.file.task(), path);
    let events = args.events.map(for_this_task);
    let begin = match args.from.map(for_this_task) {
        Some(path) => Begin::From(from_here(&path).unwrap_or(path)),
        None if args.fresh => Begin::Fresh,
        None => Begin::Resume,
    };
    if args.check {
        return check::run(&adapted, &state, &begin, &mut std::io::stdout()).map(|()| ExitCode::SUCCESS);
    } else if args.detached {
        rustix::process::setsid()?;
    } else if args.detach {
        return detach::start(&state);
    }
    let open = |path: &Path| {
        let file = OpenOptions::new().create(true).append(true).open(path);
        file.with_context(|| Wrong(format!("cannot open {path:?} for --events")))
    };
    let (mut printer, folder) =
        (EventPrinter::new(events.as_deref().map(open).transpose()?), adapted.job.folder.clone());
    let listener =
        args.listen.as_deref().map(|address| super::collector::listen(address, "http")).transpose()?;
    let batch = Batch::find(&mut adapted, &state)?;
    if batch.has_succeeded {
        narrate::say("the job has succeeded in an earlier allocation of this Slurm job");
        return Ok(ExitCode::SUCCESS);
    }
    let claim = PathClaim::take(&adapted, &state)?;
    let begin = match begin {
        _ if batch.is_rerun => Begin::Resume,
        Begin::Resume if claim.finds_only_others => Begin::Fresh,
        begin => begin,
    };

    let plan = plan::describe(&adapted);
    let mut runner = Runner::open(adapted, &state, &begin)?.within(batch.allocation, batch.nodes);
    local_jobs::register(&state);
    plan.iter().chain(&batch.notes).for_each(narrate::say);

    let chosen = args.agent.or_else(|| std::env::var_os("RELUME_AGENT").map(PathBuf::from));
    let site = if args.no_agent || listener.is_some() { None } else { attach(chosen, runner.id()) };
    let (connection, embedded) = match site {
        Some(connection) => (connection, None),
        None => {
            let bus = Bus::in_memory();
            let (agent, collector) = embed(&bus, &state, args.interval, model, listener)?;
            runner = runner.with_frames_to(Box::new(move |node, frame| {
                drop(bus.post(Topic::Telemetry, node.as_str(), frame))
            }));
            (Connection::over(agent.connect()?, runner.id())?, Some((agent, collector)))
        }
    };
    let status = runner.run(connection, args.observe, |event| {
        on_event(event);
        printer.see(event, &folder);
    })?;
    if let Some((agent, collector)) = embedded {
        agent.stop();
        collector.stop();
    }
    Ok(status.into())
}

/// A path that leads somewhere from here is meant so. Any other starts from the job's folder.
fn from_here(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok().filter(|path| path.exists())?;
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

/// An agent that does not answer is no reason not to run.
fn attach(chosen: Option<PathBuf>, job: &JobId) -> Option<Connection> {
    let is_chosen = chosen.is_some();
    chosen.map_or_else(Address::usual, |path| vec![Address::Path(path)]).iter().find_map(|address| {
        match Connection::to(address, job) {
            Ok(connection) => {
                narrate::say(format_args!("attached to the agent of node {} at {address}", connection.node));
                return Some(connection);
            }
            Err(error) if !is_chosen && error.kind() == std::io::ErrorKind::ConnectionRefused => {}
            Err(error) => narrate::say(format_args!("going on without the agent at {address}: {error}")),
        }
        None
    })
}

/// The same agent and collector as a site's, in this process and for this job alone.
fn embed(
    bus: &Bus,
    state: &Path,
    interval: Duration,
    model: Model,
    listener: Option<TcpListener>,
) -> anyhow::Result<(Agent, Collector)> {
    let writer = Writer::open(&state.join("history"), HISTORY_BYTES);
    let writer = writer.inspect_err(|error| narrate::say(format_args!("keeping no history: {error}"))).ok();
    let settings = Settings {
        name: relume_host::host_name().to_string(),
        // Nobody could reset a breaker here, and the job's own budget bounds its restarts.
        rules: Rules {
            guards: Guards { max_actions_per_hour: usize::MAX, ..Guards::default() },
            ..Rules::of_mode(Mode::Auto)
        },
        store: None,
        forecaster: Default::default(),
        journal_age: None,
        threads: 1,
        model_file: None,
        model,
        journal: None,
        history: writer.map(|writer| History { writer, segment_samples: SEGMENT_SAMPLES, max_age: None }),
        http: listener.map(|listener| Http {
            listener,
            access: Default::default(),
            user_name: super::keys::user_name,
        }),
        // The variables may be meant for the job, and must not keep it from running.
        exports: super::collector::exports(None)
            .inspect_err(|error| narrate::say(format_args!("exporting nothing: {error}")))
            .unwrap_or_default(),
    };
    let collector = Collector::start(bus.clone(), settings)?;
    Ok((Agent::start(bus.clone(), relume_host::host_name(), interval, None)?, collector))
}
