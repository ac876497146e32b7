//! Gives nodes to the jobs that have none.

mod preemption;

use std::collections::HashMap;
use std::time::Duration;

use relume_analytics::diagnoser::Assessment;
use relume_analytics::forecast::Remaining;
use relume_analytics::queue::{self, Placer, Room, Waiting};
use relume_protocol::event::{Departure, Outcome, Priority, Reason};
use relume_protocol::health::Hosts;
use relume_protocol::id::{JobId, NodeName};

use super::actions::{self, ActionTracker};
use super::capacity::Capacity;
use super::context::{Context, Now};
use super::members;
use crate::cluster::{FailedStart, Job};
use crate::hash::QuickMap;

/// How many jobs one pass tries to place.
const LOOK_AHEAD: usize = 500;
/// A job that has never run fails once this many nodes, or all that could, have been unable to start it.
const REFUSALS: usize = 3;
/// After [`REFUSALS`], each further one adds this to the wait before the next try.
const BACKOFF: Duration = Duration::from_secs(5);
/// The bound on a job of which nothing is known.
const ENDLESS_S: f64 = 1e9;

#[derive(Default)]
pub struct Scheduler {
    /// In how many seconds each reservation of the last pass begins.
    starts: HashMap<JobId, f64>,
}

/// One pass over the jobs that wait their turn.
struct QueuePass<'a, 'c> {
    context: &'a mut Context<'c>,
    capacity: &'a mut Capacity,
    /// Each with whether it may start just now.
    jobs: &'a [(&'a Job, bool)],
    tries: usize,
}

impl Placer<usize> for QueuePass<'_, '_> {
    fn may_use(&self, &job: &usize, machine: usize) -> bool {
        let owner = self.jobs[job].0.submitted.as_ref().map_or(0, |it| it.uid);
        self.capacity.nodes[machine].hosts.includes(owner)
    }

    fn start(&mut self, &job: &usize, fits: &dyn Fn(usize) -> bool) -> Vec<usize> {
        let (job, may_start) = self.jobs[job];
        if !may_start || self.tries >= LOOK_AHEAD {
            return Vec::new();
        }
        self.tries += 1;
        let free = self.capacity.ranked(self.context.now, job, |it| fits(it.number));
        let Some(chosen) = free.get(..job.gang.nodes as usize) else { return Vec::new() };
        let (machines, nodes) = chosen.iter().map(|it| (it.number, it.node.clone())).unzip();
        members::place_on(self.context, self.capacity, job, nodes);
        machines
    }
}

impl Scheduler {
    /// In how many seconds a queued job's reservation begins, if it has one.
    pub fn start_in_s(&self, job: &Job) -> Option<f64> {
        if job.is_queued() { self.starts.get(&job.about.job_id).copied() } else { None }
    }

    /// Jobs that have lost their node go first.
    pub fn place_queue(
        &mut self,
        context: &mut Context,
        actions: &mut ActionTracker,
        capacity: &mut Capacity,
    ) {
        let now = context.now;
        let queued: Vec<&Job> = context.cluster.jobs.values().filter(|job| job.is_queued()).collect();
        for job in queued.iter().filter(|job| job.gives_way && !job.actions.is_empty()) {
            actions.stop_tracking(&job.about.job_id);
            actions::end_all(context, job, None, Outcome::Succeeded, "it waits for room again");
        }
        let room = largest_rooms(capacity);
        let may_start = |job: &Job| {
            let fits =
                |uid| room.iter().any(|&(hosts, free)| hosts.includes(uid) && free >= job.resources().cpus);
            !is_backing_off(now, job)
                && (job.submitted.as_ref().is_some_and(|it| fits(it.uid)) || job.departing().is_some())
        };
        let is_new = |job: &&Job| {
            (!job.has_run || job.gives_way)
                && job.moving().is_none()
                && job.cancel.is_none()
                && last_refusal(context, job).is_none()
        };
        let (mut new, mut others): (Vec<&Job>, Vec<&Job>) = queued.into_iter().partition(is_new);
        others.retain(|job| job.cancel.is_some() || may_start(job) || last_refusal(context, job).is_some());
        others.sort_by_key(|job| (job.cancel.is_none(), job.queue_position));
        for job in others.into_iter().take(LOOK_AHEAD) {
            match last_refusal(context, job) {
                _ if job.cancel.is_some() => {
                    actions::finish_job(context, job, Outcome::Cancelled, "it was told to stop".into())
                }
                Some(cause) => actions::finish_job(context, job, Outcome::Failed, cause),
                None => place(context, capacity, job),
            }
        }

        new.sort_by_cached_key(|job| (waiting(context, (), job, None).urgency(), job.queue_position));
        let queue: Vec<_> =
            new.iter().enumerate().map(|(index, job)| waiting(context, index, job, None)).collect();
        let jobs: Vec<_> = new.iter().map(|&job| (job, may_start(job))).collect();
        let mut rooms = if queue.is_empty() { Vec::new() } else { rooms(context, capacity) };
        let reservations = queue::reservations(rooms.len());
        let mut pass = QueuePass { context, capacity, jobs: &jobs, tries: 0 };
        let reserved = queue::schedule(&queue, &mut rooms, reservations, &mut pass);
        let reserved: Vec<(&Job, f64)> =
            reserved.iter().map(|(waiting, in_s)| (new[waiting.job], *in_s)).collect();
        self.starts = reserved.iter().map(|(job, in_s)| (job.about.job_id.clone(), *in_s)).collect();
        if !reserved.is_empty() && actions.open().all(|open| open.action.reason != Reason::GivingWay) {
            preemption::make_room(context, actions, capacity, &reserved);
        }
    }
}

