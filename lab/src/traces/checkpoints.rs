//! One job after another on the same nodes, from a trace's first failure to its last. Failures also hit saves and
//! restarts, and only work that was saved, or that ended a job, counts.

use relume_analytics::cadence::{Hazard, SAME_INCIDENT_S, daly};
use relume_analytics::recording::Failure;
use serde::Serialize;

use super::rules::{Rule, View};

/// Fixed intervals are tried from a quarter of Daly's to four times it, in this many steps each way.
const SEARCH_STEPS: i32 = 140;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub save_s: f64,
    pub restart_s: f64,
    /// That of the fixed rule, and where the two of Chtepen et al. start from.
    pub interval_s: f64,
    /// The machine's.
    pub nodes: u32,
    /// The job's, which are drawn at random. `None` for all.
    pub job_nodes: Option<u32>,
    pub draws: u32,
    /// `None` for an endless job.
    pub length_s: Option<f64>,
    /// The share of failures that are known of in time for one save. Every rule heeds those.
    pub warned: f64,
    pub seed: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Score {
    pub name: &'static str,
    /// The share of the time that gave no work that counts.
    pub waste: f64,
    /// The part of that which went into saves.
    pub saving: f64,
    pub mean_interval_s: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Repair,
    /// It `hits` if it is on one of the job's nodes, and no part of the incident before.
    Failure {
        hits: bool,
        is_warned: bool,
    },
}

pub(super) struct Trace {
    events: Vec<(f64, u32, Kind)>,
    nodes: Option<Vec<u32>>,
    setup: Setup,
}

#[derive(Default)]
pub(super) struct Run {
    saved_s: f64,
    saves: f64,
}

impl Trace {
    pub(super) fn draw(failures: &[Failure], setup: Setup, draw: u32) -> Self {
        let mut rng = fastrand::Rng::with_seed(setup.seed.wrapping_mul(1 << 32).wrapping_add(draw.into()));
        let mut nodes = setup.job_nodes.map(|count| rng.choose_multiple(0..setup.nodes, count as usize));
        nodes.iter_mut().for_each(|nodes| nodes.sort_unstable());
        let (mut events, mut last_hit) = (Vec::new(), f64::MIN);
        let (mut incident, end) = ((f64::MIN, false), failures[failures.len() - 1].time);
        for &Failure { time, node, repaired } in failures {
            if time - incident.0 > SAME_INCIDENT_S {
                incident = (time, rng.f64() < setup.warned);
            }
            let hits = time - last_hit > SAME_INCIDENT_S
                && nodes.as_ref().is_none_or(|nodes| nodes.binary_search(&node).is_ok());
            last_hit = if hits { time } else { last_hit };
            events.push((time, node, Kind::Failure { hits, is_warned: incident.1 }));
            events
                .extend(Some((repaired.unwrap_or(time), node, Kind::Repair)).filter(|repair| repair.0 < end));
        }
        events.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self { events, nodes, setup }
    }

    fn length_s(&self) -> f64 {
        self.events[self.events.len() - 1].0 - self.events[0].0
    }

    /// Of the failures that hit the job without a warning.
    fn mtbf_s(&self) -> f64 {
        let count = self
            .events
            .iter()
            .filter(|event| event.2 == Kind::Failure { hits: true, is_warned: false })
            .count();
        self.length_s() / count.max(1) as f64
    }

    pub(super) fn adaptive(&self) -> Rule {
        let mut hazard = Hazard::default();
        hazard.resize(self.events[0].0, self.setup.nodes as usize);
        Rule::Adaptive(Box::new(hazard), self.nodes.clone())
    }

