//! A controller, a journal that hands entries back when told to, and nodes that say what a test has them say.

mod actions;
mod adoptions;
mod alerts;
mod findings;
mod guards;
mod members;
mod nodes;
mod plans;
mod power;
mod replicas;
mod scheduler;
mod sharing;
mod slurm;
mod steps;
mod sweeps;
mod terms;
mod users;
mod workflows;

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use relume_analytics::diagnoser::{Assessment, Harm, Symptom};
use relume_protocol::command::{AgentCommand, Command, Expiry, ToAgent};
use relume_protocol::config::Mode;
use relume_protocol::event::{
    Action, ActionKind, Actor, Allows, Departure, Finding, FindingKind, JobRef, Origin, Outcome, Priority,
    Reason, Terms,
};
use relume_protocol::health::{Counts, FullReport, Hosts, NodeReport, Offer, Peer, Reach, SlurmDrain};
use relume_protocol::id::{ActionId, FindingId, JobId, NodeName};
use relume_protocol::sample::{JobSample, Phase};
use relume_protocol::submission::{NewJob, Submission};

use super::liveness::ORDER_LIFE;
use super::*;
use crate::admission::{Admission, ApiRequest, Caller, NewSubmission, NewSweep, Refusal};
use crate::health::{Load, Summary};
use crate::status::Status;
use steps::*;

const SECOND: Duration = Duration::from_secs(1);
const ALL: Allows = Allows {
    actions: true,
    restart: true,
    resume: true,
    checkpoint: true,
    stop_to_save: false,
    by_hand: true,
    requeue: false,
    gpu_fault: true,
    auto_interval: false,
};

#[derive(Clone)]
struct Host {
    is_heard: bool,
    /// How many of its watchers cannot reach it.
    unreached_by: usize,
    placements: Vec<(JobId, u32)>,
    slots: u32,
    offer: Option<Offer>,
    cpu_busy_share: f64,
    idle_watts: Option<f64>,
    slurm_drain: Option<SlurmDrain>,
    /// Beside those of the site's own fields.
    jobs: Vec<Assessment>,
}

struct Site {
    controller: Controller,
    now: Now,
    admission: Origin,
    runners: HashMap<JobId, Origin>,
    in_flight: Vec<Entry>,
    journal: Vec<Entry>,
    orders: Vec<Command>,
    hosts: BTreeMap<NodeName, Host>,
    /// What the store gives for every heartbeat, if it answers.
    heartbeat: fn(Now) -> Option<Heartbeat>,
    /// How every node turns a job away.
    refusal: Option<Departure>,
    /// These are on n1.
    job: Assessment,
    others: Vec<Assessment>,
}

fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}

fn act(job: &str, action: ActionKind) -> ApiRequest {
    ApiRequest::Act { job: job.into(), action, to: None, force: false }
}

fn assessment(id: JobId) -> Assessment {
    let job = JobSample { save_time: Some(10 * SECOND), ..JobSample::starting(id, "j".into(), 1) };
    Assessment { cpu_cores: 1.0, mean_cores: Some(1.0), has_findings: true, ..Assessment::of(job) }
}

impl Site {
    fn of_nodes(mode: Mode, nodes: usize) -> Self {
        let host = Host {
            slurm_drain: None,
            idle_watts: None,
            jobs: Vec::new(),
            is_heard: true,
            unreached_by: 0,
            placements: Vec::new(),
            slots: 1,
            offer: Some(Offer::default()),
            cpu_busy_share: 0.0,
        };
        let mut site = Self {
            controller: Controller::new("c".into(), Rules::of_mode(mode), 1),
            now: Now::default(),
            admission: Origin::new("collector", 1),
            runners: HashMap::new(),
            in_flight: Vec::new(),
            journal: Vec::new(),
            orders: Vec::new(),
            hosts: (1..=nodes).map(|number| (name(&format!("n{number}")), host.clone())).collect(),
            heartbeat: |now| Some(Some(now.monotonic.as_secs())),
            job: assessment(JobId::new(1, 1)),
            others: Vec::new(),
            refusal: None,
        };
        site.fail_over();
        site
    }

    /// With one running job.
    fn new(mode: Mode, allows: Allows) -> Self {
        let mut site = Self::of_nodes(mode, 1);
        site.runner_says(
            1,
            EventKind::AttemptStarted {
                node: name("n1"),
                pid: 7,
                slurm_job: None,
                slurm_nodes: None,
                nodes: Vec::new(),
                checkpoint: None,
                allows,
            },
        );
        site
    }

    /// A new collector reads the journal, gets the leadership, and hears the nodes for long enough to trust them.
    fn fail_over(&mut self) -> String {
        self.controller =
            Controller::new("c".into(), self.controller.rules.clone(), (1 + self.journal.len() as u64) << 16);
        self.journal.iter().for_each(|entry| self.controller.restore(entry).unwrap_or_default());
        self.feed(Input::CaughtUp);
        self.feed(Input::Leadership(true));
        self.pass(3)
    }

