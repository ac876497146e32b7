//! What it means for `relume run` to find itself in a Slurm job.

use std::path::Path;
use std::time::{Duration, Instant};

use relume_protocol::event::Outcome;
use relume_protocol::job_file::Job;
use relume_runner::journal;
use relume_runner::slurm::{Allocation, BatchScript};

/// A file server may hold the lock of the last allocation's runner for its lease.
const LOCK_LINGERS: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Batch {
    pub allocation: Option<Allocation>,
    /// A requeue runs the script again from the top, with the `--fresh` or `--from` that was meant for its first run.
    pub is_rerun: bool,
    /// And with the jobs that had finished.
    pub has_succeeded: bool,
    pub notes: Vec<String>,
}

impl Batch {
    /// Turns the job's `requeue` off where it cannot work.
    pub fn find(job: &mut Job, state: &Path) -> Self {
        let allocation = Allocation::from_environment();
        let mut notes = Vec::new();
        if let Some(cause) = job.slurm_requeue.then(|| obstacle(job, allocation.as_ref())).flatten() {
            notes.push(format!("[slurm] requeue has no effect: {cause}"));
            job.slurm_requeue = false;
        }
        let Some(allocation) = allocation else { return Self { notes, ..Self::default() } };
        if allocation.is_spread() {
            let seen = allocation.node.as_ref().map_or("none".into(), |node| format!("only {node}"));
            notes.push(format!(
                "watching {seen} of the job's {} node{}; progress and checkpoints count for all of it, and agents diagnose the rest where a site has them",
                allocation.nodes,
                if allocation.nodes == 1 { "" } else { "s" },
            ));
        }
        if job.checkpoint.is_some() && BatchScript::find().is_some_and(|script| !script.traps_term()) {
            notes.push(
                "Slurm's TERM would end the batch script, and the job with it, before any save; write `exec` before \
                 `relume run`, or `trap : TERM` above it"
                    .into(),
            );
        }
        let is_rerun = allocation.restarts() > 0 && journal::peek(state).slurm_job == Some(allocation.number);
        let deadline = Instant::now() + LOCK_LINGERS;
        while is_rerun
            && journal::inspect(state).is_ok_and(|(_, is_live)| is_live)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(500));
        }
        let has_succeeded = is_rerun && journal::peek(state).outcome == Some(Outcome::Succeeded);
        Self { allocation: Some(allocation), is_rerun, has_succeeded, notes }
    }
}

fn obstacle(job: &Job, allocation: Option<&Allocation>) -> Option<String> {
    if job.checkpoint.is_none() {
        return Some("the job has no checkpoints to resume from".into());
    }
    match allocation.map(Allocation::allow_requeues) {
        None => Some("this is no Slurm job".into()),
        Some(Ok(false)) => Some("Slurm requeues only jobs from `sbatch`".into()),
        Some(Ok(true)) => None,
        // A controller that is busy now may well answer when it matters.
        Some(Err(cause)) => {
            tracing::warn!("cannot make sure that Slurm would requeue the job: {cause}");
            None
        }
    }
}