    /// `begins` is told the time of each save that the rule begins.
    pub(super) fn replay(&self, mut rule: Rule, mut begins: impl FnMut(f64)) -> Run {
        let Setup { save_s, restart_s, length_s, .. } = self.setup;
        let first = self.events[0].0;
        // When the work that is not saved began, or will; and the work in a save that is under way.
        let (mut since, mut saving_s) = (first, None);
        let (mut run, mut now, mut last_hit, mut hits) = (Run::default(), first, first, 0.0);
        for &(time, node, kind) in &self.events {
            while since <= time {
                now = now.max(since);
                let mean_uptime_s = (now - first) / f64::max(hits, 1.0);
                let saved = saving_s
                    .take()
                    .inspect(|work_s| (run.saved_s, run.saves) = (run.saved_s + work_s, run.saves + 1.0));
                let view = View {
                    now,
                    save_s,
                    unsaved_s: now - since,
                    saved_s: run.saved_s,
                    length_s,
                    uptime_s: since - last_hit,
                    mean_uptime_s,
                };
                if saved.is_some() {
                    rule.saved(&view);
                }
                // Between events a hazard only falls, so no save is due before this.
                let due = now.max(since + rule.interval_s(&view));
                let end = length_s.map_or(f64::MAX, |length_s| since + view.left_s(length_s));
                if due.min(end) > time {
                    break;
                } else if end <= due {
                    run.saved_s = run.saved_s + end - since;
                    since = end;
                } else if due > now + 1.0 && matches!(rule, Rule::Adaptive(..)) {
                    now = due;
                } else {
                    begins(due);
                    saving_s = Some(due - since);
                    since = due + save_s;
                }
            }
            now = time;
            match (kind, &mut rule) {
                (Kind::Repair, Rule::Adaptive(hazard, _)) => hazard.repaired(time, node),
                (Kind::Failure { is_warned: false, .. }, Rule::Adaptive(hazard, _)) => {
                    hazard.failed(time, &node)
                }
                _ => {}
            }
            if let Kind::Failure { hits: true, is_warned } = kind {
                let began = saving_s.take().map_or(since, |work_s| since - save_s - work_s);
                if is_warned && began < time - save_s {
                    run.saved_s = run.saved_s + time - save_s - began;
                    run.saves += 1.0;
                }
                since = time + restart_s;
                last_hit = time;
                hits += 1.0;
            }
        }
        run
    }

    fn compare(&self) -> [Run; NAMES.len()] {
        let (interval_s, optimum_s) = (self.setup.interval_s, daly(self.setup.save_s, self.mtbf_s()));
        let replay = |rule| self.replay(rule, |_| ());
        let tried = (-SEARCH_STEPS..=SEARCH_STEPS)
            .map(|step| optimum_s * 4f64.powf(f64::from(step) / f64::from(SEARCH_STEPS)));
        let best = tried
            .chain([interval_s])
            .map(|it| replay(Rule::Fixed(it)))
            .max_by(|a, b| a.saved_s.total_cmp(&b.saved_s));
        [
            replay(self.adaptive()),
            replay(Rule::Fixed(interval_s)),
            replay(Rule::Fixed(optimum_s)),
            best.unwrap_or_default(),
            replay(Rule::LastFailure(interval_s)),
            replay(Rule::MeanFailure { step_s: interval_s, interval_s }),
        ]
    }
}

const NAMES: [&str; 6] = ["adaptive", "fixed", "daly", "best-fixed", "last-failure", "mean-failure"];

/// Each rule's mean over the draws.
pub fn compare(failures: &[Failure], setup: Setup) -> Vec<Score> {
    let (mut totals, mut length_s): ([Run; NAMES.len()], _) = (Default::default(), 0.0);
    for trace in (0..setup.draws).map(|draw| Trace::draw(failures, setup, draw)) {
        length_s += trace.length_s();
        for (total, run) in totals.iter_mut().zip(trace.compare()) {
            *total = Run { saved_s: total.saved_s + run.saved_s, saves: total.saves + run.saves };
        }
    }
    let result = |(name, Run { saved_s, saves })| Score {
        name,
        waste: 1.0 - saved_s / length_s,
        saving: saves * setup.save_s / length_s,
        mean_interval_s: (saves > 0.0).then(|| saved_s / saves),
    };
    NAMES.into_iter().zip(totals).map(result).collect()
}
