use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::Context;
use relume_bus::ClusterKey;
use relume_protocol::config::{Config, Kafka, Mode, parse_address, parse_brokers, parse_topic_prefix};

use crate::daemon::Wrong;

const CONFIG: &str = "relume.toml";
const KEY: &str = "cluster.key";
const TOKEN: &str = "operator.token";

/// Write a cluster's settings, key and operator's token, and create its Kafka topics
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume init /etc/relume --kafka k1:9092,k2:9092 --listen head:9470")]
pub struct Args {
    /// The folder to write to
    dir: PathBuf,
    /// Kafka's bootstrap servers
    #[arg(long, value_name = "BROKERS", value_parser = parse_brokers)]
    kafka: String,
    /// Where the collector serves /metrics and the API
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9470", value_parser = parse_address)]
    listen: String,
    /// How far the controller may go: observe, approve or auto
    #[arg(long, value_name = "M", default_value = "observe")]
    mode: Mode,
    /// The start of the topics' names, so that clusters can share a Kafka
    #[arg(long, value_name = "P", default_value = "relume", value_parser = parse_topic_prefix)]
    topic_prefix: String,
    /// A shared checkpoint store. It is written to the settings; this release copies nothing there
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// Let agents start jobs as root. It is written to the settings; this release's agents start no jobs
    #[arg(long)]
    allow_root_jobs: bool,
}

pub fn run(args: Args, out: &mut impl Write) -> anyhow::Result<()> {
    if let Some(taken) =
        [CONFIG, KEY, TOKEN].map(|name| args.dir.join(name)).iter().find(|path| path.exists())
    {
        return Err(Wrong(format!(
            "{taken:?} exists, and a new key would cut off its cluster; choose another folder"
        ))
        .into());
    }
    let config = Config {
        mode: args.mode,
        listen: args.listen,
        key_file: KEY.into(),
        token_file: TOKEN.into(),
        store: args.store,
        allow_root_jobs: args.allow_root_jobs,
        kafka: Kafka { brokers: args.kafka, topic_prefix: args.topic_prefix },
    };
    // The topics come first, so that a wrong address leaves nothing to clear away.
    relume_bus::create_topics(&config.kafka)
        .context("cannot create the topics; check --kafka, and that the brokers are up")?;
    std::fs::create_dir_all(&args.dir).with_context(|| Wrong(format!("cannot make {:?}", args.dir)))?;
    let secret = || ClusterKey::generate().to_hex() + "\n";
    for (name, mode, text) in
        [(KEY, 0o600, secret()), (TOKEN, 0o600, secret()), (CONFIG, 0o644, config.to_toml()?)]
    {
        let path = args.dir.join(name);
        let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    let path = args.dir.join(CONFIG);
    writeln!(
        out,
        "Wrote {path:?} in {} mode, with {KEY} and {TOKEN} beside it, and created the topics.",
        config.mode
    )?;
    writeln!(out, "On one host, run:  relume collector --config {path:?}")?;
    writeln!(out, "Copy {CONFIG} and {KEY} to each node, and run:  relume-agent --config {path:?}")?;
    Ok(())
}
