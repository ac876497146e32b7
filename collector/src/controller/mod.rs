//! Decides on actions and placements. It is a pure state machine: time and input go in, and [`Effect`]s come out.
//!
//! Every collector has one, and all of them follow the journal and the nodes. The one that holds the seat begins a
//! term, and it alone decides. Most decisions come from a look at what the [`Roster`] and the [`Sight`] say now, so
//! a successor carries on where its predecessor stopped.
//!
//! Invariants:
//! - An order leaves only after its decision has come back from the journal in the same term, and has been stored.
//! - Only live evidence leads to an action. Reading the journal rebuilds state and starts none.
//! - A job has one action at a time, and each action has a deadline.

mod actions;
mod alerts;
mod comparisons;
mod drains;
mod findings;
mod guards;
mod incident;
mod peers;
mod placing;
mod planning;
mod policy;
mod queueing;
mod requests;
mod sight;
mod takeover;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use relume_protocol::command::ToAgent;
use relume_protocol::config::{Guards, Mode, Modes};
use relume_protocol::event::{ActionKind, Entry, Event, JobRef, Origin, What};
use relume_protocol::frame::Skipped;
use relume_protocol::id::{FindingId, JobId, NodeName};

use crate::health::Health;
use crate::roster::Roster;
use actions::{Handled, Open};
pub use peers::SILENT_AFTER;
use placing::Vacancy;
pub use sight::{Heartbeat, Sight};

/// How often the controller wants an [`Input::Tick`].
pub const TICK: Duration = Duration::from_secs(1);
/// A collector that has the seat and not the term bids again after this long.
const BID_EVERY: Duration = Duration::from_secs(3);

/// A look goes through every job, so on a large site the events between two ticks share a few.
const REST_PER_JOB: Duration = Duration::from_micros(10);
const SHORTEST_REST: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub monotonic: Duration,
    /// To stamp events with, and for the guards that must outlast a collector. No node's clock takes part.
    pub time: Timestamp,
}

impl Now {
    /// Another collector's clock may be ahead of ours, so a time just ahead is recent too.
    pub fn is_within(&self, span: Duration, of: Timestamp) -> bool {
        self.time.duration_since(of).unsigned_abs() < span
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub mode: Mode,
    pub modes: Modes,
    pub guards: Guards,
}

impl Rules {
    pub fn of_mode(mode: Mode) -> Self {
        Self { mode, modes: Modes::default(), guards: Guards::default() }
    }
}

#[derive(Debug)]
pub enum Input {
    /// The entry that [`Controller::restore`] has just accepted.
    Recorded(Entry),
    CaughtUp,
    /// Whether this collector holds the journal's partition.
    Seat(bool),
    /// Whether the local copy of the journal is taking entries.
    Storing(bool),
    Health(Health),
    Heartbeat {
        job: JobId,
        placement: u32,
        read: Heartbeat,
    },
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    /// In order, and however long it takes.
    Record(Entry),
    Send {
        node: NodeName,
        message: ToAgent,
    },
    /// Answer with [`Input::Heartbeat`] if the store can be read.
    Probe {
        job: JobId,
        placement: u32,
    },
}

/// What a controller knows only for the length of its term.
#[derive(Default)]
struct Term {
    number: u64,
    open: BTreeMap<JobId, Open>,
    /// By the id of a finding, a job or a node.
    handled: HashMap<(String, ActionKind), Handled>,
    checkpoint_again_at: HashMap<JobId, Duration>,
    /// When each open finding was first seen, and when a diagnoser last upheld it.
    findings: HashMap<FindingId, (Duration, Duration)>,
    /// The findings that were open when the term began, and so are of unknown age.
    inherited: HashSet<FindingId>,
    /// Since when a live node has not reported a runner for the job.
    absent_since: HashMap<JobId, Duration>,
    /// As of the last look, less what has been given away since.
    vacancies: Vec<Vacancy>,
    /// In how many seconds each reservation of the last look begins.
    starts: HashMap<JobId, f64>,
    plan_at: Duration,
    comparisons: comparisons::Comparisons,
}

pub struct Controller {
    pub roster: Roster,
    pub sight: Sight,
    pub rules: Rules,
    name: String,
    origin: Origin,
    random: u64,
    decisions: u64,
    /// The number of its last entry, until that has come back. Only then does the roster show what it has decided.
    unread: Option<u64>,
    /// The entry that was last restored came from a runner that no longer had its job.
    is_last_stray: bool,
    is_caught_up: bool,
    has_seat: bool,
    is_storing: bool,
    bid_at: Duration,
    is_leading: bool,
    wants_look: bool,
    looked_at: Duration,
    /// What has not been done yet is ordered again once in a tick.
    is_repeat_due: bool,
    term: Term,
    now: Now,
    effects: Vec<Effect>,
}

impl Controller {
    pub fn new(name: String, rules: Rules, random: u64) -> Self {
        Self {
            roster: Roster::default(),
            sight: Sight::default(),
            rules,
            name,
            origin: Origin::new("controller", random),
            random,
            decisions: 0,
            unread: None,
            looked_at: Duration::ZERO,
            is_repeat_due: false,
            is_last_stray: false,
            is_caught_up: false,
            has_seat: false,
            is_storing: true,
            bid_at: Duration::ZERO,
            is_leading: false,
            wants_look: false,
            term: Term::default(),
            now: Now::default(),
            effects: Vec::new(),
        }
    }

