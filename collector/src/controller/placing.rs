//! Which node gets a job, and the queue of jobs that have none.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use relume_protocol::event::{Departure, FindingKind, Outcome, Submitted, What};
use relume_protocol::health::Hosts;
use relume_protocol::id::{JobId, NodeName};

use super::Controller;
use crate::roster::Job;

/// How far down the queue one look goes.
const LOOK_AHEAD: usize = 500;
/// A job that has never run fails once this many nodes, or all that could, have been unable to start it.
const REFUSALS: usize = 3;
/// A node that could not start a job is not asked again for this long.
const SHUN_FOR: Duration = Duration::from_secs(15);
/// After [`REFUSALS`], each further one adds this to the wait before the next try.
const BACKOFF: Duration = Duration::from_secs(5);
/// A job that is short of CPU gains nothing on a node that is busier than this.
const QUIET_SHARE: f64 = 0.75;

pub struct Vacancy {
    node: NodeName,
    hosts: Hosts,
    slots: u32,
    used: u32,
    has_gpu_fault: bool,
    is_on_probation: bool,
    findings: usize,
    cpu_busy_share: Option<f64>,
}

fn slots_of(job: &Job) -> u32 {
    job.submitted.as_ref().map_or(0, |submitted| submitted.slots)
}

impl Controller {
    pub(super) fn count_vacancies(&mut self) {
        let now = self.now.monotonic;
        let mut used: HashMap<&NodeName, u32> = HashMap::new();
        for job in self.roster.jobs.values() {
            let reserved = job.departing().and_then(|action| action.to.as_ref());
            for node in job.live_placement().map(|placement| &placement.node).into_iter().chain(reserved) {
                *used.entry(node).or_default() += slots_of(job);
            }
        }
        let mut findings: HashMap<&NodeName, usize> = HashMap::new();
        let mut faulty = HashSet::new();
        for event in self.roster.findings.values() {
            if let What::FindingOpened(finding) = &event.what {
                *findings.entry(&finding.node).or_default() += 1;
                faulty.extend((finding.kind == FindingKind::GpuFault).then_some(&finding.node));
            }
        }
        let lagging = self.lagging_findings();
        let open = self
            .roster
            .nodes
            .iter()
            .filter(|(name, node)| !node.is_lost && node.drain.is_none() && !lagging.contains_key(name));
        let vacancies = open.filter_map(|(name, node)| {
            let report = self.sight.report(now, name)?;
            Some(Vacancy {
                node: name.clone(),
                hosts: report.hosts,
                slots: report.slots,
                used: used.get(name).copied().unwrap_or(0),
                has_gpu_fault: faulty.contains(name),
                is_on_probation: node
                    .back_at
                    .is_some_and(|at| self.now.is_within(self.rules.guards.probation, at)),
                findings: findings.get(name).copied().unwrap_or(0),
                cpu_busy_share: self.sight.summary(now, name).and_then(|summary| summary.load.cpu_busy_share),
            })
        });
        self.term.vacancies = vacancies.collect();
    }

    pub(super) fn reserve(&mut self, job: &JobId, node: &NodeName) {
        if let Some(vacancy) = self.term.vacancies.iter_mut().find(|vacancy| vacancy.node == *node) {
            vacancy.used += self.roster.jobs.get(job).map_or(0, slots_of);
        }
    }

    fn hosts_of(&self, job: &Job) -> impl Iterator<Item = &Vacancy> {
        let (uid, slots) = (job.submitted.as_ref().map(|submitted| submitted.uid), slots_of(job));
        self.term
            .vacancies
            .iter()
            .filter(move |it| it.slots >= slots && uid.is_some_and(|uid| it.hosts.includes(uid)))
    }

    /// The healthiest of the nodes that have room and are `wanted`.
    pub(super) fn choose_node(&self, job: &Job, is_wanted: impl Fn(&NodeName) -> bool) -> Option<NodeName> {
        self.choose(job, |vacancy| is_wanted(&vacancy.node))
    }

    fn choose(&self, job: &Job, is_wanted: impl Fn(&Vacancy) -> bool) -> Option<NodeName> {
        let refused_at = |it: &Vacancy| {
            job.refusals.iter().rfind(|placement| placement.node == it.node).map(|placement| placement.time)
        };
        let reserved = job.departing().and_then(|action| action.to.as_ref());
        let has_room =
            |it: &Vacancy| it.used + if reserved == Some(&it.node) { 0 } else { slots_of(job) } <= it.slots;
        let free = self.hosts_of(job).filter(|it| {
            has_room(it) && is_wanted(it) && refused_at(it).is_none_or(|at| !self.now.is_within(SHUN_FOR, at))
        });
        let busy_tenths = |it: &Vacancy| (10.0 * it.cpu_busy_share.unwrap_or(0.0)) as u32;
        let is_last = |it: &Vacancy| job.node.as_ref() == Some(&it.node);
        let best = free.min_by_key(|&it| {
            (
                reserved != Some(&it.node),
                refused_at(it),
                it.has_gpu_fault,
                is_last(it),
                it.is_on_probation,
                it.findings,
                100 * it.used / it.slots.max(1),
                busy_tenths(it),
            )
        });
        best.map(|vacancy| vacancy.node.clone())
    }

