//! A job log with drawn deadlines, on one pool of processors.

use std::collections::{BTreeSet, VecDeque};

use relume_analytics::forecast::{Forecast, Forecaster, Remaining, Ticket};
use relume_analytics::queue::{self, Room, Running, Waiting};
use relume_protocol::event::Priority;
use serde::Serialize;

use super::pool::{Pool, admit, pop_due, side_by_side};
use super::workload::{Task, Workload};

const LOOK_AHEAD: usize = 5000;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// A deadline comes between these many runtimes after the submission, and no sooner than `shortest_s`.
    pub slack: (f64, f64),
    pub shortest_s: f64,
    /// The share of jobs that have low priority, and no deadline.
    pub low: f64,
    /// Of saving and stopping a job, and again of resuming it.
    pub preemption_s: f64,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Policy {
    LatestStart,
    /// The same where every job is preemptible.
    Preempting,
    /// With a reservation for the first job that waits, by the users' requests: EASY backfilling.
    FirstCome,
    /// The same in the order of the deadlines.
    EarliestDeadline,
}

#[derive(Clone, Debug, Serialize)]
pub struct Score {
    pub name: &'static str,
    /// Over all jobs that have a deadline.
    pub mean_overrun_s: f64,
    /// The share of those that miss it.
    pub missed: f64,
    /// Beyond its runtime, until it has ended.
    pub mean_wait_s: f64,
    pub preemptions: usize,
}

pub(super) fn draw(tasks: &[Task], setup: Setup) -> Vec<Option<f64>> {
    let (mut rng, (least, most)) = (fastrand::Rng::with_seed(setup.seed), setup.slack);
    let deadline = |task: &Task| {
        let within_s = (task.runtime_s * (least + (most - least) * rng.f64())).max(setup.shortest_s);
        (rng.f64() >= setup.low).then_some(task.submit + within_s)
    };
    tasks.iter().map(deadline).collect()
}

#[derive(Clone, Copy, Default)]
pub(super) struct Job {
    pub first_start: Option<f64>,
    pub end: f64,
    start: f64,
    /// Before its latest start.
    done_s: f64,
    preemptions: usize,
}

struct Machine<'a> {
    tasks: &'a [Task],
    deadlines: &'a [Option<f64>],
    policy: Policy,
    preemption_s: f64,
    forecaster: Forecaster,
    /// Empty under the policies that have none.
    forecasts: Vec<(Ticket, Forecast)>,
    jobs: Vec<Job>,
    queue: Vec<usize>,
    /// By the second at which it ends, like the next.
    running: BTreeSet<(i64, usize)>,
    /// Those that are saving, to give way.
    leaving: BTreeSet<(i64, usize)>,
    free: u32,
}

impl Machine<'_> {
    fn has_forecasts(&self) -> bool {
        matches!(self.policy, Policy::LatestStart | Policy::Preempting)
    }

    fn submit(&mut self, job: usize) {
        if self.has_forecasts() {
            let Task { submit, traits, .. } = self.tasks[job];
            let (ticket, forecast) = self.forecaster.submit(submit, traits);
            self.forecasts
                .push((ticket, forecast.within(self.deadlines[job].map_or(f64::MAX, |it| it - submit))));
        }
    }

    fn waiting(&self, now: f64, job: usize, ran_s: f64) -> Waiting<usize> {
        let (task, until_s) = (&self.tasks[job], self.deadlines[job].map(|deadline| deadline - now));
        match self.forecasts.get(job) {
            Some((_, forecast)) => {
                let priority = if until_s.is_some() { Priority::Normal } else { Priority::Low };
                Waiting::new(job, task.size, priority, forecast.after(self.jobs[job].done_s + ran_s), until_s)
            }
            None => Waiting::new(
                job,
                task.size,
                Priority::High,
                Remaining::at_most(task.request_s() - ran_s),
                None,
            ),
        }
    }

    fn schedule(&mut self, now: f64) {
        let may_preempt = self.policy == Policy::Preempting && self.leaving.is_empty();
        if !self.queue.iter().any(|&job| may_preempt || self.tasks[job].size <= self.free) {
            return;
        }
        let mut queue: Vec<_> = self.queue.iter().map(|&job| self.waiting(now, job, 0.0)).collect();
        match self.policy {
            Policy::FirstCome => {}
            Policy::EarliestDeadline => {
                queue.sort_by_key(|it| self.deadlines[it.job].map_or(i64::MAX, |deadline| deadline as i64))
            }
            _ => queue.sort_by_key(Waiting::urgency),
        }
        self.queue = queue.iter().map(|waiting| waiting.job).collect();
        // When running jobs end matters only to one that must wait.
        let all_fit = queue.iter().map(|waiting| u64::from(waiting.size)).sum::<u64>() <= self.free.into();
        let running = |&(_, job): &(i64, usize)| {
            let ran_s = now - self.jobs[job].start;
            Running { job: self.waiting(now, job, ran_s), ran_s, cost_s: self.preemption_s }
        };
        let running: Vec<_> = if all_fit { Vec::new() } else { self.running.iter().map(running).collect() };
        let leaving = self.leaving.iter().map(|&(end, job)| (end as f64 - now, self.tasks[job].size));
        let ends = running.iter().map(|it| (it.job.left.expected_s, it.job.size)).chain(leaving).collect();
        let (reservations, mut pool) =
            (if self.has_forecasts() { queue::reservations(1) } else { 1 }, Pool::default());
        let reserved = queue::schedule(&queue, &mut [Room::new(self.free, ends)], reservations, &mut pool);
        pool.0.iter().for_each(|&job| self.start(now, job));
        self.queue.retain(|&job| self.jobs[job].end <= now);
        if !may_preempt {
            return;
        }
        let mut choices =
            reserved.iter().map(|(needy, start_s)| queue::giving_way(needy, *start_s, self.free, &running));
        choices.find(|jobs| !jobs.is_empty()).into_iter().flatten().for_each(|job| self.preempt(now, job));
    }

    fn start(&mut self, now: f64, job: usize) {
        let it = &mut self.jobs[job];
        let resume_s = if it.first_start.is_some() { self.preemption_s } else { 0.0 };
        it.first_start = it.first_start.or(Some(now));
        it.start = now;
        it.end = (now + resume_s + self.tasks[job].runtime_s - it.done_s).ceil();
        self.free -= self.tasks[job].size;
        self.running.insert((it.end as i64, job));
        if let Some((ticket, _)) = self.forecasts.get(job) {
            self.forecaster.start(now, *ticket);
        }
    }

    fn preempt(&mut self, now: f64, job: usize) {
        let it = &mut self.jobs[job];
        self.running.remove(&(it.end as i64, job));
        it.done_s = it.done_s.max(self.tasks[job].runtime_s - (it.end - now));
        it.preemptions += 1;
        it.end = (now + self.preemption_s).ceil();
        self.leaving.insert((it.end as i64, job));
    }
}

