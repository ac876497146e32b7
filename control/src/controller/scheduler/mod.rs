//! Gives nodes to the jobs that have none.

mod order;
mod preemption;
mod shares;
mod shedding;
mod workflows;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use relume_analytics::diagnoser::Assessment;
use relume_analytics::forecast::Remaining;
use relume_analytics::queue::power::Headroom;
use relume_analytics::queue::{self, Placer, Room, Size, Waiting};
use relume_protocol::event::{Departure, EventKind, Outcome, Priority, Reason, Replicas};
use relume_protocol::id::{JobId, NodeName};

use super::actions::ActionTracker;
use super::capacity::{Capacity, NodeCapacity};
use super::context::{Context, Now};
use super::{members, power, replicas};
use crate::cluster::{FailedStart, Job, Parts, Resources};
use crate::hash::QuickMap;
use order::Turn;
use shares::Shares;
use shedding::Shedding;
use workflows::Workflows;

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
    workflows: Workflows,
    shedding: Shedding,
}

/// One pass over the jobs that wait their turn.
struct QueuePass<'a, 'c> {
    context: &'a mut Context<'c>,
    capacity: &'a mut Capacity,
    tries: usize,
    /// The jobs with `replicas = "auto"` that have started.
    replicable: Vec<&'c Job>,
    headroom: Option<Headroom>,
    /// Jobs that have given way stay in the queue.
    keeps_away: bool,
}

impl<'c> Placer<Turn<'c>> for QueuePass<'_, 'c> {
    fn may_use(&self, turn: &Turn, machine: usize) -> bool {
        self.capacity.nodes[machine].could_run(turn.job)
    }

    fn start(&mut self, &Turn { job, task }: &Turn<'c>, fits: &dyn Fn(usize) -> bool) -> Vec<usize> {
        if self.tries >= LOOK_AHEAD || !may_start(self.context.now, self.capacity, job) {
            return Vec::new();
        }
        self.tries += 1;
        let part = task.map(|task| job.part(task));
        let free = self.capacity.ranked(self.context.now, part.as_ref().unwrap_or(job), |it| fits(it.number));
        let Some(chosen) = free.get(..machines(self.capacity, job)) else { return Vec::new() };
        let watts = self.context.draws.forecast(job).map(|watts| watts * chosen.len() as f64);
        if (self.keeps_away && job.gives_way)
            || self.headroom.as_mut().is_some_and(|headroom| !headroom.take(watts))
        {
            return Vec::new();
        }
        let (machines, nodes): (_, Vec<_>) = chosen.iter().map(|it| (it.number, it.node.clone())).unzip();
        match job.parts.as_ref().and_then(Parts::replicas) {
            Some(replicas) => {
                for (copy, node) in (1..).zip(nodes) {
                    members::place_on(self.context, self.capacity, &job.part(copy), vec![node]);
                }
                self.replicable.extend((replicas == Replicas::Auto).then_some(job));
            }
            None => members::place_on(self.context, self.capacity, part.as_ref().unwrap_or(job), nodes),
        }
        machines
    }
}

impl QueuePass<'_, '_> {
    /// Last of all, so that they get only what no other job has taken.
    fn start_replicas(mut self) {
        for job in self.replicable {
            let replica = job.part(2);
            let Some(node) = self.capacity.choose_node(self.context.now, &replica, NodeCapacity::is_idle)
            else {
                continue;
            };
            if self.headroom.as_mut().is_some_and(|headroom| !headroom.take(self.context.draws.forecast(job)))
            {
                continue;
            }
            if let Some(room) = self.capacity.of_node(&node) {
                room.replicas.push((replica.about.job_id.clone(), replica.resources()));
            }
            self.context.record(EventKind::JobPlaced { node, placement: 1 }, Some(&replica.about));
        }
    }
}

/// How many nodes a job starts on at once.
fn machines(capacity: &Capacity, job: &Job) -> usize {
    let copies = capacity.hosts_of(job).take(job.fixed_copies() as usize).count();
    copies.max(job.gang.nodes as usize)
}

fn may_start(now: Now, capacity: &Capacity, job: &Job) -> bool {
    let has_room = || capacity.hosts_of(job).any(|it| job.resources().fits_in(it.free()));
    !is_backing_off(now, job) && (job.departing().is_some() || has_room())
}

/// How a queued job ends, if it is not to be placed any more.
fn ending(context: &Context, job: &Job) -> Option<(Outcome, String)> {
    match &job.parts {
        Some(parts) if parts.winner.is_none() => parts.ending(job.cancel.is_some()),
        _ if job.cancel.is_some() => Some((Outcome::Cancelled, "it was told to stop".into())),
        _ => replicas::ending(context, job, "it has no node")
            .or_else(|| Some((Outcome::Failed, last_refusal(context, job)?))),
    }
}