/// Puts a job that need not wait its turn on the best nodes, if enough have room.
pub fn place(context: &mut Context, capacity: &mut Capacity, job: &Job) {
    let leaving = job.departing().and_then(|action| action.exclude.as_ref());
    let nodes = match job.gang.nodes {
        1 => capacity.best_node(context.now, job).map(|node| vec![node]),
        // The member that it wanted to leave serves if no other does.
        _ => [leaving, None]
            .into_iter()
            .find_map(|it| members::choose(capacity, context.now, job, it, |_| true)),
    };
    let Some(nodes) = nodes else { return };
    let moving = job.moving().map(|action| &action.id);
    actions::end_all(context, job, moving, Outcome::Failed, "the job has left its node");
    members::place_on(context, capacity, job, nodes);
}

/// The most free slots on one node, for each set of users that nodes take jobs of.
fn largest_rooms(capacity: &Capacity) -> Vec<(Hosts, u32)> {
    let mut rooms: Vec<(Hosts, u32)> = Vec::new();
    for node in &capacity.nodes {
        match rooms.iter_mut().find(|(hosts, _)| *hosts == node.hosts) {
            Some((_, most)) => *most = node.free_cpus().max(*most),
            None => rooms.push((node.hosts, node.free_cpus())),
        }
    }
    rooms
}

/// One for each node that takes jobs. A job of which nothing is known is taken to be half done.
fn rooms(&Context { cluster, predictors, liveness, now, .. }: &Context, capacity: &Capacity) -> Vec<Room> {
    let assessments = liveness.assessments(now.monotonic);
    let mut running = QuickMap::<&NodeName, Vec<(f64, u32)>>::default();
    for job in cluster.jobs.values() {
        let Some(first) = job.placed_members().first() else { continue };
        let left =
            predictors.remaining(job, assessments.get(&(&job.about.job_id, &first.node)).copied(), now.time);
        let left_s = left.map_or(job.work.elapsed_s(now.time), |left| left.expected_s);
        for member in job.placed_members() {
            running.entry(&member.node).or_default().push((left_s, member.resources.cpus));
        }
    }
    capacity
        .nodes
        .iter()
        .map(|it| Room::new(it.free_cpus(), running.remove(&it.node).unwrap_or_default()))
        .collect()
}

fn is_backing_off(now: Now, job: &Job) -> bool {
    let beyond = (job.failed_starts.len() + 1).saturating_sub(REFUSALS) as u32;
    job.failed_starts.last().is_some_and(|last| now.is_within(BACKOFF * beyond, last.placed_at))
}

/// Why a job that has never run is given up, if it is.
fn last_refusal(context: &Context, job: &Job) -> Option<String> {
    if job.has_run {
        return None;
    }
    // A job that has been adopted since has taken its home.
    if let Some(twin) =
        context.cluster.job_in(&job.submitted.as_ref()?.home).filter(|twin| **twin != job.about.job_id)
    {
        return Some(format!("this job is there already as {twin}"));
    }
    let refusals = job.failed_starts.iter().filter(|failed| failed.departure == Departure::NotStarted);
    let (FailedStart { node, cause, .. }, submitted) =
        (refusals.clone().next_back()?, job.submitted.as_ref()?);
    // A node that has not been heard from yet may be able to.
    let is_unable = |name| {
        let report = context.liveness.last_report(name);
        report.is_some_and(|it| it.slots < submitted.slots || !it.hosts.includes(submitted.uid))
            || refusals.clone().any(|failed| failed.node == *name)
    };
    let is_hopeless = refusals.clone().count() >= REFUSALS
        || context.cluster.nodes.iter().all(|(name, node)| node.is_lost || is_unable(name));
    is_hopeless.then(|| format!("it cannot start on {node}: {cause}"))
}

fn waiting<J>(context: &Context, key: J, job: &Job, seen: Option<&Assessment>) -> Waiting<J> {
    let (terms, now) = (job.terms(), context.now.time);
    // Work of low priority cannot get past others by its own deadline.
    let window_s = if terms.priority == Priority::Low { None } else { job.estimates.window_s };
    let forecast = || {
        context
            .predictors
            .forecast(job)
            .map(|it| it.within(window_s.unwrap_or(f64::MAX)).after(job.work.elapsed_s(now)))
    };
    let left = seen
        .and_then(|seen| seen.time_to_end)
        .map(|left| Remaining::paced(left.as_secs_f64()))
        .or_else(forecast);
    let until_s = terms.deadline.map(|deadline| deadline.duration_since(now).as_secs_f64());
    // Without a forecast it goes by its deadline, and passes no reservation.
    let it = Waiting::new(
        key,
        job.resources().cpus,
        terms.priority,
        left.unwrap_or(Remaining::at_most(0.0)),
        until_s,
    );
    Waiting { left: left.unwrap_or(Remaining::at_most(ENDLESS_S)), machines: job.gang.nodes as usize, ..it }
}
