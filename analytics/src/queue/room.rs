//! One machine's future.

use super::Waiting;

/// CPUs, bytes of memory, and GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size(pub [i64; 3]);

impl From<u32> for Size {
    fn from(cpus: u32) -> Self {
        Self([cpus.into(), 0, 0])
    }
}

impl Size {
    /// What is not asked for may be overdrawn, as when a card has failed beneath a job.
    pub(super) fn holds(self, needed: Self) -> bool {
        self.0.into_iter().zip(needed.0).all(|(free, needed)| needed == 0 || free >= needed)
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].saturating_add(other.0[at])))
    }

    fn minus(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].saturating_sub(other.0[at])))
    }
}

/// The free room on one machine from each moment on, the first of which is now.
#[derive(Clone, Debug)]
pub struct Room(Vec<(f64, Size)>);

impl Room {
    /// `running` gives the time that each job has left, and its size.
    pub fn new<S: Into<Size>>(free: S, mut running: Vec<(f64, S)>) -> Self {
        running.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let mut steps = vec![(0.0, free.into())];
        for (left_s, size) in running {
            steps.push((left_s.max(1.0), steps[steps.len() - 1].1.plus(size.into())));
        }
        Self(steps)
    }

    pub(super) fn fits_now<J>(&self, job: &Waiting<J>) -> bool {
        self.0
            .iter()
            .take_while(|step| step.0 < job.left.upper_s.max(1.0))
            .all(|step| step.1.holds(job.takes()))
    }

    fn earliest<J>(&self, job: &Waiting<J>, from: f64) -> Option<f64> {
        let mut start = None;
        for &(time, free) in &self.0[self.0.partition_point(|step| step.0 <= from) - 1..] {
            if start.is_some_and(|start| time >= start + job.left.upper_s.max(1.0)) {
                break;
            }
            start = free.holds(job.takes()).then(|| start.unwrap_or(time.max(from)));
        }
        start
    }

    pub(super) fn take<J>(&mut self, start: f64, job: &Waiting<J>) {
        let end = start + job.left.upper_s.max(1.0);
        if self.0.iter().all(|step| step.0 != start) {
            let at = self.0.partition_point(|step| step.0 < start);
            self.0.insert(at, (start, self.0[at - 1].1));
        }
        let (from, to) =
            (self.0.partition_point(|step| step.0 < start), self.0.partition_point(|step| step.0 < end));
        self.0.insert(to, (end, self.0[to - 1].1));
        self.0[from..to].iter_mut().for_each(|step| step.1 = step.1.minus(job.takes()));
    }
}

/// The soonest that enough of the `usable` machines have room for the job at once, and those machines.
pub(super) fn earliest_together<J>(
    rooms: &[Room],
    usable: &[usize],
    job: &Waiting<J>,
) -> Option<(f64, Vec<usize>)> {
    let mut from = 0.0;
    loop {
        let start_on = |&machine: &usize| Some((rooms[machine].earliest(job, from)?, machine));
        let mut starts: Vec<_> = usable.iter().filter_map(start_on).collect();
        starts.sort_by(|a, b| a.0.total_cmp(&b.0));
        let soonest = starts.get(..job.machines)?;
        from = soonest.last()?.0;
        if soonest[0].0 == from {
            return Some((from, soonest.iter().map(|it| it.1).collect()));
        }
    }
}
