mod slurm;

use std::path::Path;
use std::process::{Command, Stdio};

use relume_protocol::counters::{NodeCounter as N, ProcessCounter as C};
use relume_protocol::sample::{self, Process};

use super::*;
use crate::testing::{Reaped, wait_for, write};

struct Host {
    tree: tempfile::TempDir,
    sampler: Sampler,
    runners: Runners,
}

fn sampler(proc: Proc) -> Sampler {
    Sampler::new(proc, Scope::Node, "n1".parse().unwrap(), 1, Duration::from_secs(1))
}

fn stat(pid: u32, name: &[u8], state: char, parent: u32, threads: u32, start: u64) -> Vec<u8> {
    let rest = format!(") {state} {parent} 7 7 0 -1 0 11 0 12 0 300 100 20 30 20 0 {threads} 0 {start} 0 0");
    [format!("{pid} (").as_bytes(), name, rest.as_bytes(), " 0".repeat(14).as_bytes(), b" 3 0\n"].concat()
}

impl Host {
    fn new() -> Self {
        let tree = tempfile::tempdir().unwrap();
        Self {
            sampler: sampler(Proc::at(tree.path())),
            tree,
            runners: Runners::from([(1, JobId::new(0, 0))]),
        }
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        write(&self.tree.path().join(path), bytes);
    }

    fn sample(&mut self) -> Sample {
        self.sampler.sample(Timestamp::UNIX_EPOCH, Duration::ZERO, &self.runners, Vec::new())
    }

    fn process(&mut self, pid: u32) -> Process {
        sample::find(&self.sample().processes, pid).unwrap().clone()
    }
}

#[test]
fn a_name_runs_from_the_first_bracket_to_the_last() {
    let mut host = Host::new();
    for (name, text) in
        [(&b"a) R 1 (b"[..], "a) R 1 (b"), (b"x\ny", "x\ny"), (b"caf\xc3", "caf\u{fffd}"), (b"", "")]
    {
        host.write("42/stat", stat(42, name, 'S', 9, 1, 100));
        let Process { identity, state, counters } = host.process(42);
        assert_eq!((identity.name.as_str(), identity.parent, state), (text, 9, b'S'));
        let values = [C::CpuMicros, C::ChildCpuMicros, C::MinorFaults, C::MajorFaults, C::LastCpu];
        assert_eq!(values.map(|counter| counters.get(counter).unwrap()), [4_000_000, 500_000, 11, 12, 3]);
    }
}

#[test]
fn a_stat_line_that_is_cut_anywhere_causes_no_panic() {
    let line = stat(42, b")(", 'S', 9, 1, 100);
    let parsed =
        (0..line.len()).filter(|&length| crate::procfs::Stat::parse(&line[..length]).is_some()).count();
    assert!(parsed > 0 && parsed < line.len() / 2);
}

#[test]
fn a_reused_pid_is_another_process_with_its_own_totals() {
    let mut host = Host::new();
    host.write("42/stat", stat(42, b"a", 'R', 1, 1, 100));
    host.write("42/schedstat", "5 9000000 1");
    let first = host.process(42);
    host.write("42/stat", stat(42, b"a", 'R', 9, 1, 900));
    host.write("42/schedstat", "5 1000000 1");
    let second = host.process(42);
    assert_ne!(first.identity.key(), second.identity.key());
    assert_eq!((first.identity.job.is_some(), second.identity.job.is_some()), (true, false));
    assert_eq!(second.counters.get(C::WaitMicros), Some(1000));
}

#[test]
fn a_zombie_with_threads_is_alive_and_has_their_memory() {
    let mut host = Host::new();
    host.write("42/stat", stat(42, b"a", 'Z', 1, 2, 100));
    host.write("42/task/42/status", "Name:\ta\n");
    host.write("42/task/43/status", "VmRSS:\t 30 kB\nRssAnon:\t 20 kB\n");
    host.write("42/task/43/stat", stat(43, b"a", 'R', 1, 2, 100));
    host.write("50/stat", stat(50, b"b", 'Z', 1, 1, 100));
    let alive = host.process(42);
    assert_eq!((alive.state, alive.counters.get(C::AnonBytes)), (b'R', Some(20 << 10)));
    assert!(host.process(50).is_zombie());
}

