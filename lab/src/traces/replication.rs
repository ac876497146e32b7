//! A job log on one pool of processors that fail. A failure takes one processor at random, and a spare takes its place.
//!
//! A job whose last copy is hit is queued again, and resumes from its last save if it has one. As a runner would, the
//! machine gives it up after three restarts in a row without progress.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use relume_analytics::cadence::{self, Hazard, Stakes};
use relume_analytics::forecast::Remaining;
use relume_analytics::queue::{self, Room, Waiting};
use relume_protocol::event::Priority;
use serde::Serialize;

use super::pool::{Pool, admit, pop_due, side_by_side};
use super::workload::{Task, Workload};

const RESTARTS: u32 = 3;
const LOOK_AHEAD: usize = 100;
/// The combination makes replicas while originals take less than this share of the machine.
const LOW_LOAD: f64 = 0.5;
/// Turnarounds that differ by less count as the same.
const SAME_TURNAROUND: f64 = 1.02;

#[derive(Clone, Debug)]
pub struct Setup {
    pub save_s: f64,
    pub restart_s: f64,
    /// The times between the machine's failures, which are gone through again and again.
    pub gaps_s: Vec<f64>,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Policy {
    Unprotected,
    Checkpoints,
    /// A job waits until there is room for two copies, unless the machine is too small for that.
    Replicas,
    /// A replica starts with its job if processors are idle, and gives way to any job that waits.
    IdleReplicas,
    /// The same under low load. A job without a replica saves.
    Combined,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Score {
    pub name: &'static str,
    pub jobs_lost: usize,
    /// How often a job had to begin again from nothing.
    pub fresh_starts: usize,
    /// Processor time in replicas, saves, restarts and work that was lost, as a share of all that was used.
    pub waste: f64,
    /// Those that finished, over the time until the last did.
    pub jobs_per_day: f64,
    /// From submission to end.
    pub mean_turnaround_s: f64,
}

#[derive(Clone, Copy, Default)]
struct Job {
    saved_s: f64,
    futile: u32,
    has_run: bool,
    copies: u32,
    /// When its work resumed, and how much was then done and not saved.
    since: f64,
    unsaved_s: f64,
    interval_s: Option<f64>,
    end: i64,
}

struct Machine<'a> {
    tasks: &'a [Task],
    setup: &'a Setup,
    policy: Policy,
    processors: u32,
    hazard: Hazard<u32>,
    jobs: Vec<Job>,
    queue: Vec<Waiting<usize>>,
    /// By the second of its end.
    running: BTreeSet<(i64, usize)>,
    /// The jobs whose replicas would give way, with their sizes.
    spare: BTreeMap<usize, u32>,
    spare_size: u32,
    free: u32,
    score: Score,
    ends: Vec<Option<f64>>,
}

impl Machine<'_> {
    fn enqueue(&mut self, job: usize) {
        let task = &self.tasks[job];
        let copies = if self.policy == Policy::Replicas && task.size <= self.processors / 2 { 2 } else { 1 };
        // The first that waits is not to be delayed.
        let waiting =
            Waiting::new(job, copies * task.size, Priority::High, Remaining::at_most(task.request_s()), None);
        self.queue.insert(self.queue.partition_point(|other| other.job < job), waiting);
    }

    /// Lets the job work from `since` on, with saves if it has no replica and the policy has those.
    fn proceed(&mut self, job: usize, since: f64, unsaved_s: f64) {
        let (task, it) = (&self.tasks[job], &mut self.jobs[job]);
        self.running.remove(&(it.end, job));
        let saves = matches!(self.policy, Policy::Checkpoints | Policy::Combined) && it.copies == 1;
        let local_rate = self.hazard.site_rate(since) * f64::from(task.size) / f64::from(self.processors);
        let plan = || cadence::plan(&Stakes { save_s: self.setup.save_s, local_rate, ..Stakes::default() });
        it.since = since;
        it.unsaved_s = unsaved_s;
        it.interval_s = saves.then(|| plan().interval_s);
        let left_s = task.runtime_s - it.saved_s - unsaved_s;
        let saves = it
            .interval_s
            .map_or(0.0, |interval_s| ((left_s + unsaved_s.min(interval_s)) / interval_s).ceil() - 1.0);
        it.end = (since + left_s + saves.max(0.0) * self.setup.save_s).ceil() as i64;
        self.running.insert((it.end, job));
    }

