//! The node's own counters. Each file is one function and one line in [`read`].

use relume_protocol::counters::{NodeCounter as C, NodeCounters};

use crate::procfs::{Proc, kib_to_bytes, lines, number, numbers, words};

pub fn read(proc: &mut Proc) -> NodeCounters {
    let mut node = NodeCounters::default();
    let tick_micros = proc.ticks_to_micros(1);
    let mut with = |path, parse: &dyn Fn(&[u8], &mut NodeCounters)| {
        if let Some(text) = proc.read(path) {
            parse(text, &mut node);
        }
    };
    with("stat", &|text, node| stat(text, tick_micros, node));
    with("meminfo", &meminfo);
    with("vmstat", &vmstat);
    with("pressure/cpu", &|text, node| node.set(C::PressureCpuSomeMicros, stalled(text, "some")));
    with("pressure/memory", &|text, node| {
        node.set(C::PressureMemorySomeMicros, stalled(text, "some"));
        node.set(C::PressureMemoryFullMicros, stalled(text, "full"));
    });
    with("pressure/io", &|text, node| {
        node.set(C::PressureIoSomeMicros, stalled(text, "some"));
        node.set(C::PressureIoFullMicros, stalled(text, "full"));
    });
    with("diskstats", &disks);
    with("net/dev", &network);
    node
}

/// The sum of some columns, times a unit.
fn total(columns: &[u64], indices: &[usize], unit: u64) -> Option<u64> {
    indices.iter().try_fold(0u64, |sum, &index| sum.checked_add(*columns.get(index)?))?.checked_mul(unit)
}

/// Adds one device's share to a sum over devices.
fn add(node: &mut NodeCounters, counter: C, value: Option<u64>) {
    if let Some(value) = value {
        node.set(counter, Some(node.get(counter).unwrap_or(0).saturating_add(value)));
    }
}

fn stat(text: &[u8], tick_micros: u64, node: &mut NodeCounters) {
    let all_cpus = lines(text).find_map(|line| line.strip_prefix(b"cpu ")).unwrap_or_default();
    // user nice system idle iowait irq softirq steal; guest time is already in user and nice.
    let ticks: Vec<u64> = words(all_cpus).map_while(number).collect();
    node.set(C::CpuUserMicros, total(&ticks, &[0, 1], tick_micros));
    node.set(C::CpuSystemMicros, total(&ticks, &[2, 5, 6], tick_micros));
    node.set(C::CpuIdleMicros, total(&ticks, &[3], tick_micros));
    node.set(C::CpuIowaitMicros, total(&ticks, &[4], tick_micros));
    node.set(C::CpuStealMicros, total(&ticks, &[7], tick_micros));
    let cpus = lines(text).filter(|line| matches!(line, [b'c', b'p', b'u', b'0'..=b'9', ..])).count();
    node.set(C::Cpus, (cpus > 0).then_some(cpus as u64));
    let values = numbers(text, ["ctxt ", "processes ", "procs_running ", "procs_blocked "]);
    for (counter, value) in [C::ContextSwitches, C::Forks, C::Runnable, C::Blocked].into_iter().zip(values) {
        node.set(counter, value);
    }
}

fn meminfo(text: &[u8], node: &mut NodeCounters) {
    let wanted = [
        ("MemTotal:", C::MemoryTotalBytes),
        ("MemAvailable:", C::MemoryAvailableBytes),
        ("AnonPages:", C::AnonBytes),
        ("Cached:", C::CachedBytes),
        ("Dirty:", C::DirtyBytes),
        ("SwapTotal:", C::SwapTotalBytes),
        ("SwapFree:", C::SwapFreeBytes),
    ];
    for ((_, counter), kib) in wanted.into_iter().zip(numbers(text, wanted.map(|(key, _)| key))) {
        node.set(counter, kib_to_bytes(kib));
    }
}

fn vmstat(text: &[u8], node: &mut NodeCounters) {
    let keys = ["pgmajfault ", "workingset_refault_file ", "workingset_refault_anon ", "workingset_refault "];
    let [major, refaults @ ..] = numbers(text, keys);
    node.set(C::MajorFaults, major);
    node.set(C::RefaultBytes, pages_to_bytes(refaults));
}

/// The sum of those counts that the kernel has.
pub fn pages_to_bytes(pages: [Option<u64>; 3]) -> Option<u64> {
    pages.into_iter().flatten().reduce(u64::saturating_add)?.checked_mul(rustix::param::page_size() as u64)
}

fn stalled(text: &[u8], kind: &str) -> Option<u64> {
    let line = lines(text).find(|line| line.starts_with(kind.as_bytes()))?;
    number(words(line).find_map(|word| word.strip_prefix(b"total="))?)
}

/// Sums whole physical disks. Partitions and stacked devices would count the same bytes again.
fn disks(text: &[u8], node: &mut NodeCounters) {
    const SECTOR_BYTES: u64 = 512;
    const STACKED: [&str; 5] = ["loop", "ram", "zram", "dm-", "md"];
    let mut disk: &[u8] = b"";
    for line in lines(text) {
        let mut columns = words(line).skip(2);
        let Some(name) = columns.next() else { continue };
        if STACKED.iter().any(|prefix| name.starts_with(prefix.as_bytes())) || is_partition(name, disk) {
            continue;
        }
        disk = name;
        let values: Vec<u64> = columns.map_while(number).collect();
        add(node, C::DiskReadBytes, total(&values, &[2], SECTOR_BYTES));
        add(node, C::DiskWriteBytes, total(&values, &[6], SECTOR_BYTES));
        add(node, C::DiskOperations, total(&values, &[0, 4], 1));
        add(node, C::DiskBusyMicros, total(&values, &[9], 1000));
    }
}

/// `sda1` of `sda`, and `nvme0n1p1` of `nvme0n1`, but not `nvme0n10`.
fn is_partition(name: &[u8], disk: &[u8]) -> bool {
    let suffix = match disk.last() {
        Some(b'0'..=b'9') => name.strip_prefix(disk).and_then(|rest| rest.strip_prefix(b"p")),
        Some(_) => name.strip_prefix(disk),
        None => None,
    };
    suffix.and_then(number).is_some()
}

/// Whether an interface carries another's traffic again.
fn is_stacked(name: &[u8]) -> bool {
    const STACKED: [&str; 5] = ["bond", "br", "docker", "virbr", "team"];
    name.contains(&b'.') || STACKED.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// The name and the columns of each interface in `net/dev` that is not stacked on another.
fn interfaces(text: &[u8]) -> impl Iterator<Item = (&[u8], Vec<u64>)> {
    lines(text).filter_map(|line| {
        let colon = line.iter().rposition(|&byte| byte == b':')?;
        let name = line[..colon].trim_ascii();
        (!is_stacked(name)).then(|| (name, words(&line[colon + 1..]).map_while(number).collect()))
    })
}

/// In both directions, and with loopback.
pub fn link_bytes(text: &[u8]) -> Option<u64> {
    interfaces(text).filter_map(|(_, values)| total(&values, &[0, 8], 1)).reduce(u64::saturating_add)
}

fn network(text: &[u8], node: &mut NodeCounters) {
    for (_, values) in interfaces(text).filter(|(name, _)| *name != b"lo") {
        add(node, C::NetworkReceiveBytes, total(&values, &[0], 1));
        add(node, C::NetworkTransmitBytes, total(&values, &[8], 1));
        add(node, C::NetworkPackets, total(&values, &[1, 9], 1));
        add(node, C::NetworkFaults, total(&values, &[2, 3, 10, 11], 1));
    }
}
