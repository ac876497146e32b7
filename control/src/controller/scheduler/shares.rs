//! Each user's share of the site: of the resource of which they have had most, and with what they hold now.

use std::collections::HashMap;

use crate::cluster::usage::{ResourceSeconds, held_for};
use crate::cluster::{Job, Resources};
use crate::controller::context::Context;

/// A job that holds its room is charged for this long ahead, so that its start counts at once.
const AHEAD_S: f64 = 600.0;

pub struct Shares<'a> {
    context: &'a Context<'a>,
    total: Resources,
    running: HashMap<u32, ResourceSeconds>,
}

fn add(sum: &mut ResourceSeconds, more: ResourceSeconds) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

impl<'a> Shares<'a> {
    pub fn new(context: &'a Context<'a>, total: Resources) -> Self {
        let mut running = HashMap::new();
        for job in context.cluster.active() {
            for member in job.placed_members() {
                add(
                    running.entry(job.uid()).or_default(),
                    held_for(member.resources, job.work.elapsed_s(context.now.time) + AHEAD_S),
                );
            }
        }
        Self { context, total, running }
    }

    /// In seconds of the whole site.
    fn dominant(&self, used: ResourceSeconds) -> f64 {
        let pairs = used.into_iter().zip(self.total.amounts()).filter(|(_, total)| *total > 0);
        pairs.map(|(used, total)| used / total as f64).fold(0.0, f64::max)
    }

    pub fn of(&self, uid: u32) -> f64 {
        let mut used = self.context.cluster.usage.of(uid, self.context.now.time);
        add(&mut used, self.running.get(&uid).copied().unwrap_or_default());
        self.dominant(used)
    }

    /// What the job's start would add to its user's share.
    pub fn cost_of(&self, job: &Job) -> f64 {
        f64::from(job.gang.nodes) * self.dominant(held_for(job.resources(), AHEAD_S))
    }
}