pub(super) fn replay(
    workload: &Workload,
    deadlines: &[Option<f64>],
    policy: Policy,
    preemption_s: f64,
) -> Vec<Job> {
    let tasks = &workload.tasks[..];
    let mut it = Machine {
        tasks,
        deadlines,
        policy,
        preemption_s,
        forecaster: Forecaster::default(),
        forecasts: Vec::new(),
        jobs: vec![Job::default(); tasks.len()],
        queue: Vec::new(),
        running: BTreeSet::new(),
        leaving: BTreeSet::new(),
        free: workload.processors,
    };
    let (mut next, mut backlog) = (0, VecDeque::new());
    loop {
        let ends = it.running.first().into_iter().chain(it.leaving.first()).map(|end| end.0 as f64);
        let Some(now) = ends.chain(tasks.get(next).map(|task| task.submit)).reduce(f64::min) else {
            return it.jobs;
        };
        while let Some(job) = pop_due(&mut it.running, now) {
            it.free += tasks[job].size;
            if let Some((ticket, _)) = it.forecasts.get(job) {
                it.forecaster.end(now, *ticket, Some(tasks[job].runtime_s));
            }
        }
        while let Some(job) = pop_due(&mut it.leaving, now) {
            it.free += tasks[job].size;
            it.queue.push(job);
        }
        while tasks.get(next).is_some_and(|task| task.submit <= now) {
            it.submit(next);
            backlog.push_back(next);
            next += 1;
        }
        loop {
            it.queue.extend(admit(&mut backlog, it.queue.len(), LOOK_AHEAD));
            it.schedule(now);
            if backlog.is_empty() || it.queue.len() >= LOOK_AHEAD {
                break;
            }
        }
    }
}

pub fn compare(workload: &Workload, setup: Setup) -> Vec<Score> {
    let (tasks, deadlines) = (&workload.tasks, draw(&workload.tasks, setup));
    let score = |(name, policy)| {
        let jobs = replay(workload, &deadlines, policy, setup.preemption_s);
        let overruns: Vec<f64> = jobs
            .iter()
            .zip(&deadlines)
            .filter_map(|(job, deadline)| Some((job.end - (*deadline)?).max(0.0)))
            .collect();
        let count = overruns.len().max(1) as f64;
        Score {
            name,
            mean_overrun_s: overruns.iter().fold(0.0, |sum, it| sum + it) / count,
            missed: overruns.iter().filter(|&&overrun| overrun > 0.0).count() as f64 / count,
            mean_wait_s: tasks
                .iter()
                .zip(&jobs)
                .map(|(task, job)| job.end - task.runtime_s - task.submit)
                .sum::<f64>()
                / tasks.len() as f64,
            preemptions: jobs.iter().map(|job| job.preemptions).sum(),
        }
    };
    let policies = [
        ("latest-start", Policy::LatestStart),
        ("preempting", Policy::Preempting),
        ("first-come", Policy::FirstCome),
        ("earliest-deadline", Policy::EarliestDeadline),
    ];
    side_by_side(policies, score)
}
