//! Follows each action: past the guards, into the journal, out as an order, and to its end or its deadline.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use relume_analytics::diagnoser::{Assessment, Symptom};
use relume_protocol::command::{AgentCommand, Command, Expiry, ToAgent};
use relume_protocol::event::{Action, ActionKind, Actor, Entry, EventKind, JobRef, Outcome, Reason, Refusal};
use relume_protocol::id::{ActionId, AlertId, FindingId, JobId, NodeName};

use super::capacity::Capacity;
use super::context::Context;
use super::guards::{self, Case};
use super::liveness::ORDER_LIFE;
use super::members;
use crate::cluster::{Job, is_counted};

/// Beyond its save, an action has this long for each sign that a runner is at work on it.
const ACTION_WITHIN: Duration = Duration::from_secs(30);
const SHORTEST_SAVE_DEADLINE: Duration = Duration::from_secs(30);
/// For a job whose saves have not been timed.
const FIRST_SAVE_WITHIN: Duration = Duration::from_secs(60);
/// Between two precautionary checkpoints of one job.
const CHECKPOINT_COOLDOWN: Duration = Duration::from_secs(600);

/// What an automatic action is for. What was tried or refused for one cause holds up no action for another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    Finding(FindingId),
    /// With the job, unless the alert calls for a drain.
    Alert(AlertId, Option<JobId>),
    /// The job's node is drained.
    Evacuation(JobId),
    Preemption(JobId),
    Takeover(JobId),
    RepeatedLoss(NodeName),
}

impl Cause {
    fn of_job(job: &JobId) -> [Self; 3] {
        [Self::Evacuation, Self::Preemption, Self::Takeover].map(|cause| cause(job.clone()))
    }

    /// Those that may have led to an action that the journal has.
    fn behind(action: &Action, about: Option<&JobRef>) -> Vec<Self> {
        match (&action.finding, &action.alert, about) {
            (Some(finding), ..) => vec![Self::Finding(finding.clone())],
            (_, Some(alert), _) => vec![Self::Alert(alert.clone(), about.map(|about| about.job_id.clone()))],
            (_, _, Some(about)) => Self::of_job(&about.job_id).into(),
            (_, _, None) => vec![Self::RepeatedLoss(action.node.clone())],
        }
    }
}

/// An action that a policy wants.
pub struct Wanted<'a> {
    pub cause: Cause,
    pub about: Option<&'a JobRef>,
    pub action: Action,
    pub evidence: Option<(&'a Symptom, &'a Assessment)>,
    /// Many jobs hang, and their common cause may be this action's too.
    pub is_incident: bool,
}

impl<'a> Wanted<'a> {
    pub fn new(cause: Cause, about: Option<&'a JobRef>, action: Action) -> Self {
        Self { cause, about, action, evidence: None, is_incident: false }
    }
}

/// An action of the controller's on a job, that has not ended.
pub struct Open {
    pub about: JobRef,
    pub action: Action,
    /// Samples in a row in which the job's memory was not rising.
    pub calm_samples: u32,
    deadline: Duration,
    /// Set until the order has left.
    unsent: Option<Expiry>,
    /// A person's order that has left, and until when it is repeated. No evidence can go stale beneath it, and its
    /// runner may be between two agents.
    repeated: Option<(Entry, Duration)>,
    /// Its `action_started` has come back from the journal.
    is_read: bool,
}

/// How one kind of action has fared for one cause.
#[derive(Default)]
pub struct Tries {
    pub count: u32,
    pub retry_at: Duration,
    /// Each is recorded once.
    refusals: Vec<Refusal>,
}

#[derive(Default)]
pub struct ActionTracker {
    open: BTreeMap<JobId, Open>,
    tries: HashMap<(Cause, ActionKind), Tries>,
    checkpoint_again_at: HashMap<JobId, Duration>,
}

impl ActionTracker {
    /// An earlier term's actions are not ordered again, and get a deadline.
    pub fn inheriting(context: &Context) -> Self {
        let mut tracker = Self::default();
        for job in context.cluster.active() {
            if let Some(action) = job.actions.iter().find(|action| action.actor != Actor::Runner) {
                tracker.track(context.now.monotonic, &job.about, action).is_read = true;
            }
        }
        tracker
    }

