//! What one [`job`] has used, and who has used and wasted what on the whole [`site`].

pub mod job;
pub mod site;

use relume_analytics::usage::{Amount, Totals};
use relume_control::cluster::Work;
use relume_protocol::event::{Event, EventKind};

/// Work that a job had to do again.
#[derive(Clone, Copy, Default)]
struct Loss {
    /// With the time for which the job was down, as `relume report` counts it.
    seconds: f64,
    /// Its running time alone, summed over its nodes.
    node_seconds: f64,
}

impl Loss {
    /// Of one job's events in their order.
    fn of<'a>(events: impl IntoIterator<Item = &'a Event>) -> Self {
        let (mut work, mut loss, mut nodes) = (Work::default(), Self::default(), 1);
        for event in events {
            let started = if let EventKind::AttemptStarted { nodes, .. } = &event.what {
                Some(nodes.len().max(1))
            } else {
                None
            };
            let down_s = started.map_or(0.0, |_| work.down_s(event.time));
            let lost_s = work.apply(event).lost_seconds;
            loss.seconds += lost_s;
            loss.node_seconds += (lost_s - down_s).max(0.0) * nodes as f64;
            nodes = started.unwrap_or(nodes);
        }
        loss
    }

    /// At the mean power of a job that has used this in all.
    fn joules(self, used: &Totals) -> Option<f64> {
        Some(used.joules()? * (self.node_seconds / used[Amount::Seconds]).min(1.0))
    }
}