#[test]
fn wait_and_switches_cover_all_threads_and_outlast_them() {
    let mut host = Host::new();
    host.write("42/stat", stat(42, b"a", 'S', 1, 2, 100));
    for tid in [42, 43] {
        host.write(&format!("42/task/{tid}/schedstat"), "1 2000 1");
        host.write(
            &format!("42/task/{tid}/status"),
            "voluntary_ctxt_switches:\t5\nnonvoluntary_ctxt_switches:\t7\n",
        );
    }
    let totals = |process: Process| {
        [C::WaitMicros, C::VoluntarySwitches, C::InvoluntarySwitches]
            .map(|c| process.counters.get(c).unwrap())
    };
    assert_eq!(totals(host.process(42)), [4, 10, 14]);
    host.write("42/stat", stat(42, b"a", 'S', 1, 1, 100));
    host.write("42/schedstat", "2 3000 2");
    host.write("42/status", "voluntary_ctxt_switches:\t6\nnonvoluntary_ctxt_switches:\t7\n");
    assert_eq!(totals(host.process(42)), [5, 11, 14]);
}

#[test]
fn what_cannot_be_read_is_absent_and_the_rest_survives() {
    let mut host = Host::new();
    host.write("42/stat", stat(42, b"a", 'S', 1, 1, 100));
    // Under `hidepid=1`, another user's folder is there and gives nothing.
    std::fs::create_dir(host.tree.path().join("43")).unwrap();
    let sample = host.sample();
    let [process] = &sample.processes[..] else { panic!("{sample:?}") };
    assert_eq!([C::ReadBytes, C::WaitMicros, C::AnonBytes].map(|c| process.counters.get(c)), [None; 3]);
    assert_eq!(process.counters.get(C::Threads), Some(1));
    assert_eq!(sample.counters.get(N::PressureCpuSomeMicros), None);
}

#[test]
fn an_environment_that_blocks_holds_up_neither_sampling_nor_other_ranks() {
    let mut host = Host::new();
    host.write("42/stat", stat(42, b"stuck", 'D', 1, 1, 100));
    let fifo = host.tree.path().join("42/environ");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    host.write("43/stat", stat(43, b"fine", 'R', 42, 1, 101));
    host.write("43/environ", "SLURM_PROCID=9\0MY_RANK=8\0OMPI_COMM_WORLD_RANK=3\0");
    assert_eq!(wait_for(|| host.process(43).identity.rank), 3);
    assert_eq!(host.process(42).identity.rank, None);
    std::fs::write(fifo, "RANK=5\0").unwrap();
    assert_eq!(wait_for(|| host.process(42).identity.rank), 5);
}

#[test]
fn a_job_is_its_runners_descendants_even_after_pids_wrap() {
    let mut host = Host::new();
    for (pid, parent) in [(1, 0), (900, 1), (5, 900), (4, 5), (7, 0)] {
        host.write(&format!("{pid}/stat"), stat(pid, b"a", 'S', parent, 1, 100));
    }
    let members = host.sample().processes.into_iter().filter(|process| process.identity.job.is_some());
    assert_eq!(members.map(|process| process.identity.pid).collect::<Vec<_>>(), [4, 5, 900]);
}

#[test]
fn a_jobs_process_is_read_though_its_cpu_clock_stands_still() {
    // Real pids and clocks, with files that change while the processes sleep.
    let sleepers =
        [(); 2].map(|()| Reaped(Command::new("sleep").arg("600").stdin(Stdio::null()).spawn().unwrap()));
    let [member, bystander] = sleepers.each_ref().map(|sleeper| sleeper.0.id());
    let mut real = Proc::host();
    for pid in [member, bystander] {
        wait_for(|| real.stat(pid).filter(|stat| stat.state == b'S' && stat.name == "sleep"));
    }
    let mut host = Host::new();
    std::os::unix::fs::symlink(std::process::id().to_string(), host.tree.path().join("self")).unwrap();
    host.sampler = sampler(Proc::at(host.tree.path()));
    for (pid, parent) in [(member, 1), (bystander, 0)] {
        host.write(&format!("{pid}/stat"), stat(pid, b"a", 'S', parent, 1, 100));
    }
    host.sample();
    for (pid, parent) in [(member, 1), (bystander, 0)] {
        host.write(&format!("{pid}/stat"), stat(pid, b"a", 'R', parent, 1, 100));
    }
    assert_eq!([member, bystander].map(|pid| host.process(pid).state), *b"RS");
}

