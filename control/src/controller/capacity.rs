//! The room that the nodes have, and which node suits a job best.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use relume_protocol::event::{FindingKind, Strain};
use relume_protocol::health::Hosts;
use relume_protocol::id::{JobId, NodeName};

use super::context::{Context, Now};
use super::replicas;
use crate::cluster::{Job, Resources};
use crate::hash::QuickMap;

/// A node that could not start a job is not asked again for this long.
const SHUN_FOR: Duration = Duration::from_secs(15);
/// A job that is short of CPU gains nothing on a node that is busier than this.
const QUIET_SHARE: f64 = 0.75;

pub struct NodeCapacity {
    /// Its index in [`Capacity::nodes`].
    pub number: usize,
    pub node: NodeName,
    pub hosts: Hosts,
    has_offer: bool,
    pub total: Resources,
    /// Without the `replicas`.
    used: Resources,
    /// Those that give way to any other job, the youngest last.
    pub replicas: Vec<(JobId, Resources)>,
    /// How many of its jobs strain its disk, and how many its link.
    strained_by: [usize; 2],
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

    pub fn free(&self) -> Resources {
        self.total.minus(self.used)
    }

    pub fn is_idle(&self) -> bool {
        self.used == Resources::default() && self.replicas.is_empty()
    }

    /// Whether it could run the job if it were empty.
    pub fn could_run(&self, job: &Job) -> bool {
        let is_understood = self.has_offer || !job.needs_offer();
        is_understood
            && self.total.cpus > 0
            && job.resources().fits_in(self.total)
            && job.submitted.as_ref().is_some_and(|it| self.hosts.includes(it.uid))
    }

    /// Whether its replicas could stay beside this much more.
    pub fn keeps_replicas(&self, more: Resources) -> bool {
        let of_replicas = self.replicas.iter().fold(Resources::default(), |sum, (_, it)| sum.plus(*it));
        of_replicas.fits_beside(self.used.plus(more), self.total)
    }

    /// How many of its jobs strain what this one does.
    fn rivals(&self, strain: Strain) -> usize {
        counts(strain).into_iter().zip(self.strained_by).map(|(own, others)| own * others).sum()
    }
}

fn counts(Strain { disk, network }: Strain) -> [usize; 2] {
    [disk, network].map(usize::from)
}

fn add_strain(strained_by: &mut [usize; 2], job: &Job) {
    strained_by.iter_mut().zip(counts(job.strain)).for_each(|(count, more)| *count += more);
}

/// The nodes that take jobs, as they were last counted, less the resources that have been given away since.
#[derive(Default)]
pub struct Capacity {
    /// In the order of their names.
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
    pub fn count(&mut self, context @ &Context { cluster, liveness, rules, now, .. }: &Context) {
        let mut used = cluster.resources_used();
        let (mut replicas, mut strained_by) =
            (QuickMap::<_, Vec<_>>::default(), QuickMap::<_, [usize; 2]>::default());
        for (node, replica) in replicas::spare(context) {
            used.entry(node).and_modify(|used| *used = used.minus(replica.resources()));
            replicas.entry(node).or_default().push((replica.about.job_id.clone(), replica.resources()));
        }
        for job in cluster.active().filter(|job| job.strain != Strain::default()) {
            job.placed_members()
                .iter()
                .for_each(|member| add_strain(strained_by.entry(&member.node).or_default(), job));
        }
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
            has_offer: liveness.offer(name).is_some(),
            total: liveness.resources(name).unwrap_or_default(),
            replicas: replicas.remove(name).unwrap_or_default(),
            strained_by: strained_by.get(name).copied().unwrap_or_default(),
            used: used.get(name).copied().unwrap_or_default(),
            has_gpu_fault: kinds.contains(&(name, FindingKind::GpuFault)),
            is_on_probation: node.back_at.is_some_and(|at| now.is_within(rules.guards.probation, at)),
            findings: findings.get(name).copied().unwrap_or(0),
            cpu_busy_share: liveness.summary(now.monotonic, name).and_then(|it| it.load.cpu_busy_share),
        });
        self.nodes = nodes.collect();
    }

    pub fn reserve(&mut self, job: &Job, node: &NodeName) {
        if let Some(capacity) = self.of_node(node) {
            capacity.used = capacity.used.plus(job.resources());
            add_strain(&mut capacity.strained_by, job);
        }
    }

    pub fn of_node(&mut self, node: &NodeName) -> Option<&mut NodeCapacity> {
        let at = self.nodes.binary_search_by(|capacity| capacity.node.cmp(node)).ok()?;
        Some(&mut self.nodes[at])
    }

    /// All that the nodes have.
    pub fn total(&self) -> Resources {
        self.nodes.iter().fold(Resources::default(), |sum, it| sum.plus(it.total))
    }

    /// The nodes that could run the job if they were empty.
    pub fn hosts_of<'a>(&'a self, job: &Job) -> impl Iterator<Item = &'a NodeCapacity> {
        let is_recorded = !self.unrecorded.jobs.contains(&job.about.job_id);
        self.nodes.iter().filter(move |it| is_recorded && it.could_run(job))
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
            more.fits_beside(it.used, it.total) && !self.unrecorded.nodes.contains(&it.node)
        };
        let free = self.hosts_of(job).filter(move |it| {
            has_room(it) && is_wanted(it) && refused_at(it).is_none_or(|at| !now.is_within(SHUN_FOR, at))
        });
        let busy_tenths = |it: &NodeCapacity| (10.0 * it.cpu_busy_share.unwrap_or(0.0)) as u32;
        free.map(move |it| {
            let is_elsewhere = job.winner().is_some_and(|(_, node)| *node != it.node);
            let claims = (reserved != Some(&it.node), refused_at(it), is_elsewhere);
            let health = (it.has_gpu_fault, job.is_on(&it.node), it.is_on_probation, it.findings);
            let takes_room_of_gpu_jobs = job.resources().gpus == 0 && it.free().gpus > 0;
            let neighbours = (
                !it.keeps_replicas(job.resources()),
                it.rivals(job.strain),
                it.replicas.len(),
                takes_room_of_gpu_jobs,
            );
            // Beside a job that strains a device, one that does not leaves other nodes free for the next that does.
            let straining = std::cmp::Reverse(it.strained_by.iter().sum::<usize>());
            let load = (100 * it.used.cpus / it.total.cpus.max(1), straining, busy_tenths(it));
            ((claims, health, neighbours, load), it)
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
