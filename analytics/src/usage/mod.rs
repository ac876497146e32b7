//! What jobs and nodes have used, in sums that outlast the samples.
//!
//! A [`Use`] is a row of history's table `usage`. Every amount in it can be added to the same of any other row, so rows
//! are merged as they age, and several collectors' answers are merged in the same way.

pub mod advice;
pub mod energy;
mod meter;
#[expect(clippy::disallowed_methods, reason = "it reads the files that a caller names")]
pub mod table;

use std::ops::{Index, IndexMut};

use jiff::Timestamp;
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::word_enum;
use serde::{Deserialize, Serialize};

pub use meter::{Meter, Reserved};

use crate::diagnoser::PhaseName;

word_enum! {
    /// Its word is its column.
    Amount {
        /// The time that was sampled.
        Seconds = "seconds",
        CpuSeconds = "cpu_seconds",
        /// The CPUs that a job was given, or that a node has. This and the next are zero for a job that was given none.
        HeldCoreSeconds = "held_core_seconds",
        IdleCoreSeconds = "idle_core_seconds",
        /// The memory that a job has asked for, and what of that lay above its peak so far.
        AskedByteSeconds = "asked_byte_seconds",
        UnusedByteSeconds = "unused_byte_seconds",
        IoBytes = "io_bytes",
        HeldGpuSeconds = "held_gpu_seconds",
        BusyGpuSeconds = "busy_gpu_seconds",
        /// These four add up to its energy. A node's is all of it, with its jobs'.
        RaplJoules = "rapl_joules",
        MeterJoules = "meter_joules",
        EstimatedJoules = "estimated_joules",
        GpuJoules = "gpu_joules",
        /// Of a node's energy, what it would have drawn anyway, and what went to processes that are in no job.
        IdleJoules = "idle_joules",
        OtherJoules = "other_joules",
        /// A job's energy again, by its phase.
        StartJoules = "start_joules",
        ComputeJoules = "compute_joules",
        SaveJoules = "save_joules",
        EvaluateJoules = "evaluate_joules",
        WriteOutJoules = "write_out_joules",
        ReadJoules = "read_joules",
        TransferJoules = "transfer_joules",
        PauseJoules = "pause_joules",
    }
}

impl Amount {
    pub const SOURCES: [Self; 4] =
        [Self::RaplJoules, Self::MeterJoules, Self::EstimatedJoules, Self::GpuJoules];
    pub const PHASES: [(PhaseName, Self); 8] = [
        (PhaseName::Start, Self::StartJoules),
        (PhaseName::Compute, Self::ComputeJoules),
        (PhaseName::Save, Self::SaveJoules),
        (PhaseName::Evaluate, Self::EvaluateJoules),
        (PhaseName::WriteOut, Self::WriteOutJoules),
        (PhaseName::Read, Self::ReadJoules),
        (PhaseName::Transfer, Self::TransferJoules),
        (PhaseName::Idle, Self::PauseJoules),
    ];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    amounts: [f64; Amount::ALL.len()],
    /// Of a job, on one node.
    pub peak_memory_bytes: u64,
}

impl Index<Amount> for Totals {
    type Output = f64;

    fn index(&self, amount: Amount) -> &f64 {
        &self.amounts[amount as usize]
    }
}

impl IndexMut<Amount> for Totals {
    fn index_mut(&mut self, amount: Amount) -> &mut f64 {
        &mut self.amounts[amount as usize]
    }
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.amounts.iter_mut().zip(other.amounts).for_each(|(sum, more)| *sum += more);
        self.peak_memory_bytes = self.peak_memory_bytes.max(other.peak_memory_bytes);
    }

    /// `None` where nothing has measured any.
    pub fn joules(&self) -> Option<f64> {
        Some(Amount::SOURCES.into_iter().map(|source| self[source]).sum()).filter(|&joules| joules > 0.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attempt {
    pub job_id: JobId,
    pub number: u32,
    pub job: String,
}

/// What one attempt has used on one node within a stretch of time, or without an attempt the whole node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Use {
    /// The end of that stretch.
    pub time: Timestamp,
    pub node: NodeName,
    pub attempt: Option<Attempt>,
    pub totals: Totals,
}

/// Leaves one row for each attempt and node in every `period_s` seconds.
pub fn merge(rows: impl IntoIterator<Item = Use>, period_s: i64) -> Vec<Use> {
    let mut merged = std::collections::BTreeMap::<_, (Timestamp, Totals)>::new();
    for Use { time, node, attempt, totals } in rows {
        let (latest, sum) = merged.entry((time.as_second().div_euclid(period_s), attempt, node)).or_default();
        *latest = time.max(*latest);
        sum.add(&totals);
    }
    merged
        .into_iter()
        .map(|((_, attempt, node), (time, totals))| Use { time, node, attempt, totals })
        .collect()
}
