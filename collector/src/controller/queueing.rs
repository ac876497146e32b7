//! The jobs that have no node.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use relume_analytics::diagnoser::Assessment;
use relume_analytics::forecast::Remaining;
use relume_analytics::queue::{self, Placer, Room, Running, Waiting};
use relume_protocol::event::{Action, ActionKind, Departure, Outcome, Priority, Reason, What};
use relume_protocol::health::Hosts;
use relume_protocol::id::{JobId, NodeName};

use super::Controller;
use super::placing::slots_of;
use crate::roster::Job;

/// How many jobs one look tries to place.
const LOOK_AHEAD: usize = 500;
/// A job that has never run fails once this many nodes, or all that could, have been unable to start it.
const REFUSALS: usize = 3;
/// After [`REFUSALS`], each further one adds this to the wait before the next try.
const BACKOFF: Duration = Duration::from_secs(5);
/// A job that was asked to give way, and is still there, has failed to save.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(300);
/// The bound on a job of which nothing is known.
const ENDLESS_S: f64 = 1e9;

/// One look at the jobs that wait their turn.
struct Look<'a> {
    controller: &'a mut Controller,
    /// Each with its owner, and whether it may start just now.
    jobs: Vec<(JobId, u32, bool)>,
    tries: usize,
}

impl Placer<usize> for Look<'_> {
    fn may_use(&self, &job: &usize, machine: usize) -> bool {
        self.controller.term.vacancies[machine].hosts.includes(self.jobs[job].1)
    }

    fn start(&mut self, &job: &usize, fits: &dyn Fn(usize) -> bool) -> Option<usize> {
        let (id, ..) = self.jobs.get(job).filter(|(.., may_start)| *may_start && self.tries < LOOK_AHEAD)?;
        self.tries += 1;
        let job = &self.controller.roster.jobs[id];
        let (machine, node) =
            self.controller.choose(job, |it| fits(it.number)).map(|it| (it.number, it.node.clone()))?;
        let (about, placement) = (job.about.clone(), job.placement_number() + 1);
        self.controller.reserve(id, &node);
        self.controller.record(What::JobPlaced { node, placement }, Some(about));
        Some(machine)
    }
}

impl Controller {
    /// Jobs that have lost their node go first.
    pub(super) fn place_queue(&mut self) {
        let has_left = |job: &&Job| job.gives_way && job.is_queued() && !job.actions.is_empty();
        for about in
            self.roster.jobs.values().filter(has_left).map(|job| job.about.clone()).collect::<Vec<_>>()
        {
            self.term.open.remove(&about.job_id);
            self.end_actions(&about, None, Outcome::Succeeded, "it waits for room again");
        }
        let mut room: Vec<(Hosts, u32)> = Vec::new();
        for vacancy in &self.term.vacancies {
            match room.iter_mut().find(|(hosts, _)| *hosts == vacancy.hosts) {
                Some((_, most)) => *most = vacancy.free().max(*most),
                None => room.push((vacancy.hosts, vacancy.free())),
            }
        }
        let may_start = |controller: &Self, job: &Job| {
            let fits = |uid| room.iter().any(|&(hosts, free)| hosts.includes(uid) && free >= slots_of(job));
            !controller.is_backing_off(job)
                && (job.submitted.as_ref().is_some_and(|it| fits(it.uid)) || job.departing().is_some())
        };
        let is_new = |job: &&Job| {
            (!job.has_run || job.gives_way)
                && job.moving().is_none()
                && job.cancel.is_none()
                && self.last_refusal(job).is_none()
        };
        let (new, mut others): (Vec<&Job>, Vec<&Job>) =
            self.roster.jobs.values().filter(|job| job.is_queued()).partition(is_new);
        let (jobs, queue) = in_order(new, self.now.time, |job| may_start(self, job));
        others.retain(|job| job.cancel.is_some() || may_start(self, job) || self.last_refusal(job).is_some());
        others.sort_by_key(|job| (job.cancel.is_none(), job.queue_position));
        for job in others.into_iter().take(LOOK_AHEAD).cloned().collect::<Vec<_>>() {
            match self.last_refusal(&job) {
                _ if job.cancel.is_some() => {
                    self.finish_job(&job, Outcome::Cancelled, "it was told to stop".into())
                }
                Some(cause) => self.finish_job(&job, Outcome::Failed, cause),
                None => self.place(&job),
            }
        }

        let mut rooms = if queue.is_empty() { Vec::new() } else { self.rooms() };
        let mut look = Look { controller: self, jobs, tries: 0 };
        let reservations = queue::reservations(rooms.len());
        let reserved = queue::schedule(&queue, &mut rooms, reservations, &mut look);
        let jobs = look.jobs;
        self.term.starts =
            reserved.iter().map(|(waiting, in_s)| (jobs[waiting.job].0.clone(), *in_s)).collect();
        if !reserved.is_empty() && self.term.open.values().all(|open| open.action.reason != Reason::GivingWay)
        {
            self.make_way(reserved.iter().map(|(waiting, in_s)| (&jobs[waiting.job].0, *in_s)));
        }
    }

