//! How likely nodes are to fail just now, learned as they do.
//!
//! A node's rate is a sum of causes: a steady one; the site's recent failures, which cluster; and the node's own recent
//! repairs, which often do not hold. Each of the last two fades over several spans. The causes' weights are fitted to the
//! latest incidents by expectation-maximisation, from a prior. Times are in seconds, and never go back.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

const HOUR: f64 = 3600.0;
const DAY: f64 = 24.0 * HOUR;
const SITE_SPANS: [f64; 3] = [HOUR, 12.0 * HOUR, 14.0 * DAY];
const OWN_SPANS: [f64; 3] = [HOUR, DAY, 30.0 * DAY];
/// The steady cause, then the site's, then the node's own.
const CAUSES: usize = 7;
const OWN: usize = 4;
/// Failures, and the exposure that they came in: one in half a year of a node's time; one for ten failures of the site's;
/// one for twenty repairs.
const PRIORS: [(f64, f64); CAUSES] =
    [(2.0, 360.0 * DAY), (0.5, 5.0), (0.5, 5.0), (0.5, 5.0), (0.5, 10.0), (0.5, 10.0), (0.5, 10.0)];
/// Failures within this time of one that counted are the same incident.
pub const SAME_INCIDENT_S: f64 = 60.0;
const INCIDENTS_KEPT: usize = 1000;
const FITS_PER_INCIDENT: usize = 2;

type Causes = [f64; CAUSES];

fn span(cause: usize) -> f64 {
    if cause < OWN { SITE_SPANS[cause - 1] } else { OWN_SPANS[cause - OWN] }
}

/// Events, each of which fades to nothing.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Fading {
    time: f64,
    left: Causes,
}

impl Fading {
    fn at(&self, now: f64) -> Causes {
        let fade = |cause: usize| self.left[cause] * (-(now - self.time).max(0.0) / span(cause)).exp();
        std::array::from_fn(|cause| if self.left[cause] > 0.0 { fade(cause) } else { 0.0 })
    }