#[test]
fn the_node_sums_whole_disks_and_real_interfaces() {
    let mut host = Host::new();
    host.write(
        "stat",
        "cpu  10 1 20 30 4 2 3 5 0 0\ncpu0 1\ncpu1 1\nctxt 77\nprocesses 8\nprocs_running 3\n",
    );
    host.write("meminfo", "MemTotal: 4 kB\nSwapCached: 9 kB\nCached: 2 kB\nAnonPages: 1 kB\n");
    host.write("pressure/io", "some avg10=0.00 total=12\nfull avg10=0.00 total=11\n");
    let disks = ["loop0", "sda", "sda1", "nvme0n1", "nvme0n1p1", "nvme0n10", "dm-0"];
    host.write("diskstats", disks.map(|name| format!(" 8 0 {name} 1 0 2 0 3 0 4 0 0 5 0\n")).concat());
    let links = ["lo", "eth0", "eth0.7", "bond0", "ib0"];
    host.write(
        "net/dev",
        links.map(|name| format!("  {name}:100 1 0 1 0 0 0 0 200 2 0 0 0 0 0 0\n")).concat(),
    );
    let node = host.sample().counters;
    let expected = [
        (N::Cpus, 2),
        (N::CpuUserMicros, 110_000),
        (N::CpuSystemMicros, 250_000),
        (N::Runnable, 3),
        (N::CachedBytes, 2048),
        (N::PressureIoFullMicros, 11),
        (N::DiskWriteBytes, 3 * 4 * 512),
        (N::DiskBusyMicros, 15_000),
        (N::NetworkTransmitBytes, 400),
        (N::NetworkFaults, 2),
    ];
    assert_eq!(expected.map(|(counter, _)| (counter, node.get(counter).unwrap())), expected);
}

#[test]
fn the_real_proc_gives_this_process() {
    let sample =
        sampler(Proc::host()).sample(Timestamp::UNIX_EPOCH, Duration::ZERO, &Runners::new(), Vec::new());
    let own = sample::find(&sample.processes, std::process::id()).unwrap();
    for counter in [C::CpuMicros, C::AnonBytes, C::RssBytes, C::MinorFaults, C::Threads] {
        assert!(own.counters.get(counter) > Some(0), "{counter}");
    }
    assert!(sample.counters.get(N::MemoryTotalBytes) > own.counters.get(C::RssBytes));
}

#[test]
fn the_memory_limit_is_the_tightest_on_the_way_up() {
    let host = Host::new();
    let limit =
        || cgroup::memory_limit(&mut Proc::at(host.tree.path()), &host.tree.path().join(Path::new("cg")));
    host.write("meminfo", "MemTotal: 1000 kB\n");
    host.write("self/cgroup", "0::/job/step\n");
    host.write("cg/job/step/memory.max", "max\n");
    assert_eq!(limit(), Some(1_024_000));
    host.write("cg/job/memory.max", "5000\n");
    assert_eq!(limit(), Some(5000));
    host.write("self/cgroup", "4:memory:/slurm/job_7\n0::/\n");
    host.write("cg/memory/memory.limit_in_bytes", "9223372036854771712\n");
    host.write("cg/memory/slurm/job_7/memory.limit_in_bytes", "7000\n");
    assert_eq!(limit(), Some(7000));
}

