//! Faults that are done to a process which the caller names.

use std::io;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use relume_host::process::{self, Member};
use relume_host::procfs::Proc;
use relume_host::sampler::cgroup::{self, Cgroups, Group};
use relume_host::sampler::perf::Timer;
use relume_protocol::counters::{ProcessCounter, ProcessCounters};

use super::undo::{Guardian, Undo};
use super::{SLICE, Spell, at};
use crate::strain::{occupy, safe_bytes, work};

const QUOTA_PERIOD_MICROS: f64 = 50_000.0;
/// The kernel refuses a lower quota.
const LEAST_QUOTA_MICROS: f64 = 1000.0;
const PIECE_BYTES: u64 = 1 << 20;
/// Taking memory takes time, and is no fault until this little is left to take.
const NEARLY_FULL_PIECES: i64 = 32;
const FILL_WITHIN: Duration = Duration::from_secs(300);
/// The kernel holds back a perf timer that fires much more often.
const SHORTEST_PERIOD: Duration = Duration::from_micros(11);

/// The process and its descendants, but for the injector.
fn family(root: u32) -> io::Result<Vec<u32>> {
    let root = Member::of(root).ok_or_else(|| io::Error::other(format!("there is no process {root}")))?;
    let own = process::with_descendants(Member::of(std::process::id()).into_iter().collect());
    let members = process::with_descendants(vec![root]).into_iter().map(|member| member.pid);
    Ok(members.filter(|&pid| own.iter().all(|it| it.pid != pid)).collect())
}

fn write(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = folder.join(file);
    std::fs::write(&path, value.to_string()).map_err(at(&path))
}

pub fn throttle(spell: &Spell, pid: u32, cores: f64, guardian: Command) -> io::Result<()> {
    let mut proc = Proc::host();
    family(pid)?;
    let lineage = Group::lineage(
        proc.read(&format!("{pid}/cgroup")).unwrap_or_default(),
        cgroup::MOUNT.as_ref(),
        "cpu",
    );
    let home =
        lineage.first().ok_or_else(|| io::Error::other("this host has no cgroup with the cpu controller"))?;
    // In version 2, a cgroup with processes can give its children no controller.
    let parent = lineage.get(usize::from(home.is_v2)).unwrap_or(home);
    let made = parent.folder.join(format!("relume-inject-{}", std::process::id()));
    let _guardian =
        Guardian::start(guardian, &Undo::Cgroup { made: made.clone(), home: home.folder.clone() })?;
    std::fs::create_dir(&made).map_err(at(&made))?;
    let quota = (cores * QUOTA_PERIOD_MICROS).max(LEAST_QUOTA_MICROS).round();
    if home.is_v2 {
        write(&made, "cpu.max", format!("{quota} {QUOTA_PERIOD_MICROS}"))?;
    } else {
        write(&made, "cpu.cfs_period_us", QUOTA_PERIOD_MICROS)?;
        write(&made, "cpu.cfs_quota_us", quota)?;
    }
    write(&made, "cgroup.procs", pid)?;
    // A descendant may have ended by now.
    family(pid)?.into_iter().for_each(|member| drop(write(&made, "cgroup.procs", member)));
    spell.wait();
    Ok(())
}

pub fn squeeze(spell: &mut Spell, pid: u32, leave_bytes: u64) -> io::Result<()> {
    let mut proc = Proc::host();
    family(pid)?;
    let limits = Cgroups::new(&mut proc, cgroup::MOUNT.as_ref()).limits(&mut proc, pid);
    let (group, limit) =
        limits.memory.as_ref().filter(|(_, limit)| *limit <= safe_bytes()).ok_or_else(|| {
            io::Error::other(format!(
                "process {pid} needs a cgroup whose memory limit is at most half of the machine's memory"
            ))
        })?;
    let lineage = Group::lineage(
        proc.read(&format!("{pid}/cgroup")).unwrap_or_default(),
        cgroup::MOUNT.as_ref(),
        "memory",
    );
    if std::fs::read_to_string(group.folder.join("memory.oom.group")).is_ok_and(|text| text.trim() == "1") {
        return Err(io::Error::other(format!(
            "the cgroup of process {pid} has memory.oom.group set, so running out of memory would kill all of it"
        )));
    }
    super::die_first()?;
    write(&lineage.first().unwrap_or(group).folder, "cgroup.procs", std::process::id())?;
    let (mut held, mut is_full) = (Vec::new(), false);
    let most_pieces = (*limit / PIECE_BYTES) as usize;
    while spell.lasts() || !(is_full || spell.is_cut_short()) {
        if !is_full && spell.started.elapsed() > FILL_WITHIN {
            return Err(io::Error::other(format!("the cgroup of process {pid} does not fill; it may swap")));
        }
        let mut counters = ProcessCounters::default();
        group.read_memory(&mut counters);
        let used = counters
            .get(ProcessCounter::GroupHeldBytes)
            .ok_or_else(|| io::Error::other("cannot read memory.stat"))?;
        let spare_pieces = (*limit as i64 - leave_bytes as i64 - used as i64) / PIECE_BYTES as i64;
        if !is_full && spare_pieces < NEARLY_FULL_PIECES {
            is_full = true;
            spell.begin();
        }
        // The kernel's count lags, so each round goes half of the way.
        let pieces = held.len().saturating_add_signed(spare_pieces as isize / 2);
        held.resize_with(pieces.min(most_pieces), || occupy(PIECE_BYTES));
        std::thread::sleep(2 * SLICE);
    }
    Ok(())
}

pub fn stop(spell: &Spell, pid: u32, guardian: Command) -> io::Result<()> {
    let stat =
        Proc::host().stat(pid).ok_or_else(|| io::Error::other(format!("there is no process {pid}")))?;
    let _guardian = Guardian::start(guardian, &Undo::Continue { pid, start_ticks: stat.start_ticks })?;
    process::send((pid, stat.start_ticks), signal_hook::consts::SIGSTOP)?;
    spell.wait();
    Ok(())
}

pub fn interrupt(spell: &Spell, pid: u32, share: f64) -> io::Result<()> {
    let refused = |error| io::Error::other(format!("cannot put a perf timer on process {pid}: {error}"));
    let proc = Proc::host();
    let period = interrupt_cost().map_err(refused)?.div_f64(share.max(0.01)).max(SHORTEST_PERIOD);
    let threads = family(pid)?.into_iter().flat_map(|member| proc.numbered(&format!("{member}/task")));
    let mut timers = Vec::new();
    for thread in threads {
        match Timer::open(thread, period, true) {
            Ok(timer) => timers.push(timer),
            Err(error) if thread == pid => return Err(refused(error)),
            Err(_) => {}
        }
    }
    timers.iter().for_each(|timer| timer.set(true));
    spell.wait();
    Ok(())
}

/// What one interrupt costs the thread that it hits, on this machine.
fn interrupt_cost() -> io::Result<Duration> {
    let period = 4 * SHORTEST_PERIOD;
    let timer = Timer::open(0, period, false)?;
    let fastest = |is_on| {
        timer.set(is_on);
        let round = |_| {
            let began = Instant::now();
            work(200);
            began.elapsed()
        };
        (0..8).map(round).min().unwrap_or_default()
    };
    let (free, hit) = (fastest(false), fastest(true));
    Ok(period.mul_f64((1.0 - free.div_duration_f64(hit)).max(0.0)))
}
