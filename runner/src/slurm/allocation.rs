//! The Slurm job that a runner finds itself in.
//!
//! Of the environment, only the job's number is sure to be its own: `sbatch` passes the variables of an array's task,
//! of a requeued job and of a heterogeneous one on to a job that they submit. All else is asked of Slurm.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use relume_host::process_tree::ProcessTree;
use relume_protocol::job_file::Task;

use super::SlurmError;
use super::commands::Commands;
use super::fate::History;
use super::suitability::{FIELDS, NodeView};
use super::view::{JobView, is_closed, setting, steps_from, value};
use crate::supervisor::Fate;

const INHERITABLE: [&str; 3] = ["SLURM_ARRAY_TASK_ID", "SLURM_RESTART_COUNT", "SLURM_HET_SIZE"];
/// Slurm's default.
const KILL_WAIT: Duration = Duration::from_secs(30);
/// An answer that has taken this long may be from before a suspension.
const SLOW_ANSWER: Duration = Duration::from_secs(5);

/// How long a job runs on after Slurm has decided to preempt it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Grace {
    NotPreemptible,
    /// That of a QOS is in Slurm's database, which a node may have no way to reach.
    Unknown,
    Known(Duration),
}

#[derive(Clone)]
pub struct Allocation {
    /// As cgroups and step daemons have it. Each task of an array has its own.
    pub number: u32,
    /// Of all components, if the job is heterogeneous.
    pub nodes: u64,
    /// Slurm's name for this node. `None` on a host that is none of the job's, as under `salloc`.
    pub node: Option<String>,
    pub(crate) partition: Option<String>,
    task: Option<Task>,
    pub(crate) grace: Grace,
    history: History,
    pub(super) client: Commands,
}

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

/// The task of an array that this process works for. Outside a Slurm job, the variable alone says so.
pub fn array_task() -> Option<Task> {
    let claimed = variable("SLURM_ARRAY_TASK_ID").map(Task)?;
    Allocation::from_environment().map_or(Some(claimed), |allocation| allocation.task)
}

impl Allocation {
    /// Slurm is asked, once in a process, if a variable may be another job's. If it does not answer, they are believed.
    pub fn from_environment() -> Option<Self> {
        static FOUND: OnceLock<Option<Allocation>> = OnceLock::new();
        let find = || {
            let mut allocation = Self {
                number: variable("SLURM_JOB_ID")?,
                nodes: variable("SLURM_JOB_NUM_NODES").max(variable("SLURM_HET_SIZE")).unwrap_or(1),
                node: variable("SLURMD_NODENAME"),
                partition: variable("SLURM_JOB_PARTITION"),
                task: variable("SLURM_ARRAY_TASK_ID").map(Task),
                grace: Grace::NotPreemptible,
                history: History::new(variable("SLURM_RESTART_COUNT").unwrap_or(0)),
                client: Commands::default(),
            };
            if INHERITABLE.iter().any(|name| std::env::var_os(name).is_some())
                && let Ok(components) = allocation.components()
            {
                allocation.correct(&components);
            }
            Some(allocation)
        };
        FOUND.get_or_init(find).clone()
    }

    fn correct(&mut self, components: &[JobView]) {
        self.task = components[0].task().map(Task);
        self.history.restarts = self.restarts().min(components[0].number("Restarts").unwrap_or(u64::MAX));
        self.nodes = components.iter().map(|view| view.number("NumNodes").unwrap_or(1)).sum();
    }

    /// Requeues so far.
    pub fn restarts(&self) -> u64 {
        self.history.restarts
    }

    /// Whether tasks may run where this process cannot see them.
    pub fn is_spread(&self) -> bool {
        self.nodes > 1 || self.node.is_none()
    }

    pub(crate) fn apart_from(self, processes: ProcessTree) -> Self {
        Self { client: Commands { processes: Some(processes) }, ..self }
    }

    /// Without `--all`, a user is shown nothing of a hidden partition.
    pub(super) fn show(&self, what: &[&str]) -> Result<String, SlurmError> {
        self.client.ask(&[&["scontrol", "--all", "show"], what].concat())
    }