#[test]
fn a_process_is_in_the_next_sample_after_it_starts_or_ends_and_a_thread_in_none() {
    let mut sampler = sampler(Proc::host());
    let mut pids = || {
        let sample = sampler.sample(Timestamp::UNIX_EPOCH, Duration::ZERO, &Runners::new(), Vec::new());
        sample.processes.iter().map(|process| process.identity.pid).collect::<Vec<_>>()
    };
    pids();
    let child = Reaped(Command::new("sleep").arg("600").spawn().unwrap());
    let pid = child.0.id();
    let (tid, seen) = std::thread::scope(|scope| {
        scope.spawn(|| (rustix::thread::gettid().as_raw_pid() as u32, pids())).join().unwrap()
    });
    assert!(seen.contains(&pid) && !seen.contains(&tid));
    drop(child);
    assert!(!pids().contains(&pid));
}

#[test]
fn each_gap_in_what_can_be_read_has_its_cause() {
    let host = Host::new();
    let gaps = || {
        let sights = gaps::survey(&mut Proc::at(host.tree.path()));
        // The later ones ask the kernel, and no file.
        sights.into_iter().take(4).filter_map(|sight| sight.gap).collect::<Vec<_>>()
    };
    for file in ["self/io", "self/schedstat", "pressure/cpu"] {
        host.write(file, "1");
    }
    host.write("self/mounts", "proc /proc proc rw,nosuid,hidepid=invisible 0 0\n");
    assert!(matches!(gaps()[..], [hidden, io] if hidden.contains("hidepid") && io.contains("owner")));
    host.write("1/stat", stat(1, b"init", 'S', 0, 1, 1));
    host.write("1/io", "rchar: 1");
    assert!(gaps().is_empty());
}

#[test]
fn a_cgroup_of_either_version_gives_its_tightest_limits_and_what_they_cost() {
    let v2 = [
        ("7/cgroup", "0::/job/step\n"),
        ("cg/job/step/cpu.max", "max 100000\n"),
        ("cg/job/cpu.max", "50000 100000\n"),
        ("cg/job/cpu.stat", "usage_usec 1\nnr_periods 9\nnr_throttled 4\nthrottled_usec 70\n"),
        ("cg/job/memory.max", "9000\n"),
        ("cg/job/step/memory.high", "8000\n"),
        ("cg/job/step/memory.current", "7000\n"),
        (
            "cg/job/step/memory.stat",
            "anon 500\nanon_thp 9\nshmem 100\nworkingset_refault_anon 1\nworkingset_refault_file 2\n",
        ),
    ];
    let v1 = [
        ("7/cgroup", "4:memory:/job\n3:cpu,cpuacct:/job/step\n0::/\n"),
        ("cg/cpu/job/step/cpu.cfs_quota_us", "-1\n"),
        ("cg/cpu/job/cpu.cfs_quota_us", "25000\n"),
        ("cg/cpu/job/cpu.cfs_period_us", "50000\n"),
        ("cg/cpu/job/cpu.stat", "nr_periods 9\nnr_throttled 4\nthrottled_time 70000\n"),
        ("cg/memory/job/memory.limit_in_bytes", "8000\n"),
        ("cg/memory/job/memory.usage_in_bytes", "7000\n"),
        (
            "cg/memory/job/memory.stat",
            "rss 1\ntotal_rss 500\ntotal_shmem 100\ntotal_workingset_refault_file 3\n",
        ),
    ];
    for files in [v2, v1] {
        let host = Host::new();
        files.iter().for_each(|(path, text)| host.write(path, text));
        let mut proc = Proc::at(host.tree.path());
        let (mut cgroups, mut counters) =
            (cgroup::Cgroups::new(&mut proc, &host.tree.path().join("cg")), Default::default());
        let limits = cgroups.limits(&mut proc, 7);
        cgroups.read(&limits, true, &mut counters);
        let expected = [
            (C::CpuQuotaMicros, 500_000),
            (C::QuotaPeriods, 9),
            (C::ThrottledPeriods, 4),
            (C::ThrottledMicros, 70),
            (C::GroupLimitBytes, 8000),
            (C::GroupUsedBytes, 7000),
            (C::GroupHeldBytes, 600),
            (C::GroupRefaultBytes, 3 * rustix::param::page_size() as u64),
        ];
        assert_eq!(expected.map(|(counter, _)| (counter, counters.get(counter).unwrap())), expected);
    }
}

