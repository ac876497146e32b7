//! Which waiting jobs start now, and which running ones give way. Times are in seconds from now.
//!
//! Jobs are taken by [`Waiting::urgency`]. One that must not be delayed, and cannot start, gets a reservation where it can
//! start soonest, and so does one of several machines, which small jobs would otherwise pass for ever. A later job starts only where, running to its bound, it leaves every reservation whole.

pub mod critical_path;
pub mod fair;
pub mod power;
mod room;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use relume_protocol::event::Priority;

use crate::forecast::Remaining;
pub use room::{Room, Size};

/// More would rest on forecasts of forecasts, and leave machines idle for them.
const RESERVATIONS_PER_MACHINE: usize = 4;
pub const MOST_RESERVATIONS: usize = 64;

pub fn reservations(machines: usize) -> usize {
    MOST_RESERVATIONS.min(RESERVATIONS_PER_MACHINE * machines)
}

#[derive(Clone, Copy, Debug)]
pub struct Waiting<J> {
    pub job: J,
    pub size: u32,
    /// Bytes of memory, and GPUs.
    pub beside_cpus: [i64; 2],
    /// It takes `size` on each of these at once.
    pub machines: usize,
    pub priority: Priority,
    pub left: Remaining,
    /// Until its latest safe start. It is infinite without a deadline.
    pub slack_s: f64,
    /// It has waited so long that it is not to be passed any more.
    pub is_aged: bool,
}

impl<J> Waiting<J> {
    /// `until_s` is the time until its deadline.
    pub fn new(job: J, size: u32, priority: Priority, left: Remaining, until_s: Option<f64>) -> Self {
        Self {
            job,
            size,
            beside_cpus: [0; 2],
            is_aged: false,
            machines: 1,
            priority,
            left,
            slack_s: until_s.map_or(f64::INFINITY, |until_s| until_s - left.upper_s),
        }
    }

    /// The lower, the sooner: by priority, and then by the latest safe start. Of jobs that are past that, each delays
    /// the others by its length, so the shortest goes first.
    pub fn urgency(&self) -> (Reverse<Priority>, bool, i64) {
        let is_safe = self.slack_s >= 0.0;
        (Reverse(self.priority), is_safe, if is_safe { self.slack_s } else { self.left.expected_s } as i64)
    }

    pub fn takes(&self) -> Size {
        Size([self.size.into(), self.beside_cpus[0], self.beside_cpus[1]])
    }

    fn is_urgent(&self) -> bool {
        self.priority == Priority::High || (self.priority == Priority::Normal && self.slack_s.is_finite())
    }
}

/// What only the caller knows of its jobs and machines.
pub trait Placer<J> {
    /// Whether the job could ever run on the machine.
    fn may_use(&self, job: &J, machine: usize) -> bool;
    /// Starts the job on machines where it `fits` and returns them, or starts it on none.
    fn start(&mut self, job: &J, fits: &dyn Fn(usize) -> bool) -> Vec<usize>;
}

/// Goes through a `queue` that is in order, and makes this many `reservations`, or more to let low work start. Returns
/// each, with the time until it begins.
pub fn schedule<J: Copy>(
    queue: &[Waiting<J>],
    rooms: &mut [Room],
    reservations: usize,
    placer: &mut impl Placer<J>,
) -> Vec<(Waiting<J>, f64)> {
    let (mut reserved, mut passed) = (Vec::new(), Vec::new());
    let reserve = |waiting: &Waiting<J>, rooms: &mut [Room], placer: &dyn Placer<J>| {
        let usable: Vec<_> =
            (0..rooms.len()).filter(|&machine| placer.may_use(&waiting.job, machine)).collect();
        let (start, machines) = room::earliest_together(rooms, &usable, waiting)?;
        machines.into_iter().for_each(|machine| rooms[machine].take(start, waiting));
        Some((*waiting, start))
    };
    for waiting in queue {
        if waiting.priority == Priority::Low {
            // Low work may delay no other job, so it waits unless every one has its place.
            if reserved.len() + passed.len() > MOST_RESERVATIONS {
                break;
            }
            reserved.extend(passed.drain(..).filter_map(|other| reserve(other, rooms, placer)));
        }
        let machines = placer.start(&waiting.job, &|machine| rooms[machine].fits_now(waiting));
        let needs_reservation = waiting.is_urgent()
            || waiting.is_aged
            || (waiting.machines > 1 && waiting.priority != Priority::Low);
        if !machines.is_empty() {
            machines.into_iter().for_each(|machine| rooms[machine].take(0.0, waiting));
        } else if needs_reservation && reserved.len() < reservations {
            reserved.extend(reserve(waiting, rooms, placer));
        } else if waiting.priority != Priority::Low {
            passed.push(waiting);
        }
    }
    reserved
}

/// A job whose owner lets it be saved and queued again for a more urgent one.
#[derive(Clone, Copy, Debug)]
pub struct Running<J> {
    /// As it would wait.
    pub job: Waiting<J>,
    /// Since it last started.
    pub ran_s: f64,
    /// Of saving and stopping it. Starting it again is taken to cost as much.
    pub cost_s: f64,
}

/// The jobs on one machine that should give way to one whose reservation, in `start_s`, is too late. Each can wait for
/// that job to end and still meet its own deadline.
pub fn giving_way<J: Copy>(
    needy: &Waiting<J>,
    start_s: f64,
    free: impl Into<Size>,
    running: &[Running<J>],
) -> Vec<J> {
    let is_too_late = needy.is_urgent() && (start_s > needy.slack_s || needy.slack_s.is_infinite());
    let can_afford = |it: &&Running<J>| {
        is_too_late
            && start_s > 2.0 * it.cost_s
            && it.ran_s > it.cost_s
            && it.job.urgency() > needy.urgency()
            && it.job.slack_s > needy.left.upper_s + 2.0 * it.cost_s
    };
    let mut able: Vec<_> = running.iter().filter(can_afford).map(|it| it.job).collect();
    able.sort_by_key(|job| Reverse(job.urgency()));
    let free = free.into();
    let mut room = free;
    let count = able.iter().position(|job| {
        room = room.plus(job.takes());
        room.holds(needy.takes())
    });
    match count {
        Some(last) if !free.holds(needy.takes()) => able[..=last].iter().map(|it| it.job).collect(),
        _ => Vec::new(),
    }
}
