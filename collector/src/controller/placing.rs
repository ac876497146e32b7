//! Which node gets a job.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use relume_protocol::event::{FindingKind, Outcome, What};
use relume_protocol::health::Hosts;
use relume_protocol::id::{JobId, NodeName};

use super::Controller;
use crate::roster::Job;

/// A node that could not start a job is not asked again for this long.
const SHUN_FOR: Duration = Duration::from_secs(15);
/// A job that is short of CPU gains nothing on a node that is busier than this.
const QUIET_SHARE: f64 = 0.75;

pub struct Vacancy {
    /// Its place among all.
    pub number: usize,
    pub node: NodeName,
    pub hosts: Hosts,
    slots: u32,
    used: u32,
    has_gpu_fault: bool,
    is_on_probation: bool,
    findings: usize,
    cpu_busy_share: Option<f64>,
}

impl Vacancy {
    pub fn free(&self) -> u32 {
        self.slots.saturating_sub(self.used)
    }
}

pub fn slots_of(job: &Job) -> u32 {
    job.submitted.as_ref().map_or(0, |submitted| submitted.slots)
}

impl Controller {
    pub(super) fn count_vacancies(&mut self) {
        let now = self.now.monotonic;
        let used = self.roster.slots_used();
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
        let reporting = open.filter_map(|(name, node)| Some((name, node, self.sight.report(now, name)?)));
        let vacancies = reporting.enumerate().map(|(number, (name, node, report))| Vacancy {
            number,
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
        self.choose_name(job, |vacancy| is_wanted(&vacancy.node))
    }

    fn choose_name(&self, job: &Job, is_wanted: impl Fn(&Vacancy) -> bool) -> Option<NodeName> {
        self.choose(job, is_wanted).map(|vacancy| vacancy.node.clone())
    }

    pub(super) fn choose<'a>(
        &'a self,
        job: &'a Job,
        is_wanted: impl Fn(&Vacancy) -> bool,
    ) -> Option<&'a Vacancy> {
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
        free.min_by_key(|&it| {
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
        })
    }

    /// Its own node serves if that is up and no other is free.
    pub(super) fn best_node(&self, job: &Job) -> Option<NodeName> {
        let own = job.live_placement().map(|placement| &placement.node);
        self.choose_name(job, |_| true)
            .or_else(|| self.hosts_of(job).find(|it| Some(&it.node) == own).map(|it| it.node.clone()))
    }

    /// For a job that leaves a failing GPU.
    pub(super) fn sounder_node(&self, job: &Job) -> Option<NodeName> {
        self.choose_name(job, |it| job.node.as_ref() != Some(&it.node) && !it.has_gpu_fault)
    }

    /// For a job that could stay where it is.
    pub(super) fn quieter_node(&self, job: &Job) -> Option<NodeName> {
        self.choose_name(job, |it| {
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

    pub(super) fn finish_job(&mut self, job: &Job, outcome: Outcome, detail: String) {
        self.end_actions(&job.about, None, outcome, "the job ended first");
        let attempts = if job.has_run { job.about.attempt } else { 0 };
        self.record(What::JobFinished { outcome, attempts, detail }, Some(job.about.clone()));
    }
}