    fn feed(&mut self, input: Input) {
        for effect in self.controller.step(self.now, input) {
            match effect {
                Effect::Record(entry) => self.in_flight.push(entry),
                Effect::Send { message: ToAgent::Command(command), .. } if command.expires.is_some() => {
                    self.orders.push(command)
                }
                Effect::Send { message: ToAgent::Command(command), .. } => {
                    assert!(!matches!(command.entry.event.what, EventKind::ActionStarted(_)))
                }
                Effect::Send { node, message: ToAgent::Duty { duty: AgentCommand::Start(start), .. } } => {
                    self.start(node, *start)
                }
                Effect::Send { node, message: ToAgent::Duty { duty: AgentCommand::Join(join), .. } } => {
                    if join.nodes.first().is_none_or(|first| *first == node) {
                        self.start(node, join.start)
                    } else {
                        self.host(node.as_str())
                            .placements
                            .push((join.start.about.job_id, join.start.placement))
                    }
                }
                Effect::Send { .. } => {}
                Effect::Probe(beater) => {
                    if let Some(read) = (self.heartbeat)(self.now) {
                        self.feed(Input::Heartbeat(beater, read));
                    }
                }
            }
        }
    }

    /// As a node would: the job runs at once, and its move succeeds.
    fn start(&mut self, node: NodeName, start: relume_protocol::command::Start) {
        if let Some(reason) = self.refusal {
            let what =
                EventKind::PlacementEnded { node, placement: start.placement, reason, detail: String::new() };
            return self.in_flight.push(self.admission.stamp(Event {
                time: Timestamp::MAX,
                what,
                about: Some(start.about),
            }));
        }
        let placements = &mut self.hosts.get_mut(&node).unwrap().placements;
        if !placements.contains(&(start.about.job_id.clone(), start.placement)) {
            placements.push((start.about.job_id.clone(), start.placement));
            let started = EventKind::AttemptStarted {
                node,
                pid: 7,
                slurm_job: None,
                slurm_nodes: None,
                nodes: Vec::new(),
                checkpoint: None,
                allows: ALL,
            };
            for what in [started]
                .into_iter()
                .chain(start.action.map(|action| EventKind::finished(action, Outcome::Succeeded, "")))
            {
                self.say(
                    JobRef { attempt: start.placement, ..start.about.clone() },
                    Some(start.placement),
                    what,
                );
            }
        }
    }

    /// Hands back what is in flight, and what follows from that, and tells it in short.
    fn read_back(&mut self) -> String {
        let mut words = Vec::new();
        while !self.in_flight.is_empty() {
            let entry = self.in_flight.remove(0);
            self.journal.push(entry.clone());
            if self.controller.restore(&entry).is_err() {
                continue;
            }
            words.extend(match &entry.event.what {
                EventKind::ActionStarted(action) => Some(format!("{}:{}", action.action, action.reason)),
                EventKind::ActionWithheld(action) => Some(format!("withheld:{}", action.reason)),
                EventKind::ActionFinished { outcome, .. } => Some(outcome.to_string()),
                EventKind::JobPlaced { node, .. } => Some(format!("on:{node}")),
                EventKind::MembersChosen { nodes, .. } => {
                    Some(nodes.iter().map(NodeName::as_str).collect::<Vec<_>>().join("+"))
                }
                EventKind::JobFinished { outcome, .. } => Some(format!("job:{outcome}")),
                EventKind::NodeLost { node } => Some(format!("lost:{node}")),
                EventKind::FindingOpened(finding) if finding.kind == FindingKind::NodeLagging => {
                    Some(format!("lagging:{}", finding.node))
                }
                EventKind::IntervalChosen(it) => {
                    Some(format!("every:{}/{}", it.interval_s, it.saves_per_copy))
                }
                EventKind::DeadlineAtRisk { .. } => Some("late".into()),
                EventKind::BreakerOpened { .. } => Some("breaker".into()),
                EventKind::IncidentOpened { .. } => Some("incident".into()),
                EventKind::IncidentClosed => Some("calm".into()),
                _ => None,
            });
            self.feed(Input::Recorded(entry));
        }
        words.join(" ")
    }

    fn say(&mut self, about: JobRef, in_placement: Option<u32>, what: EventKind) {
        let origin =
            self.runners.entry(about.job_id.clone()).or_insert_with(|| Origin::new(about.job_id.as_str(), 1));
        self.in_flight.push(Entry {
            in_placement,
            ..origin.stamp(Event { time: self.now.time, what, about: Some(about) })
        });
    }

    fn runner_says(&mut self, attempt: u32, what: EventKind) {
        self.say(JobRef { job: "j".into(), job_id: self.job.job.id.clone(), attempt }, None, what);
        self.read_back();
    }

    fn finish_order(&mut self) {
        let EventKind::ActionStarted(action) = self.orders.pop().unwrap().entry.event.what else { panic!() };
        self.runner_says(1, EventKind::finished(action, Outcome::Succeeded, ""));
    }

