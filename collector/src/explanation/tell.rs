//! The facts that answer "why?" for an incident, a job and a node.

use std::collections::HashSet;

use jiff::Timestamp;
use relume_control::status::words::{ago, core_hours, or_dash, until};
use relume_control::status::{JobStatus, NodeStatus, Status};
use relume_protocol::event::{
    Action, Actor, Event, EventKind, Finding, FindingKind, JobRef, Outcome, Reason, words,
};
use relume_protocol::units::{seconds, size, span};

use super::{Explanation, Incident, SITE, Subject};

/// Of an incident's actions, and of a node's jobs.
const MOST_LISTED: usize = 20;

fn capital(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().map(|first| first.to_uppercase().chain(chars).collect()).unwrap_or_default()
}

/// The heading of the incident that this event opens.
pub fn title(event: &Event) -> String {
    let what = match &event.what {
        EventKind::FindingOpened(finding) => capital(words::kind(finding.kind)),
        EventKind::AlertReceived(alert) => format!("Alert {}", alert.name),
        other => other.action().map_or_else(String::new, |action| capital(words::noun(action.action))),
    };
    let job = event.about.as_ref().map_or_else(String::new, |about| format!(": {}", about.job));
    format!("{what}{job}{}", event.what.node().map_or_else(String::new, |node| format!(" on {node}")))
}

impl Explanation {
    pub(super) fn of_incident(
        incident: &Incident,
        job: Option<JobStatus>,
        status: &Status,
        now: Timestamp,
    ) -> Option<Self> {
        let first = incident.events.iter().find(|event| event.what.id().is_some())?;
        let mut explanation = Self::new(Subject::Incident, &incident.id, title(first));
        let state = if incident.is_over { "over" } else { "still open" };
        explanation.say(
            "Began",
            format!("{} ({}); {state}", first.time.strftime("%Y-%m-%d %H:%M:%S UTC"), ago(first.time, now)),
        );
        if let EventKind::FindingOpened(finding) = &first.what {
            explanation.tell_finding(finding);
        }
        let is_its = |event: &&Event| event.what.cause() == Some(&incident.id);
        explanation.awaiting = status.approvals.iter().filter(is_its).cloned().collect();
        explanation.tell_actions(incident, first);
        if let Some(job) = &job {
            explanation.say(
                "Job",
                format!(
                    "{} ({}) is now {}, in attempt {} on {}",
                    job.job,
                    job.job_id,
                    job.state,
                    job.attempt,
                    job.place()
                ),
            );
            explanation.tell_risk(job, now);
        }
        Some(Self { job, node: first.what.node().cloned(), events: incident.events.clone(), ..explanation })
    }

    fn tell_finding(&mut self, finding: &Finding) {
        self.say("Evidence", &finding.evidence);
        self.say(
            "Culprit",
            finding.culprit.as_ref().map_or_else(|| "no single process".into(), ToString::to_string),
        );
        if let Some(share) = finding.harm.and_then(|harm| harm.lost_share) {
            self.say("Harm", format!("the job lost {} of its time", relume_protocol::units::percent(share)));
        }
        if let Some(left) = finding.harm.and_then(|harm| harm.time_left_s) {
            let what = if finding.kind == FindingKind::MemoryLeak { "memory" } else { "what was left" };
            self.say("Harm", format!("{what} would have run out in {}", span(seconds(left as f64))));
        }
        self.say("Confidence", format!("{:.2}", finding.confidence));
    }

    fn tell_actions(&mut self, incident: &Incident, first: &Event) {
        let mut seen = HashSet::new();
        let is_first =
            |event: &&Event| event.what.action().is_some_and(|action| seen.insert(action.id.clone()));
        let actions: Vec<_> = incident.events.iter().filter(is_first).collect();
        for event in actions.iter().rev().take(MOST_LISTED).rev() {
            let course: Vec<_> =
                incident.events.iter().filter(|it| it.what.id() == event.what.id()).collect();
            let job = if first.about.is_none() { event.about.as_ref() } else { None };
            self.tell_action(&course, &job.map_or_else(String::new, |about| format!(" of {}", about.job)));
        }
        if actions.is_empty() {
            self.say("relume did", format!("nothing: {}", why_nothing(first)));
        }
    }

