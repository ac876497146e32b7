//! How often a job should save, and how often a save should go to the store. Times are in seconds.

mod hazard;

pub use hazard::{Hazard, SAME_INCIDENT_S};

/// More saves than this between two copies win next to nothing.
const MOST_SAVES_PER_COPY: u32 = 16;
/// A save that is skipped is made after all once the job has overrun its time left by this factor.
const OVERRUN: f64 = 1.5;

/// What a save costs, and what it guards against.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stakes {
    pub save_s: f64,
    /// Failures in a second after which the job's own files serve.
    pub local_rate: f64,
    /// For a job with a store: what a copy costs, and the failures in a second after which only a copy serves.
    pub store: Option<(f64, f64)>,
    /// The work since the last save.
    pub unsaved_s: f64,
    /// A bound on the work to come, if one is known.
    pub left_s: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    /// The work from the last save to the next.
    pub interval_s: f64,
    /// The same, were the job endless.
    pub optimum_s: f64,
    pub saves_per_copy: u32,
    /// What the optimum was computed from. With a store, a save bears its share of a copy, and a failure that needs
    /// the copy counts once for each save that it undoes.
    pub cost_s: f64,
    pub mtbf_s: f64,
}

/// The interval that wastes least, by the higher-order estimate of Daly (2006).
pub fn daly(cost_s: f64, mtbf_s: f64) -> f64 {
    let ratio = cost_s / (2.0 * mtbf_s);
    if ratio >= 1.0 {
        return mtbf_s;
    }
    (2.0 * cost_s * mtbf_s).sqrt() * (1.0 + ratio.sqrt() / 3.0 + ratio / 9.0) - cost_s
}

pub fn plan(stakes: &Stakes) -> Plan {
    let (copy_s, loss_rate) = stakes.store.unwrap_or_default();
    let level = |saves: u32| {
        (saves, stakes.save_s + copy_s / f64::from(saves), stakes.local_rate + f64::from(saves) * loss_rate)
    };
    // To first order, the least waste is the root of twice the cost times the rate.
    let levels = (1..=if stakes.store.is_some() { MOST_SAVES_PER_COPY } else { 1 }).map(level);
    let (saves_per_copy, cost_s, rate) =
        levels.min_by(|a, b| (a.1 * a.2).total_cmp(&(b.1 * b.2))).unwrap_or(level(1));
    let optimum_s = daly(cost_s, 1.0 / rate);

    let at_stake_s = optimum_s.max(stakes.unsaved_s);
    let is_in_vain = |left_s: &f64| {
        let after_s = stakes.unsaved_s + left_s - at_stake_s;
        let chance = 1.0 - (-(stakes.local_rate + loss_rate) * after_s).exp();
        after_s > 0.0 && chance * at_stake_s < stakes.save_s
    };
    let interval_s =
        stakes.left_s.filter(is_in_vain).map_or(optimum_s, |left_s| stakes.unsaved_s + OVERRUN * left_s);
    Plan { interval_s, optimum_s, saves_per_copy, cost_s, mtbf_s: 1.0 / rate }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: f64 = 86_400.0;

    fn stakes(mtbf_s: f64) -> Stakes {
        Stakes { save_s: 300.0, local_rate: 1.0 / mtbf_s, ..Stakes::default() }
    }

    #[test]
    fn dalys_own_examples_come_out() {
        let minutes = [DAY, DAY / 4.0, 900.0, 100.0]
            .map(|mtbf| format!("{:.1}", plan(&stakes(mtbf)).interval_s / 60.0));
        assert_eq!(minutes, ["116.7", "56.7", "9.1", "1.7"]);
    }

    #[test]
    fn a_save_is_skipped_only_so_near_the_end_that_it_cannot_pay() {
        let is_skipped = |left_minutes: f64| {
            let plan = plan(&Stakes { unsaved_s: 7000.0, left_s: Some(60.0 * left_minutes), ..stakes(DAY) });
            plan.interval_s > 7000.0 + 60.0 * left_minutes
        };
        assert_eq!([5.0, 60.0, 66.0, 600.0].map(is_skipped), [true, true, false, false]);
    }

    #[test]
    fn copies_are_the_rarer_the_more_they_cost_and_the_less_they_are_needed() {
        let saves = |copy_s, losses_a_day: f64| {
            plan(&Stakes { store: Some((copy_s, losses_a_day / DAY)), ..stakes(DAY) }).saves_per_copy
        };
        // The root of (copy / save) times (local rate / loss rate).
        assert_eq!(
            [saves(1.0, 0.25), saves(300.0, 0.25), saves(1200.0, 0.25), saves(1200.0, 4.0)],
            [1, 2, 4, 1]
        );
    }
}