    pub fn open(&self) -> impl Iterator<Item = &Open> {
        self.open.values()
    }

    pub fn open_for(&self, job: &JobId) -> Option<&Open> {
        self.open.get(job)
    }

    pub fn open_for_mut(&mut self, job: &JobId) -> Option<&mut Open> {
        self.open.get_mut(job)
    }

    pub fn is_busy(&self, job: &Job) -> bool {
        self.open.contains_key(&job.about.job_id) || !job.actions.is_empty() || job.cancel.is_some()
    }

    pub fn tries(&mut self, cause: &Cause, kind: ActionKind) -> &mut Tries {
        self.tries.entry((cause.clone(), kind)).or_default()
    }

    /// Whether the last try was too recent for another.
    pub fn is_resting(&self, now: Duration, cause: &Cause, kind: ActionKind) -> bool {
        self.tries.get(&(cause.clone(), kind)).is_some_and(|tries| now < tries.retry_at)
    }

    pub fn forget(&mut self, cause: &Cause, kind: ActionKind) {
        self.tries.remove(&(cause.clone(), kind));
    }

    fn forget_causes(&mut self, causes: &[Cause]) {
        for cause in causes {
            for &kind in ActionKind::ALL {
                self.forget(cause, kind);
            }
        }
    }

    pub fn forget_alerts_but(&mut self, is_kept: impl Fn(&AlertId) -> bool) {
        self.tries.retain(|(cause, _), _| !matches!(cause, Cause::Alert(alert, _) if !is_kept(alert)));
    }

    pub fn remembers_tries(&self) -> bool {
        !self.tries.is_empty()
    }

    /// In an incident the jobs save one at a time, so as not to add to the trouble.
    pub fn may_take_precaution(&self, context: &Context, job: &JobId) -> bool {
        let is_cooling = self.checkpoint_again_at.get(job).is_some_and(|&at| context.now.monotonic < at);
        let is_another_saving = || self.open().any(|open| open.action.action == ActionKind::Checkpoint);
        !(is_cooling || (context.cluster.incident.is_some() && is_another_saving()))
    }

    /// One cause gets one precautionary checkpoint.
    pub fn took_precaution(&mut self, now: Duration, cause: &Cause, job: &JobId) {
        self.tries(cause, ActionKind::Checkpoint).retry_at = Duration::MAX;
        self.checkpoint_again_at.insert(job.clone(), now + CHECKPOINT_COOLDOWN);
    }

    /// Starts an automatic action unless a guard objects, and returns whether it has started.
    pub fn decide(&mut self, context: &mut Context, capacity: &mut Capacity, wanted: Wanted) -> bool {
        let Wanted { cause, about, mut action, evidence, is_incident } = wanted;
        let cluster = context.cluster;
        let approval = cluster.approvals.values().find(|it| {
            (it.action.action, &it.action.node, &it.action.finding, &it.action.alert, it.event.about.as_ref())
                == (action.action, &action.node, &action.finding, &action.alert, about)
        });
        let job = about.and_then(|about| cluster.jobs.get(&about.job_id));
        let unread = self.open().filter(|open| !open.is_read && is_counted(&open.action, Some(&open.about)));
        let spending = cluster.budget.spending(context.now.time, unread.map(|open| &open.about));
        let case = Case {
            action: &action,
            job,
            evidence,
            cluster,
            mode: context.rules.mode_of(action.action, job),
            limits: &context.rules.guards,
            spending: &spending,
            actions_per_user: context.rules.actions_per_user(),
            is_incident: is_incident && action.action != ActionKind::Checkpoint,
            is_approved: approval.is_some_and(|it| it.is_granted == Some(true)),
            is_storing: context.is_storing,
            now: context.now,
        };
        let Some((refusal, detail)) = guards::objection(&case) else {
            if let Some(approval) = approval {
                action.id = approval.action.id.clone();
            }
            self.begin(context, capacity, about, action);
            return true;
        };
        if refusal == Refusal::ApprovalRequired && approval.is_some() {
            return false;
        }
        if refusal == Refusal::BreakerOpen && !cluster.is_breaker_open && guards::is_site_spent(&case) {
            let limit = context.rules.guards.max_actions_per_hour;
            let detail = format!("{limit} automatic actions have started within an hour");
            context.record(EventKind::BreakerOpened { detail }, None);
        }
        let refusals = &mut self.tries(&cause, action.action).refusals;
        if !refusals.contains(&refusal) {
            refusals.push(refusal);
            context.record(action.withheld(refusal, detail), about);
        }
        false
    }

