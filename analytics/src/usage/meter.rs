//! Adds up one node's samples.

use jiff::Timestamp;
use relume_protocol::counters::{GpuCounter as G, NodeCounter as N, ProcessCounter as C};
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::sample::Sample;

use super::energy::Shares;
use super::{Amount, Attempt, Totals, Use};
use crate::diagnoser::{Assessment, PhaseName};

/// What a job has been given on a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reserved {
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub gpus: u32,
}

impl Reserved {
    /// By its cgroups, or for a Slurm job the CPUs that it is bound to, and by the cards that it has open.
    fn seen(sample: &Sample, job: &JobId) -> Self {
        let members = || sample.processes.iter().filter(|it| it.identity.job.as_ref() == Some(job));
        let most = |counter| members().filter_map(|it| it.counters.get(counter)).max();
        let bits =
            |counter| members().filter_map(|it| it.counters.get(counter)).fold(0, |a, b| a | b).count_ones();
        let is_in_slurm = members().any(|it| it.identity.labels.slurm_job.is_some());
        let bound = Some(f64::from(bits(C::AllowedCpus))).filter(|&cpus| is_in_slurm && cpus > 0.0);
        Self {
            cpus: most(C::CpuQuotaMicros).map(|micros| micros as f64 / 1e6).or(bound),
            memory_bytes: most(C::GroupLimitBytes),
            gpus: bits(C::Gpus),
        }
    }
}

struct Open {
    attempt: Attempt,
    totals: Totals,
    /// It is looked up once for each row.
    reserved: Option<Reserved>,
}

#[derive(Default)]
pub struct Meter {
    time: Timestamp,
    node: Totals,
    jobs: Vec<Open>,
}

impl Meter {
    /// `reserved` gives what the site's queue has given a job.
    pub fn add(
        &mut self,
        (before, now): (&Sample, &Sample),
        jobs: &[Assessment],
        energy: Option<&Shares>,
        reserved: impl Fn(&JobId) -> Option<Reserved>,
    ) {
        let seconds = (now.monotonic - before.monotonic).as_secs_f64();
        self.time = now.time;
        self.add_node(before, now, seconds);
        energy.inspect(|shares| self.node.add(&shares.node));
        for (at, job) in jobs.iter().enumerate() {
            let id = &job.job.id;
            let open = self.open(job);
            let given =
                *open.reserved.get_or_insert_with(|| reserved(id).unwrap_or_else(|| Reserved::seen(now, id)));
            let totals = &mut open.totals;
            totals.peak_memory_bytes = totals.peak_memory_bytes.max(job.memory_bytes.unwrap_or(0));
            totals[Amount::Seconds] += seconds;
            totals[Amount::CpuSeconds] += job.cpu_cores * seconds;
            totals[Amount::HeldCoreSeconds] += given.cpus.unwrap_or(0.0) * seconds;
            if let Some(asked) = given.memory_bytes {
                totals[Amount::AskedByteSeconds] += asked as f64 * seconds;
                totals[Amount::UnusedByteSeconds] +=
                    asked.saturating_sub(totals.peak_memory_bytes) as f64 * seconds;
            }
            totals[Amount::IoBytes] += job.io_bytes_per_second.unwrap_or(0.0) * seconds;
            // Where a card does not say who uses it, nobody is known to leave it idle.
            if now.gpus.iter().all(|card| card.counters.get(G::Processes).is_some()) {
                let busy = job.gpus_busy.unwrap_or(0.0);
                totals[Amount::HeldGpuSeconds] += f64::from(given.gpus).max(busy.ceil()) * seconds;
                totals[Amount::BusyGpuSeconds] += busy * seconds;
            }
            if let Some(share) = energy.map(|shares| &shares.jobs[at]) {
                let phase = job.phase_name.unwrap_or(PhaseName::Idle);
                let column = Amount::PHASES
                    .into_iter()
                    .find(|(name, _)| *name == phase)
                    .map_or(Amount::PauseJoules, |it| it.1);
                totals.add(share);
                totals[column] += share.joules().unwrap_or(0.0);
            }
        }
    }

    fn add_node(&mut self, before: &Sample, now: &Sample, seconds: f64) {
        let rise = |counter| now.counters.rise(&before.counters, counter).unwrap_or(0) as f64;
        self.node[Amount::Seconds] += seconds;
        self.node[Amount::CpuSeconds] += (rise(N::CpuUserMicros) + rise(N::CpuSystemMicros)) / 1e6;
        self.node[Amount::HeldCoreSeconds] += now.counters.get(N::Cpus).unwrap_or(0) as f64 * seconds;
        self.node[Amount::IoBytes] += rise(N::DiskReadBytes) + rise(N::DiskWriteBytes);
        for percent in now.gpus.iter().filter_map(|card| card.counters.get(G::BusyPercent)) {
            self.node[Amount::HeldGpuSeconds] += seconds;
            self.node[Amount::BusyGpuSeconds] += percent as f64 / 100.0 * seconds;
        }
    }

    fn open(&mut self, Assessment { job, .. }: &Assessment) -> &mut Open {
        let known =
            self.jobs.iter().position(|it| it.attempt.number == job.attempt && it.attempt.job_id == job.id);
        let at = known.unwrap_or_else(|| {
            let attempt = Attempt { job_id: job.id.clone(), number: job.attempt, job: job.name.clone() };
            self.jobs.push(Open { attempt, totals: Totals::default(), reserved: None });
            self.jobs.len() - 1
        });
        &mut self.jobs[at]
    }

    /// What has been added since the last [`Self::clear`].
    pub fn rows(&self, node: &NodeName) -> impl Iterator<Item = Use> {
        let jobs = self.jobs.iter().map(|open| (Some(open.attempt.clone()), open.totals));
        jobs.chain([(None, self.node)]).filter(|(_, totals)| totals[Amount::Seconds] > 0.0).map(
            |(attempt, mut totals)| {
                totals[Amount::IdleCoreSeconds] =
                    (totals[Amount::HeldCoreSeconds] - totals[Amount::CpuSeconds]).max(0.0);
                Use { time: self.time, node: node.clone(), attempt, totals }
            },
        )
    }

    /// The attempts that still run keep their peaks.
    pub fn clear(&mut self) {
        self.node = Totals::default();
        self.jobs.retain(|open| open.totals[Amount::Seconds] > 0.0);
        for open in &mut self.jobs {
            open.totals = Totals { peak_memory_bytes: open.totals.peak_memory_bytes, ..Totals::default() };
            open.reserved = None;
        }
    }
}
