//! Every process on the node, and the job that it belongs to.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use relume_protocol::cgroup_unit;
use relume_protocol::counters::{ProcessCounter as C, ProcessCounters};
use relume_protocol::frame::FULL_EVERY;
use relume_protocol::id::JobId;
use relume_protocol::sample::{Identity, Process};

use super::cgroup::{self, Cgroups};
use super::discovery::{Discovery, Pids};
use super::profile::{BURST_EVERY, OFF_VARIABLE};
use super::slurm_jobs::{Above, Membership, STEP_DAEMON, SlurmJobs};
use super::sockets::{Namespace, namespace_of};
use super::tracked::{DOZING_SAMPLES, Memory, SLEEPING_SAMPLES, STIRRINGS, Tracked};
use super::{Runners, Tasks};
use crate::environ::Environs;
use crate::procfs::{Proc, Stat, numbers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every counter of every process.
    Node,
    /// The jobs' processes. The others are there only while a job may be waiting for a CPU or for storage, or uses
    /// the network.
    Jobs,
}

/// In [`Scope::Jobs`], bystanders are read for this many samples after the jobs have waited this share of an interval.
const ALERT_SAMPLES: u32 = 10;
const ALERT_WAIT: f64 = 0.1;
/// A process can be moved, so its cgroups and its network namespace are looked up again after this many samples.
const PLACE_EVERY: u64 = 4;
/// A bystander has its cgroups and its rank looked up only while it uses this share of a CPU, or this much memory.
const NOTABLE_CPU: f64 = 0.05;
const NOTABLE_BYTES: u64 = 16 << 20;
/// A rank that runs for less than this share of the time is plainly waiting, and needs no profile.
const SPINNING: f64 = 0.2;

pub struct Processes {
    pub scope: Scope,
    tracked: BTreeMap<u32, Box<Tracked>>,
    runners: Runners,
    tasks: Tasks,
    have_tasks_changed: bool,
    slurm_jobs: SlurmJobs,
    /// The Slurm jobs that have a runner here.
    wrapped: Vec<Membership>,
    environs: Environs,
    discovery: Discovery,
    cgroups: Cgroups,
    networks: HashMap<PathBuf, Namespace>,
    may_profile: bool,
    /// For how many more samples bystanders are of interest in [`Scope::Jobs`].
    alert_samples: u32,
    interval: Duration,
    sequence: u64,
}

impl Processes {
    pub fn new(proc: &mut Proc, scope: Scope) -> Self {
        Self {
            scope,
            tracked: BTreeMap::new(),
            runners: Runners::new(),
            tasks: Tasks::new(),
            have_tasks_changed: false,
            slurm_jobs: SlurmJobs::default(),
            wrapped: Vec::new(),
            environs: Environs::new(proc.root()),
            discovery: Discovery::default(),
            cgroups: Cgroups::new(proc, Path::new(cgroup::MOUNT)),
            networks: HashMap::new(),
            may_profile: proc.cpu_clock(std::process::id()).is_some()
                && std::env::var_os(OFF_VARIABLE).is_none(),
            alert_samples: 0,
            interval: Duration::ZERO,
            sequence: 0,
        }
    }

    pub fn adopt(&mut self, tasks: Tasks) {
        self.have_tasks_changed |= self.tasks != tasks;
        self.tasks = tasks;
    }

    /// The sweep for a full frame lists /proc. `busy` is the node's CPU time since the last sweep.
    pub fn read(
        &mut self,
        proc: &mut Proc,
        runners: &Runners,
        interval: Duration,
        sequence: u64,
        busy: Option<Duration>,
    ) -> Vec<Process> {
        self.interval = interval;
        self.sequence = sequence;
        self.cgroups.begin_sweep();
        let thorough = sequence.is_multiple_of(FULL_EVERY);
        let runners_changed = std::mem::take(&mut self.have_tasks_changed) || self.runners != *runners;
        if runners_changed {
            self.runners = runners.clone();
        }
        self.wrapped = runners.keys().filter_map(|pid| Some(self.tracked.get(pid)?.memory.slurm)).collect();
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

        let (mut due, mut deferred, mut explained_nanos) = (Vec::new(), Vec::new(), 0);
        for pid in pids {
            let is_asleep = |it: &Tracked| {
                it.is_bystander()
                    && sequence - it.ran_in >= DOZING_SAMPLES
                    && !it.has_turn(sequence, SLEEPING_SAMPLES)
            };
            match self.tracked.get(&pid) {
                Some(it) if self.scope == Scope::Node && !runners_changed && is_asleep(it) => {
                    deferred.push(pid)
                }
                _ => explained_nanos += self.visit(proc, pid, runners_changed, &mut due),
            }
        }
        // One of those that slept has woken if the node has done more than the others account for.
        let unexplained = busy.map(|busy| busy.saturating_sub(Duration::from_nanos(explained_nanos)));
        if unexplained.is_none_or(|time| time > interval.mul_f64(NOTABLE_CPU)) {
            deferred.into_iter().for_each(|pid| _ = self.visit(proc, pid, false, &mut due));
        }

        // Parents first: a child that is reaped between the two reads is then missed once, and never counted twice.
        due.sort_by_key(|(pid, stat, _)| (stat.start_ticks, *pid));
        let parents: HashMap<u32, u32> = due.iter().map(|(pid, stat, _)| (*pid, stat.parent)).collect();
        let mut jobs = HashMap::new();
        let (mut waited_micros, mut read) = (0, Vec::new());
        for (pid, stat, clock) in due {
            let job = match self.tasks.get(&(pid, stat.start_ticks)) {
                Some(job) => jobs.entry(pid).insert_entry(Some(job.clone())).get().clone(),
                None => self.job_below(stat.parent, &parents, &mut jobs),
            };
            waited_micros = self.update(proc, pid, stat, clock, job).saturating_add(waited_micros);
            read.push(pid);
        }
        self.read_sockets(proc, &read);
        let is_alert = Duration::from_micros(waited_micros) > interval.mul_f64(ALERT_WAIT)
            || self.networks.values().any(Namespace::is_in_use);
        self.alert_samples = if is_alert { ALERT_SAMPLES } else { self.alert_samples.saturating_sub(1) };
        self.tracked
            .values()
            .filter(|tracked| is_wanted(tracked))
            .map(|tracked| tracked.process.clone())
            .collect()
    }

