//! A made-up node for this crate's tests.

use std::sync::Arc;
use std::time::Duration;

use relume_protocol::counters::{NodeCounter as N, ProcessCounter as C};
use relume_protocol::id::JobId;
use relume_protocol::sample::{Identity, JobSample, Phase, Process, Sample};

pub const MIB: u64 = 1 << 20;

pub fn process(pid: u32, parent: u32, name: &str, job: Option<&JobId>) -> Process {
    let identity = Identity {
        pid,
        start_ticks: pid.into(),
        parent,
        name: name.into(),
        job: job.cloned(),
        ..Identity::default()
    };
    let counters =
        [(C::CpuMicros, 0), (C::WaitMicros, 0), (C::AnonBytes, 100 * MIB), (C::LastCpu, pid.into())];
    Process { identity: Arc::new(identity), state: b'R', counters: counters.into_iter().collect() }
}

/// Four CPUs, with a job of two ranks (pids 10 and 11) and a bystander (pid 20).
pub struct Node(pub Sample);

impl Node {
    pub fn new(interval: Duration) -> Self {
        let id = JobId::new(1, 1);
        let mut sample = Sample::empty("n1".parse().unwrap(), 1, interval);
        sample.counters = [
            (N::Cpus, 4),
            (N::CpuUserMicros, 0),
            (N::CpuSystemMicros, 0),
            (N::MemoryAvailableBytes, 64_000 * MIB),
        ]
        .into_iter()
        .collect();
        sample.processes =
            vec![process(10, 1, "a", Some(&id)), process(11, 1, "b", Some(&id)), process(20, 1, "hog", None)];
        for rank in 0..2 {
            Arc::make_mut(&mut sample.processes[rank].identity).rank = Some(rank as u32);
        }
        let job = JobSample::starting(id, "job".into(), 1);
        sample.jobs.push(JobSample { phase: Phase::Running, memory_limit_bytes: Some(2000 * MIB), ..job });
        Self(sample)
    }

    pub fn job(&mut self) -> &mut JobSample {
        &mut self.0.jobs[0]
    }

    pub fn add(&mut self, index: usize, counter: C, amount: i64) {
        let counters = &mut self.0.processes[index].counters;
        counters.set(counter, counters.get(counter).unwrap_or(0).checked_add_signed(amount));
    }

    pub fn set(&mut self, index: usize, counter: C, value: u64) {
        self.0.processes[index].counters.set(counter, Some(value));
    }

    pub fn add_to_node(&mut self, counter: N, amount: u64) {
        self.0.counters.set(counter, Some(self.0.counters.get(counter).unwrap_or(0) + amount));
    }

    /// Lets a rank run all the time, and these tenths of it in application code. Every third sample has a burst.
    pub fn spin(&mut self, index: usize, tenths: i64, sample: u64) {
        let ticks = if sample.is_multiple_of(3) { 5 } else { 0 };
        self.run(index, 1.0, 0.0);
        self.add(index, C::WorkTicks, ticks * tenths);
        self.add(index, C::WaitTicks, ticks * (10 - tenths));
    }

    /// Lets a process run and wait for these shares of the next interval.
    pub fn run(&mut self, index: usize, cores: f64, wait: f64) {
        let micros = self.0.interval.as_micros() as f64;
        self.add(index, C::CpuMicros, (cores * micros) as i64);
        self.add(index, C::WaitMicros, (wait * micros) as i64);
        let busy = self.0.counters.get(N::CpuUserMicros).unwrap() + (cores * micros) as u64;
        self.0.counters.set(N::CpuUserMicros, Some(busy));
    }

    pub fn advance(&mut self) {
        let job = self.job();
        (job.advances, job.step, job.quiet) = (job.advances + 1, Some(job.advances + 1), Duration::ZERO);
    }

    pub fn stall(&mut self) {
        let interval = self.0.interval;
        self.job().quiet += interval;
    }

    #[expect(clippy::should_implement_trait, reason = "a node never runs out of samples")]
    pub fn next(&mut self) -> Arc<Sample> {
        self.0.sequence += 1;
        self.0.monotonic += self.0.interval;
        self.0.time += self.0.interval;
        Arc::new(self.0.clone())
    }
}
