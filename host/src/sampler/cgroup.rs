//! The limits that cgroups, of version 1 or 2, put on a process, and what those limits cost it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use relume_protocol::counters::{ProcessCounter as C, ProcessCounters};
use relume_protocol::id::stable_hash;

use super::home::Home;
use crate::procfs::{Proc, kib_to_bytes, number, numbers, words};

pub const MOUNT: &str = "/sys/fs/cgroup";

/// A cgroup's folder, in the tree that has one controller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub folder: PathBuf,
    pub is_v2: bool,
}

impl Group {
    /// The cgroup of a process and then its ancestors, from the text of its `/proc/PID/cgroup`.
    pub fn lineage(memberships: &[u8], mount: &Path, controller: &str) -> Vec<Self> {
        let memberships = String::from_utf8_lossy(memberships);
        let trees = || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let v1 = trees().find(|(names, _)| names.split(',').any(|name| name == controller));
        let Some((names, path)) = v1.or_else(|| trees().find(|(names, _)| names.is_empty())) else {
            return Vec::new();
        };
        let (is_v2, tree) =
            (names.is_empty(), if names.is_empty() { mount.to_owned() } else { mount.join(controller) });
        let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
        ancestors.map(|group| Self { folder: tree.join(group), is_v2 }).collect()
    }

    fn read(&self, v1: &str, v2: &str) -> Vec<u8> {
        std::fs::read(self.folder.join(if self.is_v2 { v2 } else { v1 })).unwrap_or_default()
    }

    fn id(&self) -> u64 {
        stable_hash(self.folder.as_os_str().as_encoded_bytes()) >> 32
    }

    /// No limit reads `max` in v2, and is a huge number in v1.
    fn memory_limit(&self) -> Option<u64> {
        number(self.read("memory.limit_in_bytes", "memory.max").trim_ascii())
    }

    /// Above `memory.high` a cgroup is not killed, and is reclaimed from as hard as at its limit.
    fn reclaim_limit(&self) -> Option<u64> {
        let high = self.is_v2.then(|| number(self.read("", "memory.high").trim_ascii())).flatten();
        self.memory_limit().into_iter().chain(high).min()
    }

    /// Microseconds of CPU time in a second. No quota reads `max` in v2, and -1 in v1.
    fn cpu_quota(&self) -> Option<u64> {
        let text = self.read("cpu.cfs_quota_us", "cpu.max");
        let quota = number(words(&text).next()?)?;
        let period = match words(&text).nth(1) {
            Some(period) => number(period),
            None => number(self.read("cpu.cfs_period_us", "").trim_ascii()),
        };
        quota.checked_mul(1_000_000)?.checked_div(period?)
    }

    fn task_limit(&self) -> Option<u64> {
        number(self.read("pids.max", "pids.max").trim_ascii())
    }

    fn read_cpu(&self, counters: &mut ProcessCounters) {
        let keys = ["nr_periods ", "nr_throttled ", "throttled_usec ", "throttled_time "];
        let [periods, throttled, micros, nanos] = numbers(&self.read("cpu.stat", "cpu.stat"), keys);
        counters.set(C::QuotaPeriods, periods);
        counters.set(C::ThrottledPeriods, throttled);
        counters.set(C::ThrottledMicros, micros.or(nanos.map(|nanos| nanos / 1000)));
    }

    pub fn read_memory(&self, counters: &mut ProcessCounters) {
        // Before Linux 5.9, refaults have one key in v2 and none in v1.
        let keys = if self.is_v2 {
            ["anon ", "shmem ", "workingset_refault_file ", "workingset_refault_anon ", "workingset_refault "]
        } else {
            [
                "total_rss ",
                "total_shmem ",
                "total_workingset_refault_file ",
                "total_workingset_refault_anon ",
                "total_workingset_refault ",
            ]
        };
        let [anon, shared, refaults @ ..] = numbers(&self.read("memory.stat", "memory.stat"), keys);
        counters.set(C::GroupHeldBytes, anon.map(|anon| anon.saturating_add(shared.unwrap_or(0))));
        counters.set(C::GroupRefaultBytes, super::node::pages_to_bytes(refaults));
        counters.set(
            C::GroupUsedBytes,
            number(self.read("memory.usage_in_bytes", "memory.current").trim_ascii()),
        );
    }
}