    fn record(&mut self, what: EventKind, about: Option<JobRef>) {
        self.in_flight.push(self.admission.stamp(Event { time: self.now.time, what, about }));
    }

    fn ask(&mut self, ask: ApiRequest) -> String {
        let admission = Admission {
            controller: &self.controller,
            now: self.now,
            encrypt: &|_, _| String::new(),
            allow_root_jobs: false,
        };
        let events = admission.admit(&Caller::OPERATOR, ask, (1 + self.journal.len() as u64) << 32).unwrap();
        events.into_iter().for_each(|(what, about)| self.record(what, about));
        self.read_back()
    }

    fn start_stalled(&mut self, number: u64) -> Finding {
        self.start_stalled_of(2, number)
    }

    fn start_stalled_of(&mut self, uid: u32, number: u64) -> Finding {
        let about = JobRef { job: "j".into(), job_id: JobId::new(uid, number << 16), attempt: 1 };
        let id = FindingId::derive(about.job_id.as_str());
        let symptoms = vec![Symptom { finding: id.clone(), confidence: 1.0, harm: Harm::Stalled }];
        let finding = Finding {
            harm: None,
            id,
            kind: FindingKind::Hang,
            node: name("n1"),
            confidence: 1.0,
            culprit: None,
            evidence: String::new(),
        };
        self.others.push(Assessment { symptoms, ..assessment(about.job_id.clone()) });
        self.say(
            about.clone(),
            None,
            EventKind::AttemptStarted {
                node: name("n1"),
                pid: 7,
                slurm_job: None,
                slurm_nodes: None,
                nodes: Vec::new(),
                checkpoint: None,
                allows: ALL,
            },
        );
        self.record(EventKind::FindingOpened(finding.clone()), Some(about));
        self.read_back();
        finding
    }

    fn recover(&mut self, finding: &Finding) {
        self.others.retain(|job| job.symptoms[0].finding != finding.id);
        self.record(EventKind::FindingClosed(finding.clone()), None);
    }

    /// One second goes by.
    fn tick(&mut self) {
        self.now = Now { monotonic: self.now.monotonic + SECOND, time: self.now.time + SECOND };
        let made = Expiry { agent_run: 5, monotonic: self.now.monotonic };
        for (node, host) in self.hosts.clone().into_iter().filter(|(_, host)| host.is_heard) {
            let nodes = &self.controller.cluster.nodes;
            let view = |peer: &NodeName| {
                let is_blind = nodes
                    .neighbours(peer)
                    .take(self.hosts[peer].unreached_by)
                    .any(|watcher| *watcher == node);
                (
                    Peer { node: peer.clone(), address: None },
                    if is_blind { Reach::Silent } else { Reach::Answers },
                )
            };
            let peers = nodes.neighbours(&node).map(view).collect();
            let Host { slots, placements, .. } = host;
            let report = NodeReport {
                slurm_drain: host.slurm_drain,
                node: node.clone(),
                made,
                peer_address: None,
                slots,
                hosts: Hosts::Everyone,
                placements,
                peers,
                counts: Counts::default(),
                facts: Default::default(),
            };
            self.feed(Input::Health(Health::Report(FullReport { report, offer: host.offer })));

            let jobs: Vec<_> = [&self.job]
                .into_iter()
                .chain(&self.others)
                .filter(|_| node == name("n1"))
                .cloned()
                .chain(host.jobs)
                .collect();
            let open_findings =
                jobs.iter().flat_map(|job| &job.symptoms).map(|symptom| symptom.finding.clone()).collect();
            let power_watts =
                host.idle_watts.map(|idle| idle + jobs.iter().filter_map(|job| job.watts).sum::<f64>());
            let load = Load { cpu_busy_share: Some(host.cpu_busy_share), power_watts, ..Load::default() };
            self.feed(Input::Health(Health::Summary(Summary {
                time: Some(self.now.time),
                load,
                jobs,
                open_findings,
                ..Summary::idle(node, made, SECOND)
            })));
        }
        self.feed(Input::Tick);
    }

    fn show(&mut self, harm: Harm) {
        self.job.symptoms = vec![Symptom { finding: FindingId::derive("f"), confidence: 0.9, harm }];
        self.tick();
        self.job.symptoms.clear();
    }

    fn during(&mut self, seconds: u32, second: impl Fn(&mut Self)) -> String {
        let mut told = Vec::new();
        for _ in 0..seconds {
            second(self);
            told.extend(Some(self.read_back()).filter(|words| !words.is_empty()));
        }
        told.join(" ")
    }

    /// What is recorded in some seconds.
    fn pass(&mut self, seconds: u32) -> String {
        self.during(seconds, Self::tick)
    }

    /// The same while the harm shows.
    fn endure(&mut self, harm: Harm, seconds: u32) -> String {
        self.during(seconds, |site| site.show(harm))
    }
}
