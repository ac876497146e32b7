//! What a submitted job's `[resources]` mean on its node.

use std::collections::BTreeMap;

use relume_host::confinement::{Confinement, Limit};
use relume_protocol::event::Needs;

/// The runner is in the job's cgroup, and what it uses is not to be taken from the job.
const RUNNER_BYTES: u64 = 16 << 20;

/// Puts the limits on this process. Gives a sentence for each that could not be.
pub fn impose(mark: &str, needs: Needs) -> Vec<String> {
    let memory =
        needs.memory_bytes.map(|bytes| ("memory", Limit::MemoryBytes(bytes.saturating_add(RUNNER_BYTES))));
    let limits = Vec::from_iter(needs.cpus.map(|cpus| ("CPUs", Limit::Cpus(cpus))).into_iter().chain(memory));
    if limits.is_empty() {
        return Vec::new();
    }
    let confinement = Confinement::own(mark);
    let failure = |(name, limit)| {
        Some(format!(
            "the limit on its {name} is counted and not enforced: {}",
            confinement.impose(limit).err()?
        ))
    };
    limits.into_iter().filter_map(failure).collect()
}

/// Tells the job what it has. `cards` are UUIDs, which no order of the cards can confuse.
pub fn announce(needs: Needs, cards: &[String], environment: &mut BTreeMap<String, String>) {
    if let Some(cpus) = needs.cpus {
        environment.insert("RELUME_CPUS".into(), cpus.to_string());
        // OpenMP would start a thread for each CPU of the node, and all would share the limit.
        environment.entry("OMP_NUM_THREADS".into()).or_insert(cpus.to_string());
    }
    if needs.gpus.is_some() {
        environment.insert("CUDA_VISIBLE_DEVICES".into(), cards.join(","));
    }
}