fn tightest(lineage: Vec<Group>, limit: fn(&Group) -> Option<u64>) -> Option<(Group, u64)> {
    lineage.into_iter().filter_map(|group| limit(&group).map(|limit| (group, limit))).min_by_key(|it| it.1)
}

pub fn machine_bytes(proc: &mut Proc) -> Option<u64> {
    kib_to_bytes(numbers(proc.read("meminfo").unwrap_or_default(), ["MemTotal:"])[0])
}

/// The tightest limit of this process's cgroup and its ancestors, or the machine's memory if that is less.
pub fn memory_limit(proc: &mut Proc, mount: &Path) -> Option<u64> {
    let lineage = Group::lineage(proc.read("self/cgroup").unwrap_or_default(), mount, "memory");
    tightest(lineage, Group::memory_limit)
        .map(|(_, limit)| limit)
        .into_iter()
        .chain(machine_bytes(proc))
        .min()
}

/// The cgroups that bind a process, each with its limit.
#[derive(Default)]
pub struct Limits {
    cpu: Option<(Group, u64)>,
    pub memory: Option<(Group, u64)>,
    tasks: Option<u64>,
}

/// Reads each cgroup once in a sweep, however many processes it has.
pub struct Cgroups {
    mount: PathBuf,
    machine_bytes: u64,
    limits: HashMap<Vec<u8>, Arc<Limits>>,
    homes: HashMap<Vec<u8>, Arc<Home>>,
    counters: HashMap<[Option<u64>; 2], ProcessCounters>,
}

impl Cgroups {
    pub fn new(proc: &mut Proc, mount: &Path) -> Self {
        let machine_bytes = machine_bytes(proc).unwrap_or(u64::MAX);
        Self {
            mount: mount.to_owned(),
            machine_bytes,
            limits: HashMap::new(),
            homes: HashMap::new(),
            counters: HashMap::new(),
        }
    }

    pub fn begin_sweep(&mut self) {
        self.limits.clear();
        self.homes.clear();
        self.counters.clear();
    }

    pub(super) fn home(&mut self, proc: &mut Proc, pid: u32) -> Arc<Home> {
        let memberships = proc.read(&format!("{pid}/cgroup")).unwrap_or_default();
        self.homes.entry(memberships.to_vec()).or_insert_with(|| Arc::new(Home::of(memberships))).clone()
    }

    pub fn limits(&mut self, proc: &mut Proc, pid: u32) -> Arc<Limits> {
        let memberships = proc.read(&format!("{pid}/cgroup")).unwrap_or_default();
        let find = || {
            let lineage = |controller| Group::lineage(memberships, &self.mount, controller);
            Arc::new(Limits {
                cpu: tightest(lineage("cpu"), Group::cpu_quota),
                tasks: tightest(lineage("pids"), Group::task_limit).map(|(_, limit)| limit),
                memory: tightest(lineage("memory"), Group::reclaim_limit)
                    .filter(|it| it.1 < self.machine_bytes),
            })
        };
        self.limits.entry(memberships.to_vec()).or_insert_with(find).clone()
    }

    /// A bystander gets only the names of its cgroups, which say whom it competes with.
    pub fn read(&mut self, limits: &Limits, is_member: bool, counters: &mut ProcessCounters) {
        let ids = [&limits.cpu, &limits.memory].map(|limit| limit.as_ref().map(|(group, _)| group.id()));
        counters.set(C::CpuGroup, ids[0]);
        counters.set(C::MemoryGroup, ids[1]);
        if !is_member {
            return;
        }
        counters.set(C::ThreadLimit, limits.tasks);
        counters.set(C::CpuQuotaMicros, limits.cpu.as_ref().map(|it| it.1));
        counters.set(C::GroupLimitBytes, limits.memory.as_ref().map(|it| it.1));
        counters.merge(self.counters.entry(ids).or_insert_with(|| {
            let mut counters = ProcessCounters::default();
            if let Some((group, _)) = &limits.cpu {
                group.read_cpu(&mut counters);
            }
            if let Some((group, _)) = &limits.memory {
                group.read_memory(&mut counters);
            }
            counters
        }));
    }
}