    /// Its own node serves if that is up and no other is free.
    pub(super) fn best_node(&self, job: &Job) -> Option<NodeName> {
        let own = job.live_placement().map(|placement| &placement.node);
        self.choose(job, |_| true)
            .or_else(|| self.hosts_of(job).find(|it| Some(&it.node) == own).map(|it| it.node.clone()))
    }

    /// For a job that leaves a failing GPU.
    pub(super) fn sounder_node(&self, job: &Job) -> Option<NodeName> {
        self.choose(job, |it| job.node.as_ref() != Some(&it.node) && !it.has_gpu_fault)
    }

    /// For a job that could stay where it is.
    pub(super) fn quieter_node(&self, job: &Job) -> Option<NodeName> {
        self.choose(job, |it| {
            job.node.as_ref() != Some(&it.node)
                && !it.is_on_probation
                && !it.has_gpu_fault
                && it.cpu_busy_share.is_some_and(|share| share < QUIET_SHARE)
        })
    }

    pub(super) fn place(&mut self, job: &Job) {
        let Some(node) = self.best_node(job) else { return };
        let moving = job.moving().map(|action| action.id.clone());
        self.end_actions(&job.about, moving.as_ref(), Outcome::Failed, "the job has left its node");
        if job.departing().is_none_or(|action| action.to.as_ref() != Some(&node)) {
            self.reserve(&job.about.job_id, &node);
        }
        self.record(What::JobPlaced { node, placement: job.placement_number() + 1 }, Some(job.about.clone()));
    }

    /// Jobs that have run go first, and the others in the order of their submission. One that fits may pass one that
    /// does not.
    pub(super) fn place_queue(&mut self) {
        let mut room: Vec<(Hosts, u32)> = Vec::new();
        for vacancy in &self.term.vacancies {
            let free = vacancy.slots.saturating_sub(vacancy.used);
            match room.iter_mut().find(|(hosts, _)| *hosts == vacancy.hosts) {
                Some((_, most)) => *most = free.max(*most),
                None => room.push((vacancy.hosts, free)),
            }
        }
        let may_fit = |job: &Job| {
            let fits =
                |it: &Submitted| room.iter().any(|&(hosts, free)| hosts.includes(it.uid) && free >= it.slots);
            job.submitted.as_ref().is_some_and(fits) || job.departing().is_some()
        };
        let is_due = |job: &&Job| {
            job.cancel.is_some()
                || (!self.is_backing_off(job) && may_fit(job))
                || self.last_refusal(job).is_some()
        };
        let mut queue: Vec<&Job> =
            self.roster.jobs.values().filter(|job| job.is_queued()).filter(is_due).collect();
        queue.sort_by_key(|job| (job.cancel.is_none(), !job.has_run, job.queue_position));
        for job in queue.into_iter().take(LOOK_AHEAD).cloned().collect::<Vec<_>>() {
            match self.last_refusal(&job) {
                _ if job.cancel.is_some() => {
                    self.finish_job(&job, Outcome::Cancelled, "it was told to stop".into())
                }
                Some(cause) => self.finish_job(&job, Outcome::Failed, cause),
                None => self.place(&job),
            }
        }
    }

    fn is_backing_off(&self, job: &Job) -> bool {
        let beyond = (job.refusals.len() + 1).saturating_sub(REFUSALS) as u32;
        job.refusals.last().is_some_and(|last| self.now.is_within(BACKOFF * beyond, last.time))
    }

    /// Why a job that has never run is given up, if it is.
    fn last_refusal(&self, job: &Job) -> Option<String> {
        let refusals =
            job.refusals.iter().filter(|_| !job.has_run).filter_map(|placement| match &placement.ending {
                Some((Departure::NotStarted, cause)) => Some((&placement.node, cause)),
                _ => None,
            });
        let ((node, cause), submitted) = (refusals.clone().next_back()?, job.submitted.as_ref()?);
        // A node that has not been heard from yet may be able to.
        let is_unable = |name| {
            let is_unfit = self
                .sight
                .last_report(name)
                .is_some_and(|it| it.slots < submitted.slots || !it.hosts.includes(submitted.uid));
            is_unfit || refusals.clone().any(|(node, _)| node == name)
        };
        let is_hopeless = refusals.clone().count() >= REFUSALS
            || self.roster.nodes.iter().all(|(name, node)| node.is_lost || is_unable(name));
        is_hopeless.then(|| format!("it cannot start on {node}: {cause}"))
    }

    pub(super) fn finish_job(&mut self, job: &Job, outcome: Outcome, detail: String) {
        self.end_actions(&job.about, None, outcome, "the job ended first");
        let attempts = if job.has_run { job.about.attempt } else { 0 };
        self.record(What::JobFinished { outcome, attempts, detail }, Some(job.about.clone()));
    }
}