    fn tell_action(&mut self, course: &[&Event], whose: &str) {
        let started = course.iter().find(|event| matches!(event.what, EventKind::ActionStarted(_)));
        let Some((last, action)) =
            course.last().zip(course.iter().rev().find_map(|event| event.what.action()))
        else {
            return;
        };
        let name = format!("{}{whose} ({})", words::noun(action.action), action.id);
        if let Some(Event { time, what: EventKind::ActionStarted(Action { detail, actor, .. }), .. }) =
            started
        {
            let took = span(seconds(last.time.duration_since(*time).as_secs_f64()));
            let end = match &last.what {
                EventKind::ActionFinished { outcome: Outcome::Cancelled, .. } => {
                    format!("was cancelled: {}", action.detail)
                }
                EventKind::ActionFinished { outcome: Outcome::Unknown, .. } => {
                    format!("was done, and its outcome is unknown: {}", action.detail)
                }
                EventKind::ActionFinished { outcome, .. } => {
                    format!("{outcome} after {took}: {}", action.detail)
                }
                EventKind::ActionWithheld(_) => "was refused by its runner".into(),
                _ => "is under way".into(),
            };
            self.say("relume did", format!("the {name} {end}"));
            let by = if *actor == Actor::Runner { "; the job's runner decided" } else { "" };
            self.say("Why", format!("{detail}{by}"));
        }
        match &last.what {
            EventKind::ActionWithheld(_) => {
                self.say("Withheld", format!("a {name}, for {}: {}", action.reason, action.detail));
                let has_lapsed = action.reason == Reason::ApprovalRequired && !self.awaiting.contains(last);
                let remedy = if has_lapsed {
                    Some("The request has lapsed with its cause.")
                } else {
                    words::remedy(action.reason)
                };
                if let Some(remedy) = remedy {
                    self.say("Remedy", remedy);
                }
            }
            EventKind::ActionRejected { by, .. } => {
                self.say("Withheld", format!("a {name}, which {by} rejected"))
            }
            EventKind::ActionApproved { by, .. } => {
                self.say("Approved", format!("a {name}, by {by}; it starts if its cause still holds"))
            }
            _ => {}
        }
    }

    fn tell_risk(&mut self, job: &JobStatus, now: Timestamp) {
        let cost = [
            job.checkpoint_bytes.map(size),
            job.save_seconds.map(|it| format!("saves in {}", span(seconds(it)))),
        ];
        let cost: String = cost.into_iter().flatten().map(|part| format!("; {part}")).collect();
        self.say(
            "Last checkpoint",
            if job.checkpoint.is_some() { job.last_checkpoint(now) + &cost } else { "none".into() },
        );
        if job.at_risk_seconds.is_some() {
            self.say("At risk", job.at_risk());
        }
    }

