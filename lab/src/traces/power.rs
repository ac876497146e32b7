//! A job log on one pool of processors, under a power budget. Jobs go first come, first served, and one that fits may
//! pass one that lacks processors. Every busy processor draws the same, and that is known.

use std::collections::{BTreeSet, VecDeque};

use jiff::Timestamp;
use relume_analytics::queue::power::{Headroom, shed};
use relume_protocol::power::Budget;
use serde::Serialize;

use super::Workload;

const HOUR_S: f64 = 3600.0;
const LOOK_AHEAD: usize = 500;

pub struct Setup<'a> {
    pub budget: &'a Budget,
    /// Of one processor.
    pub idle_watts: f64,
    pub full_watts: f64,
    /// Of a save, and as much again of the resume.
    pub checkpoint_cost_s: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Policy {
    Unlimited,
    Starts,
    Preempting,
}

#[derive(Debug, Default, Serialize)]
pub struct Score {
    pub name: &'static str,
    /// Of the time until the last job has ended.
    pub over_budget_share: f64,
    pub over_budget_joules: f64,
    pub mean_turnaround_s: f64,
    pub preemptions: usize,
}

impl Setup<'_> {
    fn watts(&self, size: u32) -> f64 {
        f64::from(size) * (self.full_watts - self.idle_watts)
    }

    /// Whether the budget's best hour has room for a job of this size.
    fn holds(&self, workload: &Workload, size: u32) -> bool {
        f64::from(workload.processors) * self.idle_watts + self.watts(size) <= self.budget.highest()
    }

    /// Those are left out under every policy.
    pub fn too_large(&self, workload: &Workload) -> usize {
        workload.tasks.iter().filter(|task| !self.holds(workload, task.size)).count()
    }
}

fn run(workload: &Workload, setup: &Setup, policy: Policy) -> Score {
    let tasks = Vec::from_iter(workload.tasks.iter().filter(|task| setup.holds(workload, task.size)));
    let idle_watts = f64::from(workload.processors) * setup.idle_watts;
    // A save and a resume must leave a job some of the shortest stay, or it might never end.
    let cost_s = (2.0 * setup.checkpoint_cost_s).min(HOUR_S / 2.0);
    let mut left_s = Vec::from_iter(tasks.iter().map(|task| task.runtime_s));
    let (mut queue, mut running) = (VecDeque::<usize>::new(), BTreeSet::<(i64, usize)>::new());
    let (mut score, mut next, mut busy) = (Score::default(), 0, 0);
    let began = tasks.first().map_or(0.0, |task| task.submit);
    let mut now = began;
    loop {
        while let Some(job) = super::pool::pop_due(&mut running, now) {
            busy -= tasks[job].size;
            score.mean_turnaround_s += (now - tasks[job].submit) / tasks.len() as f64;
        }
        while tasks.get(next).is_some_and(|task| task.submit <= now) {
            queue.push_back(next);
            next += 1;
        }
        if next == tasks.len() && queue.is_empty() && running.is_empty() {
            score.over_budget_share /= (now - began).max(1.0);
            return score;
        }
        let budget = setup.budget.at(Timestamp::from_second(now as i64).unwrap_or_default()) - idle_watts;
        if policy == Policy::Preempting && setup.watts(busy) > budget {
            let mut youngest_first =
                Vec::from_iter(running.iter().map(|&it| (it, setup.watts(tasks[it.1].size))));
            youngest_first.sort_by_key(|((_, job), _)| std::cmp::Reverse(*job));
            for (end, job) in shed(youngest_first, setup.watts(busy) - budget) {
                running.remove(&(end, job));
                busy -= tasks[job].size;
                left_s[job] = end as f64 - now + cost_s;
                queue.insert(queue.partition_point(|&other| other < job), job);
                score.preemptions += 1;
            }
        }
        let allowed = if policy == Policy::Unlimited { f64::INFINITY } else { budget };
        let mut headroom = Headroom::new(allowed - setup.watts(busy), allowed, false);
        let mut head = Vec::from_iter(queue.drain(..queue.len().min(LOOK_AHEAD)));
        head.retain(|&job| {
            let size = tasks[job].size;
            let starts = busy + size <= workload.processors && headroom.take(Some(setup.watts(size)));
            if starts {
                busy += size;
                running.insert(((now + left_s[job]).ceil() as i64, job));
            }
            !starts
        });
        head.into_iter().rev().for_each(|job| queue.push_front(job));
        let changes = [running.first().map(|it| it.0 as f64), tasks.get(next).map(|task| task.submit)];
        let then = changes.into_iter().flatten().fold(((now / HOUR_S).floor() + 1.0) * HOUR_S, f64::min);
        if setup.watts(busy) > budget + 1e-6 {
            score.over_budget_share += then - now;
            score.over_budget_joules += (setup.watts(busy) - budget) * (then - now);
        }
        now = then;
    }
}

pub fn compare(workload: &Workload, setup: &Setup) -> Vec<Score> {
    let policies = [
        ("unlimited", Policy::Unlimited),
        ("starts-only", Policy::Starts),
        ("preempting", Policy::Preempting),
    ];
    super::pool::side_by_side(policies, |(name, policy)| Score { name, ..run(workload, setup, policy) })
}

#[cfg(test)]
mod tests {
    use relume_analytics::forecast::Traits;

    use super::super::workload::Task;
    use super::*;

    #[test]
    fn only_preemption_keeps_a_budget_that_falls_under_a_running_job() {
        let traits = Traits { user: 0, program: 0, queue: 0, processors: 4, request_s: None };
        let task = |submit| Task { submit, runtime_s: 3.0 * HOUR_S, size: 4, traits };
        let workload = Workload { tasks: vec![task(0.0), task(1.5 * HOUR_S)], processors: 8, left_out: 0 };
        let budget = Budget::new(Some(100.0), &[("1-2".into(), 20.0)], jiff::tz::TimeZone::UTC).unwrap();
        let setup = Setup { budget: &budget, idle_watts: 1.0, full_watts: 11.0, checkpoint_cost_s: 0.0 };
        let figures =
            |it: &Score| (it.over_budget_joules / HOUR_S, it.mean_turnaround_s / HOUR_S, it.preemptions);
        assert_eq!(
            Vec::from_iter(compare(&workload, &setup).iter().map(figures)),
            [(48.0, 3.0, 0), (28.0, 3.25, 0), (0.0, 3.75, 1)]
        );
    }
}