    /// Reads a process's clock, and adds it to `due` if more must be read. Returns how many nanoseconds it and its children
    /// have run since its last visit.
    fn visit(
        &mut self,
        proc: &mut Proc,
        pid: u32,
        must_read: bool,
        due: &mut Vec<(u32, Stat, Option<u64>)>,
    ) -> u64 {
        let (clock, mut ran_nanos) = (proc.cpu_clock(pid), 0);
        if let Some(tracked) = self.tracked.get_mut(&pid) {
            let before = tracked.process.counters.get(C::CpuMicros);
            ran_nanos =
                clock.zip(before).map_or(0, |(nanos, micros)| (nanos / 1000).saturating_sub(micros) * 1000);
            tracked.ran_in = if ran_nanos > 0 || clock.is_none() { self.sequence } else { tracked.ran_in };
            if !must_read && tracked.can_wait(clock, self.sequence, self.interval) {
                return ran_nanos;
            }
        }
        match proc.stat(pid) {
            Some(stat) => {
                // Children that have come and gone since are work that no sleeper has done.
                let reaped = self.tracked.get(&pid).and_then(|it| it.process.counters.get(C::ChildCpuMicros));
                ran_nanos += reaped
                    .map_or(0, |before| {
                        proc.ticks_to_micros(stat.child_cpu_ticks).saturating_sub(before).saturating_mul(1000)
                    })
                    .min(self.interval.as_nanos() as u64);
                due.push((pid, stat, clock))
            }
            None => drop(self.tracked.remove(&pid)),
        }
        ran_nanos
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

    /// Looks up what the process runs in: when it is new, and again if `again`.
    fn settle(&mut self, proc: &mut Proc, pid: u32, stat: &Stat, memory: &mut Memory, again: bool) {
        if memory.home.is_some() && memory.slurm != Membership::Pending && !again {
            return;
        }
        let home = memory.home.insert(self.cgroups.home(proc, pid));
        let above = match self.tracked.get_mut(&stat.parent) {
            _ if stat.name == STEP_DAEMON => return,
            Some(parent) if parent.process.identity.name == STEP_DAEMON => {
                parent.memory.title.read(proc, stat.parent, &self.environs)
            }
            parent => Above::Process(parent.map(|parent| parent.memory.slurm).unwrap_or_default()),
        };
        memory.slurm = self.slurm_jobs.place(memory.slurm, home.slurm.as_ref(), above, || proc.owner(pid));
    }

    /// For a job's process, returns how long it may have waited for a CPU or for storage since it was last read, in
    /// microseconds.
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
        let ran_in = old.as_ref().map_or(self.sequence, |old| old.ran_in);
        let (old, mut memory) = old.map_or_else(Default::default, |old| (Some(old.process), old.memory));
        // A new name means an exec.
        if old.as_ref().is_some_and(|old| old.identity.name != stat.name) {
            memory.rank = memory.rank.after_exec();
            memory.limits = None;
            memory.home = None;
        }

        let mut counters = stat_counters(proc, &stat, cpu_clock);
        // No diagnosis rests on a bystander's wait.
        let is_watched = job.is_some() || memory.rank.number.is_some() || memory.slurm != Membership::Outside;
        let wants_threads = is_watched
            || old.is_none()
            || stat.leaderless
            || self.sequence - memory.threads_read_in >= DOZING_SAMPLES;
        memory.threads_read_in = if wants_threads { self.sequence } else { memory.threads_read_in };
        memory.threads.read(proc, pid, stat.threads > 1, wants_threads, &mut counters);
        read_io(proc, pid, &mut counters);
        if let Some(sums) = &memory.sockets {
            counters.merge(sums);
        }
        let rise = |counter| old.as_ref().and_then(|old| counters.rise(&old.counters, counter)).unwrap_or(0);
        let interval_micros = self.interval.as_micros() as u64;
        // Children that end unseen may have waited too.
        let blocked = interval_micros.saturating_mul(counters.get(C::BlockedThreads).unwrap_or(0));
        let waited = rise(C::WaitMicros).saturating_add(rise(C::ChildCpuMicros)).saturating_add(blocked);
        let cores = rise(C::CpuMicros) as f64 / interval_micros as f64;

        if self.scope == Scope::Node {
            let again = cores > NOTABLE_CPU && self.sequence.is_multiple_of(FULL_EVERY);
            self.settle(proc, pid, &stat, &mut memory, again);
        }
        let job =
            job.or_else(|| if self.wrapped.contains(&memory.slurm) { None } else { memory.slurm.job_id() });
        let is_member = job.is_some();
        let is_notable = is_member || cores > NOTABLE_CPU || counters.get(C::AnonBytes) > Some(NOTABLE_BYTES);
        if is_notable && (memory.limits.is_none() || self.sequence.is_multiple_of(PLACE_EVERY)) {
            memory.limits = Some(self.cgroups.limits(proc, pid));
            memory.network = is_member.then(|| namespace_of(proc, &pid.to_string())).flatten();
        }
        if let Some(limits) = &memory.limits {
            self.cgroups.read(limits, is_member, &mut counters);
        }
        if is_member {
            counters.set(C::CpuUserMicros, Some(proc.ticks_to_micros(stat.cpu_ticks - stat.system_ticks)));
            counters.set(C::CpuSystemMicros, Some(proc.ticks_to_micros(stat.system_ticks)));
            memory.rlimits.read(proc, pid, self.sequence, &mut counters);
        } else if is_notable && self.scope == Scope::Node {
            memory.rlimits.count_seldom(proc, pid, self.sequence, &mut counters);
        }
        if let Some(unit) = memory.home.as_ref().and_then(|home| home.unit.as_ref()) {
            cgroup_unit::set(&mut counters, unit);
        }

        // Reading evicted pages again is a wait too, though often too short to be caught in.
        let refaults = old.as_ref().and_then(|old| counters.rise(&old.counters, C::GroupRefaultBytes));
        let waited = waited.saturating_add(if refaults > Some(0) { interval_micros } else { 0 });

        let rank = &mut memory.rank;
        if is_member || (is_notable && self.scope == Scope::Node) {
            rank.look_up(proc, pid, &self.environs);
        }
        if let Some(innermost) = rank.innermost()
            && let Some(parent) = self.tracked.get_mut(&stat.parent)
        {
            parent.memory.rank.hear_from_child(innermost);
        }
        counters.set(C::World, rank.world);
        if self.may_profile && rank.number.is_some() && (is_member || rank.world.is_some()) {
            let wants_burst = cores > SPINNING && self.sequence.is_multiple_of(BURST_EVERY);
            rank.profile.step(pid, wants_burst, self.interval, &self.environs, &mut counters);
        }

        let is_calm = |old: &Process| {
            old.identity.name == stat.name
                && STIRRINGS.iter().all(|&it| counters.get(it) == old.counters.get(it))
        };
        let may_doze = self.scope == Scope::Node
            && stat.state == b'S'
            && rank.number.is_none()
            && old.as_ref().is_some_and(is_calm);
        let identity = Identity {
            pid,
            start_ticks: stat.start_ticks,
            parent: stat.parent,
            name: stat.name,
            rank: rank.number,
            job,
            labels: memory.labels(),
        };
        let identity =
            old.map(|old| old.identity).filter(|old| **old == identity).unwrap_or_else(|| Arc::new(identity));
        let state =
            if stat.leaderless { live_thread_state(proc, pid).unwrap_or(stat.state) } else { stat.state };
        let process = Process { identity, state, counters };
        self.tracked.insert(
            pid,
            Box::new(Tracked { process, cpu_clock, read_in: self.sequence, ran_in, may_doze, memory }),
        );
        if is_member { waited } else { 0 }
    }

    /// `read` are the processes of this sweep, oldest first.
    fn read_sockets(&mut self, proc: &mut Proc, read: &[u32]) {
        let (mut members, mut others) = (HashMap::<PathBuf, Vec<u32>>::new(), Vec::new());
        for pid in read {
            match &self.tracked[pid].memory.network {
                Some(network) => members.entry(network.clone()).or_default().push(*pid),
                None => others.push(*pid),
            }
        }
        self.networks.retain(|name, _| members.contains_key(name));
        for (name, members) in members {
            let network = self.networks.entry(name).or_insert_with(|| Namespace::of(proc, members[0]));
            let mut traffic = network.read(proc, &members, &others, self.interval).unwrap_or_default();
            let counted = if network.is_visible() { &members[..] } else { &[] };
            for pid in counted {
                let Some(tracked) = self.tracked.get_mut(pid) else { continue };
                tracked.add(traffic.remove(pid).unwrap_or_default());
                tracked
                    .process
                    .counters
                    .set(C::LinkBytes, if network.is_in_use() { network.link_bytes } else { None });
            }
            for (pid, traffic) in traffic {
                self.tracked.entry(pid).and_modify(|tracked| tracked.add(traffic));
            }
        }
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