    /// The job's own record comes first.
    pub(super) fn components(&self) -> Result<Vec<JobView>, SlurmError> {
        let printed = self.show(&["job", &self.number.to_string()])?;
        JobView::components(&printed, self.number).ok_or(SlurmError::NoState(self.number))
    }

    pub(super) fn view(&self) -> Result<JobView, SlurmError> {
        Ok(self.components()?.swap_remove(0))
    }

    fn grace_of(&self, view: &JobView) -> Option<Duration> {
        if setting(&self.show(&["config"]).ok()?, "PreemptType")? != "preempt/partition_prio" {
            return None;
        }
        let partition = self.show(&["partition", view.text("Partition")?]).ok()?;
        value(&partition, "GraceTime")?.parse().ok().map(Duration::from_secs)
    }

    fn fate_in(&mut self, view: &JobView) -> Fate {
        let now = jiff::Timestamp::now().as_second() as u64;
        // An operator may have changed the grace time since the job began.
        let is_preempted = view.number("PreemptTime").is_some();
        if is_preempted || (view.is_preemptible() && self.grace == Grace::NotPreemptible) {
            self.grace = self.grace_of(view).map_or(Grace::Unknown, Grace::Known);
        }
        let grace = if let Grace::Known(grace) = self.grace { Some(grace.as_secs()) } else { None };
        self.history.fate(view, now, grace)
    }

    pub fn fate(&mut self) -> Result<Fate, SlurmError> {
        let asked = Instant::now();
        let mut view = self.view()?;
        if asked.elapsed() > SLOW_ANSWER {
            view = self.view()?;
        }
        Ok(self.fate_in(&view))
    }

    /// The time from Slurm's TERM to its KILL.
    pub(crate) fn kill_wait(&self) -> Duration {
        let seconds = || setting(&self.show(&["config"]).ok()?, "KillWait")?.parse().ok();
        seconds().map_or(KILL_WAIT, Duration::from_secs)
    }

    /// Whether it is a batch job, as a job must be to be requeued. Where a site has that off by default, this turns it on.
    pub fn allow_requeues(&self) -> Result<bool, SlurmError> {
        let view = self.view()?;
        let is_batch = view.number("BatchFlag") > Some(0);
        if is_batch && view.number("Requeue") == Some(0) {
            self.client.ask(&["scontrol", "update", &format!("JobId={}", view.id()), "Requeue=1"])?;
        }
        Ok(is_batch)
    }

