use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use relume_lab::inject::{Fault, inject, undo};
use relume_protocol::units::{parse_duration, parse_size};

use super::parse_share;

/// Cause a fault for a while, and undo it. It touches no process but the one that --pid names, and its descendants
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume inject cpu_contention --threads 2 --for 30s --labels labels.csv")]
pub struct Args {
    #[command(subcommand)]
    kind: Kind,
    /// How long the fault lasts
    #[arg(long = "for", global = true, value_name = "D", default_value = "30s", value_parser = parse_duration)]
    duration: Duration,
    /// Append the fault's kind, start, end and culprit to this CSV file, for `relume train`
    #[arg(long, global = true, value_name = "FILE")]
    labels: Option<PathBuf>,
}

#[derive(clap::Args)]
struct Target {
    /// The process to do it to
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..))]
    pid: u32,
}

#[derive(clap::Args)]
struct Interrupts {
    #[command(flatten)]
    target: Target,
    /// The share of its CPU time to take. How much can be taken depends on what an interrupt costs here
    #[arg(long, default_value = "0.5", value_parser = parse_share)]
    share: f64,
}

fn count() -> clap::builder::RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(1..=1024)
}

fn parse_cores(text: &str) -> anyhow::Result<f64> {
    text.parse().ok().filter(|cores| (0.02..=1e4).contains(cores)).context("give 0.02 cores or more")
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
enum Kind {
    /// Compete for CPUs
    CpuContention {
        /// How many threads compete
        #[arg(long, value_name = "N", default_value = "1", value_parser = count())]
        threads: u16,
        /// How much of a CPU each wants
        #[arg(long, default_value = "1", value_parser = parse_share)]
        share: f64,
    },
    /// Hold a process and its descendants to a CPU quota, in a cgroup that is made for it; usually needs root
    CpuThrottling {
        #[command(flatten)]
        target: Target,
        /// The quota
        #[arg(long, value_name = "N", default_value = "0.5", value_parser = parse_cores)]
        cores: f64,
    },
    /// Take memory and keep it, up to half of the machine's
    MemoryLeak {
        /// How much is taken each second
        #[arg(long, value_name = "SIZE", default_value = "20MiB", value_parser = parse_size)]
        rate: u64,
        /// Take it in pieces this far apart
        #[arg(long, value_name = "D", default_value = "10ms", value_parser = parse_duration)]
        every: Duration,
    },
    /// Join the cgroup of a process that has a memory limit, and take the memory that its page cache had
    MemoryPressure {
        #[command(flatten)]
        target: Target,
        /// What is left for the page cache
        #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = parse_size)]
        leave: u64,
    },
    /// Write to a disk as fast as it takes it, in nameless files of 64 MiB
    IoContention {
        /// A folder on that disk
        #[arg(long, value_name = "DIR", default_value = ".")]
        dir: PathBuf,
        /// How many threads write
        #[arg(long, value_name = "N", default_value = "4", value_parser = count())]
        threads: u16,
        /// How much each writes between two syncs
        #[arg(long, value_name = "SIZE", default_value = "4MiB", value_parser = parse_size)]
        block: u64,
    },
    /// Send over TCP as fast as the link takes it
    NetworkContention {
        /// A server of yours that discards what it is sent [default: one of its own, on loopback]
        #[arg(long, value_name = "ADDR")]
        to: Option<SocketAddr>,
        /// How many connections send
        #[arg(long, value_name = "N", default_value = "4", value_parser = count())]
        streams: u16,
    },
    /// Slow a process and its descendants with timer interrupts, which show in no counter of theirs
    Slowdown(Interrupts),
    /// Do the same to one rank
    Straggler(Interrupts),
    /// Stop one process, and let it continue afterwards
    Hang(Target),
    #[command(hide = true)]
    Guardian,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let fault = match args.kind {
        Kind::CpuContention { threads, share } => Fault::CpuContention { threads, share },
        Kind::CpuThrottling { target: Target { pid }, cores } => Fault::CpuThrottling { pid, cores },
        Kind::MemoryLeak { rate, every } => Fault::MemoryLeak { bytes_per_second: rate, every },
        Kind::MemoryPressure { target: Target { pid }, leave } => {
            Fault::MemoryPressure { pid, leave_bytes: leave }
        }
        Kind::IoContention { ref dir, threads, block } => {
            Fault::IoContention { folder: dir.clone(), threads, block_bytes: block }
        }
        Kind::NetworkContention { to, streams } => Fault::NetworkContention { to, streams },
        Kind::Slowdown(Interrupts { target: Target { pid }, share }) => Fault::Slowdown { pid, share },
        Kind::Straggler(Interrupts { target: Target { pid }, share }) => Fault::Straggler { pid, share },
        Kind::Hang(Target { pid }) => Fault::Hang { pid },
        Kind::Guardian => return undo::stand_by().context("cannot undo the fault"),
    };
    let mut guardian = Command::new(std::env::current_exe()?);
    guardian.args(["inject", "guardian"]);
    inject(&fault, args.duration, args.labels.as_deref(), guardian).context("cannot inject the fault")
}
