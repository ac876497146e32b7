//! The Slurm job that a runner finds itself in.

use std::collections::BTreeSet;

use super::Client;
use super::view::{Fate, JobView, is_closed, steps_from, value};
use crate::runner::family::Family;

#[derive(Clone)]
pub struct Allocation {
    /// As Slurm's commands take it. The bare id of an array's last task stands for the whole array.
    pub id: String,
    /// As cgroups and step daemons have it.
    pub number: u32,
    /// Requeues so far.
    pub restarts: u64,
    pub nodes: u64,
    /// Slurm's name for this node. `None` on a host that is none of the job's, as under `salloc`.
    pub node: Option<String>,
    client: Client,
}

impl Allocation {
    pub fn from_environment() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
        let id = match number("SLURM_ARRAY_JOB_ID").zip(number("SLURM_ARRAY_TASK_ID")) {
            Some((array, task)) => format!("{array}_{task}"),
            None => number("SLURM_JOB_ID")?.to_string(),
        };
        Some(Self {
            id,
            number: number("SLURM_JOB_ID")?.try_into().ok()?,
            restarts: number("SLURM_RESTART_COUNT").unwrap_or(0),
            nodes: number("SLURM_JOB_NUM_NODES").unwrap_or(1),
            node: std::env::var("SLURMD_NODENAME").ok(),
            client: Client::default(),
        })
    }

    /// Whether tasks may run where this process cannot see them.
    pub fn is_spread(&self) -> bool {
        self.nodes > 1 || self.node.is_none()
    }

    pub(crate) fn apart_from(self, family: Family) -> Self {
        Self { client: Client { family: Some(family) }, ..self }
    }

    fn view(&self) -> Result<JobView, String> {
        let printed = self.client.ask(&["scontrol", "show", "job", &self.id])?;
        JobView::new(&printed).ok_or_else(|| format!("scontrol shows no state for job {}", self.id))
    }

    fn fate_in(&self, view: &JobView) -> Fate {
        let grace = || {
            let printed =
                self.client.ask(&["scontrol", "show", "partition", view.text("Partition")?]).ok()?;
            value(&printed, "GraceTime")?.parse().ok()
        };
        view.fate(self.restarts, jiff::Timestamp::now().as_second() as u64, grace)
    }

    pub fn fate(&self) -> Result<Fate, String> {
        self.view().map(|view| self.fate_in(&view))
    }

    /// Whether it is a batch job, as a job must be to be requeued. Where a site has that off by default, this turns it on.
    pub fn allow_requeues(&self) -> Result<bool, String> {
        let view = self.view()?;
        let is_batch = view.number("BatchFlag") > Some(0);
        if is_batch && view.number("Requeue") == Some(0) {
            self.client.ask(&["scontrol", "update", &format!("JobId={}", self.id), "Requeue=1"])?;
        }
        Ok(is_batch)
    }

    /// The nodes to exclude so that the job leaves `node`. Slurm would accept a list that leaves it pending for ever.
    /// A job that `could_stay` does not give up its nodes unless another has room.
    pub(crate) fn exclusions(&self, node: &str, could_stay: bool) -> Result<BTreeSet<String>, String> {
        let view = self.view()?;
        let names = |key| match view.text(key) {
            Some(list) => self
                .client
                .ask(&["scontrol", "show", "hostnames", list])
                .map(|it| it.lines().map(String::from).collect()),
            None => Ok(BTreeSet::new()),
        };
        let (own, mut excluded) = (names("NodeList")?, names("ExcNodeList")?);
        let known =
            [node, node.split('.').next().unwrap_or(node)].into_iter().find(|name| own.contains(*name));
        let node = known.ok_or_else(|| format!("Slurm has not given the job a node named {node}"))?;
        if names("ReqNodeList")?.contains(node) {
            return Err(format!("the job was submitted for {node} by name"));
        }
        excluded.insert(node.to_owned());
        let partition = view.text("Partition").unwrap_or_default();
        let nodes = self.client.ask(&["sinfo", "-h", "-N", "-p", partition, "-o", "%N %T"])?;
        let is_usable = |(name, state): &(&str, &str)| {
            !excluded.contains(*name) && !state.ends_with('*') && !is_closed(state)
        };
        let usable: Vec<_> =
            nodes.lines().filter_map(|line| line.split_once(' ')).filter(is_usable).collect();
        let has_room = |(name, state): &(&str, &str)| {
            !own.contains(*name) && (state.starts_with("idle") || state.starts_with("mix"))
        };
        if usable.len() < own.len() {
            return Err(format!("without {node}, the partition {partition} has too few nodes for the job"));
        } else if could_stay && !usable.iter().any(has_room) {
            return Err(format!("the other nodes of the partition {partition} are full"));
        }
        Ok(excluded)
    }

    /// Returns the job's fate instead if that leaves nothing to do.
    pub(crate) fn requeue(&self, leaving: Option<&str>) -> Result<Option<Fate>, String> {
        let excluded = leaving.map(|node| self.exclusions(node, false)).transpose()?;
        if let fate @ (Fate::Requeued | Fate::Ended) = self.fate()? {
            return Ok(Some(fate));
        }
        let excluded =
            excluded.map_or_else(String::new, |it| format!(" ExcNodeList={}", Vec::from_iter(it).join(",")));
        // The list changes only while the job is pending, by when this job's processes are being ended: so one command
        // does both. Slurm takes a start of "now" for none, and then waits two minutes.
        let script = format!("requeue {0}\nupdate JobId={0}{excluded} StartTime=now+5\n", self.id);
        match self.client.run(&["scontrol"], &script) {
            Err(cause) if self.fate() != Ok(Fate::Requeued) => return Err(cause),
            Err(cause) => {
                tracing::warn!("the job is requeued, but may wait longer or come back to this node: {cause}")
            }
            Ok(_) => {}
        }
        Ok(None)
    }

    /// The steps that were started from this host by an `srun` whose pid passes `is_meant`.
    pub(crate) fn steps(&self, is_meant: impl Fn(u32) -> bool) -> Result<Vec<String>, String> {
        let printed = match self.client.ask(&["scontrol", "show", "step", &self.id]) {
            Err(cause) if cause.contains("not found") => String::new(),
            other => other?,
        };
        let host = crate::host_name();
        Ok(steps_from(&printed, host.as_str())
            .filter(|(_, pid)| is_meant(*pid))
            .map(|(id, _)| id.to_owned())
            .collect())
    }

    pub(crate) fn signal(&self, step: &str, signal: i32) -> Result<(), String> {
        self.client.ask(&["scancel", &format!("--signal={signal}"), step]).map(drop)
    }
}
