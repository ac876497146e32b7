use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use relume_bus::{Bus, ClusterKey, Replication, Topic, TopicPlan};
use relume_protocol::config::{
    Config, Kafka, Mode, S3, StoreUrl, parse_address, parse_brokers, parse_property_name, parse_topic_prefix,
};

use relume_runner::applications::quote_for_shell;

use super::keys::{KEY, TOKEN};
use crate::daemon::Wrong;
use crate::files::write_new;
use crate::{files, narrate};

const CONFIG: &str = "relume.toml";

/// Write a cluster's settings, key and operator's token, and create its Kafka topics
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  relume init /etc/relume --kafka k1:9092,k2:9092 --store file:///shared/relume --listen head:9470"
)]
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
    /// The checkpoint store: file:///a/shared/folder or s3://bucket/prefix
    #[arg(long, value_name = "URL", value_parser = parse_store)]
    store: Option<StoreUrl>,
    /// A further store for checkpoints. Repeat it for more
    #[arg(long, value_name = "URL", requires = "store", value_parser = parse_store)]
    replica: Vec<StoreUrl>,
    /// Let agents start jobs as root
    #[arg(long)]
    allow_root_jobs: bool,
    /// A librdkafka property. Repeat it for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_property)]
    kafka_property: Vec<(String, String)>,
    /// One whose value is a secret in a file
    #[arg(long, value_name = "NAME=FILE", value_parser = parse_property)]
    kafka_secret: Vec<(String, String)>,
    /// Kafka's copies of each new topic [default: 3, or one for each broker if there are fewer]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..1000))]
    replication_factor: Option<u16>,
    /// The copies that must have a message before it counts as sent [default: 2 of three or more, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..1000))]
    min_insync_replicas: Option<u16>,
    /// Only print the commands that make the topics and their ACLs, for those who run Kafka
    #[arg(long)]
    print: bool,
}

fn parse_property(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) =
        text.split_once('=').context("write a name, '=' and a value, as in security.protocol=SSL")?;
    Ok((parse_property_name(name).map_err(Wrong)?, value.trim().to_owned()))
}

/// A plain path starts from here.
fn parse_store(text: &str) -> Result<StoreUrl, Wrong> {
    let absolute = if text.contains("://") { None } else { std::path::absolute(text).ok() };
    absolute.map_or_else(|| text.parse().map_err(Wrong), |path| Ok(StoreUrl::Folder(path)))
}

/// Sticky and open to all, as /tmp is: each job's own folder in it is private.
fn make_store(folder: &Path) -> std::io::Result<()> {
    if !folder.exists() {
        std::fs::create_dir_all(folder)?;
        std::fs::set_permissions(folder, PermissionsExt::from_mode(0o1777))?;
    }
    Ok(())
}

/// It asks no broker, and plans for three.
fn print_commands(kafka: &Kafka, replication: Replication, out: &mut impl Write) -> std::io::Result<()> {
    let servers = format!("--bootstrap-server {}", quote_for_shell(&kafka.brokers));
    for TopicPlan { name, partitions, copies, settings } in
        relume_bus::plan_topics(kafka, &Topic::ALL, replication, 3)
    {
        let settings: String =
            settings.iter().map(|(name, value)| format!(" --config {name}={value}")).collect();
        writeln!(
            out,
            "kafka-topics.sh {servers} --create --topic {name} --partitions {partitions} --replication-factor {copies}{settings}"
        )?;
    }
    let user = kafka.properties.get("sasl.username").map_or("relume", String::as_str);
    let grant = format!(
        "kafka-acls.sh {servers} --add --allow-principal {} --resource-pattern-type prefixed",
        quote_for_shell(&format!("User:{user}"))
    );
    let prefix = &kafka.topic_prefix;
    writeln!(
        out,
        "{grant} --topic {prefix}. --operation Read --operation Write --operation Describe --operation DescribeConfigs"
    )?;
    writeln!(out, "{grant} --group {prefix}. --operation Read")
}

pub fn run(args: Args, out: &mut impl Write) -> anyhow::Result<()> {
    if let Some(taken) =
        [CONFIG, KEY, TOKEN].map(|name| args.dir.join(name)).iter().find(|path| path.exists())
        && !args.print
    {
        return Err(Wrong(format!(
            "{taken:?} exists, and a new key would cut off its cluster; choose another folder"
        ))
        .into());
    }
    let secret_files =
        args.kafka_secret.into_iter().map(|(name, path)| Ok((name, std::path::absolute(path)?)));
    let config = Config {
        gpu: Default::default(),
        mode: args.mode,
        listen: args.listen,
        key_file: KEY.into(),
        token_file: TOKEN.into(),
        collectors: Vec::new(),
        store: args.store.as_ref().map(ToString::to_string),
        replicas: args.replica.iter().map(ToString::to_string).collect(),
        allow_root_jobs: args.allow_root_jobs,
        launcher: Vec::new(),
        kafka: Kafka {
            brokers: args.kafka,
            topic_prefix: args.topic_prefix,
            properties: args.kafka_property.into_iter().collect(),
            secret_files: secret_files.collect::<std::io::Result<_>>()?,
        },
        modes: Default::default(),
        guards: Default::default(),
        s3: S3::default(),
        tls: None,
        alertmanager: None,
        alerts: Vec::new(),
    };
    let replication = Replication { copies: args.replication_factor, min_in_sync: args.min_insync_replicas };
    if replication.min_in_sync > Some(replication.copies.unwrap_or(3)) {
        return Err(Wrong("--min-insync-replicas cannot be more than --replication-factor".into()).into());
    }
    if args.print {
        return Ok(print_commands(&config.kafka, replication, out)?);
    }
    // The topics come first, so that a wrong address leaves nothing to clear away.
    let created = relume_bus::create_topics(&config.kafka, &Topic::ALL, replication)
        .context("cannot create the topics")?;
    for remark in Bus::kafka(&config.kafka, ClusterKey::generate())?.check()? {
        files::warn(&remark.text);
    }
    std::fs::create_dir_all(&args.dir).with_context(|| Wrong(format!("cannot make {:?}", args.dir)))?;
    let secret = || ClusterKey::generate().to_text();
    for (name, mode, text) in
        [(KEY, 0o600, secret()), (TOKEN, 0o600, secret()), (CONFIG, 0o644, config.to_toml()?)]
    {
        write_new(&args.dir.join(name), mode, &text)?;
    }
    for url in args.store.iter().chain(&args.replica) {
        if let StoreUrl::Folder(folder) = url
            && let Err(error) = make_store(folder)
        {
            narrate::say(format_args!("cannot make {folder:?}: {error}; make it before a job is submitted"));
        }
    }
    let path = args.dir.join(CONFIG);
    writeln!(
        out,
        "Wrote {path:?} in {} mode, with {KEY} and {TOKEN} beside it, and {}.",
        config.mode,
        if created.is_empty() { "found the topics" } else { "created the topics" }
    )?;
    writeln!(out, "On one or more hosts, run:  relume collector --config {path:?}")?;
    writeln!(out, "Copy {CONFIG} and {KEY} to each node, and run:  relume-agent --config {path:?}")?;
    Ok(())
}
