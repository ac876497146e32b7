//! Which waiting jobs start now. Times are in seconds from now, but for deadlines, which need only a common origin.
//!
//! Jobs are taken by [`urgency`]. One that must not be delayed, and cannot start, gets a reservation where it can start
//! soonest. A later job starts only where, running to its bound, it leaves every reservation whole.

use relume_protocol::event::Priority;

/// How many the controller makes.
pub const RESERVATIONS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Waiting<J> {
    pub job: J,
    pub size: u32,
    /// A bound on its runtime.
    pub upper_s: f64,
    pub priority: Priority,
    pub has_deadline: bool,
}

/// The lower, the sooner: by priority, and then by the latest start that is safe for the deadline.
pub fn urgency(
    priority: Priority,
    deadline: Option<f64>,
    upper_s: f64,
) -> (std::cmp::Reverse<Priority>, i64) {
    (std::cmp::Reverse(priority), deadline.map_or(i64::MAX, |deadline| (deadline - upper_s) as i64))
}

/// The free room on one machine from each moment on, the first of which is now.
#[derive(Clone, Debug)]
pub struct Room(Vec<(f64, i64)>);

impl Room {
    /// `running` gives the time that each job has left, and its size.
    pub fn new(free: u32, mut running: Vec<(f64, u32)>) -> Self {
        running.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let mut steps = vec![(0.0, i64::from(free))];
        for (left_s, size) in running {
            steps.push((left_s.max(1.0), steps[steps.len() - 1].1 + i64::from(size)));
        }
        Self(steps)
    }

    fn fits_now<J>(&self, job: &Waiting<J>) -> bool {
        self.0.iter().take_while(|step| step.0 < job.upper_s.max(1.0)).all(|step| step.1 >= job.size.into())
    }

    fn earliest<J>(&self, job: &Waiting<J>) -> Option<f64> {
        let mut start = None;
        for &(time, free) in &self.0 {
            if start.is_some_and(|start| time >= start + job.upper_s.max(1.0)) {
                break;
            }
            start = (free >= job.size.into()).then(|| start.unwrap_or(time));
        }
        start
    }

    fn take<J>(&mut self, start: f64, job: &Waiting<J>) {
        let end = start + job.upper_s.max(1.0);
        let (from, to) =
            (self.0.partition_point(|step| step.0 < start), self.0.partition_point(|step| step.0 < end));
        self.0.insert(to, (end, self.0[to - 1].1));
        self.0[from..to].iter_mut().for_each(|step| step.1 -= i64::from(job.size));
    }
}

/// What only the caller knows of its jobs and machines.
pub trait Placer<J> {
    /// Whether the job could ever run on the machine.
    fn may_use(&self, job: &J, machine: usize) -> bool;
    /// Starts the job on one of the machines where it `fits`, or on none.
    fn start(&mut self, job: &J, fits: &dyn Fn(usize) -> bool) -> Option<usize>;
}

/// Goes through a `queue` that is in order, and makes at most this many `reservations`. Returns those, each with the
/// time until it begins.
pub fn schedule<J: Copy>(
    queue: &[Waiting<J>],
    rooms: &mut [Room],
    reservations: usize,
    placer: &mut impl Placer<J>,
) -> Vec<(J, f64)> {
    let (mut reserved, mut passed) = (Vec::new(), Vec::new());
    let reserve = |waiting: &Waiting<J>, rooms: &mut [Room], placer: &dyn Placer<J>| {
        let usable =
            rooms.iter_mut().enumerate().filter(|(machine, _)| placer.may_use(&waiting.job, *machine));
        let (start, room) = usable
            .filter_map(|(_, room)| Some((room.earliest(waiting)?, room)))
            .min_by(|a, b| a.0.total_cmp(&b.0))?;
        room.take(start, waiting);
        Some((waiting.job, start))
    };
    for waiting in queue {
        if waiting.priority == Priority::Low {
            // Low work may delay no other job, so it waits unless every one has its place.
            if reserved.len() + passed.len() > reservations {
                break;
            }
            reserved.extend(passed.drain(..).filter_map(|other| reserve(other, rooms, placer)));
        }
        let is_urgent = waiting.has_deadline || waiting.priority == Priority::High;
        match placer.start(&waiting.job, &|machine| rooms[machine].fits_now(waiting)) {
            Some(machine) => rooms[machine].take(0.0, waiting),
            None if is_urgent && reserved.len() < reservations => {
                reserved.extend(reserve(waiting, rooms, placer))
            }
            None if waiting.priority != Priority::Low => passed.push(waiting),
            None => {}
        }
    }
    reserved
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Placer<usize> for Vec<usize> {
        fn may_use(&self, _: &usize, _: usize) -> bool {
            true
        }

        fn start(&mut self, job: &usize, fits: &dyn Fn(usize) -> bool) -> Option<usize> {
            fits(0).then(|| self.push(*job)).map(|()| 0)
        }
    }

    /// Two of four slots are free, and the others will be in 100 s. Returns the jobs that start, and the reservations.
    fn decide(jobs: &[(Priority, u32, f64)], reservations: usize) -> (Vec<usize>, Vec<(usize, f64)>) {
        let waiting =
            |(job, &(priority, size, upper_s))| Waiting { job, size, upper_s, priority, has_deadline: false };
        let (queue, mut started) = (jobs.iter().enumerate().map(waiting).collect::<Vec<_>>(), Vec::new());
        let reserved = schedule(&queue, &mut [Room::new(2, vec![(100.0, 2)])], reservations, &mut started);
        (started, reserved)
    }

    #[test]
    fn low_work_starts_only_where_it_delays_no_other_job() {
        use Priority::*;
        for first in [High, Normal] {
            assert_eq!(
                decide(&[(first, 4, 50.0), (Low, 1, 101.0), (Low, 1, 100.0)], 9),
                (vec![2], vec![(0, 100.0)])
            );
            assert_eq!(decide(&[(first, 3, 50.0), (Low, 1, 999.0), (Low, 1, 999.0)], 9).0, [1]);
            assert_eq!(
                decide(&[(first, 3, 50.0), (first, 4, 50.0), (Low, 1, 999.0)], 9),
                (vec![], vec![(0, 100.0), (1, 150.0)])
            );
            assert_eq!(decide(&[(first, 3, 50.0), (first, 4, 50.0), (Low, 1, 999.0)], 1).0, [0; 0]);
        }
    }

    #[test]
    fn a_plain_job_may_be_passed_by_its_like_and_one_that_can_never_start_holds_nothing() {
        assert_eq!(decide(&[(Priority::Normal, 4, 50.0), (Priority::Normal, 1, 999.0)], 9).0, [1]);
        assert_eq!(decide(&[(Priority::High, 5, 50.0), (Priority::Low, 2, 999.0)], 9), (vec![1], vec![]));
    }

    #[test]
    fn a_long_job_with_a_late_deadline_may_be_the_more_urgent() {
        let key = |priority, deadline, upper_s| urgency(priority, deadline, upper_s);
        let keys = [
            key(Priority::High, None, 1.0),
            key(Priority::Normal, Some(900.0), 800.0),
            key(Priority::Normal, Some(300.0), 10.0),
            key(Priority::Normal, None, 1.0),
            key(Priority::Low, Some(0.0), 1.0),
        ];
        assert!(keys.is_sorted_by(|a, b| a < b));
    }
}
