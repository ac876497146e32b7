//! Physical signals from two consecutive samples: rates per second of monotonic time, shares and levels.
//!
//! The subjects are the node's jobs. While it has none, the subject is the node itself.

use std::collections::HashMap;
use std::time::Duration;

use relume_protocol::counters::{NodeCounter as N, ProcessCounter as C};
use relume_protocol::id::JobId;
use relume_protocol::sample::{self, JobSample, Process, Sample};

use crate::totals::{Totals, Used, rise};

/// An attempt, or with `None` the node. A new attempt is a new subject, so nothing of the old one judges it.
pub type Subject = Option<(JobId, u32)>;

/// One process between two samples.
#[derive(Clone, Copy)]
pub struct Activity<'a> {
    pub process: &'a Process,
    pub cpu_cores: f64,
    pub wait_cores: Option<f64>,
    pub growth_bytes: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cpu {
    /// In cores: what the job ran, what it waited for, and what the rest of the node ran.
    Job { run: f64, wait: f64, foreign: f64 },
    /// The share of CPU time in use, and how many more threads are ready to run than there are CPUs.
    Node { busy: f64, excess: f64 },
}

pub struct Signals<'a> {
    pub sample: &'a Sample,
    pub elapsed: Duration,
    pub job: Option<&'a JobSample>,
    /// Every process on the node.
    pub activities: &'a [Activity<'a>],
    pub cpu: Option<Cpu>,
    pub used: Used,
    /// What cannot be reclaimed: anonymous, shared and swapped memory. Page cache is not in it.
    pub memory_bytes: Option<u64>,
    /// How much more it can take before it meets its limit, or the node has none left.
    pub room_bytes: Option<u64>,
}

impl<'a> Signals<'a> {
    pub fn subject(&self) -> Subject {
        self.job.map(|job| (job.id.clone(), job.attempt))
    }

    pub fn is_member(&self, activity: &Activity) -> bool {
        self.job.is_none_or(|job| belongs(activity.process, job))
    }

    pub fn members(&self) -> impl Iterator<Item = &'a Activity<'a>> {
        self.activities.iter().filter(|activity| self.is_member(activity))
    }

    pub fn cpu_cores(&self) -> f64 {
        cores(self.used.cpu_micros, self.elapsed)
    }
}

fn belongs(process: &Process, job: &JobSample) -> bool {
    process.identity.job.as_ref() == Some(&job.id)
}

fn cores(micros: u64, elapsed: Duration) -> f64 {
    micros as f64 / 1e6 / elapsed.as_secs_f64()
}

fn private_bytes(process: &Process) -> Option<u64> {
    Some(process.counters.get(C::AnonBytes)? + process.counters.get(C::SwapBytes).unwrap_or(0))
}

/// Derives one node's signals.
#[derive(Default)]
pub struct Deriver {
    totals: HashMap<JobId, Totals>,
}

impl Deriver {
    /// Calls `each` for every subject. Both samples are of one agent run, and `now` is the later.
    pub fn derive(&mut self, before: &Sample, now: &Sample, mut each: impl FnMut(&Signals)) {
        let elapsed = now.monotonic - before.monotonic;
        let activities: Vec<_> =
            now.processes.iter().map(|process| activity(before, process, elapsed)).collect();
        let node_rise = |counter| now.counters.rise(&before.counters, counter);
        let busy_micros =
            node_rise(N::CpuUserMicros).zip(node_rise(N::CpuSystemMicros)).map(|(user, sys)| user + sys);
        let available = now.counters.get(N::MemoryAvailableBytes);
        let node = Signals {
            sample: now,
            elapsed,
            job: None,
            activities: &activities,
            cpu: busy_micros.and_then(|busy| node_cpu(now, busy, elapsed)),
            used: Used::default(),
            memory_bytes: now.counters.get(N::AnonBytes),
            room_bytes: available,
        };
        if now.jobs.is_empty() {
            each(&node);
        }

        self.totals.retain(|id, _| now.jobs.iter().any(|job| job.id == *id));
        for job in &now.jobs {
            let totals = self.totals.entry(job.id.clone()).or_default();
            let used = totals.step(&before.processes, &now.processes, |process| belongs(process, job));
            let members = || activities.iter().filter(|activity| belongs(activity.process, job));
            let run = cores(used.cpu_micros, elapsed);
            let wait = members().filter_map(|member| member.wait_cores).reduce(|a, b| a + b);
            let foreign = busy_micros.map(|busy| (cores(busy, elapsed) - run).max(0.0));
            // Ranks map the same shared segments, so those count once.
            let shared = members().filter_map(|member| member.process.counters.get(C::SharedBytes)).max();
            let private = members().filter_map(|member| private_bytes(member.process)).reduce(|a, b| a + b);
            let memory_bytes = private.map(|private| private + shared.unwrap_or(0));
            let below_limit =
                job.memory_limit_bytes.zip(memory_bytes).map(|(limit, used)| limit.saturating_sub(used));
            each(&Signals {
                job: Some(job),
                cpu: wait.zip(foreign).map(|(wait, foreign)| Cpu::Job { run, wait, foreign }),
                used,
                memory_bytes,
                room_bytes: below_limit.into_iter().chain(available).min(),
                ..node
            });
        }
    }
}

fn activity<'a>(before: &Sample, process: &'a Process, elapsed: Duration) -> Activity<'a> {
    let old = sample::same(&before.processes, process);
    let growth = private_bytes(process).zip(old.and_then(private_bytes));
    let cpu_cores = cores(rise(old, process, C::CpuMicros).unwrap_or(0), elapsed);
    Activity {
        process,
        // A process that is new to the samples may be an old one, with hours of CPU time.
        cpu_cores: if old.is_some() { cpu_cores } else { cpu_cores.min(1.0) },
        wait_cores: rise(old, process, C::WaitMicros).map(|micros| cores(micros, elapsed)),
        growth_bytes: growth.map_or(0.0, |(now, before)| now as f64 - before as f64),
    }
}

fn node_cpu(now: &Sample, busy_micros: u64, elapsed: Duration) -> Option<Cpu> {
    let cpus = now.counters.get(N::Cpus).filter(|&cpus| cpus > 0)? as f64;
    // The sampler is itself one of the runnable threads.
    let runnable = now.counters.get(N::Runnable)? as f64 - 1.0;
    Some(Cpu::Node { busy: (cores(busy_micros, elapsed) / cpus).min(1.0), excess: runnable - cpus })
}
