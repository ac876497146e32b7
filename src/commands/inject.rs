use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use relume_lab::inject::{Fault, inject};
use relume_protocol::units::{parse_duration, parse_size};

use super::parse_share;

/// Cause a fault for a while. It is this process itself, and touches no other
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume inject cpu_contention --threads 2 --for 30s --labels labels.csv")]
pub struct Args {
    #[command(subcommand)]
    kind: Kind,
    /// How long the fault lasts
    #[arg(long = "for", global = true, value_name = "D", default_value = "30s", value_parser = parse_duration)]
    duration: Duration,
    /// Append the fault's kind, start and end to this CSV file, for `relume train`
    #[arg(long, global = true, value_name = "FILE")]
    labels: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
enum Kind {
    /// Compete for CPUs
    CpuContention {
        /// How many threads compete
        #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=1024))]
        threads: u16,
        /// How much of a CPU each wants
        #[arg(long, default_value = "1", value_parser = parse_share)]
        share: f64,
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
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let fault = match args.kind {
        Kind::CpuContention { threads, share } => Fault::CpuContention { threads, share },
        Kind::MemoryLeak { rate, every } => Fault::MemoryLeak { bytes_per_second: rate, every },
    };
    inject(fault, args.duration, args.labels.as_deref()).context("cannot write the --labels file")
}