    fn lose_copy(&mut self, now: f64, job: usize) {
        let it = &mut self.jobs[job];
        it.copies -= 1;
        self.free += self.tasks[job].size;
        self.spare_size -= self.spare.remove(&job).unwrap_or(0);
        let (since, worked_s) = (it.since, (now - it.since).max(0.0));
        if it.copies > 0 {
            return self.proceed(job, now.max(since), worked_s);
        }
        self.running.remove(&(it.end, job));
        let saved_s = it.interval_s.map_or(0.0, |interval_s| {
            let head_s = it.unsaved_s.min(interval_s);
            let saves = ((worked_s + head_s) / (interval_s + self.setup.save_s)).floor();
            if saves > 0.0 { saves * interval_s + it.unsaved_s - head_s } else { 0.0 }
        });
        it.saved_s += saved_s;
        it.futile = if saved_s > 0.0 { 0 } else { it.futile + 1 };
        if it.futile > RESTARTS {
            return self.score.jobs_lost += 1;
        }
        self.score.fresh_starts += usize::from(it.saved_s == 0.0);
        self.enqueue(job);
    }

    fn fail(&mut self, now: f64, processor: u32) {
        self.hazard.failed(now, &0);
        let mut before = 0;
        let hit = self.running.iter().map(|running| running.1).find(|&job| {
            before += self.jobs[job].copies * self.tasks[job].size;
            processor < before
        });
        hit.into_iter().for_each(|job| self.lose_copy(now, job));
    }

    fn schedule(&mut self, now: f64) {
        let room = self.free + self.spare_size;
        let Some(last) = self.queue.iter().rposition(|waiting| waiting.size <= room) else { return };
        let all_fit = self.queue.iter().map(|waiting| u64::from(waiting.size)).sum::<u64>() <= room.into();
        let held = |&(_, job): &(i64, usize)| {
            let (task, it) = (&self.tasks[job], &self.jobs[job]);
            (
                it.since + task.request_s() - now,
                if self.policy == Policy::Replicas { it.copies * task.size } else { task.size },
            )
        };
        let (running, mut pool) =
            (if all_fit { Vec::new() } else { self.running.iter().map(held).collect() }, Pool::default());
        queue::schedule(&self.queue[..=last], &mut [Room::new(room, running)], 1, &mut pool);
        let started: Vec<_> =
            self.queue.extract_if(..=last, |waiting| pool.0.binary_search(&waiting.job).is_ok()).collect();
        for &Waiting { job, size, .. } in &started {
            // The youngest replica has done least.
            while let Some((&youngest, _)) = self.spare.last_key_value()
                && self.free < size
            {
                self.lose_copy(now, youngest);
            }
            (self.jobs[job].copies, self.free) = (size / self.tasks[job].size, self.free - size);
        }
        for Waiting { job, size, .. } in started {
            let load = 1.0 - f64::from(self.free + self.spare_size) / f64::from(self.processors);
            let is_wanted =
                self.policy == Policy::IdleReplicas || (self.policy == Policy::Combined && load < LOW_LOAD);
            if is_wanted && size <= self.free {
                (self.jobs[job].copies, self.free, self.spare_size) =
                    (2, self.free - size, self.spare_size + size);
                self.spare.insert(job, size);
            }
            let has_run = std::mem::replace(&mut self.jobs[job].has_run, true);
            self.proceed(job, if has_run { now + self.setup.restart_s } else { now }, 0.0);
        }
    }
}