    pub fn is_leading(&self) -> bool {
        self.is_leading
    }

    /// One collector speaks for the site, so that a sum over all of them counts nothing twice. Between terms it is the
    /// last controller, as long as it hears the nodes, and so would hear of a successor.
    pub fn speaks_for_site(&self, now: Now) -> bool {
        let was_last =
            self.is_caught_up && self.roster.controller.as_ref().is_none_or(|name| *name == self.name);
        self.is_leading || (was_last && !self.sight.flow_after(now.monotonic, Duration::ZERO).is_zero())
    }

    /// Folds in a journal entry. By itself that has no effect.
    pub fn restore(&mut self, entry: &Entry) -> Result<(), Skipped> {
        let is_own = self.origin.wrote(entry) && !self.roster.has_read(entry);
        self.is_last_stray = !self.roster.is_of_current_placement(entry);
        let applied = self.roster.apply(entry);
        self.unread.take_if(|last| is_own && *last == entry.sequence);
        if let (true, Err(_), What::ActionStarted(action)) = (is_own, applied, &entry.event.what) {
            self.term.open.retain(|_, open| open.action.id != action.id);
        }
        self.is_leading &= self.roster.term == self.term.number;
        applied
    }

    pub fn step(&mut self, now: Now, input: Input) -> Vec<Effect> {
        self.now = now;
        match input {
            Input::CaughtUp => self.is_caught_up = true,
            Input::Seat(has_seat) => {
                (self.has_seat, self.is_leading) = (has_seat, self.is_leading && has_seat)
            }
            Input::Storing(is_storing) => self.is_storing = is_storing,
            Input::Recorded(entry) => self.recorded(entry),
            Input::Health(Health::Report(report)) => self.sight.take_report(now.monotonic, report),
            Input::Health(Health::Summary(summary)) => {
                let summary = self.sight.take_summary(now.monotonic, summary);
                if self.is_leading {
                    self.wants_look |= self.roster.nodes.get(&summary.node).is_none();
                    self.weigh(&summary);
                }
            }
            Input::Heartbeat { job, placement, read } => {
                self.sight.take_heartbeat(now.monotonic, job, placement, read)
            }
            Input::Tick => {
                self.sight.forget(now.monotonic);
                (self.wants_look, self.is_repeat_due) = (true, true);
            }
        }
        let rest = REST_PER_JOB * self.roster.jobs.len() as u32;
        if self.unread.is_none() && self.is_caught_up && self.has_seat {
            if !self.is_leading {
                self.bid();
            } else if self.wants_look
                && (self.is_repeat_due || now.monotonic >= self.looked_at + rest || rest < SHORTEST_REST)
            {
                self.look();
            }
        }
        std::mem::take(&mut self.effects)
    }

    fn bid(&mut self) {
        if self.now.monotonic >= self.bid_at {
            self.bid_at = self.now.monotonic + BID_EVERY;
            self.record(
                What::ControllerElected { term: self.roster.term + 1, collector: self.name.clone() },
                None,
            );
        }
    }

    fn record(&mut self, what: What, about: Option<JobRef>) {
        let in_term = self.is_leading.then_some(self.term.number);
        let entry = self.origin.stamp(Event { time: self.now.time, what, about });
        self.unread = Some(entry.sequence);
        self.effects.push(Effect::Record(Entry { in_term, ..entry }));
    }

    fn recorded(&mut self, entry: Entry) {
        match &entry.event.what {
            What::ControllerElected { term, .. } if self.origin.wrote(&entry) && self.has_seat => {
                (self.is_leading, self.wants_look) = (true, true);
                let inherited = self.roster.findings.keys().cloned().collect();
                self.term = Term { number: *term, inherited, ..Term::default() };
                self.inherit_actions();
                self.expire_requests();
            }
            // Time for a rival that has lost the seat to learn so.
            What::ControllerElected { .. } => self.bid_at = self.now.monotonic + BID_EVERY,
            _ if !self.is_leading || self.is_last_stray => {}
            What::ActionRequested { .. }
            | What::AlertReceived(_)
            | What::JobSubmitted(_)
            | What::PlacementEnded { .. } => self.wants_look = true,
            What::CancelRequested { .. } => {
                self.wants_look = true;
                entry.event.about.iter().for_each(|about| self.order_cancel(&about.job_id));
            }
            What::JobPlaced { .. } | What::ActionStarted(_) | What::JobFinished { .. } => {
                self.wants_look |= entry.in_term.is_some() || entry.in_placement.is_some();
                self.follow(entry);
            }
            _ => self.follow(entry),
        }
    }

    /// Compares what is with what should be.
    fn look(&mut self) {
        (self.wants_look, self.looked_at) = (false, self.now.monotonic);
        self.expire_actions();
        self.compare_nodes();
        self.close_stale_findings();
        self.judge_incident();
        self.count_vacancies();
        self.answer_requests();
        self.tend_peers();
        self.tend_runners();
        self.place_queue();
        self.tend_drains();
        self.tend_alerts();
        self.look_ahead();
        self.is_repeat_due = false;
    }
}
