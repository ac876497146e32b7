//! The collector: it diagnoses frames, keeps history and the journal, decides on actions, and serves HTTP.
//!
//! ```text
//! telemetry ─► ingest ─► control ─► events ─► control ─► commands
//!                └─► history           └─► SQLite
//! ```
//!
//! `ingest`, `control` and `http` are threads with no logic of their own. That is in the diagnoser, in `pace`, in
//! `controller` and in [`roster`].

mod control;
mod controller;
mod http;
mod ingest;
mod journal;
mod metrics;
mod pace;
pub mod roster;
pub mod status;

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use relume_analytics::history::Writer;
use relume_analytics::model::Model;
use relume_bus::{Bus, BusError, Start, Topic};
use relume_protocol::config::Mode;
use relume_protocol::id::{self, NodeName};

use controller::Controller;
use journal::Journal;
pub use journal::{EventPage, JournalError};
use metrics::Metrics;
use status::NodeView;

const QUEUED_INPUTS: usize = 4096;

pub struct Settings {
    pub mode: Mode,
    pub model: Model,
    /// The SQLite file. Without one, each job's runner holds the only durable record.
    pub journal: Option<PathBuf>,
    pub history: Option<History>,
    pub http: Option<Http>,
}

pub struct History {
    pub writer: Writer,
    /// A segment is written after this many sampling intervals.
    pub segment_samples: u32,
}

pub struct Http {
    pub listener: TcpListener,
    /// What callers from other hosts must present to the API. Without one, it serves this host alone.
    pub token: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum CollectorError {
    #[error(transparent)]
    Bus(#[from] BusError),
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error("cannot start the collector: {0}")]
    Io(#[from] std::io::Error),
}

/// What the threads share.
struct Shared {
    mode: Mode,
    controller: Mutex<Controller>,
    journal: Mutex<Journal>,
    nodes: Mutex<BTreeMap<NodeName, NodeView>>,
    metrics: Metrics,
    /// The journal has been read to its end, and is taking entries.
    is_ready: AtomicBool,
}

pub struct Collector {
    bus: Bus,
    threads: Vec<JoinHandle<()>>,
}

impl Collector {
    pub fn start(bus: Bus, settings: Settings) -> Result<Self, CollectorError> {
        let mut controller = Controller::new(settings.mode, id::random());
        let (journal, next_offset) =
            Journal::open(settings.journal.as_deref(), |entry| controller.restore(entry))?;
        let events = bus.subscribe(Topic::Events, Start::Offset(next_offset))?;
        let telemetry = bus.subscribe(Topic::Telemetry, Start::Committed)?;
        let shared = Arc::new(Shared {
            mode: settings.mode,
            controller: Mutex::new(controller),
            journal: Mutex::new(journal),
            nodes: Mutex::default(),
            metrics: Metrics::new(),
            is_ready: AtomicBool::new(false),
        });
        if let Some(http) = settings.http {
            http::serve(http, shared.clone())?;
        }
        let (inputs, inbox) = sync_channel(QUEUED_INPUTS);
        let ingest = ingest::Ingest::new(shared.clone(), settings.model, settings.history, inputs.clone());
        let (reading, controlling, control_bus) = (shared.clone(), shared, bus.clone());
        let threads = vec![
            spawn("ingest", move || ingest.run(telemetry))?,
            spawn("journal", move || control::read_journal(&reading, events, &inputs))?,
            spawn("control", move || control::run(&controlling, &control_bus, &inbox))?,
        ];
        Ok(Self { bus, threads })
    }

    /// False once one of its threads has failed.
    pub fn is_alive(&self) -> bool {
        self.threads.iter().all(|thread| !thread.is_finished())
    }

    /// Closes the bus, and writes out the history that is still in memory.
    pub fn stop(self) {
        self.bus.close();
        for thread in self.threads {
            // A thread that panicked has said so.
            let _ = thread.join();
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