/// A result is kept only once the other copies have stopped writing, as far as anyone hears of them.
fn awaits_parts(context: &Context, job: &Job) -> bool {
    let is_alive = |copy: &Job| context.liveness.lists(context.now.monotonic, copy);
    job.parts.is_some() && (job.winner().is_none() || context.cluster.open_parts(job).any(is_alive))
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
        let mut queued: Vec<&Job> = context.cluster.active().filter(|job| job.is_queued()).collect();
        queued.sort_by_key(|job| job.queue_position);
        let (mut turns, mut stalled, mut tries) = (Vec::new(), BTreeSet::new(), 0..LOOK_AHEAD);
        for job in queued {
            if job.gives_way && !job.actions.is_empty() {
                actions.stop_tracking(&job.about.job_id);
                context.end_actions(job, None, Outcome::Succeeded, "it waits for room again");
            }
            if let Some((outcome, detail)) = ending(context, job) {
                context.finish_job(job, outcome, detail);
            } else if !awaits_parts(context, job) {
                // Whatever has turned this task away would turn the next away too.
                stalled.extend(job.about.job_id.whole().map(|(whole, _)| whole));
                if (!job.has_run || job.gives_way) && job.moving().is_none() && job.winner().is_none() {
                    turns.push((Turn { job, task: None }, false));
                } else if may_start(context.now, capacity, job) && tries.next().is_some() {
                    place(context, capacity, job);
                }
            }
        }
        self.starts.clear();
        let power =
            power::assess(context.cluster, context.liveness, context.rules, context.draws, context.now);
        self.shedding.reconcile(context, actions, capacity, power.map(|(site, _)| site));
        if !turns.is_empty() || !context.cluster.index.lines.is_empty() {
            self.take_turns(context, actions, capacity, turns, &stalled, power);
        }
    }

    fn take_turns<'c>(
        &mut self,
        context: &mut Context<'c>,
        actions: &mut ActionTracker,
        capacity: &mut Capacity,
        mut turns: Vec<(Turn<'c>, bool)>,
        stalled: &BTreeSet<JobId>,
        power: Option<(power::SitePower, Option<Headroom>)>,
    ) {
        let total = capacity.total();
        self.workflows.update(context, total.cpus as usize);
        for (turn, is_aged) in order::in_lines(context, capacity, &self.workflows, stalled) {
            match twin_of(context, turn.job) {
                Some(cause) => context.finish_job(turn.job, Outcome::Failed, cause),
                None => turns.push((turn, is_aged)),
            }
        }
        let mut queue = order::arrange(context, &Shares::new(context, total), &self.workflows, turns);
        for waiting in queue.iter_mut().filter(|it| it.job.job.fixed_copies() > 1) {
            waiting.machines = machines(capacity, waiting.job.job);
        }
        let mut rooms = rooms(context, capacity);
        let reservations = queue::reservations(rooms.len());
        let keeps_away =
            power.is_some_and(|(site, _)| self.shedding.keeps_away(context.now.monotonic, site.budget_watts));
        let headroom = power.and_then(|(_, headroom)| headroom);
        let mut pass =
            QueuePass { context, capacity, tries: 0, replicable: Vec::new(), headroom, keeps_away };
        let reserved = queue::schedule(&queue, &mut rooms, reservations, &mut pass);
        pass.start_replicas();
        let reserved: Vec<(&Job, f64)> =
            reserved.iter().map(|(waiting, in_s)| (waiting.job.job, *in_s)).collect();
        self.starts = reserved.iter().rev().map(|(job, in_s)| (job.about.job_id.clone(), *in_s)).collect();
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
    context.end_actions(job, moving, Outcome::Failed, "the job has left its node");
    members::place_on(context, capacity, job, nodes);
}

/// One for each node that takes jobs. A job of which nothing is known is taken to be half done.
fn rooms(&Context { cluster, predictors, liveness, now, .. }: &Context, capacity: &Capacity) -> Vec<Room> {
    let mut running = QuickMap::<&NodeName, Vec<(f64, Resources)>>::default();
    let replicas: HashSet<_> = capacity.nodes.iter().flat_map(|it| &it.replicas).map(|(id, _)| id).collect();
    for job in
        cluster.active().filter(|job| job.live_placement().is_some() && !replicas.contains(&job.about.job_id))
    {
        let left = predictors.remaining(job, liveness.assessment(now.monotonic, job), now.time);
        let left_s = left.map_or(job.work.elapsed_s(now.time), |left| left.expected_s);
        for member in job.placed_members() {
            running.entry(&member.node).or_default().push((left_s, member.resources));
        }
    }
    capacity
        .nodes
        .iter()
        .map(|it| Room::new(it.free(), running.remove(&it.node).unwrap_or_default()))
        .collect()
}

fn is_backing_off(now: Now, job: &Job) -> bool {
    let beyond = (job.failed_starts.len() + 1).saturating_sub(REFUSALS) as u32;
    job.failed_starts.last().is_some_and(|last| now.is_within(BACKOFF * beyond, last.placed_at))
}

/// A job that has been adopted since this one was submitted may have taken its home.
fn twin_of(context: &Context, job: &Job) -> Option<String> {
    let twin = context.cluster.job_in(job.home()?)?;
    (*twin != job.about.job_id && job.part_of.is_none())
        .then(|| format!("this job is there already as {twin}"))
}

/// Why a job that has never run is given up, if it is.
fn last_refusal(context: &Context, job: &Job) -> Option<String> {
    if job.has_run {
        return None;
    }
    if let cause @ Some(_) = twin_of(context, job) {
        return cause;
    }
    let refusals = job.failed_starts.iter().filter(|failed| failed.departure == Departure::NotStarted);
    let (FailedStart { node, cause, .. }, submitted) =
        (refusals.clone().next_back()?, job.submitted.as_ref()?);
    // A node that has not been heard from yet may be able to.
    let is_unable = |name| {
        let report = context.liveness.last_report(name);
        context.liveness.resources(name).is_some_and(|total| !job.resources().fits_in(total))
            || report.is_some_and(|it| !it.hosts.includes(submitted.uid))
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
    let Size([_, beside_cpus @ ..]) = job.resources().into();
    Waiting {
        beside_cpus,
        left: left.unwrap_or(Remaining::at_most(ENDLESS_S)),
        machines: job.gang.nodes as usize,
        ..it
    }
}
