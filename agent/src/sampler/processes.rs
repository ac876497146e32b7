//! Every process on the node, and the job that it belongs to.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use relume_protocol::counters::{ProcessCounter as C, ProcessCounters};
use relume_protocol::id::JobId;
use relume_protocol::sample::{Identity, Process};

use super::Runners;
use super::discovery::{Discovery, Pids};
use super::environ::{self, Environs, Lookup};
use super::procfs::{Proc, Stat, numbers};
use super::threads::Threads;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every counter of every process.
    Node,
    /// Every counter of the jobs' processes. The others are there only while a job waits for a CPU, and with just
    /// enough to name a hog.
    Jobs,
}

/// In [`Scope::Jobs`], bystanders are read for this many samples after the jobs have waited this share of an interval.
const ALERT_SAMPLES: u32 = 10;
const ALERT_WAIT: f64 = 0.1;

struct Tracked {
    process: Process,
    cpu_clock: Option<u64>,
    threads: Threads,
    rank: Option<Lookup<Option<u32>>>,
}

pub struct Processes {
    scope: Scope,
    tracked: BTreeMap<u32, Tracked>,
    runners: Runners,
    environs: Environs,
    discovery: Discovery,
    /// For how many more samples bystanders are of interest in [`Scope::Jobs`].
    alert_samples: u32,
}

impl Processes {
    pub fn new(proc: &Proc, scope: Scope) -> Self {
        Self {
            scope,
            tracked: BTreeMap::new(),
            runners: Runners::new(),
            environs: Environs::new(proc.root()),
            discovery: Discovery::default(),
            alert_samples: 0,
        }
    }

    /// A `thorough` sweep lists /proc, and in [`Scope::Node`] also reads bystanders that have not run: they can be
    /// swapped out or get a new parent.
    pub fn read(
        &mut self,
        proc: &mut Proc,
        runners: &Runners,
        interval: Duration,
        thorough: bool,
    ) -> Vec<Process> {
        let runners_changed = self.runners != *runners;
        if runners_changed {
            self.runners = runners.clone();
        }
        let mut pids = match self.discovery.pids(proc, thorough || runners_changed) {
            Pids::All(pids) => {
                self.tracked.retain(|pid, _| pids.binary_search(pid).is_ok());
                pids
            }
            Pids::Recent(pids) => pids,
        };
        let wants_bystanders = self.scope == Scope::Node || self.alert_samples > 0;
        let is_wanted = |tracked: &Tracked| wants_bystanders || tracked.process.identity.job.is_some();
        pids.extend(self.tracked.iter().filter(|(_, tracked)| is_wanted(tracked)).map(|(pid, _)| pid));
        pids.sort_unstable();
        pids.dedup();

        let refresh = runners_changed || (thorough && self.scope == Scope::Node);
        let mut due = Vec::new();
        for pid in pids {
            let clock = proc.cpu_clock(pid);
            // A starved process uses no CPU time, so a job's own are read whatever their clock says.
            let is_idle_bystander = self.tracked.get(&pid).is_some_and(|tracked| {
                tracked.process.identity.job.is_none() && clock.is_some() && clock == tracked.cpu_clock
            });
            if is_idle_bystander && !refresh {
                continue;
            }
            match proc.stat(pid) {
                Some(stat) => due.push((pid, stat, clock)),
                None => drop(self.tracked.remove(&pid)),
            }
        }

        // Parents first: a child that is reaped between the two reads is then missed once, and never counted twice.
        due.sort_by_key(|(pid, stat, _)| (stat.start_ticks, *pid));
        let parents: HashMap<u32, u32> = due.iter().map(|(pid, stat, _)| (*pid, stat.parent)).collect();
        let mut jobs = HashMap::new();
        let mut waited_micros = 0;
        for (pid, stat, clock) in due {
            let job = self.job_below(stat.parent, &parents, &mut jobs);
            waited_micros += self.update(proc, pid, stat, clock, job);
        }
        let is_alert = Duration::from_micros(waited_micros) > interval.mul_f64(ALERT_WAIT);
        self.alert_samples = if is_alert { ALERT_SAMPLES } else { self.alert_samples.saturating_sub(1) };
        self.tracked
            .values()
            .filter(|tracked| is_wanted(tracked))
            .map(|tracked| tracked.process.clone())
            .collect()
    }