#[test]
fn the_bytes_of_a_real_connection_are_its_holders() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut sender = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let receiver = std::os::fd::OwnedFd::from(listener.accept().unwrap().0);
    let child = Reaped(Command::new("cat").stdin(receiver).stdout(Stdio::null()).spawn().unwrap());
    let (mut sampler, runners) =
        (sampler(Proc::host()), Runners::from([(std::process::id(), JobId::new(0, 0))]));
    let mut counters = |bytes| {
        std::io::Write::write_all(&mut sender, &vec![0; bytes]).unwrap();
        let sample = sampler.sample(Timestamp::UNIX_EPOCH, Duration::ZERO, &runners, Vec::new());
        sample::find(&sample.processes, child.0.id()).unwrap().counters
    };
    let seen =
        wait_for(|| Some(counters(100_000)).filter(|it| it.get(C::SocketReceivedBytes) > Some(1_000_000)));
    assert_eq!(seen.get(C::SocketSentBytes), Some(0));
    assert!(seen.get(C::LinkBytes) > seen.get(C::SocketReceivedBytes));
}

#[test]
fn a_launch_is_known_by_its_launcher_and_its_owner_and_not_by_a_loopback_address() {
    let world = |variables: &str, uid| crate::environ::world(variables.replace(' ', "\0").as_bytes(), uid);
    assert_eq!(world("PMIX_NAMESPACE=5 SLURM_STEP_ID=0", 1), world("RANK=3 PMIX_NAMESPACE=5", 1));
    assert_ne!(world("PMIX_NAMESPACE=5", 1), world("PMIX_NAMESPACE=5", 2));
    assert_ne!(world("MASTER_ADDR=n1 MASTER_PORT=1", 1), world("MASTER_ADDR=n1 MASTER_PORT=2", 1));
    assert_eq!(world("MASTER_ADDR=localhost MASTER_PORT=1 SLURM_JOB_ID=7", 1), None);
}

#[test]
fn the_facts_of_a_node_leave_out_what_it_lacks() {
    let host = Host::new();
    host.write("sys/kernel/osrelease", "6.1.0-18\n");
    host.write("meminfo", "MemTotal: 2 kB\n");
    host.write("s/kernel/mm/transparent_hugepage/enabled", "always [madvise] never\n");
    let facts = facts::read(&mut Proc::at(host.tree.path()), &host.tree.path().join("s"));
    let facts: Vec<_> = facts.iter().map(|(fact, value)| format!("{fact}={value}")).collect();
    assert_eq!(facts, ["kernel=6.1.0-18", "huge_pages=madvise", "memory=2048"]);
}

#[test]
fn a_bystander_that_has_slept_for_long_is_seen_to_wake_and_to_grow() {
    let script = "read _; x=$(head -c 30000000 /dev/zero | tr '\\0' x); while :; do :; done";
    let mut child = Reaped(Command::new("sh").args(["-c", script]).stdin(Stdio::piped()).spawn().unwrap());
    let (pid, mut sampler) = (child.0.id(), sampler(Proc::host()));
    let mut anon_bytes = || {
        let sample = sampler.sample(Timestamp::UNIX_EPOCH, Duration::ZERO, &Runners::new(), Vec::new());
        sample::find(&sample.processes, pid)?.counters.get(C::AnonBytes)
    };
    assert!((0..40).filter_map(|_| anon_bytes()).all(|bytes| bytes < 1 << 20));
    drop(child.0.stdin.take());
    wait_for(|| {
        Proc::host()
            .read(&format!("{pid}/status"))
            .and_then(|it| crate::procfs::numbers(it, ["RssAnon:"])[0])
            .filter(|&kib| kib > 29_000)
    });
    assert!((0..tracked::SLEEPING_SAMPLES).filter_map(|_| anon_bytes()).any(|bytes| bytes > 20 << 20));
}
