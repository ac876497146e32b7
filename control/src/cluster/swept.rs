//! The tasks that have succeeded, by their sweep's home, so that a later submission runs only the others.

use std::collections::{BTreeSet, VecDeque};

use relume_protocol::event::Sweep;
use relume_protocol::indices::{Indices, MAX_TASKS};
use serde::{Deserialize, Serialize};

/// Past either limit, the sweep that has finished longest ago is forgotten.
const MOST_SWEEPS: usize = 1000;
const MOST_TASKS: usize = 5 * MAX_TASKS;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Succeeded {
    home: String,
    command_hash: u32,
    indices: Indices,
    rows: BTreeSet<String>,
}

impl Succeeded {
    fn count(&self) -> usize {
        self.indices.len() + self.rows.len()
    }
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Swept(VecDeque<Succeeded>);

impl Swept {
    /// Those of the sweep's tasks that have succeeded before. A row is known by its values, wherever it stands now.
    pub fn among(&self, home: &str, sweep: &Sweep) -> Indices {
        let Some(before) = self.0.iter().find(|it| it.home == home && it.command_hash == sweep.command_hash)
        else {
            return Indices::default();
        };
        let has_succeeded = |&task: &u32| {
            sweep
                .row_hash(task)
                .map_or_else(|| before.indices.contains(task), |hash| before.rows.contains(hash))
        };
        sweep.tasks.iter().filter(has_succeeded).collect()
    }

    /// A task that was run again counts as that run has ended.
    pub(super) fn note(&mut self, home: &str, sweep: &Sweep, succeeded: &Indices) {
        let before = self.0.iter().position(|it| it.home == home).and_then(|at| self.0.remove(at));
        let is_kept = |it: &Succeeded| {
            it.command_hash == sweep.command_hash && it.count() + succeeded.len() <= MAX_TASKS
        };
        let mut all = before.filter(is_kept).unwrap_or(Succeeded {
            home: home.into(),
            command_hash: sweep.command_hash,
            ..Succeeded::default()
        });
        // A row may have overwritten the files of the one that it has replaced. A shorter table is a part, and replaces none.
        if all.rows.len() <= sweep.tasks.len() {
            all.rows.clear();
        }
        for task in sweep.tasks.iter() {
            match (sweep.row_hash(task), succeeded.contains(task) || sweep.skipped.contains(task)) {
                (Some(hash), true) => _ = all.rows.insert(hash.into()),
                (Some(hash), false) => _ = all.rows.remove(hash),
                (None, true) if all.indices.len() < MAX_TASKS => all.indices.insert(task),
                (None, true) => {}
                (None, false) => _ = all.indices.remove(task),
            }
        }
        self.0.push_back(all);
        while self.0.len() > MOST_SWEEPS || self.0.iter().map(Succeeded::count).sum::<usize>() > MOST_TASKS {
            self.0.pop_front();
        }
    }
}
