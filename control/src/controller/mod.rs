//! Decides on actions and placements. It is a pure state machine: time and input go in, and [`Effect`]s come out.
//!
//! Every collector has one, and all of them follow the journal and the nodes. The one that holds the leadership begins
//! a term, and it alone decides. Its `policies` propose actions, the `guards` may withhold them, the tracker in `actions`
//! follows them to their ends, and the `scheduler` gives jobs their nodes. Each works from what the [`ClusterState`] and
//! the [`Liveness`] say now, so a successor carries on where its predecessor stopped.
//!
//! Invariants:
//! - An order leaves only after its decision has come back from the journal in the same term, and has been stored.
//! - Only live evidence leads to an action. Reading the journal rebuilds state and starts none.
//! - A job has one action at a time, and each action has a deadline.

mod actions;
mod capacity;
mod colleagues;
mod context;
mod guards;
mod lengths;
mod liveness;
mod members;
mod policies;
mod power;
mod replicas;
mod rules;
mod scheduler;
#[cfg(test)]
mod tests;

use std::time::Duration;

use relume_analytics::queue::power::Headroom;
use relume_protocol::event::{Entry, Event, EventKind};
use relume_protocol::frame::Skipped;

use crate::cluster::{ClusterState, Job};
use crate::health::{CollectorReport, Health, Summary};
use crate::predictors::Predictors;
use actions::ActionTracker;
use capacity::Capacity;
pub use colleagues::Colleagues;
use context::{Context, Output};
pub use context::{Effect, Now};
pub use lengths::Lengths;
pub use liveness::{Beater, Heartbeat, Liveness};
pub use policies::peers::SILENT_AFTER;
use policies::{
    Adoptions, Comparisons, Drains, FindingAges, Planner, Strains, Takeovers, alerts, findings, incidents,
    peers, requests,
};
pub use power::{Draws, SitePower};
pub use rules::Rules;
use scheduler::Scheduler;

/// How often the controller wants an [`Input::Tick`].
pub const TICK: Duration = Duration::from_secs(1);
/// A collector that has the leadership and not the term campaigns again after this long.
const CAMPAIGN_EVERY: Duration = Duration::from_secs(3);

/// Reconciling goes through every running job and node, so on a large site one pass serves several events.
const REST_FOR_EACH: Duration = Duration::from_micros(20);
const SHORTEST_REST: Duration = Duration::from_millis(10);
/// Of a collector's start. A job that has not been adopted by then may never be.
const ADOPTED_WITHIN: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum Input {
    /// The entry that [`Controller::restore`] has just accepted.
    Recorded(Entry),
    CaughtUp,
    /// Whether this collector holds the journal's partition.
    Leadership(bool),
    /// Whether the local copy of the journal is taking entries.
    Storing(bool),
    Health(Health),
    Heartbeat(Beater, Heartbeat),
    Tick,
}

/// The parts that decide. Each term begins with new ones.
#[derive(Default)]
struct Deciders {
    actions: ActionTracker,
    capacity: Capacity,
    scheduler: Scheduler,
    ages: FindingAges,
    comparisons: Comparisons,
    adoptions: Adoptions,
    takeovers: Takeovers,
    drains: Drains,
    planner: Planner,
    strains: Strains,
}

pub struct Controller {
    pub cluster: ClusterState,
    pub predictors: Predictors,
    pub liveness: Liveness,
    pub rules: Rules,
    pub colleagues: Colleagues,
    pub draws: Draws,
    /// Why this collector could not act just now, as its caller has found. It is reported, and sways no decision.
    pub impediment: Option<String>,
    /// Equal among collectors that decide alike.
    pub settings_hash: u64,
    name: String,
    output: Output,
    /// The entry that was last restored came from a runner that no longer had its job.
    is_last_stray: bool,
    is_caught_up: bool,
    has_leadership: bool,
    is_storing: bool,
    campaign_at: Duration,
    /// The term that this collector leads.
    term: Option<u64>,
    reconciled_at: Duration,
    /// See [`Context::is_repeat_due`].
    is_repeat_due: bool,
    deciders: Deciders,
}

impl Controller {
    pub fn new(name: String, rules: Rules, random: u64) -> Self {
        Self {
            cluster: ClusterState::default(),
            predictors: Predictors::default(),
            liveness: Liveness::default(),
            rules,
            colleagues: Colleagues::default(),
            draws: Draws::default(),
            impediment: None,
            settings_hash: 0,
            name,
            output: Output::new(random),
            is_last_stray: false,
            is_caught_up: false,
            has_leadership: false,
            is_storing: true,
            campaign_at: Duration::ZERO,
            term: None,
            reconciled_at: Duration::ZERO,
            is_repeat_due: false,
            deciders: Deciders::default(),
        }
    }

    pub fn is_leading(&self) -> bool {
        self.term.is_some()
    }

    pub fn is_caught_up(&self) -> bool {
        self.is_caught_up
    }