    fn tell_findings<'a>(&mut self, findings: impl Iterator<Item = &'a Event>) {
        for event in findings.take(MOST_LISTED) {
            let of = if self.subject == Subject::Job {
                String::new()
            } else {
                format!("{}: ", words::subject(event))
            };
            self.say(
                "Open finding",
                format!("{of}{} ({})", words::sentence(event, None), event.what.id().unwrap_or("")),
            );
        }
    }

    pub(super) fn of_job(job: JobStatus, events: &[Event], status: &Status, now: Timestamp) -> Self {
        let mut explanation = Self::new(Subject::Job, job.job_id.as_str(), format!("Job {}", job.job));
        let place = format!(", in attempt {} on {}", job.attempt, job.place());
        explanation.say("State", format!("{}{}", job.state, if job.node.is_some() { &place } else { "" }));
        if let Some(note) = &job.note {
            explanation.say("Note", note);
        }
        let facts = [
            ("Slurm job", or_dash(job.slurm_job, |number| number.to_string())),
            ("Ranks", or_dash(job.ranks, |count| count.to_string())),
            (if job.sweep.is_some() { "Tasks" } else { "Step" }, job.progress()),
            (
                "Ends",
                or_dash(job.latest_end, |latest| {
                    format!(
                        "{}, and nine times in ten by {}",
                        job.end(now),
                        latest.strftime("%Y-%m-%d %H:%M:%S UTC")
                    )
                }),
            ),
            (
                "Deadline",
                or_dash(if job.finished { None } else { job.deadline }, |deadline| until(deadline, now)),
            ),
            ("Priority", or_dash(job.priority, |priority| priority.to_string())),
            ("CPUs", job.cpu()),
            ("Memory", job.memory()),
            ("GPU memory", or_dash(job.gpu_memory_bytes, relume_protocol::units::size)),
        ];
        for (name, text) in facts {
            if text != "-" {
                explanation.say(name, text);
            }
        }
        if job.sweep.is_none() {
            explanation.tell_risk(&job, now);
        }
        let said = events
            .iter()
            .rev()
            .find_map(|event| if let EventKind::IntervalChosen(it) = &event.what { Some(it) } else { None });
        if let Some(cadence) = job.cadence.as_ref().or(said) {
            explanation.say("Interval", format!("{}: {}", span(seconds(cadence.interval_s)), cadence.detail));
        }
        if job.attempt > 1 {
            explanation.say("Work", job.balance.words());
        }
        let is_its = |event: &&Event| {
            event.about.as_ref().is_some_and(|JobRef { job_id, .. }| {
                *job_id == job.job_id || job_id.whole().is_some_and(|(whole, _)| whole == job.job_id)
            })
        };
        explanation.tell_findings(status.findings.iter().filter(is_its));
        explanation.awaiting = status.approvals.iter().filter(is_its).cloned().collect();
        Self { node: job.node.clone(), job: Some(job), events: super::told(events), ..explanation }
    }

    pub(super) fn of_site(status: &Status) -> Self {
        let mut explanation = Self::new(Subject::Site, SITE, "The site".into());
        if let Some(mode) = status.mode {
            explanation.say(
                "Controller",
                format!(
                    "{}, in term {} and in {mode} mode",
                    status.controller.as_deref().unwrap_or("none"),
                    status.term
                ),
            );
            explanation.say(
                "Nodes",
                format!(
                    "{} of {} up",
                    status.nodes.iter().filter(|node| node.live).count(),
                    status.nodes.len()
                ),
            );
            explanation.say("At risk", format!("{} core-hours", core_hours(status.at_risk_core_seconds())));
        }
        status.notices().into_iter().for_each(|notice| explanation.say("Notice", notice));
        for node in status.nodes.iter().filter(|node| !node.live).take(MOST_LISTED) {
            explanation.say("Node", format!("{} is {}", node.node, node.state()));
        }
        for job in status.jobs.iter().filter(|job| !job.finished && job.is_troubled()).take(MOST_LISTED) {
            explanation.say(
                "Job",
                format!(
                    "{} ({}) is {}; {}",
                    job.job,
                    job.job_id,
                    job.state,
                    job.note.as_deref().unwrap_or("its runner is gone")
                ),
            );
        }
        explanation.tell_findings(status.findings.iter());
        explanation.say("Work", status.balance.words());
        Self { awaiting: status.approvals.iter().take(MOST_LISTED).cloned().collect(), ..explanation }
    }

    pub(super) fn of_node(node: &NodeStatus, events: Vec<Event>, status: &Status) -> Self {
        let mut explanation = Self::new(Subject::Node, node.node.as_str(), format!("Node {}", node.node));
        let names = ["State", "Processes", "CPU", "Free memory", "Slots", "Memory reserved", "GPUs"];
        names
            .into_iter()
            .zip(node.row().into_iter().skip(1))
            .filter(|it| it.1 != "-")
            .for_each(|(name, text)| explanation.say(name, text));
        if node.standing.peers > 0 {
            explanation
                .say("Peers", format!("{} of {} answer", node.standing.peers_answering, node.standing.peers));
        }
        for job in status
            .runnable()
            .filter(|job| !job.finished && job.node.as_ref() == Some(&node.node))
            .take(MOST_LISTED)
        {
            explanation.say(
                "Job",
                format!("{} ({}) is {}; at risk: {}", job.job, job.job_id, job.state, job.at_risk()),
            );
        }
        let is_its = |event: &&Event| event.what.node() == Some(&node.node);
        explanation.tell_findings(status.findings.iter().filter(is_its));
        explanation.awaiting = status.approvals.iter().filter(is_its).cloned().collect();
        Self { node: Some(node.node.clone()), events, ..explanation }
    }
}

/// For a cause that has led to no action, and to none that was withheld.
fn why_nothing(cause: &Event) -> &'static str {
    use relume_protocol::event::FindingKind::{
        ConfigDrift, DescriptorLeak, DiskFull, GpuIdle, GpuMemoryLeak, MemoryLeak, Slowdown, ThreadLeak,
        Unknown,
    };
    match &cause.what {
        EventKind::FindingOpened(Finding {
            kind:
                Slowdown | Unknown | ConfigDrift | DiskFull | DescriptorLeak | ThreadLeak | GpuMemoryLeak
                | GpuIdle,
            ..
        }) => "this kind of finding is only reported",
        EventKind::FindingOpened(_) if cause.about.is_none() => "it is about the node, and no protected job",
        EventKind::FindingOpened(finding) if finding.confidence < relume_analytics::diagnoser::CONFIDENT => {
            "its confidence is too low to act on"
        }
        EventKind::FindingOpened(Finding { kind: MemoryLeak, .. }) => {
            "a leaking job is left to run until its limit is a few saves away"
        }
        EventKind::FindingOpened(_) => "no action would have helped, or the job had just been saved",
        _ => "its job was busy, had moved on, or was not heard from",
    }
}
