//! The node's agent: it ships frames, relays its runners' events to the bus, and hands them their commands.

mod attached;

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_bus::{Bus, BusError, Received, Start, Subscription, Topic};
use relume_protocol::command::Command;
use relume_protocol::event::What;
use relume_protocol::frame::Encoder;
use relume_protocol::id::{self, NodeName};

use crate::sampler::procfs::Proc;
use crate::sampler::{Sampler, Scope};
use attached::Attached;

/// What every thread of an agent knows.
struct Node {
    name: NodeName,
    interval: Duration,
    run: u64,
    /// The zero of this run's monotonic clock.
    started: Instant,
    bus: Bus,
    attached: Attached,
}

pub struct Agent {
    node: Arc<Node>,
    stop: Sender<()>,
    sampling: JoinHandle<()>,
}

impl Agent {
    pub fn start(bus: Bus, name: NodeName, interval: Duration, scope: Scope) -> Result<Self, BusError> {
        let commands = bus.subscribe(Topic::Commands, Start::Next)?;
        let attached = Attached::default();
        let node =
            Arc::new(Node { name, interval, run: id::random(), started: Instant::now(), bus, attached });
        let (stop, stopping) = channel();
        let (sampled, commanded) = (node.clone(), node.clone());
        let sampling = crate::spawn("sampler", move || sampled.ship_frames(scope, &stopping));
        crate::spawn("commands", move || commanded.relay_commands(commands));
        Ok(Self { node, stop, sampling })
    }

    pub fn listen(&self, listener: UnixListener) {
        let node = self.node.clone();
        crate::spawn("listener", move || {
            for stream in listener.incoming() {
                if let Err(error) = stream.and_then(|stream| attached::serve(&node, stream)) {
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

    /// False once the sampler has failed.
    pub fn is_alive(&self) -> bool {
        !self.sampling.is_finished()
    }

    /// Stops sampling. The other threads end when the bus is closed, or with the process.
    pub fn stop(self) {
        drop(self.stop);
        let _ = self.sampling.join();
    }
}

impl Node {
    fn ship_frames(&self, scope: Scope, stopping: &Receiver<()>) {
        let mut sampler = Sampler::new(Proc::host(), scope, self.name.clone(), self.run, self.interval);
        let mut encoder = Encoder::default();
        let mut due = Instant::now();
        let (mut dropped, mut reported) = (0, 0);
        while stopping.recv_timeout(due.saturating_duration_since(Instant::now()))
            == Err(RecvTimeoutError::Timeout)
        {
            let (runners, jobs) = self.attached.jobs(self.interval);
            let parts =
                encoder.encode(sampler.sample(Timestamp::now(), self.started.elapsed(), &runners, jobs));
            let send = |part: &Vec<u8>| self.bus.send(Topic::Telemetry, self.name.as_str(), part);
            let lost = u64::from(parts.iter().try_for_each(send).is_err()) + self.bus.take_undelivered();
            if lost > 0 {
                encoder.start_over();
                dropped += lost;
                if dropped > 2 * reported {
                    tracing::warn!(dropped, "the bus is not taking frames");
                    reported = dropped;
                }
            }
            // After a pause, samples resume at their usual distance and do not catch up in a burst.
            due = (due + self.interval).max(Instant::now() + self.interval / 2);
        }
    }

    fn relay_commands(&self, mut commands: Subscription) {
        loop {
            match commands.next(Duration::from_secs(3600)) {
                Received::Message(message) if message.key == self.name.as_str() => {
                    match serde_json::from_slice::<Command>(&message.payload) {
                        Ok(command) if is_current(&command, self.run, self.started.elapsed()) => {
                            self.attached.deliver(command.entry);
                        }
                        Ok(command) => {
                            tracing::warn!(entry = command.entry.sequence, "refusing an expired order")
                        }
                        Err(error) => tracing::warn!(%error, "skipping a corrupt command"),
                    }
                }
                Received::Unauthenticated => {
                    tracing::warn!("skipping a command without the cluster key's seal")
                }
                Received::Closed => return,
                Received::Message(_) | Received::CaughtUp | Received::Idle => {}
            }
        }
    }
}

fn is_current(command: &Command, run: u64, now: Duration) -> bool {
    let is_order = matches!(command.entry.event.what, What::ActionStarted(_));
    !is_order || command.expires.is_some_and(|expiry| !expiry.has_passed(run, now))
}

#[cfg(test)]
mod tests {
    use relume_protocol::command::Expiry;

    use super::*;

    #[test]
    fn an_order_holds_only_for_this_run_of_the_agent_and_until_it_expires() {
        let entry = r#"{"time": "2026-01-01T00:00:00Z", "origin": "c/1", "sequence": 1, "event": "action_started",
            "id": "a", "action": "restart", "node": "n", "actor": "controller", "reason": "hang", "detail": ""}"#;
        let mut order = Command { entry: serde_json::from_str(entry).unwrap(), expires: None };
        let second = Duration::from_secs(1);
        assert!(!is_current(&order, 7, second));
        order.expires = Some(Expiry { agent_run: 7, monotonic: 2 * second });
        assert!(is_current(&order, 7, second));
        assert!(!is_current(&order, 7, 3 * second) && !is_current(&order, 8, second));
    }
}
