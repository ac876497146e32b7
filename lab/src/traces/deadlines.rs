//! A job log with drawn deadlines, on one pool of processors. No job is ever stopped for another.

use std::collections::BTreeSet;

use relume_analytics::forecast::{Forecast, Forecaster, Ticket};
use relume_analytics::queue::{self, Room, Waiting};
use relume_protocol::event::Priority;
use serde::Serialize;

use super::workload::{Pool, Task, Workload};

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// A deadline comes between these many runtimes after the submission, and no sooner than `shortest_s`.
    pub slack: (f64, f64),
    pub shortest_s: f64,
    /// The share of jobs that have low priority, and no deadline.
    pub low: f64,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Policy {
    LatestStart,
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
    pub mean_wait_s: f64,
}

pub(super) fn draw(tasks: &[Task], setup: Setup) -> Vec<Option<f64>> {
    let (mut rng, (least, most)) = (fastrand::Rng::with_seed(setup.seed), setup.slack);
    let deadline = |task: &Task| {
        let within_s = (task.runtime_s * (least + (most - least) * rng.f64())).max(setup.shortest_s);
        (rng.f64() >= setup.low).then_some(task.submit + within_s)
    };
    tasks.iter().map(deadline).collect()
}

struct Machine<'a> {
    tasks: &'a [Task],
    deadlines: &'a [Option<f64>],
    policy: Policy,
    forecaster: Forecaster,
    forecasts: Vec<(Ticket, Forecast)>,
    queue: Vec<Waiting<usize>>,
    keys: Vec<(std::cmp::Reverse<Priority>, i64)>,
    /// By the second of its end.
    running: BTreeSet<(i64, usize)>,
    free: u32,
    starts: Vec<f64>,
}

impl Machine<'_> {
    fn submit(&mut self, job: usize) {
        let (task, deadline) = (&self.tasks[job], self.deadlines[job]);
        let priority = if deadline.is_some() || self.policy != Policy::LatestStart {
            Priority::Normal
        } else {
            Priority::Low
        };
        let (upper_s, key) = match self.policy {
            Policy::LatestStart => {
                self.forecasts.push(self.forecaster.submit(task.submit, task.traits));
                let upper_s = self.forecasts[job].1.upper_s;
                (upper_s, queue::urgency(priority, deadline, upper_s))
            }
            Policy::FirstCome => (task.request_s(), queue::urgency(priority, None, 0.0)),
            Policy::EarliestDeadline => (task.request_s(), queue::urgency(priority, deadline, 0.0)),
        };
        self.keys.push(key);
        let place = self.queue.partition_point(|other| self.keys[other.job] <= key);
        self.queue.insert(
            place,
            Waiting { job, size: task.size, upper_s, priority, has_deadline: priority != Priority::Low },
        );
    }

    fn left_s(&self, now: f64, job: usize) -> f64 {
        let elapsed_s = now - self.starts[job];
        self.forecasts.get(job).map_or(self.tasks[job].request_s() - elapsed_s, |(_, forecast)| {
            forecast.after(elapsed_s).expected_s
        })
    }

    fn schedule(&mut self, now: f64) {
        let Some(last) = self.queue.iter().rposition(|waiting| waiting.size <= self.free) else { return };
        let all_fit =
            self.queue.iter().map(|waiting| u64::from(waiting.size)).sum::<u64>() <= self.free.into();
        // When running jobs end matters only to one that must wait.
        let running = self
            .running
            .iter()
            .filter(|_| !all_fit)
            .map(|&(_, job)| (self.left_s(now, job), self.tasks[job].size));
        let (mut rooms, mut pool) =
            ([Room::new(self.free, if all_fit { Vec::new() } else { running.collect() })], Pool::default());
        let reservations = if self.policy == Policy::LatestStart { queue::RESERVATIONS } else { 1 };
        queue::schedule(&self.queue[..=last], &mut rooms, reservations, &mut pool);
        for &job in &pool.0 {
            (self.starts[job], self.free) = (now, self.free - self.tasks[job].size);
            self.running.insert(((now + self.tasks[job].runtime_s).ceil() as i64, job));
            self.forecasts.get(job).into_iter().for_each(|(ticket, _)| self.forecaster.start(now, *ticket));
        }
        if !pool.0.is_empty() {
            self.queue.retain(|waiting| self.starts[waiting.job].is_nan());
        }
    }
}

/// When each job starts.
pub(super) fn replay(workload: &Workload, deadlines: &[Option<f64>], policy: Policy) -> Vec<f64> {
    let tasks = &workload.tasks[..];
    let mut it = Machine {
        tasks,
        deadlines,
        policy,
        forecaster: Forecaster::default(),
        forecasts: Vec::new(),
        queue: Vec::new(),
        keys: Vec::new(),
        running: BTreeSet::new(),
        free: workload.processors,
        starts: vec![f64::NAN; tasks.len()],
    };
    let mut next = 0;
    while let Some(now) = tasks
        .get(next)
        .map(|task| task.submit)
        .into_iter()
        .chain(it.running.first().map(|end| end.0 as f64))
        .reduce(f64::min)
    {
        while let Some((_, job)) = it.running.first().copied().filter(|end| end.0 as f64 <= now) {
            it.running.pop_first();
            it.free += tasks[job].size;
            it.forecasts
                .get(job)
                .into_iter()
                .for_each(|(ticket, _)| it.forecaster.end(now, *ticket, Some(tasks[job].runtime_s)));
        }
        while tasks.get(next).is_some_and(|task| task.submit <= now) {
            it.submit(next);
            next += 1;
        }
        it.schedule(now);
    }
    it.starts
}

pub fn compare(workload: &Workload, setup: Setup) -> Vec<Score> {
    let (tasks, deadlines) = (&workload.tasks, draw(&workload.tasks, setup));
    let score = |(name, policy)| {
        let starts = replay(workload, &deadlines, policy);
        let ends = tasks.iter().zip(&starts).map(|(task, start)| start + task.runtime_s);
        let overruns: Vec<f64> =
            ends.zip(&deadlines).filter_map(|(end, deadline)| Some((end - (*deadline)?).max(0.0))).collect();
        let count = overruns.len().max(1) as f64;
        Score {
            name,
            mean_overrun_s: overruns.iter().fold(0.0, |sum, it| sum + it) / count,
            missed: overruns.iter().filter(|&&overrun| overrun > 0.0).count() as f64 / count,
            mean_wait_s: tasks.iter().zip(&starts).map(|(task, start)| start - task.submit).sum::<f64>()
                / tasks.len() as f64,
        }
    };
    [
        ("latest-start", Policy::LatestStart),
        ("first-come", Policy::FirstCome),
        ("earliest-deadline", Policy::EarliestDeadline),
    ]
    .map(score)
    .into()
}
