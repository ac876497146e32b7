//! Which jobs start within a power budget, and which must go when the site is above it.

/// What is left of the budget, through one pass over the queue in its order.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    pub left_watts: f64,
    /// What would be left if no job ran.
    most_watts: f64,
    /// A job has started whose draw nothing foretells, or one waits that later ones would keep from its turn.
    is_closed: bool,
}

impl Headroom {
    pub fn new(left_watts: f64, most_watts: f64, has_unknown_job: bool) -> Self {
        Self { left_watts, most_watts, is_closed: has_unknown_job }
    }

    /// `None` stands for a draw of which nothing is known. Such jobs start one at a time, to be measured.
    pub fn admits(&self, watts: Option<f64>) -> bool {
        !self.is_closed && watts.map_or(self.left_watts > 0.0, |watts| watts <= self.left_watts)
    }

    /// For a job that has room, and is next. Whether it may start.
    pub fn take(&mut self, watts: Option<f64>) -> bool {
        let is_admitted = self.admits(watts);
        match watts {
            Some(watts) if is_admitted => self.left_watts -= watts,
            Some(watts) if watts > self.most_watts => {}
            _ => self.is_closed = true,
        }
        is_admitted
    }
}

/// Of jobs with their watts, the least urgent first, those that must go to save `excess_watts`. One that is not needed
/// once a later one goes stays.
pub fn shed<J>(jobs: impl IntoIterator<Item = (J, f64)>, mut excess_watts: f64) -> Vec<J> {
    let mut chosen = Vec::new();
    for (job, watts) in jobs.into_iter().filter(|(_, watts)| *watts > 0.0) {
        if excess_watts <= 0.0 {
            break;
        }
        excess_watts -= watts;
        chosen.push((job, watts));
    }
    let must_go = |(_, watts): &(J, f64)| {
        let stays = excess_watts + watts <= 0.0;
        excess_watts += if stays { *watts } else { 0.0 };
        !stays
    };
    chosen.into_iter().rev().filter(must_go).map(|(job, _)| job).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_waits_for_power_is_passed_only_if_the_budget_could_never_hold_it() {
        let taken = |jobs: &[Option<f64>]| {
            let mut headroom = Headroom::new(100.0, 500.0, false);
            Vec::from_iter(jobs.iter().map(|&watts| headroom.take(watts)))
        };
        assert_eq!(
            taken(&[Some(60.0), Some(600.0), Some(30.0), Some(200.0), Some(1.0)]),
            [true, false, true, false, false]
        );
        assert_eq!(taken(&[None, None, Some(1.0)]), [true, false, false]);
    }

    #[test]
    fn no_more_jobs_go_than_must() {
        let jobs = [("a", 10.0), ("asleep", 0.0), ("b", 100.0), ("c", 50.0)];
        assert_eq!(
            [0.0, 5.0, 90.0, 105.0, 999.0].map(|excess| shed(jobs, excess).concat()),
            ["", "a", "b", "ba", "cba"]
        );
    }
}