    /// What this collector tells the others of itself.
    pub fn report(&self) -> CollectorReport {
        let impediment = match &self.impediment {
            Some(cause) => Some(cause.clone()),
            None if !self.is_caught_up => Some("it is still reading the journal".into()),
            None if !self.is_storing => Some("it cannot write its copy of the journal".into()),
            None => None,
        };
        let (collector, mode, settings_hash) = (self.name.clone(), self.rules.mode, self.settings_hash);
        CollectorReport {
            collector,
            run: self.output.random,
            term: self.term,
            mode,
            settings_hash,
            impediment,
        }
    }

    /// The report of the collector that is seen at work as the controller, or why none is.
    pub fn in_charge(&self, now: Now) -> Result<CollectorReport, String> {
        self.colleagues.in_charge(now.monotonic, self.report(), &self.cluster)
    }

    /// One collector speaks for the site, so that a sum over all of them counts nothing twice. Between terms it is the
    /// last controller, as long as it hears the nodes, and so would hear of a successor.
    pub fn speaks_for_site(&self, now: Now) -> bool {
        let was_last =
            self.is_caught_up && self.cluster.controller.as_ref().is_none_or(|name| *name == self.name);
        self.is_leading() || (was_last && !self.liveness.flow_after(now.monotonic, Duration::ZERO).is_zero())
    }

    /// `None` in an hour without a power budget.
    pub fn power(&self, now: Now) -> Option<(SitePower, Option<Headroom>)> {
        power::assess(&self.cluster, &self.liveness, &self.rules, &self.draws, now)
    }

    /// In how many seconds a queued job's reservation begins, if it has one.
    pub fn start_in_s(&self, job: &Job) -> Option<f64> {
        self.term?;
        self.deciders.scheduler.start_in_s(job)
    }

    /// Takes the state as of some place in the journal, from which the journal is then read on.
    pub fn start_from(&mut self, cluster: ClusterState, predictors: Predictors) {
        self.cluster = cluster;
        self.predictors = predictors;
        self.term = None;
        self.is_caught_up = false;
        self.output.unread = None;
    }

    /// Folds in a journal entry. By itself that has no effect.
    pub fn restore(&mut self, entry: &Entry) -> Result<(), Skipped> {
        let is_own = self.output.origin.wrote(entry) && !self.cluster.has_read(entry);
        self.is_last_stray = !self.cluster.is_of_current_placement(entry);
        let applied = self.predictors.apply(&mut self.cluster, entry);
        self.output.unread.take_if(|last| is_own && *last == entry.sequence);
        if let (true, Err(_), EventKind::ActionStarted(action)) = (is_own, applied, &entry.event.what) {
            self.deciders.actions.discard(&action.id);
        }
        self.term.take_if(|term| *term != self.cluster.term);
        applied
    }

    pub fn step(&mut self, now: Now, input: Input) -> Vec<Effect> {
        match input {
            Input::CaughtUp => self.is_caught_up = true,
            Input::Leadership(has_leadership) => {
                self.has_leadership = has_leadership;
                if !has_leadership {
                    self.term = None;
                }
            }
            Input::Storing(is_storing) => self.is_storing = is_storing,
            Input::Recorded(entry) => self.recorded(now, &entry),
            Input::Health(Health::Report(report)) => self.liveness.take_report(now.monotonic, report),
            Input::Health(Health::Unchanged(word)) => self.liveness.take_unchanged(now.monotonic, word),
            Input::Health(Health::Collector(report)) => self.colleagues.take(now.monotonic, report),
            Input::Health(Health::Summary(summary)) => {
                let summary = self.liveness.take_summary(now.monotonic, summary);
                if summary.is_live && summary.load.power_watts.is_some() {
                    self.draws.learn(&self.cluster, &summary);
                }
                self.if_leading(now, |deciders, context| deciders.weigh(context, &summary));
            }
            Input::Heartbeat(beater, read) => self.liveness.take_heartbeat(now.monotonic, beater, read),
            Input::Tick => {
                self.liveness.forget(now.monotonic);
                self.output.wants_reconcile = true;
                self.is_repeat_due = true;
            }
        }
        if self.output.unread.is_none() && self.is_caught_up && self.has_leadership {
            if self.is_leading() { self.reconcile_if_due(now) } else { self.campaign(now) }
        }
        std::mem::take(&mut self.output.effects)
    }

    fn if_leading(&mut self, now: Now, decide: impl FnOnce(&mut Deciders, &mut Context)) {
        let Some(term) = self.term else { return };
        let mut context = Context {
            cluster: &self.cluster,
            predictors: &self.predictors,
            liveness: &self.liveness,
            rules: &self.rules,
            draws: &self.draws,
            now,
            term,
            is_storing: self.is_storing,
            is_repeat_due: self.is_repeat_due,
            output: &mut self.output,
        };
        decide(&mut self.deciders, &mut context);
    }

