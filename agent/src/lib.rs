//! The node's agent: it ships frames, relays its runners' events to the bus, and hands them their commands. On a
//! site it also watches its peers, starts submitted jobs, and reports on both.

mod adoption;
mod attached;
mod cards;
mod frames;
pub mod gate;
mod outbox;
pub mod peer;
pub mod reports;
mod slots;
pub mod spool;
mod unsealing;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_bus::{Bus, BusError, Received, Start, Subscription, Topic};
use relume_host::procfs::Proc;
use relume_host::sampler::gpu::Gpus;
use relume_host::sampler::power::{Power, Rating};
use relume_host::sampler::{Sampler, Scope};
use relume_host::{lock, spawn};
use relume_protocol::command::{AgentCommand, FromAgent, ToAgent};
use relume_protocol::config;

use relume_protocol::health::{Counts, REPORT_EVERY, Refusal};
use relume_protocol::id::{self, NodeName};
use relume_runner::slurm::drain::Drainer;
use relume_store::Access;

use crate::peer::Peers;
use crate::spool::Spool;
use attached::Attached;
use frames::Shipper;
use gate::Gate;
use outbox::Outbox;
use slots::Slots;

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// What an agent needs beyond sampling, unless it serves one `relume run` alone.
pub struct Site {
    pub state: PathBuf,
    pub slots: u32,
    /// For submitted jobs. The default is all that this process may use.
    pub memory_bytes: Option<u64>,
    /// The cards for submitted jobs, written as CUDA_VISIBLE_DEVICES is. The default is all.
    pub gpus: Option<String>,
    pub allow_root_jobs: bool,
    pub launcher: Vec<String>,
    pub store: Access,
    /// `None` for a bus that cannot fail.
    pub spool_bytes: Option<u64>,
    pub peer_socket: Option<(UdpSocket, SocketAddr)>,
    pub gpu: config::Gpu,
    pub users: config::UserLimits,
    pub rating: Rating,
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Bus(#[from] BusError),
    #[error("cannot use {path:?}: {cause}")]
    State { path: PathBuf, cause: io::Error },
    #[error("another agent is using {0:?}; give this one its own --node")]
    InUse(PathBuf),
}

/// What every thread of an agent knows.
struct Node {
    name: NodeName,
    interval: Duration,
    run: u64,
    /// The zero of this run's monotonic clock.
    started: Instant,
    bus: Bus,
    attached: Attached,
    outbox: Outbox,
    slots: Option<Slots>,
    peers: Option<Arc<Peers>>,
    drainer: Option<Drainer>,
    counts: Mutex<Counts>,
    /// Set once the agent would get a command that is sent there.
    command_partition: OnceLock<i32>,
    journal_per_hour: Option<u64>,
}

pub struct Agent {
    node: Arc<Node>,
    stop: Sender<()>,
    sampling: JoinHandle<()>,
}

impl Agent {
    pub fn start(
        bus: Bus,
        name: NodeName,
        interval: Duration,
        mut site: Option<Site>,
    ) -> Result<Self, AgentError> {
        let (slots, listener) = site.as_ref().map(Slots::open).transpose()?.unzip();
        let spool = |name: &str, limit: fn(u64) -> u64| {
            let open = |(site, bytes): (&Site, u64)| {
                let path = site.state.join("spool").join(name);
                Spool::open(&path, limit(bytes)).map_err(|cause| AgentError::State { path, cause })
            };
            site.as_ref().and_then(|site| Some((site, site.spool_bytes?))).map(open).transpose()
        };
        // Events are never pushed out. The outbox bounds them by making their writers wait.
        let (frame_spool, event_spool) = (spool("frames", |bytes| bytes)?, spool("events", |_| u64::MAX)?);
        let commands = bus.subscribe(Topic::Commands, Start::next_for(name.as_str()))?;
        let (run, scope) = (id::random(), if site.is_some() { Scope::Node } else { Scope::Jobs });
        let peer_socket = site.as_mut().and_then(|site| site.peer_socket.take());
        let node = Arc::new(Node {
            peers: peer_socket.map(|socket| Peers::start(socket, name.clone(), run, bus.key().clone())),
            drainer: site
                .as_ref()
                .map(|site| Drainer::start(name.clone(), site.state.join("drained-in-slurm"))),
            outbox: Outbox::new(event_spool, &name, run),
            name,
            interval,
            run,
            started: Instant::now(),
            bus,
            attached: Attached::default(),
            slots,
            counts: Mutex::default(),
            command_partition: OnceLock::new(),
            journal_per_hour: site.as_ref().map(|site| site.users.journal_per_hour),
        });
        let (stop, stopping) = channel();
        let shipper = Shipper::start(node.bus.clone(), node.name.clone(), frame_spool);
        let power = Power::of_host(site.as_ref().map(|site| site.rating).unwrap_or_default());
        let gpus = Gpus::start(interval, site.map(|site| site.gpu).unwrap_or_default());
        let sampling =
            node.spawn("sampler", move |node| node.sample(scope, &gpus, power, shipper, &stopping));
        node.spawn("events", |node| node.outbox.send(&node.bus, &node.name));
        slots::adopt(&node);
        node.spawn("commands", move |node| node.obey(commands));
        let agent = Self { node, stop, sampling };
        if let Some(listener) = listener {
            agent.listen(listener);
            agent.node.spawn("reports", |node| {
                if let Some(slots) = &node.slots {
                    reports::send(node, slots);
                }
            });
        }
        Ok(agent)
    }

