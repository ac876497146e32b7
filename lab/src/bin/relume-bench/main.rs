//! The load for `lab/compare.sh`, `lab/limits.sh`, `lab/members.sh` and `lab/sweeps.sh`, which say how it is used.

mod curves;
mod exposition;
mod fleet;
mod helpers;
mod jobs;
mod limits;
mod month;
mod site;
mod upload;

use std::error::Error;
use std::path::Path;

use fleet::{Fleet, Pace};

type Outcome = Result<(), Box<dyn Error>>;

fn main() -> Outcome {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let fleet = |folder: &str, nodes: &str| Fleet::load(Path::new(folder), nodes.parse()?);
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["send", folder, nodes, config] => fleet(folder, nodes)?.send(Path::new(config), Pace::Live),
        ["pile", folder, nodes, config] => fleet(folder, nodes)?.send(Path::new(config), Pace::Backlog),
        ["site", nodes, seconds, backlog, config] => {
            site::run(nodes.parse()?, seconds.parse()?, backlog.parse()?, Path::new(config))
        }
        ["finish", first, end, config] => jobs::finish(first.parse()?..end.parse()?, Path::new(config)),
        ["write", folder, nodes, history] => fleet(folder, nodes)?.write(Path::new(history)),
        ["expose", folder, nodes, address] => exposition::serve(&fleet(folder, nodes)?, address),
        ["node", processes, jobs] => limits::node(processes.parse()?, jobs.parse()?),
        ["curves"] => curves::run(),
        ["advice"] => curves::advise_memory(),
        ["month", nodes, history] => month::write(nodes.parse()?, Path::new(history)),
        ["queue", jobs] => limits::queue(jobs.parse()?),
        ["helpers", nodes, ranks] => helpers::serve(nodes, ranks.parse()?),
        ["upload", folder, store] => upload::run(Path::new(folder), Path::new(store)),
        _ => Err("the scripts in lab/ run this".into()),
    }
}
