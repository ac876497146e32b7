//! What is running and at risk: the journal's state joined with the latest samples. It is the body of
//! `/api/v1/status` and of `relume status --json`, and the source of the gauges in `/metrics`.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_analytics::diagnoser::Assessment;
use relume_protocol::config::Mode;
use relume_protocol::counters::NodeCounter as N;
use relume_protocol::event::Event;
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::sample::Sample;
use serde::{Deserialize, Serialize};

use crate::roster::{Job, Roster};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// `None` where no collector was asked.
    pub mode: Option<Mode>,
    pub nodes: Vec<NodeStatus>,
    pub jobs: Vec<JobStatus>,
    /// The `finding_opened` event of each open finding.
    pub findings: Vec<Event>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub node: NodeName,
    /// Its samples are arriving as they are made.
    pub live: bool,
    #[serde(flatten)]
    pub load: Load,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    pub processes: Option<usize>,
    pub cpu_busy_share: Option<f64>,
    pub memory_available_bytes: Option<u64>,
    /// How far the node's wall clock is ahead of the collector's.
    pub clock_skew_seconds: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: String,
    pub job_id: JobId,
    pub attempt: u32,
    pub node: Option<NodeName>,
    /// An outcome, a phase, `restarting`, or `unknown` if nothing is heard of the job.
    pub state: String,
    pub finished: bool,
    pub step: Option<u64>,
    pub total: Option<u64>,
    pub cpu_cores: Option<f64>,
    pub cpu_wait_share: Option<f64>,
    pub io_bytes_per_second: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    pub checkpoint: Option<String>,
    pub checkpoint_time: Option<Timestamp>,
}

/// A node's latest sample, in short.
pub(crate) struct NodeView {
    fresh_until: Instant,
    is_live: bool,
    load: Load,
    jobs: Vec<Assessment>,
}

impl NodeView {
    pub(crate) fn new(before: Option<&Sample>, now: &Sample, jobs: Vec<Assessment>, is_live: bool) -> Self {
        let rise = |counter| now.counters.rise(&before?.counters, counter).map(|micros| micros as f64);
        let busy_share = || {
            let busy = rise(N::CpuUserMicros)? + rise(N::CpuSystemMicros)?;
            let all = busy + rise(N::CpuIdleMicros)? + rise(N::CpuIowaitMicros).unwrap_or(0.0);
            (all > 0.0).then(|| busy / all)
        };
        let load = Load {
            processes: Some(now.processes.len()),
            cpu_busy_share: busy_share(),
            memory_available_bytes: now.counters.get(N::MemoryAvailableBytes),
            clock_skew_seconds: is_live.then(|| now.time.duration_since(Timestamp::now()).as_secs_f64()),
        };
        Self { fresh_until: Instant::now() + 3 * now.interval + Duration::from_secs(2), is_live, load, jobs }
    }
}

impl Status {
    pub(crate) fn of_site(mode: Mode, roster: &Roster, views: &BTreeMap<NodeName, NodeView>) -> Self {
        let now = Instant::now();
        let fresh = |node| views.get(node).filter(|view| now < view.fresh_until);
        let assessments: HashMap<&JobId, &Assessment> = views
            .keys()
            .filter_map(fresh)
            .flat_map(|view| &view.jobs)
            .map(|job| (&job.job.id, job))
            .collect();
        let node = |node| NodeStatus {
            node: NodeName::clone(node),
            live: fresh(node).is_some_and(|view| view.is_live),
            load: fresh(node).map(|view| view.load).unwrap_or_default(),
        };
        Self {
            mode: Some(mode),
            nodes: roster.nodes.iter().map(node).collect(),
            jobs: roster
                .jobs
                .iter()
                .map(|(id, job)| JobStatus::new(job, assessments.get(id).copied(), false))
                .collect(),
            findings: roster.findings.values().cloned().collect(),
        }
    }

    /// Adds the job that a runner's own journal is about. `is_live` if that runner is at work.
    pub fn add_local(&mut self, job: &JobId, roster: &Roster, is_live: bool) {
        self.jobs.extend(roster.jobs.get(job).map(|job| JobStatus::new(job, None, is_live)));
        let attempt = roster.jobs.get(job).filter(|job| is_live && job.is_running).map(|job| &job.about);
        self.findings
            .extend(roster.findings.values().filter(|event| event.about.as_ref() == attempt).cloned());
    }
}

impl JobStatus {
    fn new(job: &Job, seen: Option<&Assessment>, has_runner: bool) -> Self {
        let seen = seen.filter(|_| job.outcome.is_none());
        let state = match (job.outcome, seen) {
            (Some(outcome), _) => outcome.as_str(),
            (None, None) if !has_runner => "unknown",
            _ if !job.is_running => "restarting",
            (None, Some(seen)) => seen.job.phase.as_str(),
            (None, None) => "running",
        };
        Self {
            job: job.about.job.clone(),
            job_id: job.about.job_id.clone(),
            attempt: job.about.attempt,
            node: job.node.clone(),
            state: state.to_owned(),
            finished: job.outcome.is_some(),
            step: seen.and_then(|seen| seen.job.step),
            total: seen.and_then(|seen| seen.job.total),
            cpu_cores: seen.map(|seen| seen.cpu_cores),
            cpu_wait_share: seen.and_then(|seen| seen.wait_share),
            io_bytes_per_second: seen.and_then(|seen| seen.io_bytes_per_second),
            memory_bytes: seen.and_then(|seen| seen.memory_bytes),
            memory_limit_bytes: seen.and_then(|seen| seen.job.memory_limit_bytes),
            checkpoint: job.last_checkpoint.as_ref().map(|(_, path)| path.clone()),
            checkpoint_time: job.last_checkpoint.as_ref().map(|(time, _)| *time),
        }
    }
}
