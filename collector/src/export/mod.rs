//! What the collector sends to others. Each target has a thread of its own, which takes a lock only to copy, so one
//! that is dead or slow holds up nothing.

mod alertmanager;
mod error;
mod otlp;
mod target;

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use relume_protocol::id::NodeName;
use relume_protocol::sample::Sample;

use crate::Shared;
pub use alertmanager::Alertmanagers;
pub use error::ExportError;
pub use otlp::Otlp;
use target::Target;

/// A collector that stops waits no longer for its last exports.
const LAST_WITHIN: Duration = Duration::from_secs(1);

/// Each of this collector's nodes' last sample since the last export.
pub(crate) type Latest = Mutex<HashMap<NodeName, Arc<Sample>>>;

#[derive(Default)]
pub struct Exports {
    pub alertmanagers: Alertmanagers,
    pub otlp: Otlp,
}

impl Exports {
    /// Sends each target an empty request. Gives its name and URL, and why it has failed.
    pub fn check(&self) -> Vec<(&'static str, &str, Option<String>)> {
        let alerts = self.alertmanagers.targets.iter().map(|target| (target, target.post(b"[]")));
        let otlp = self
            .otlp
            .metrics
            .iter()
            .chain(&self.otlp.traces)
            .map(|signal| (&signal.target, signal.send_nothing()));
        alerts
            .chain(otlp)
            .map(|(target, result)| (target.name, target.url.as_str(), result.err().map(|it| it.cause)))
            .collect()
    }
}

pub(crate) struct Exporters {
    stops: Vec<Sender<()>>,
    /// It is disconnected when every thread has ended.
    ended: Receiver<()>,
}

/// A step is told whether it is the last.
type Step = Box<dyn FnMut(&Shared, bool) + Send>;

impl Exporters {
    pub fn start(Exports { alertmanagers, otlp }: Exports, shared: &Arc<Shared>) -> std::io::Result<Self> {
        let (mut stops, (running, ended)) = (Vec::new(), channel::<()>());
        for (every, mut step) in alertmanagers.steps().chain(otlp.steps(shared)?) {
            let ((stop, stopping), shared, running) = (channel(), shared.clone(), running.clone());
            stops.push(stop);
            crate::spawn("export", move || {
                while stopping.recv_timeout(every) == Err(RecvTimeoutError::Timeout) {
                    step(&shared, false);
                }
                step(&shared, true);
                drop(running);
            })?;
        }
        Ok(Self { stops, ended })
    }

    pub fn stop(self) {
        drop(self.stops);
        let _ = self.ended.recv_timeout(LAST_WITHIN);
    }
}
