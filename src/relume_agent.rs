//! `relume agent` as a binary of its own, without the collector's libraries, for every host of a cluster.

mod daemon;
mod event_printer;
mod hidden;
mod narrate;
mod node_agent;
mod notify;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "relume-agent", version)]
struct Cli {
    #[command(flatten)]
    args: node_agent::Args,
}

fn main() -> ExitCode {
    if let Some(status) = hidden::run() {
        return status;
    }
    relume_host::share_one_heap();
    let Cli { args } = Cli::parse();
    daemon::start_logs();
    node_agent::run(args).map_or_else(|error| daemon::fail(&error, false), |()| ExitCode::SUCCESS)
}
