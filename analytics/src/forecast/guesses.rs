//! The values that history offers for a new job's runtime, each with the signs by which it is weighed.

use super::Submitted;
use super::partition::{KIND, LEVELS, Partition, USER};

pub const SIGNS: usize = 16;
/// An ended job at each level; then a running one at two levels, soon or late to end; then the request.
pub const SOURCES: usize = LEVELS + 5;
/// Of a partition's running jobs, this many of the oldest and of the youngest are looked at.
const RUNNING_SEEN: usize = 4;
/// For a job that gives no time limit, and is like no other.
const USUAL_LIMIT_S: f64 = 3600.0;

#[derive(Clone, Debug)]
pub struct Guess {
    /// The logarithm of a runtime.
    pub value: f32,
    pub source: usize,
    /// The first is 1. The next two grow with its age, and count against it until that is learned otherwise.
    pub signs: [f32; SIGNS],
}

fn ln1(value: f64) -> f32 {
    (value.max(0.0) as f32).ln_1p()
}

fn apart(a: f32, b: f32) -> f32 {
    (a - b).abs().sqrt()
}

fn flag(holds: bool) -> f32 {
    holds.into()
}

fn running(partition: &Partition) -> impl Iterator<Item = &(f64, Submitted)> {
    let oldest = partition.running.len().saturating_sub(RUNNING_SEEN).min(RUNNING_SEEN);
    partition.running.values().rev().take(RUNNING_SEEN).chain(partition.running.values().take(oldest))
}

pub fn of(job: &Submitted, partitions: &[&Partition; LEVELS]) -> Vec<Guess> {
    let limit = job.traits.request_s.map_or(f32::MAX, |seconds| seconds.ln() as f32);
    let elapsed: Vec<f32> = running(partitions[KIND]).map(|(start, _)| ln1(job.time - start)).collect();
    let last = partitions.iter().find_map(|partition| partition.ended.front()).map_or(0.0, |it| it.runtime);
    let youngest =
        partitions[KIND].ended.iter().max_by_key(|it| it.job.numbers[KIND]).map_or(last, |it| it.runtime);
    let ratio = |own: Option<f64>, other: Option<f64>| {
        own.zip(other).map_or(0.0, |(own, other)| apart(ln1(own), ln1(other)))
    };
    let mut guesses = Vec::new();
    let mut add = |source, level: usize, value: f32, other: &Submitted, own: [f32; 5]| {
        let (traits, capped) = (&other.traits, value.min(limit));
        let signs = [
            1.0,
            own[0],
            ln1(job.numbers[level].saturating_sub(other.numbers[level]) as f64),
            ln1(job.time - other.time) / 4.0,
            ratio(Some(job.traits.processors.into()), Some(traits.processors.into())),
            ratio(job.traits.request_s, traits.request_s),
            flag(job.traits.program != traits.program),
            apart(job.pause, other.pause),
            (capped - 6.0) / 4.0,
            flag(value >= limit),
            // Jobs of its kind that have already run for longer speak against it.
            ln1(elapsed.iter().filter(|&&time| time > capped).count() as f64),
            apart(capped, youngest),
            own[1],
            own[2],
            own[3],
            own[4],
        ];
        guesses.push(Guess { value: capped, source, signs });
    };
    for (level, partition) in partitions.iter().enumerate() {
        let latest = partition.ended.front().map_or(0.0, |it| it.runtime);
        for (age, ended) in partition.ended.iter().enumerate() {
            // What followed a runtime like the latest may follow again.
            let before = partition.ended.get(age + 1).map_or(1.0, |it| apart(it.runtime, latest));
            let own = [
                ln1(age as f64),
                ln1(job.time - ended.time) / 4.0,
                before,
                apart(ended.runtime, latest),
                flag(age == 0),
            ];
            add(level, level, ended.runtime, &ended.job, own);
        }
    }
    for (source, level) in [(LEVELS, KIND), (LEVELS + 2, USER)] {
        let Partition { ended, running: all, .. } = partitions[level];
        for (age, (start, other)) in running(partitions[level]).enumerate() {
            let time = ln1(job.time - start);
            let longer = ended.iter().filter(|it| it.runtime > time).count();
            let own = [
                ln1(age as f64),
                ln1(all.len() as f64),
                ln1(longer as f64),
                flag(longer == 0),
                ln1(ended.len() as f64),
            ];
            add(source, level, time + 0.3, other, own);
            add(source + 1, level, time + 1.4, other, own);
        }
    }
    let request = job.traits.request_s.unwrap_or(USUAL_LIMIT_S).ln() as f32;
    for (index, below) in [0.0, 0.5, 1.5, 3.0, 5.0].into_iter().enumerate() {
        let own = [
            1.0,
            flag(index == 0),
            below / 3.0,
            ln1(partitions[KIND].ended.len() as f64),
            ln1(partitions[USER].ended.len() as f64),
        ];
        add(SOURCES - 1, USER, (request - below).max(0.0), job, own);
    }
    guesses
}
