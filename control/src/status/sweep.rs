//! A sweep in one row.

use relume_protocol::indices::Indices;
use serde::{Deserialize, Serialize};

use crate::cluster::Parts;

/// Each task is in one of these sets.
#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct SweepTasks {
    /// They have not started. In a sweep that has finished, they never did.
    pub waiting: Indices,
    pub running: Indices,
    pub succeeded: Indices,
    /// They had succeeded in an earlier submission.
    pub skipped: Indices,
    pub failed: Indices,
    pub cancelled: Indices,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct SweepStatus {
    pub tasks: usize,
    pub waiting: usize,
    pub running: usize,
    /// With those of earlier submissions.
    pub succeeded: usize,
    pub failed: usize,
    pub cancelled: usize,
}

impl SweepTasks {
    /// `queued` are the open tasks that have no node.
    pub fn of(parts: &Parts, queued: impl Iterator<Item = u32>) -> Option<Self> {
        let Parts { pending, open, succeeded, failed, cancelled, .. } = parts;
        let mut tasks = Self {
            waiting: pending.clone(),
            running: open.clone(),
            succeeded: succeeded.clone(),
            skipped: parts.sweep()?.skipped.clone(),
            failed: failed.clone(),
            cancelled: cancelled.clone(),
        };
        for task in queued {
            tasks.running.remove(task);
            tasks.waiting.insert(task);
        }
        Some(tasks)
    }

    pub fn counts(&self) -> SweepStatus {
        let Self { waiting, running, succeeded, skipped, failed, cancelled } = self;
        let [waiting, running, succeeded, skipped, failed, cancelled] =
            [waiting, running, succeeded, skipped, failed, cancelled].map(Indices::len);
        let succeeded = succeeded + skipped;
        SweepStatus {
            tasks: waiting + running + succeeded + failed + cancelled,
            waiting,
            running,
            succeeded,
            failed,
            cancelled,
        }
    }

    /// The sets that are not empty, each with its word.
    pub fn listed(&self) -> impl Iterator<Item = (&'static str, &Indices)> {
        let sets = [
            ("succeeded", &self.succeeded),
            ("succeeded earlier", &self.skipped),
            ("failed", &self.failed),
            ("cancelled", &self.cancelled),
            ("running", &self.running),
            ("not started", &self.waiting),
        ];
        sets.into_iter().filter(|(_, set)| !set.is_empty())
    }
}

impl SweepStatus {
    pub fn finished(&self) -> usize {
        self.succeeded + self.failed + self.cancelled
    }

    /// `12 of 30 succeeded, 2 failed, 3 running`.
    pub fn words(&self) -> String {
        let others = [(self.failed, "failed"), (self.cancelled, "cancelled"), (self.running, "running")];
        let others: String =
            others.iter().filter(|it| it.0 > 0).map(|(count, word)| format!(", {count} {word}")).collect();
        format!("{} of {} succeeded{others}", self.succeeded, self.tasks)
    }

    /// `[####x>>---]`. A single failure shows, however many tasks there are.
    pub fn bar(&self) -> String {
        const WIDTH: usize = 10;
        let cells = |count: usize| (WIDTH * count).div_ceil(self.tasks.max(1));
        let (bad, running) = (cells(self.failed + self.cancelled), cells(self.running));
        let good = (WIDTH * self.succeeded / self.tasks.max(1)).min(WIDTH - bad);
        let bar = ["#".repeat(good), "x".repeat(bad), ">".repeat(running)].concat();
        format!("[{:-<WIDTH$.WIDTH$}]", bar)
    }
}
