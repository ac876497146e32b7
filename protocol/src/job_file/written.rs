//! The job file as its author wrote it.

use serde::{Deserialize, Serialize};

use crate::settings_file::Examples;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Written {
    pub name: Option<String>,
    pub command: Vec<String>,
    pub resume: Option<Vec<String>>,
    pub resume_args: Option<Vec<String>>,
    pub memory_limit: Option<String>,
    pub max_restarts: Option<u32>,
    pub stop_timeout: Option<String>,
    pub checkpoint: Option<WrittenCheckpoint>,
    pub progress: WrittenProgress,
    pub slurm: WrittenSlurm,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct WrittenCheckpoint {
    pub format: Option<String>,
    pub path: Option<Paths>,
    pub request: Option<WrittenRequest>,
    pub interval: Option<String>,
    pub settle: Option<String>,
    pub save_within: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a glob, or a list of globs")]
pub enum Paths {
    One(String),
    Several(Vec<String>),
}

impl Paths {
    pub fn as_mut_slice(&mut self) -> &mut [String] {
        match self {
            Self::One(path) => std::slice::from_mut(path),
            Self::Several(paths) => paths,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct WrittenRequest {
    pub signal: Option<String>,
    pub command: Option<Vec<String>>,
    pub file: Option<String>,
    pub to: Option<String>,
    pub stops: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct WrittenProgress {
    pub log: Option<String>,
    pub pattern: Option<String>,
    pub total: Option<u64>,
    pub stall_after: Option<String>,
    pub start_within: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct WrittenSlurm {
    pub requeue: bool,
}

pub const EXAMPLES: Examples = &[
    ("name", r#"name = "melt""#),
    ("command", r#"command = ["python3", "train.py"]"#),
    ("resume", r#"resume = ["python3", "train.py", "--from", "{checkpoint}"]"#),
    ("resume_args", r#"resume_args = ["--from", "{checkpoint}"]"#),
    ("memory_limit", r#"memory_limit = "2GiB""#),
    ("max_restarts", "max_restarts = 3"),
    ("stop_timeout", r#"stop_timeout = "30s""#),
    ("nodes", "nodes = 8"),
    ("min_nodes", "min_nodes = 1"),
    ("launch", r#"launch = "each""#),
    ("on_lagging", r#"on_lagging = "restart" or "continue""#),
    ("replicas", r#"replicas = 2 or "auto""#),
    ("resources", r#"[resources], with cpus = 4, memory = "8GiB" or gpus = 1 below it"#),
    ("resources.cpus", "cpus = 4"),
    ("resources.memory", r#"memory = "8GiB""#),
    ("resources.gpus", "gpus = 1"),
    ("checkpoint", r#"[checkpoint], with path = "ck/state.*" below it"#),
    ("checkpoint.format", r#"format = "files""#),
    ("checkpoint.path", r#"path = "ck/state.*""#),
    ("checkpoint.request", r#"request = { signal = "USR1" }, { command = ["./save"] } or { file = "SAVE" }"#),
    ("checkpoint.request.to", r#"request = { signal = "USR1", to = "ranks" }"#),
    ("checkpoint.request.stops", r#"request = { signal = "TERM", stops = true }"#),
    ("checkpoint.interval", r#"interval = "30m", "auto" or "never""#),
    ("checkpoint.settle", r#"settle = "5s""#),
    ("checkpoint.save_within", r#"save_within = "30m""#),
    ("checkpoint.if_ignored", r#"if_ignored = "stop" or "continue""#),
    ("progress", r#"[progress], with pattern = 'step (\d+)' below it"#),
    ("progress.log", r#"log = "train.log""#),
    ("progress.pattern", r"pattern = 'step (\d+)'"),
    ("progress.total", "total = 10000"),
    ("progress.stall_after", r#"stall_after = "10m" or "auto""#),
    ("progress.start_within", r#"start_within = "1h""#),
    ("notify", r#"[notify], with command = ["./tell-me"] or url = "https://hooks.example.org/x" below it"#),
    ("notify.command", r#"command = ["./tell-me"]"#),
    ("notify.url", r#"url = "https://hooks.example.org/x""#),
    ("notify.on", r#"on = ["finished", "restarted", "finding"]"#),
    ("slurm", "[slurm], with requeue = true below it"),
];