    /// The job of the children of `parent`. A process that was not read in this sweep is a bystander.
    fn job_below(
        &self,
        parent: u32,
        parents: &HashMap<u32, u32>,
        known: &mut HashMap<u32, Option<JobId>>,
    ) -> Option<JobId> {
        // Pid reuse in mid-sweep could make a cycle.
        let job = std::iter::successors(Some(parent), |pid| parents.get(pid).copied())
            .take(parents.len() + 1)
            .find_map(|pid| self.runners.get(&pid).cloned().map(Some).or_else(|| known.get(&pid).cloned()))
            .flatten();
        known.insert(parent, job.clone());
        job
    }

    /// Returns how long the process has waited for a CPU since it was last read, in microseconds.
    fn update(
        &mut self,
        proc: &mut Proc,
        pid: u32,
        stat: Stat,
        cpu_clock: Option<u64>,
        job: Option<JobId>,
    ) -> u64 {
        let old =
            self.tracked.remove(&pid).filter(|old| old.process.identity.start_ticks == stat.start_ticks);
        let waited_before = old.as_ref().and_then(|old| old.process.counters.get(C::WaitMicros)).unwrap_or(0);
        let (old_identity, mut threads, mut rank) = match old {
            Some(old) => (Some(old.process.identity), old.threads, old.rank),
            None => (None, Threads::default(), None),
        };

        let mut counters = stat_counters(proc, &stat, cpu_clock);
        if job.is_some() || self.scope == Scope::Node {
            threads.read(proc, pid, stat.threads > 1, &mut counters);
            read_io(proc, pid, &mut counters);
        }

        // A new name means an exec, and so a new environment.
        let has_execed = old_identity.as_ref().is_some_and(|old| old.name != stat.name);
        if job.is_some() && (rank.is_none() || has_execed) {
            rank = self.environs.ask(pid, environ::rank);
        }
        let answer = rank.as_ref().and_then(|lookup| lookup.get().copied());
        let identity = Identity {
            pid,
            start_ticks: stat.start_ticks,
            parent: stat.parent,
            name: stat.name,
            rank: answer.unwrap_or(old_identity.as_ref().and_then(|old| old.rank)),
            job,
        };
        let identity = old_identity.filter(|old| **old == identity).unwrap_or_else(|| Arc::new(identity));
        let state =
            if stat.leaderless { live_thread_state(proc, pid).unwrap_or(stat.state) } else { stat.state };
        self.tracked.insert(
            pid,
            Tracked { process: Process { identity, state, counters }, cpu_clock, threads, rank },
        );
        counters.get(C::WaitMicros).unwrap_or(0).saturating_sub(waited_before)
    }
}

fn stat_counters(proc: &Proc, stat: &Stat, cpu_clock: Option<u64>) -> ProcessCounters {
    let cpu_micros = cpu_clock.map_or(proc.ticks_to_micros(stat.cpu_ticks), |nanos| nanos / 1000);
    let mut counters = ProcessCounters::from_iter([
        (C::CpuMicros, cpu_micros),
        (C::ChildCpuMicros, proc.ticks_to_micros(stat.child_cpu_ticks)),
        (C::MinorFaults, stat.minor_faults),
        (C::MajorFaults, stat.major_faults),
        (C::Threads, stat.threads),
    ]);
    counters.set(C::LastCpu, stat.last_cpu);
    counters
}

/// `io` is for the process's owner and root alone.
fn read_io(proc: &mut Proc, pid: u32, counters: &mut ProcessCounters) {
    let text = proc.read(&format!("{pid}/io")).unwrap_or_default();
    let values = numbers(text, ["rchar:", "wchar:", "read_bytes:", "write_bytes:"]);
    for (counter, value) in [C::ReadChars, C::WriteChars, C::ReadBytes, C::WriteBytes].into_iter().zip(values)
    {
        counters.set(counter, value);
    }
}

fn live_thread_state(proc: &mut Proc, pid: u32) -> Option<u8> {
    let tid = proc.numbered(&format!("{pid}/task")).into_iter().find(|&tid| tid != pid)?;
    Some(Stat::parse(proc.read(&format!("{pid}/task/{tid}/stat"))?)?.state)
}
