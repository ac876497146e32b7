//! What a site must be told of an attempt that its journal lacks.

use relume_protocol::event::{Entry, EventKind};

/// The entries with which the running attempt began.
#[derive(Default)]
pub struct RunningAttempt(pub Vec<Entry>);

impl RunningAttempt {
    pub fn follow(&mut self, entry: &Entry) {
        match entry.event.what {
            // Only the first attempt of an allocation notes its partition.
            EventKind::AttemptStarted { .. } => {
                self.0.retain(|earlier| matches!(earlier.event.what, EventKind::PartitionNoted { .. }));
                self.0.insert(0, entry.clone());
            }
            EventKind::PartitionNoted { .. } => {
                self.0.retain(|earlier| matches!(earlier.event.what, EventKind::AttemptStarted { .. }));
                self.0.push(entry.clone());
            }
            EventKind::AttemptEnded { .. } | EventKind::JobFinished { .. } => {
                self.0.retain(|earlier| matches!(earlier.event.what, EventKind::PartitionNoted { .. }))
            }
            _ => {}
        }
    }

    /// Its `attempt_started`.
    pub fn start(&self) -> Option<&Entry> {
        self.0.first().filter(|first| matches!(first.event.what, EventKind::AttemptStarted { .. }))
    }
}