    fn reconcile_if_due(&mut self, now: Now) {
        let rest = REST_FOR_EACH
            * (self.cluster.index.active.len() + self.cluster.index.lines.len() + self.cluster.nodes.count())
                as u32;
        // A tick brings a pass in any case, and one between two ticks needs its rest on either side.
        let has_rested =
            (now.monotonic >= self.reconciled_at + rest && 2 * rest <= TICK) || rest < SHORTEST_REST;
        if self.output.wants_reconcile && (self.is_repeat_due || has_rested) {
            self.output.wants_reconcile = false;
            self.reconciled_at = now.monotonic;
            self.if_leading(now, Deciders::reconcile);
            self.is_repeat_due = false;
        }
    }

    fn campaign(&mut self, now: Now) {
        if now.monotonic >= self.campaign_at {
            self.campaign_at = now.monotonic + CAMPAIGN_EVERY;
            let what =
                EventKind::ControllerElected { term: self.cluster.term + 1, collector: self.name.clone() };
            self.output.record(Event { time: now.time, what, about: None }, None);
        }
    }

    fn recorded(&mut self, now: Now, entry: &Entry) {
        match &entry.event.what {
            EventKind::ControllerElected { term, .. }
                if self.output.origin.wrote(entry) && self.has_leadership =>
            {
                self.term = Some(*term);
                self.is_repeat_due = true;
                self.if_leading(now, Deciders::begin_term);
            }
            // Time for a rival that has lost the leadership to learn so.
            EventKind::ControllerElected { .. } => self.campaign_at = now.monotonic + CAMPAIGN_EVERY,
            _ if self.is_last_stray => {}
            _ => self.if_leading(now, |deciders, context| deciders.follow(context, entry)),
        }
    }
}

impl Deciders {
    fn begin_term(&mut self, context: &mut Context) {
        *self = Self {
            actions: ActionTracker::inheriting(context),
            ages: FindingAges::inheriting(context.cluster),
            ..Self::default()
        };
        context.output.wants_reconcile = true;
        requests::expire(context);
    }

    fn weigh(&mut self, context: &mut Context, summary: &Summary) {
        context.output.wants_reconcile |= context.cluster.nodes.get(&summary.node).is_none();
        self.ages.uphold(context.now.monotonic, &summary.open_findings, 10 * summary.interval);
        if summary.is_live {
            self.adoptions.weigh(context, summary);
            self.strains.weigh(context, summary);
            self.comparisons.compare_ranks(context, summary);
            findings::weigh(context, &mut self.actions, &mut self.capacity, &self.ages, summary);
        }
    }

    fn follow(&mut self, context: &mut Context, entry: &Entry) {
        match &entry.event.what {
            EventKind::ActionRequested { .. }
            | EventKind::AlertReceived(_)
            | EventKind::JobSubmitted(_)
            | EventKind::PlacementEnded { .. } => context.output.wants_reconcile = true,
            EventKind::CancelRequested { .. } => {
                context.output.wants_reconcile = true;
                let job =
                    entry.event.about.as_ref().and_then(|about| context.cluster.jobs.get(&about.job_id));
                for job in job.into_iter().flat_map(|job| context.cluster.open_parts(job).chain([job])) {
                    policies::order_cancel(context, &job.about.job_id);
                }
            }
            EventKind::JobPlaced { .. }
            | EventKind::MembersChosen { .. }
            | EventKind::ActionStarted(_)
            | EventKind::JobFinished { .. }
            | EventKind::JobAdopted(_) => {
                context.output.wants_reconcile |= entry.in_term.is_some() || entry.in_placement.is_some();
                self.takeovers.follow(entry);
                self.actions.follow(context, entry);
            }
            _ => self.actions.follow(context, entry),
        }
    }

    /// Compares what is with what should be. The order is one of priority: free slots, and a job's one action, go first
    /// to what people ask for, then to jobs that have lost their runners, to the queue, to drains and last to alerts.
    fn reconcile(&mut self, context: &mut Context) {
        let Self {
            actions,
            capacity,
            scheduler,
            ages,
            comparisons,
            adoptions,
            takeovers,
            drains,
            planner,
            strains,
        } = self;
        adoptions.forget(context.now.monotonic);
        strains.forget(context.now.monotonic);
        actions.expire(context);
        comparisons.compare_nodes(context, ages);
        ages.close_stale_findings(context);
        incidents::reconcile(context, ages);
        capacity.count(context);
        // Until then it would not know which nodes are free, nor which jobs run already.
        let knows_nodes = !context.liveness.is_gathering(context.now.monotonic);
        if knows_nodes {
            requests::answer(context, actions, capacity);
        }
        peers::reconcile(context, actions, capacity, ages);
        takeovers.reconcile(context, actions, capacity);
        // A queued job may be one of those that are about to be adopted, submitted again.
        let awaits_adoptions = !capacity.unrecorded.jobs.is_empty()
            && context.liveness.has_listened_less(context.now.monotonic, ADOPTED_WITHIN);
        if knows_nodes && !awaits_adoptions {
            scheduler.place_queue(context, actions, capacity);
        }
        drains.reconcile(context, actions, capacity);
        alerts::reconcile(context, actions, capacity, ages);
        planner.reconcile(context, scheduler);
    }
}