    fn add(&mut self, now: f64, causes: std::ops::Range<usize>) {
        *self = Self { time: now, left: self.at(now) };
        self.left[causes].iter_mut().for_each(|left| *left += 1.0);
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Incident {
    time: f64,
    /// How strong each cause was on its first node.
    strengths: Causes,
    /// Each cause's strength, summed over all nodes and all time until then.
    exposures: Causes,
    nodes: i32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(bound(deserialize = "N: Deserialize<'de> + Ord"))]
pub struct Hazard<N> {
    nodes: f64,
    /// The site's failures, and all repairs.
    site: Fading,
    repairs: BTreeMap<N, Fading>,
    /// As of the time of `site`.
    exposures: Causes,
    incidents: VecDeque<Incident>,
    /// How many of them took each number of nodes.
    sizes: BTreeMap<i32, u32>,
    /// The exposures at the last incident that has been forgotten.
    forgotten: Causes,
    /// How many of the incidents each cause accounts for.
    blame: Causes,
}

impl<N> Default for Hazard<N> {
    fn default() -> Self {
        let (none, site) = ([0.0; CAUSES], Fading::default());
        Self {
            nodes: 0.0,
            site,
            repairs: BTreeMap::new(),
            exposures: none,
            incidents: VecDeque::new(),
            sizes: BTreeMap::new(),
            forgotten: none,
            blame: none,
        }
    }
}

impl<N: Ord> Hazard<N> {
    fn exposures(&self, now: f64) -> Causes {
        let mut faded = self.site.at(now);
        faded[0] = -self.nodes * (now - self.site.time).max(0.0);
        std::array::from_fn(|cause| self.exposures[cause] + self.site.left[cause] - faded[cause])
    }

    fn pass(&mut self, now: f64, causes: std::ops::Range<usize>) {
        let now = now.max(self.site.time);
        self.exposures = self.exposures(now);
        self.site.add(now, causes);
    }

    fn weights(&self, now: f64) -> Causes {
        let exposures = self.exposures(now);
        std::array::from_fn(|at| {
            (PRIORS[at].0 + self.blame[at]) / (PRIORS[at].1 + exposures[at] - self.forgotten[at])
        })
    }

    /// Of `count` nodes, whose own repairs have this much `left`.
    fn strengths(&self, now: f64, count: f64, own_left: Causes) -> Causes {
        let site_left = self.site.at(now);
        std::array::from_fn(|cause| match cause {
            0 => count,
            1..OWN => site_left[cause] / span(cause) * count / self.nodes.max(count).max(1.0),
            _ => own_left[cause] / span(cause),
        })
    }

    /// The site has this many nodes from now on.
    pub fn resize(&mut self, now: f64, nodes: usize) {
        self.pass(now, 0..0);
        self.nodes = nodes as f64;
    }

    pub fn repaired(&mut self, now: f64, node: N) {
        self.pass(now, OWN..CAUSES);
        self.repairs.entry(node).or_default().add(now, OWN..CAUSES);
    }

    pub fn failed(&mut self, now: f64, node: &N) {
        if let Some(last) = self.incidents.back_mut().filter(|last| now - last.time <= SAME_INCIDENT_S) {
            self.sizes.entry(last.nodes).and_modify(|count| *count -= 1);
            last.nodes += 1;
            return *self.sizes.entry(last.nodes).or_default() += 1;
        }
        let strengths =
            self.strengths(now, 1.0, self.repairs.get(node).map(|it| it.at(now)).unwrap_or_default());
        self.pass(now, 1..OWN);
        self.incidents.push_back(Incident { time: now, strengths, exposures: self.exposures, nodes: 1 });
        *self.sizes.entry(1).or_default() += 1;
        if let Some(oldest) =
            (self.incidents.len() > INCIDENTS_KEPT).then(|| self.incidents.pop_front()).flatten()
        {
            self.sizes.entry(oldest.nodes).and_modify(|count| *count -= 1);
            self.forgotten = oldest.exposures;
        }
        self.sizes.retain(|_, count| *count > 0);
        for _ in 0..FITS_PER_INCIDENT {
            let (weights, mut blame) = (self.weights(now), [0.0; CAUSES]);
            for incident in &self.incidents {
                let rates: Causes = std::array::from_fn(|cause| weights[cause] * incident.strengths[cause]);
                let rate: f64 = rates.iter().sum();
                blame.iter_mut().zip(rates).for_each(|(sum, part)| *sum += part / rate);
            }
            self.blame = blame;
        }
    }

    /// Incidents in a second, anywhere on the site.
    pub fn site_rate(&self, now: f64) -> f64 {
        self.weights(now)
            .iter()
            .zip(self.strengths(now, self.nodes, self.site.at(now)))
            .map(|(a, b)| a * b)
            .sum()
    }

    /// Incidents in a second that take one of a job's `count` nodes, of which these are `known`.
    pub fn rate<'a>(&self, now: f64, count: usize, known: impl IntoIterator<Item = &'a N>) -> f64
    where
        N: 'a,
    {
        let mut own_left = [0.0; CAUSES];
        for repairs in known.into_iter().filter_map(|node| self.repairs.get(node)) {
            own_left.iter_mut().zip(repairs.at(now)).for_each(|(sum, left)| *sum += left);
        }
        let strengths = self.strengths(now, count as f64, own_left);
        let beginning_here: f64 = self.weights(now).iter().zip(strengths).map(|(a, b)| a * b).sum();
        // An incident that begins on another node may take one of the job's too.
        let spared = 1.0 - (count as f64 / self.nodes.max(1.0)).min(1.0);
        let spreading: f64 =
            self.sizes.iter().map(|(nodes, &count)| f64::from(count) * (1.0 - spared.powi(nodes - 1))).sum();
        beginning_here + self.site_rate(now) * spared * spreading / (self.incidents.len() + 1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A hundred nodes that fail about once a day between them, and then again after an hour with this chance.
    fn site(relapses: f64) -> (Hazard<u32>, f64) {
        let (mut hazard, mut now, mut rng) = (Hazard::default(), 0.0, fastrand::Rng::with_seed(1));
        hazard.resize(now, 100);
        let mut node = 0;
        for _ in 0..1500 {
            let is_relapse = rng.f64() < relapses;
            now -= rng.f64().ln() * if is_relapse { HOUR } else { DAY };
            node = if is_relapse { node } else { rng.u32(..100) };
            hazard.failed(now, &node);
            hazard.repaired(now, node);
        }
        hazard.repaired(now, 100);
        (hazard, now)
    }

    #[test]
    fn it_starts_from_its_prior_and_learns_a_steady_rate() {
        assert_eq!(Hazard::<u32>::default().rate(1e9, 1, []), 1.0 / (180.0 * DAY));
        let (hazard, now) = site(0.0);
        let per_day =
            [hazard.site_rate(now + HOUR), 10.0 * hazard.rate(now + HOUR, 10, [])].map(|rate| rate * DAY);
        assert!(per_day.iter().all(|rate| (0.7..1.4).contains(rate)), "{per_day:?}");
    }

    #[test]
    fn a_repaired_node_is_suspect_for_as_long_as_repairs_have_failed_to_hold() {
        let suspicion = |relapses, after| {
            let (hazard, now) = site(relapses);
            hazard.rate(now + after, 1, &[100]) / hazard.rate(now + after, 1, &[101])
        };
        let seen = [suspicion(0.3, HOUR), suspicion(0.3, 10.0 * DAY), suspicion(0.0, HOUR)];
        assert!(seen[0] > 100.0 && seen[1] < 2.0 && seen[2] < 5.0, "{seen:?}");
    }
}