    pub fn begin(
        &mut self,
        context: &mut Context,
        capacity: &mut Capacity,
        about: Option<&JobRef>,
        action: Action,
    ) {
        if let Some(about) = about {
            if let Some((to, job)) = action.to.as_ref().zip(context.cluster.jobs.get(&about.job_id)) {
                members::reserve(capacity, job, std::slice::from_ref(to));
            }
            let open = self.track(context.now.monotonic, about, &action);
            if !action.is_takeover() {
                open.unsent = context.liveness.expiry(context.now.monotonic, &action.node);
            }
        }
        context.record(EventKind::ActionStarted(action), about);
    }

    fn track(&mut self, now: Duration, about: &JobRef, action: &Action) -> &mut Open {
        let open = Open {
            about: about.clone(),
            action: action.clone(),
            calm_samples: 0,
            deadline: now + action.save_within().unwrap_or_default() + ACTION_WITHIN,
            unsent: None,
            repeated: None,
            is_read: false,
        };
        self.open.insert(about.job_id.clone(), open);
        self.open.get_mut(&about.job_id).expect("it has just been put there")
    }

    /// The job's runner has been seen at work on its action.
    pub fn extend_deadline(&mut self, now: Duration, job: &JobId) {
        if let Some(open) = self.open.get_mut(job) {
            open.deadline = open.deadline.max(now + ACTION_WITHIN);
        }
    }

    /// The job has reached the node that it was moving to, so the time for its save is no longer needed.
    pub fn renew_deadline(&mut self, now: Duration, job: &JobId) {
        if let Some(open) = self.open.get_mut(job) {
            open.deadline = now + ACTION_WITHIN;
        }
    }

    /// For an action that the journal has not accepted.
    pub fn discard(&mut self, action: &ActionId) {
        self.open.retain(|_, open| open.action.id != *action);
    }

    pub fn stop_tracking(&mut self, job: &JobId) {
        self.open.remove(job);
    }

    /// The end of a run ends the actions that the journal has before it. One that is still on its way there stays open.
    fn stop_tracking_if_read(&mut self, job: &JobId) {
        if self.open.get(job).is_some_and(|open| open.is_read) {
            self.stop_tracking(job);
        }
    }

    /// Takes note of an entry, and passes it on: the job's own record gets all that is said about it.
    pub fn follow(&mut self, context: &mut Context, entry: &Entry) {
        match &entry.event.what {
            EventKind::FindingClosed(finding) => self.forget_causes(&[Cause::Finding(finding.id.clone())]),
            // From here on the cluster's state has the question, and it is asked again if it lapses there.
            EventKind::ActionWithheld(action) if action.reason == Reason::ApprovalRequired => {
                for cause in Cause::behind(action, entry.event.about.as_ref()) {
                    if let Some(tries) = self.tries.get_mut(&(cause, action.action)) {
                        tries.refusals.retain(|refusal| *refusal != Refusal::ApprovalRequired);
                    }
                }
            }
            _ => {}
        }
        let Some(about) = &entry.event.about else { return };
        let job = &about.job_id;
        let open = self.open.get(job);
        let mut expires = None;
        match &entry.event.what {
            EventKind::ActionStarted(action) => {
                expires = self.take_order(context, entry, about, action);
                if expires.is_none() {
                    return;
                }
            }
            EventKind::ActionFinished { action, .. } | EventKind::ActionWithheld(action)
                if open.is_some_and(|open| open.action.id == action.id) =>
            {
                self.stop_tracking(job)
            }
            // The runner has its own deadline for seeing the job resume, if it is this restart that it has carried out.
            EventKind::AttemptStarted { .. } => {
                if let Some(open) = open
                    && open.action.keeps_runner()
                    && open.about.attempt < about.attempt
                {
                    let resuming = context.cluster.jobs.get(job).and_then(|job| job.resuming.as_ref());
                    if resuming.is_none_or(|action| action.id != open.action.id) {
                        let why = "another attempt began first";
                        let finished = EventKind::finished(open.action.clone(), Outcome::Cancelled, why);
                        context.record(finished, Some(&open.about));
                    }
                    self.stop_tracking(job);
                }
            }
            EventKind::JobRequeued { .. } => {
                self.stop_tracking_if_read(job);
                self.forget_causes(&Cause::of_job(job));
            }
            EventKind::JobAdopted(_) => return self.stop_tracking(job),
            EventKind::MembersChosen { .. } | EventKind::StrainMeasured { .. } => return,
            EventKind::JobPlaced { .. } => return self.forget_causes(&Cause::of_job(job)),
            EventKind::JobFinished { .. } => {
                self.stop_tracking_if_read(job);
                self.checkpoint_again_at.remove(job);
                confirm_end(context, entry, about);
                return self.forget_causes(&Cause::of_job(job));
            }
            _ => {}
        }
        if !entry.is_from_runner()
            && let Some(node) = context.cluster.jobs.get(job).and_then(Job::node)
        {
            context.send(node, ToAgent::Command(Command { entry: entry.clone(), expires }));
        }
    }

