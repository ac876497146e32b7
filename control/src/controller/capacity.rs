//! The room that the nodes have, and which node suits a job best.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use relume_protocol::event::FindingKind;
use relume_protocol::health::Hosts;
use relume_protocol::id::{JobId, NodeName};

use super::context::{Context, Now};
use crate::cluster::{Job, Resources};

/// A node that could not start a job is not asked again for this long.
const SHUN_FOR: Duration = Duration::from_secs(15);
/// A job that is short of CPU gains nothing on a node that is busier than this.
const QUIET_SHARE: f64 = 0.75;

pub struct NodeCapacity {
    /// Its index in [`Capacity::nodes`].
    pub number: usize,
    pub node: NodeName,
    pub hosts: Hosts,
    total: Resources,
    used: Resources,
    has_gpu_fault: bool,
    is_on_probation: bool,
    findings: usize,
    cpu_busy_share: Option<f64>,
}

impl NodeCapacity {
    /// For a job that leaves a failing GPU.
    pub fn is_sound(&self) -> bool {
        !self.has_gpu_fault
    }

    /// For a job that could stay where it is.
    pub fn is_quiet(&self) -> bool {
        self.is_sound()
            && !self.is_on_probation
            && self.cpu_busy_share.is_some_and(|share| share < QUIET_SHARE)
    }

    pub fn free_cpus(&self) -> u32 {
        self.total.cpus.saturating_sub(self.used.cpus)
    }
}

/// The nodes that take jobs, as they were last counted, less the resources that have been given away since.
#[derive(Default)]
pub struct Capacity {
    pub nodes: Vec<NodeCapacity>,
    pub unrecorded: Unrecorded,
}

/// Placements that nodes report, and that the journal lacks.
#[derive(Default)]
pub struct Unrecorded {
    /// No node takes one of these, since that would start it twice.
    pub jobs: HashSet<JobId>,
    /// These take no job, since their room is not known.
    pub nodes: HashSet<NodeName>,
}

impl Capacity {
    pub fn count(&mut self, &Context { cluster, liveness, rules, now, .. }: &Context) {
        let used = cluster.resources_used();
        let mut findings: HashMap<&NodeName, usize> = HashMap::new();
        let mut kinds = HashSet::new();
        for (finding, _) in cluster.open_findings() {
            *findings.entry(&finding.node).or_default() += 1;
            kinds.insert((&finding.node, finding.kind));
        }
        let open = cluster.nodes.iter().filter(|&(name, node)| {
            !node.is_lost && node.drain.is_none() && !kinds.contains(&(name, FindingKind::NodeLagging))
        });
        let reporting =
            open.filter_map(|(name, node)| Some((name, node, liveness.report(now.monotonic, name)?)));
        let nodes = reporting.enumerate().map(|(number, (name, node, report))| NodeCapacity {
            number,
            node: name.clone(),
            hosts: report.hosts,
            total: Resources::of_slots(report.slots),
            used: used.get(name).copied().unwrap_or_default(),
            has_gpu_fault: kinds.contains(&(name, FindingKind::GpuFault)),
            is_on_probation: node.back_at.is_some_and(|at| now.is_within(rules.guards.probation, at)),
            findings: findings.get(name).copied().unwrap_or(0),
            cpu_busy_share: liveness.summary(now.monotonic, name).and_then(|it| it.load.cpu_busy_share),
        });
        self.nodes = nodes.collect();
    }

    pub fn reserve(&mut self, job: &Job, node: &NodeName) {
        if let Some(capacity) = self.nodes.iter_mut().find(|capacity| capacity.node == *node) {
            capacity.used = capacity.used.plus(job.resources());
        }
    }

    /// The nodes that could run the job if they were empty.
    fn hosts_of(&self, job: &Job) -> impl Iterator<Item = &NodeCapacity> {
        let is_recorded = !self.unrecorded.jobs.contains(&job.about.job_id);
        let (uid, needed) =
            (job.submitted.as_ref().filter(|_| is_recorded).map(|submitted| submitted.uid), job.resources());
        self.nodes
            .iter()
            .filter(move |it| needed.fits_in(it.total) && uid.is_some_and(|uid| it.hosts.includes(uid)))
    }

    /// Whether a node that has been one of the job's can be one in its next placement.
    pub fn can_keep(&self, now: Now, job: &Job, node: &NodeName) -> bool {
        match job.live_placement() {
            Some(_) => self.hosts_of(job).any(|it| it.node == *node),
            None => !self.ranked(now, job, |it| it.node == *node).is_empty(),
        }
    }

    /// The nodes that have room and are wanted, the healthiest first.
    pub fn ranked(
        &self,
        now: Now,
        job: &Job,
        is_wanted: impl Fn(&NodeCapacity) -> bool,
    ) -> Vec<&NodeCapacity> {
        let mut free: Vec<_> = self.candidates(now, job, is_wanted).collect();
        free.sort_by(|a, b| a.0.cmp(&b.0));
        free.into_iter().map(|(_, it)| it).collect()
    }

    /// Each with a key that is lowest for the healthiest.
    fn candidates<'a>(
        &'a self,
        now: Now,
        job: &Job,
        is_wanted: impl Fn(&NodeCapacity) -> bool,
    ) -> impl Iterator<Item = (impl Ord, &'a NodeCapacity)> {
        let refused_at = move |it: &NodeCapacity| {
            job.failed_starts.iter().rfind(|failed| failed.node == it.node).map(|failed| failed.placed_at)
        };
        let reserved = job.departing().and_then(|action| action.to.as_ref());
        let has_room = move |it: &NodeCapacity| {
            let more = if reserved == Some(&it.node) { Resources::default() } else { job.resources() };
            it.used.plus(more).fits_in(it.total) && !self.unrecorded.nodes.contains(&it.node)
        };
        let free = self.hosts_of(job).filter(move |it| {
            has_room(it) && is_wanted(it) && refused_at(it).is_none_or(|at| !now.is_within(SHUN_FOR, at))
        });
        let busy_tenths = |it: &NodeCapacity| (10.0 * it.cpu_busy_share.unwrap_or(0.0)) as u32;
        free.map(move |it| {
            let key = (
                reserved != Some(&it.node),
                refused_at(it),
                it.has_gpu_fault,
                job.is_on(&it.node),
                it.is_on_probation,
                it.findings,
                100 * it.used.cpus / it.total.cpus.max(1),
                busy_tenths(it),
            );
            (key, it)
        })
    }

    pub fn choose_node(
        &self,
        now: Now,
        job: &Job,
        is_wanted: impl Fn(&NodeCapacity) -> bool,
    ) -> Option<NodeName> {
        self.candidates(now, job, is_wanted).min_by(|a, b| a.0.cmp(&b.0)).map(|(_, it)| it.node.clone())
    }

    /// The job's own node serves if that is up and no other is free.
    pub fn best_node(&self, now: Now, job: &Job) -> Option<NodeName> {
        let is_own = |it: &&NodeCapacity| job.placed_members().iter().any(|member| member.node == it.node);
        self.choose_node(now, job, |_| true)
            .or_else(|| self.hosts_of(job).find(is_own).map(|it| it.node.clone()))
    }
}