    /// The nodes in the lists that these components have under `key`.
    fn hosts<'a>(
        &self,
        components: impl IntoIterator<Item = &'a JobView>,
        key: &str,
    ) -> Result<BTreeSet<String>, SlurmError> {
        let lists: Vec<&str> = components.into_iter().filter_map(|view| view.text(key)).collect();
        if lists.is_empty() {
            return Ok(BTreeSet::new());
        }
        Ok(self.show(&["hostnames", &lists.join(",")])?.lines().map(String::from).collect())
    }

    /// The nodes to exclude so that the job leaves these. Slurm would accept a list that leaves it pending for ever.
    /// A job that `could_stay` does not give up its nodes unless another has room.
    pub(crate) fn exclusions(
        &self,
        nodes: &[&str],
        could_stay: bool,
    ) -> Result<BTreeSet<String>, SlurmError> {
        let components = self.components()?;
        let own = self.hosts(&components, "NodeList")?;
        let required = self.hosts(&components, "ReqNodeList")?;
        let mut leaving = Vec::new();
        for &node in nodes {
            let known =
                [node, node.split('.').next().unwrap_or(node)].into_iter().find(|name| own.contains(*name));
            let node = known.ok_or_else(|| SlurmError::NotAllocated(node.to_owned()))?;
            if required.contains(node) {
                return Err(SlurmError::RequiredNode(node.to_owned()));
            }
            leaving.push(node.to_owned());
        }
        let mut excluded = self.hosts(&components, "ExcNodeList")?;
        excluded.extend(leaving.clone());
        let partitions: BTreeSet<_> = components.iter().filter_map(|view| view.text("Partition")).collect();
        for partition in partitions {
            let in_it = components.iter().filter(|view| view.text("Partition") == Some(partition));
            let needed = self.hosts(in_it.clone(), "NodeList")?;
            let nodes = self.client.ask(&["sinfo", "-h", "-N", "-p", partition, "-O", FIELDS])?;
            let is_usable = |node: &NodeView| {
                !excluded.contains(node.name)
                    && !node.state.ends_with('*')
                    && !is_closed(node.state)
                    && in_it.clone().any(|view| node.suits(view))
            };
            let usable: Vec<_> = nodes.lines().filter_map(NodeView::parse).filter(is_usable).collect();
            let has_room = |node: &NodeView| {
                !own.contains(node.name) && in_it.clone().any(|view| node.has_room_for(view))
            };
            if usable.len() < needed.len() {
                return Err(SlurmError::TooFewNodes {
                    node: leaving.join(", "),
                    partition: partition.to_owned(),
                });
            } else if could_stay
                && leaving.iter().any(|node| needed.contains(node))
                && !usable.iter().any(has_room)
            {
                return Err(SlurmError::PartitionFull(partition.to_owned()));
            }
        }
        Ok(excluded)
    }

    /// Returns the job's fate instead if that leaves nothing to do.
    pub(crate) fn requeue(&mut self, leaving: &[&str], lost: &[&str]) -> Result<Option<Fate>, SlurmError> {
        let excluded = match (leaving.len() + lost.len() > 0)
            .then(|| self.exclusions(&[leaving, lost].concat(), false))
        {
            // Slurm uses no node that is down, and the job may have it again once it is repaired.
            Some(Err(_)) if leaving.is_empty() => None,
            excluded => excluded.transpose()?,
        };
        let view = self.view()?;
        if let fate @ (Fate::Requeued | Fate::TimedOut | Fate::Ended) = self.fate_in(&view) {
            return Ok(Some(fate));
        }
        if view.number("Requeue") == Some(0) {
            return Err(SlurmError::NoRequeue);
        }
        let excluded =
            excluded.map_or_else(String::new, |it| format!(" ExcNodeList={}", Vec::from_iter(it).join(",")));
        // The list changes only while the job is pending, by when this job's processes are being ended: so one command
        // does both. Slurm takes a start of "now" for none, and then waits two minutes.
        let script = format!("requeue {0}\nupdate JobId={0}{excluded} StartTime=now+5\n", view.id());
        match self.client.run(&["scontrol"], &script) {
            Err(cause) if !matches!(self.fate(), Ok(Fate::Requeued)) => return Err(cause),
            Err(cause) => {
                tracing::warn!("the job is requeued, but may wait longer or come back to this node: {cause}")
            }
            Ok(_) => {}
        }
        Ok(None)
    }

    /// The steps that were started from this host by an `srun` whose pid passes `is_meant`.
    pub(crate) fn steps(&self, is_meant: impl Fn(u32) -> bool) -> Result<BTreeSet<String>, SlurmError> {
        let (host, mut steps) = (relume_host::host_name(), BTreeSet::new());
        for component in self.components()? {
            let id = component.id();
            let printed = match self.show(&["step", &id]) {
                Err(SlurmError::Failed { said, .. }) if said.contains("not found") => String::new(),
                other => other?,
            };
            let meant = steps_from(&printed, &id, host.as_str()).filter(|(_, pid)| is_meant(*pid));
            steps.extend(meant.map(|(step, _)| step.to_owned()));
        }
        Ok(steps)
    }

    /// Whether one of this user's jobs waits for this one.
    pub(super) fn has_dependents(&self) -> bool {
        let id = self.view().map_or_else(|_| self.number.to_string(), |view| view.id());
        let array = id.split('_').next().unwrap_or_default();
        let waits = self
            .client
            .ask(&["squeue", "--all", "--me", "-h", "-t", "PENDING", "-o", "%E"])
            .unwrap_or_default();
        waits.split(|c: char| !c.is_ascii_digit()).any(|number| number == array)
    }

    pub(super) fn cancel(&self) -> Result<(), SlurmError> {
        self.client.ask(&["scancel", &self.view()?.id()]).map(drop)
    }

    pub(crate) fn signal(&self, step: &str, signal: i32) -> Result<(), SlurmError> {
        self.client.ask(&["scancel", &format!("--signal={signal}"), step]).map(drop)
    }
}