    /// An `action_started` has come back from the journal. Returns the expiry of its order, if one is to leave now.
    fn take_order(
        &mut self,
        context: &mut Context,
        entry: &Entry,
        about: &JobRef,
        action: &Action,
    ) -> Option<Expiry> {
        let open = self.open.get_mut(&about.job_id).filter(|open| open.action.id == action.id)?;
        if !context.is_storing {
            self.stop_tracking(&about.job_id);
            let withheld = action.clone().withheld(Refusal::NotRecorded, "the journal cannot be written");
            context.record(withheld, Some(about));
            return None;
        }
        open.is_read = true;
        let expires = open.unsent.take();
        let is_repeated = expires.is_some() && action.actor.is_person();
        open.repeated = is_repeated.then(|| (entry.clone(), context.now.monotonic + ORDER_LIFE));
        expires
    }

    pub fn repeat_orders(&self, context: &mut Context) {
        for Open { action, repeated, .. } in self.open() {
            if let Some((entry, until)) = repeated
                && context.now.monotonic < *until
            {
                context.order_runner(&action.node, entry);
            }
        }
    }

    pub fn expire(&mut self, context: &mut Context) {
        let now = context.now.monotonic;
        for (_, Open { about, action, .. }) in self.open.extract_if(.., |_, open| now >= open.deadline) {
            let finished = EventKind::finished(action, Outcome::Failed, "the runner did not report in time");
            context.record(finished, Some(&about));
        }
    }
}

/// A task's runner clears away what it has kept once it hears that its end is recorded. A copy that the controller
/// has ended makes room at once.
fn confirm_end(context: &mut Context, entry: &Entry, about: &JobRef) {
    let Some(job) = context.cluster.jobs.get(&about.job_id).filter(|job| job.part_of.is_some()) else {
        return;
    };
    let Some(node) = job.node() else { return };
    if !entry.is_from_runner() {
        context.order_agent(
            node,
            AgentCommand::Evict { job_id: about.job_id.clone(), placement: job.placement_number() },
        );
    } else if context.is_storing {
        context.send(node, ToAgent::Command(Command { entry: entry.clone(), expires: None }));
    }
}

pub fn save_deadline(job: &Assessment) -> Duration {
    (4 * job.save_time()).max(SHORTEST_SAVE_DEADLINE)
}

/// How long a save of the job may take.
pub fn save_within(&Context { cluster, liveness, now, .. }: &Context, id: &JobId) -> Duration {
    let summary = cluster.jobs.get(id).and_then(|job| liveness.summary(now.monotonic, job.node()?));
    let timed =
        summary.and_then(|it| it.jobs.iter().find(|seen| seen.job.id == *id && seen.job.save_time.is_some()));
    timed.map_or(FIRST_SAVE_WITHIN, save_deadline)
}
