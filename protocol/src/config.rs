//! A site's `relume.toml`, which its agents and collectors share.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::id::is_name_char;
use crate::settings_file::{Examples, SettingsError, SettingsFile};
use crate::text::word_enum;

word_enum! {
    /// How far the controller may go. A runner's own recovery does not depend on it.
    Mode {
        Observe = "observe",
        Approve = "approve",
        Auto = "auto",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub mode: Mode,
    /// The collector's HTTP address.
    pub listen: String,
    pub key_file: PathBuf,
    pub token_file: PathBuf,
    pub store: Option<String>,
    #[serde(default)]
    pub allow_root_jobs: bool,
    pub kafka: Kafka,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kafka {
    pub brokers: String,
    pub topic_prefix: String,
}

const EXAMPLES: Examples = &[
    ("mode", r#"mode = "observe""#),
    ("listen", r#"listen = "127.0.0.1:9470""#),
    ("key_file", r#"key_file = "cluster.key""#),
    ("token_file", r#"token_file = "operator.token""#),
    ("store", r#"store = "file:///shared/relume""#),
    ("allow_root_jobs", "allow_root_jobs = false"),
    ("kafka", r#"[kafka], with brokers = "k1:9092" and topic_prefix = "relume" below it"#),
    ("kafka.brokers", r#"brokers = "k1:9092,k2:9092""#),
    ("kafka.topic_prefix", r#"topic_prefix = "relume""#),
];

impl Config {
    /// Relative paths in the file start from its folder.
    pub fn load(path: &Path) -> Result<Self, SettingsError> {
        let file = SettingsFile::read(path, EXAMPLES)?;
        let mut config: Self = file.parse()?;
        file.value("listen", Some(&config.listen), parse_address)?;
        file.value("kafka.brokers", Some(&config.kafka.brokers), parse_brokers)?;
        file.value("kafka.topic_prefix", Some(&config.kafka.topic_prefix), parse_topic_prefix)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        config.key_file = folder.join(config.key_file);
        config.token_file = folder.join(config.token_file);
        Ok(config)
    }

    pub fn to_toml(&self) -> Result<String, toml::ser::Error> {
        toml::to_string(self)
    }
}

pub fn parse_address(text: &str) -> Result<String, String> {
    match text.trim().rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.trim().to_owned()),
        _ => Err(format!("{text:?} is not an address of the form host:port")),
    }
}

pub fn parse_brokers(text: &str) -> Result<String, String> {
    Ok(text.split(',').map(parse_address).collect::<Result<Vec<_>, _>>()?.join(","))
}

pub fn parse_topic_prefix(text: &str) -> Result<String, String> {
    if (1..=200).contains(&text.len()) && text.chars().all(is_name_char) {
        Ok(text.to_owned())
    } else {
        Err(format!(
            "{text:?} cannot begin a Kafka topic's name: use 1 to 200 letters, digits, '.', '_' or '-'"
        ))
    }
}