/// With the time at which each job ends, unless it is lost.
pub(super) fn replay(workload: &Workload, setup: &Setup, policy: Policy) -> (Score, Vec<Option<f64>>) {
    let (tasks, processors) = (&workload.tasks[..], workload.processors);
    let mut it = Machine {
        tasks,
        setup,
        policy,
        processors,
        hazard: Hazard::default(),
        jobs: vec![Job::default(); tasks.len()],
        queue: Vec::new(),
        running: BTreeSet::new(),
        spare: BTreeMap::new(),
        spare_size: 0,
        free: processors,
        score: Score::default(),
        ends: vec![None; tasks.len()],
    };
    let (first, mut rng, mut gaps) =
        (tasks[0].submit, fastrand::Rng::with_seed(setup.seed), setup.gaps_s.iter().cycle());
    // Only the whole machine's rate is asked for, so its size shapes no more than the prior.
    it.hazard.resize(first, 100);
    let (mut next, mut now, mut used_s, mut failure) =
        (0, first, 0.0, first + gaps.next().unwrap_or(&f64::MAX));
    let mut backlog = VecDeque::new();
    while let Some(time) = tasks
        .get(next)
        .map(|task| task.submit)
        .into_iter()
        .chain(it.running.first().map(|end| end.0 as f64))
        .reduce(f64::min)
    {
        let time = time.min(failure).max(now);
        used_s += (time - std::mem::replace(&mut now, time)) * f64::from(processors - it.free);
        while let Some(job) = pop_due(&mut it.running, now) {
            it.spare_size -= it.spare.remove(&job).unwrap_or(0);
            it.free += it.jobs[job].copies * tasks[job].size;
            it.ends[job] = Some(now);
        }
        if failure <= now {
            it.fail(now, rng.u32(..processors));
            failure += gaps.next().unwrap_or(&f64::MAX);
        }
        while tasks.get(next).is_some_and(|task| task.submit <= now) {
            backlog.push_back(next);
            next += 1;
        }
        loop {
            admit(&mut backlog, it.queue.len(), LOOK_AHEAD).for_each(|job| it.enqueue(job));
            it.schedule(now);
            if backlog.is_empty() || it.queue.len() >= LOOK_AHEAD {
                break;
            }
        }
    }
    let finished = || tasks.iter().zip(&it.ends).filter_map(|(task, end)| Some((task, (*end)?)));
    let count = finished().count() as f64;
    let score = Score {
        waste: (1.0
            - finished().map(|(task, _)| task.runtime_s * f64::from(task.size)).sum::<f64>() / used_s)
            .max(0.0),
        jobs_per_day: count * 86_400.0 / (now - first),
        mean_turnaround_s: finished().fold(0.0, |sum, (task, end)| sum + end - task.submit) / count.max(1.0),
        ..it.score
    };
    (score, it.ends)
}

pub fn compare(workload: &Workload, setup: &Setup) -> Vec<Score> {
    let policies = [
        ("unprotected", Policy::Unprotected),
        ("checkpoints", Policy::Checkpoints),
        ("replicas", Policy::Replicas),
        ("idle-replicas", Policy::IdleReplicas),
        ("combined", Policy::Combined),
    ];
    side_by_side(policies, |(name, policy)| Score { name, ..replay(workload, setup, policy).0 })
}

/// Of those that lose fewest jobs, and then give results as soon as any, the one that wastes least.
pub fn best(scores: &[Score]) -> Option<&Score> {
    let fewest = scores.iter().map(|score| score.jobs_lost).min()?;
    let safest = || scores.iter().filter(move |score| score.jobs_lost == fewest);
    let soonest = safest().map(|score| score.mean_turnaround_s).reduce(f64::min)?;
    safest()
        .filter(|score| score.mean_turnaround_s <= SAME_TURNAROUND * soonest)
        .min_by(|a, b| a.waste.total_cmp(&b.waste))
}

/// The times between failures that have no memory.
pub fn random_gaps(mtbf_s: f64, seed: u64) -> impl Iterator<Item = f64> {
    let mut rng = fastrand::Rng::with_seed(!seed);
    std::iter::repeat_with(move || -mtbf_s * (1.0 - rng.f64()).ln())
}