    /// For the first of the reservations that is too late and can be helped.
    fn make_way<'a>(&mut self, mut reserved: impl Iterator<Item = (&'a JobId, f64)>) {
        let (now, assessments) = (self.now.time, self.sight.assessments(self.now.monotonic));
        let mut willing: HashMap<&NodeName, Vec<Running<&Job>>> = HashMap::new();
        for job in self
            .roster
            .jobs
            .values()
            .filter(|job| job.terms().preemptible && job.is_running && job.allows.gpu_fault)
        {
            let Some((placed, seen)) = job
                .live_placement()
                .and_then(|it| Some((it, *assessments.get(&(&job.about.job_id, &it.node))?)))
            else {
                continue;
            };
            let is_resting = self
                .term
                .handled
                .get(&(job.about.job_id.to_string(), ActionKind::Migrate))
                .is_some_and(|it| self.now.monotonic < it.retry_at);
            // The save, and the copy to the store.
            let cost_s = seen.save_time().as_secs_f64() + job.prospects.copy_s.unwrap_or(0.0);
            let running = Running {
                job: waiting(job, job, Some(seen), now),
                ran_s: now.duration_since(placed.time).as_secs_f64(),
                cost_s,
            };
            willing
                .entry(&placed.node)
                .or_default()
                .extend((!self.is_busy(&job.about) && !is_resting).then_some(running));
        }
        let chosen = reserved.find_map(|(id, start_s)| {
            let job = &self.roster.jobs[id];
            let hosts = self
                .term
                .vacancies
                .iter()
                .filter(|it| job.submitted.as_ref().is_some_and(|job| it.hosts.includes(job.uid)));
            let choices = hosts.filter_map(|it| {
                Some((
                    it.node.clone(),
                    queue::giving_way(
                        &waiting(job, job, None, now),
                        start_s,
                        it.free(),
                        willing.get(&it.node)?,
                    ),
                ))
            });
            let (node, jobs) =
                choices.filter(|(_, jobs)| !jobs.is_empty()).min_by_key(|(_, jobs)| jobs.len())?;
            Some((id, node, jobs.into_iter().map(|job| job.about.clone()).collect::<Vec<_>>()))
        });
        let Some((needy, node, jobs)) = chosen else { return };
        for about in jobs {
            let id = about.job_id.clone();
            let action = self.new_action(
                ActionKind::Migrate,
                node.clone(),
                Reason::GivingWay,
                format!("{needy} cannot wait for its slots"),
            );
            if self.decide(
                id.as_str(),
                Some(about),
                Action { save_within_ms: Some(self.save_within_ms(&id)), ..action },
                None,
            ) {
                self.handled(id.as_str(), ActionKind::Migrate).retry_at =
                    self.now.monotonic + ASK_AGAIN_AFTER;
            }
        }
    }

    /// In how many seconds a queued job's reservation begins, if it has one.
    pub fn start_in_s(&self, job: &Job) -> Option<f64> {
        self.term.starts.get(&job.about.job_id).copied().filter(|_| self.is_leading && job.is_queued())
    }

    /// One for each vacancy. A job of which nothing is known is taken to be half done.
    fn rooms(&self) -> Vec<Room> {
        let (now, assessments) = (self.now.time, self.sight.assessments(self.now.monotonic));
        let mut running: HashMap<&NodeName, Vec<(f64, u32)>> = HashMap::new();
        for (job, node) in
            self.roster.jobs.values().filter_map(|job| Some((job, &job.live_placement()?.node)))
        {
            let left = job.remaining(assessments.get(&(&job.about.job_id, node)).copied(), now);
            running
                .entry(node)
                .or_default()
                .push((left.map_or(job.work.elapsed_s(now), |left| left.expected_s), slots_of(job)));
        }
        self.term
            .vacancies
            .iter()
            .map(|it| Room::new(it.free(), running.remove(&it.node).unwrap_or_default()))
            .collect()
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
}

type Queue = (Vec<(JobId, u32, bool)>, Vec<Waiting<usize>>);

fn waiting<J>(key: J, job: &Job, seen: Option<&Assessment>, now: Timestamp) -> Waiting<J> {
    let terms = job.terms();
    // Low work cannot get past others by its own deadline.
    let window_s = job.prospects.window_s.filter(|_| terms.priority != Priority::Low);
    let forecast = || {
        job.prospects
            .forecast
            .map(|it| it.within(window_s.unwrap_or(f64::MAX)).after(job.work.elapsed_s(now)))
    };
    let left = seen
        .and_then(|seen| seen.time_to_end)
        .map(|left| Remaining::paced(left.as_secs_f64()))
        .or_else(forecast);
    let until_s = terms.deadline.map(|deadline| deadline.duration_since(now).as_secs_f64());
    // Without a forecast it goes by its deadline, and passes no reservation.
    let it =
        Waiting::new(key, slots_of(job), terms.priority, left.unwrap_or(Remaining::at_most(0.0)), until_s);
    Waiting { left: left.unwrap_or(Remaining::at_most(ENDLESS_S)), ..it }
}

/// By urgency, and then by submission.
fn in_order(mut jobs: Vec<&Job>, now: Timestamp, may_start: impl Fn(&Job) -> bool) -> Queue {
    jobs.sort_by_cached_key(|job| (waiting((), job, None, now).urgency(), job.queue_position));
    let entry = |(index, job): (usize, &Job)| {
        let uid = job.submitted.as_ref().map_or(0, |it| it.uid);
        ((job.about.job_id.clone(), uid, may_start(job)), waiting(index, job, None, now))
    };
    jobs.into_iter().enumerate().map(entry).unzip()
}