    pub fn listen(&self, listener: UnixListener) {
        self.node.spawn("listener", move |node| {
            for stream in listener.incoming() {
                if let Err(error) = stream.and_then(|stream| attached::serve(node, stream)) {
                    tracing::warn!(%error, "cannot take a runner's connection");
                    // Out of descriptors, `accept` would fail again at once.
                    std::thread::sleep(Duration::from_millis(100));
                }
            }
        });
    }

    /// A connection for a runner in this process.
    pub fn connect(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        attached::serve(&self.node, ours)?;
        Ok(theirs)
    }

    /// False once the sampler or the bus has failed for good.
    pub fn is_alive(&self) -> bool {
        !self.sampling.is_finished() && !self.node.bus.has_failed()
    }

    /// For a node that shuts down. It has each submitted job stop and go back to the queue, and returns once all have left
    /// and the journal has been told.
    pub fn vacate(&self) {
        let Some(slots) = &self.node.slots else { return };
        slots.close();
        if slots.runners().is_empty() {
            return;
        }
        // The controller first hears that there are no slots, or it would send the jobs back here.
        std::thread::sleep(2 * REPORT_EVERY);
        let runners = slots.runners();
        tracing::info!(jobs = runners.len(), "the node is shutting down, so its jobs go back to the queue");
        for runner in runners {
            let _ = relume_host::process::send(runner, rustix::process::Signal::TERM.as_raw());
        }
        while !slots.runners().is_empty() || !self.node.outbox.is_empty() {
            std::thread::sleep(LOOK_EVERY);
        }
    }

    /// Stops sampling. The other threads end when the bus is closed, or with the process. Runners run on.
    pub fn stop(self) {
        drop(self.stop);
        let _ = self.sampling.join();
    }
}

impl Node {
    fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce(&Arc<Self>) + Send + 'static) -> JoinHandle<()> {
        let node = self.clone();
        crate::spawn(name, move || work(&node))
    }

    fn sample(
        &self,
        scope: Scope,
        gpus: &Gpus,
        mut power: Power,
        mut shipper: Shipper,
        stopping: &Receiver<()>,
    ) {
        let mut sampler = Sampler::new(Proc::host(), scope, self.name.clone(), self.run, self.interval);
        let mut due = Instant::now();
        while stopping.recv_timeout(due.saturating_duration_since(Instant::now()))
            == Err(RecvTimeoutError::Timeout)
        {
            let (runners, jobs) = self.attached.jobs(self.interval);
            sampler.adopt(self.attached.tasks());
            let mut sample = sampler.sample(Timestamp::now(), self.started.elapsed(), &runners, jobs);
            gpus.describe(&mut sample);
            power.describe(&mut sample);
            if let Some(slots) = &self.slots {
                slots.cards.see(&sample.gpus);
            }
            self.attached.add_facts(&mut sample);
            let (bytes, dropped) = shipper.ship(sample);
            let mut counts = crate::lock(&self.counts);
            counts.spool_bytes = bytes;
            counts.spool_dropped = dropped + self.outbox.damaged;
            // After a pause, samples resume at their usual distance and do not catch up in a burst.
            due = (due + self.interval).max(Instant::now() + self.interval / 2);
        }
        shipper.finish();
    }

    fn obey(self: &Arc<Self>, mut commands: Subscription) {
        let mut gate = Gate::new(self.run);
        loop {
            let admitted = match commands.next(Duration::from_secs(3600)) {
                Received::Message(message) if message.key == self.name.as_str() => {
                    gate.admit(self.started.elapsed(), &message.payload)
                }
                Received::CaughtUp => {
                    self.command_partition.get_or_init(|| commands.partition().unwrap_or(0));
                    continue;
                }
                Received::Unauthenticated => Err(Refusal::Forged),
                Received::Closed => return,
                _ => continue,
            };
            match admitted {
                Ok(ToAgent::Command(command)) => {
                    if let Some(about) = command.entry.event.about.clone() {
                        self.attached.deliver(&about.job_id, &FromAgent::Entry(command.entry));
                    }
                }
                Ok(ToAgent::Duty { duty: AgentCommand::Start(start), .. }) => {
                    slots::start(self, (*start).into())
                }
                Ok(ToAgent::Duty { duty: AgentCommand::Join(join), .. }) => slots::start(self, *join),
                Ok(ToAgent::Duty { duty: AgentCommand::Evict { job_id, placement }, .. }) => {
                    self.attached.deliver(&job_id, &FromAgent::Evict { placement });
                }
                Ok(ToAgent::Duty { duty: AgentCommand::Watch(peers), .. }) => {
                    if let Some(it) = &self.peers {
                        it.assign(peers.clone());
                    }
                }
                Ok(ToAgent::Duty { duty: AgentCommand::Drain(reason), .. }) => {
                    if let Some(drainer) = &self.drainer {
                        drainer.request(reason.clone());
                    }
                }
                Ok(ToAgent::Duty { duty: AgentCommand::Adopt { job_id, attempt }, .. }) => {
                    // The outbox may make it wait.
                    self.spawn("adoption", move |node| adoption::record(node, &job_id, attempt));
                }
                Err(refusal) => {
                    tracing::warn!("refusing a command that is {refusal}");
                    *crate::lock(&self.counts).refused.entry(refusal).or_default() += 1;
                }
            }
        }
    }
}
