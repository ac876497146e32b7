//! A node: its links, its disk, its runners, and an agent with the real gate and peer watch.

use std::cell::Cell;
use std::collections::{HashSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use relume_agent::gate::Gate;
use relume_agent::peer::Watch;
use relume_agent::reports::is_in_reach;
use relume_analytics::diagnoser::{Assessment, Harm, Symptom};
use relume_control::controller::Beater;
use relume_control::health::{Health, Summary};
use relume_protocol::command::{AgentCommand, Expiry, Join, ToAgent};
use relume_protocol::event::{Departure, Entry, Event, EventKind, JobRef, Origin};
use relume_protocol::health::{Counts, FullReport, Hosts, NodeReport, Offer, REPORT_EVERY};
use relume_protocol::id::{FindingId, JobId, NodeName};
use relume_protocol::job_file::Layout;
use relume_protocol::sample::JobSample;
use relume_runner::site::heartbeat::ASSURED_FOR;
use relume_runner::supervisor::Input;
use relume_store::fence::FenceError;

use super::members::{Helper, Presence};
use super::runner::Runner;
use super::stay::Stay;
use super::{Net, SLOTS, Sabotage, TICKS_IN_A_SECOND};

struct Agent {
    run: u64,
    started: Duration,
    origin: Origin,
    gate: Gate,
    watch: Watch,
    known: HashSet<(JobId, u32)>,
    /// With the time at which each arrives.
    commands: Vec<(Duration, Vec<u8>)>,
    /// What waits for Kafka.
    health: VecDeque<Health>,
    /// The last report that was sent in full.
    full: Option<FullReport>,
}

pub struct Host {
    pub name: NodeName,
    pub kafka_back_at: Duration,
    pub peers_back_at: Duration,
    pub store_back_at: Rc<Cell<Duration>>,
    pub thaws_at: Duration,
    pub runners: Vec<Runner>,
    /// On disk, as their records are.
    pub helpers: Vec<Helper>,
    /// Runners cannot reach its helpers before this.
    pub links_back_at: Duration,
    powered_at: Duration,
    boots: u32,
    agent: Option<Agent>,
    agent_back_at: Duration,
    /// On disk: the spool, and the record of each runner.
    spool: VecDeque<Entry>,
    records: Vec<(JobRef, u32)>,
    ticks: u32,
}

impl Host {
    pub fn new(number: usize) -> Self {
        Self {
            name: format!("n{number}").parse().expect("a letter and digits are a name"),
            kafka_back_at: Duration::ZERO,
            peers_back_at: Duration::ZERO,
            store_back_at: Rc::default(),
            thaws_at: Duration::ZERO,
            runners: Vec::new(),
            helpers: Vec::new(),
            links_back_at: Duration::ZERO,
            powered_at: Duration::ZERO,
            boots: 0,
            agent: None,
            agent_back_at: Duration::ZERO,
            spool: VecDeque::new(),
            records: Vec::new(),
            ticks: number as u32,
        }
    }

    pub fn kill_agent(&mut self, until: Duration) {
        self.agent = None;
        self.agent_back_at = until.max(self.agent_back_at);
        self.runners.iter_mut().for_each(|runner| runner.handed_over = 0);
    }

    pub fn cut_power(&mut self, until: Duration) {
        self.kill_agent(until);
        self.runners.clear();
        self.powered_at = self.agent_back_at;
        self.boots += 1;
    }

    pub fn presences(&self, now: Duration) -> impl Iterator<Item = Presence> {
        self.helpers.iter().filter(move |_| now >= self.powered_at).map(move |helper| {
            let runs = now >= helper.back_at.max(self.thaws_at);
            Presence {
                job: helper.about.job_id.clone(),
                placement: helper.placement,
                node: self.name.clone(),
                boot: self.boots,
                answers_runner: runs && now >= self.links_back_at,
                beats: runs && now >= self.store_back_at.get(),
            }
        })
    }

    /// Each beats, and ends once the store shows that its placement is over.
    fn tick_helpers(&mut self, net: &Net) {
        let mut store = net.store.borrow_mut();
        if net.now < self.powered_at.max(self.store_back_at.get()) || !store.is_up() {
            return;
        }
        self.helpers.retain(|helper| {
            let log = store.truth.get(&helper.about.job_id);
            log.is_none_or(|log| log.placement <= helper.placement && log.outcome.is_none())
        });
        for Helper { about, placement, .. } in self.helpers.iter().filter(|it| net.now >= it.back_at) {
            let beater =
                Beater { job: about.job_id.clone(), placement: *placement, helper: Some(self.name.clone()) };
            *store.heartbeats.entry(beater).or_default() += 1;
        }
    }

    pub fn answers(&self, now: Duration) -> bool {
        self.agent.is_some() && now >= self.peers_back_at.max(self.thaws_at)
    }

    pub fn is_at_rest(&self) -> bool {
        self.runners.is_empty() && self.helpers.is_empty() && self.spool.is_empty()
    }

    /// A command may be lost, and may come several times.
    pub(super) fn hear(&mut self, net: &mut Net, payload: &[u8]) {
        let Some(agent) = &mut self.agent else { return };
        for copy in 0..net.random.choice([0, 1, 1, 1, 1, 1, 2, 2, 3]).unwrap_or(1) {
            agent.commands.push((net.now + net.delay() + copy * 3 * REPORT_EVERY, payload.to_vec()));
        }
    }

    pub(super) fn tick(&mut self, net: &mut Net, answering: &[NodeName]) {
        if net.now < self.thaws_at {
            return;
        }
        self.ticks += 1;
        let is_second = self.ticks.is_multiple_of(TICKS_IN_A_SECOND);
        self.runners.iter_mut().for_each(|runner| runner.tick(net, is_second));
        if is_second {
            self.tick_helpers(net);
        }
        if net.now < self.agent_back_at {
            return;
        }
        let mut agent = self.agent.take().unwrap_or_else(|| {
            let run = net.random.u64(..);
            let known = self.placements().collect();
            Agent {
                run,
                started: net.now,
                origin: Origin::new("agent", run),
                gate: Gate::new(run),
                watch: Watch::default(),
                known,
                commands: Vec::new(),
                health: VecDeque::new(),
                full: None,
            }
        });
        let reaches_kafka = net.is_kafka_up() && net.now >= self.kafka_back_at;
        self.relay_events(net, &mut agent, reaches_kafka);
        if is_second {
            self.report(net, &mut agent, answering, reaches_kafka);
        }
        if reaches_kafka {
            net.health.extend(agent.health.drain(..));
            let now = net.now;
            for (_, payload) in agent.commands.extract_if(.., |(at, _)| *at <= now).collect::<Vec<_>>() {
                self.obey(net, &mut agent, &payload);
            }
        }
        self.agent = Some(agent);
    }

    fn placements(&self) -> impl Iterator<Item = (JobId, u32)> {
        let of_runners = self.records.iter().map(|(about, placement)| (about.job_id.clone(), *placement));
        of_runners.chain(self.helpers.iter().map(|helper| (helper.about.job_id.clone(), helper.placement)))
    }

    fn relay_events(&mut self, net: &mut Net, agent: &mut Agent, reaches_kafka: bool) {
        for runner in &mut self.runners {
            for entry in runner.unconfirmed.iter().skip(runner.handed_over) {
                net.checks.spooled(entry);
                self.spool.push_back(entry.clone());
            }
            runner.handed_over = runner.unconfirmed.len();
        }
        while let Some(entry) = self.spool.pop_front_if(|_| reaches_kafka) {
            for runner in &mut self.runners {
                if runner.unconfirmed.pop_front_if(|first| *first == entry).is_some() {
                    runner.handed_over -= 1;
                }
            }
            net.append(entry);
        }
        let is = |runner: &Runner, (about, placement): &(JobRef, u32)| {
            runner.about.job_id == about.job_id && runner.placement() == Some(*placement)
        };
        for gone in self.runners.extract_if(.., |runner| runner.has_exited && runner.unconfirmed.is_empty()) {
            self.records.retain(|record| !is(&gone, record));
        }
        let lost: Vec<_> = self
            .records
            .extract_if(.., |record| !self.runners.iter().any(|runner| is(runner, record)))
            .collect();
        lost.into_iter().for_each(|(about, placement)| {
            self.end_placement(net, agent, about, placement, Departure::RunnerLost)
        });
    }

    fn end_placement(
        &mut self,
        net: &Net,
        agent: &mut Agent,
        about: JobRef,
        placement: u32,
        reason: Departure,
    ) {
        let what =
            EventKind::PlacementEnded { node: self.name.clone(), placement, reason, detail: String::new() };
        self.spool.push_back(agent.origin.stamp(Event { time: net.time(), what, about: Some(about) }));
    }

    fn report(&mut self, net: &mut Net, agent: &mut Agent, answering: &[NodeName], reaches_kafka: bool) {
        let made = Expiry { agent_run: agent.run, monotonic: net.now - agent.started };
        for ping in agent.watch.tick(made.monotonic) {
            if net.now >= self.peers_back_at && answering.contains(&ping.node) && net.random.u8(..10) > 0 {
                agent.watch.answered(&ping.node, ping.round);
            }
        }
        if agent.health.is_empty() {
            let report = NodeReport {
                slurm_drain: None,
                node: self.name.clone(),
                made,
                peer_address: Some(([127, 0, 0, 1], 1).into()),
                slots: SLOTS,
                hosts: Hosts::Everyone,
                placements: self.placements().collect(),
                peers: agent.watch.views(),
                counts: Counts::default(),
                facts: Default::default(),
            };
            if reaches_kafka && is_in_reach(&report) {
                self.runners.iter_mut().for_each(|runner| runner.assured_until = net.now + ASSURED_FOR);
            }
            let report = FullReport { report, offer: Some(Offer::default()) };
            let abridged = agent.full.as_ref().and_then(|full| report.abridged(full));
            if abridged.is_none() {
                agent.full = reaches_kafka.then(|| report.clone());
            }
            agent.health.push_back(abridged.map_or(Health::Report(report), Health::Unchanged));
        }
        // As a diagnoser would have it. Through an outage these pile up, as frames do.
        let jobs: Vec<_> = self.runners.iter().filter_map(assess).collect();
        let open_findings =
            jobs.iter().flat_map(|job| &job.symptoms).map(|symptom| symptom.finding.clone()).collect();
        let summary = Summary { jobs, open_findings, ..Summary::idle(self.name.clone(), made, REPORT_EVERY) };
        agent.health.push_back(Health::Summary(summary));
    }

    fn obey(&mut self, net: &mut Net, agent: &mut Agent, payload: &[u8]) {
        if net.sabotage == Some(Sabotage::Deduplication) {
            agent.gate = Gate::new(agent.run);
        }
        match agent.gate.admit(net.now - agent.started, payload) {
            Ok(ToAgent::Command(command)) => {
                let job = command.entry.event.about.as_ref().map(|about| &about.job_id);
                if let Some(runner) =
                    self.runners.iter_mut().rfind(|runner| Some(&runner.about.job_id) == job)
                {
                    runner.hear(net, command.entry);
                }
            }
            Ok(ToAgent::Duty { duty: AgentCommand::Start(start), .. }) => {
                self.start(net, agent, (*start).into())
            }
            Ok(ToAgent::Duty { duty: AgentCommand::Join(join), .. }) => self.join(net, agent, *join),
            Ok(ToAgent::Duty { duty: AgentCommand::Evict { job_id, placement }, .. }) => {
                self.helpers
                    .retain(|helper| (&helper.about.job_id, helper.placement) != (&job_id, placement));
                let is_meant = |runner: &&mut Runner| {
                    runner.about.job_id == job_id && runner.placement() == Some(placement)
                };
                self.runners.iter_mut().filter(is_meant).for_each(|runner| runner.feed(net, Input::Fenced));
            }
            Ok(ToAgent::Duty { duty: AgentCommand::Watch(peers), .. }) => agent.watch.assign(peers),
            Ok(ToAgent::Duty { duty: AgentCommand::Drain(_) | AgentCommand::Adopt { .. }, .. }) => {}
            Err(refusal) => net.checks.count(format!("command refused: {refusal}")),
        }
    }

    fn join(&mut self, net: &mut Net, agent: &mut Agent, join: Join) {
        if join.nodes.first().is_none_or(|first| *first == self.name) {
            return self.start(net, agent, join);
        }
        let start = join.start;
        let (job, placement) = (start.about.job_id.clone(), start.placement);
        if !agent.known.insert((job.clone(), placement)) {
        } else if net.store.borrow().is_up() && net.now >= self.store_back_at.get() {
            net.checks.helper_started(job, placement, self.name.clone());
            self.helpers.push(Helper { about: start.about, placement, back_at: net.now });
            self.tick_helpers(net);
        } else {
            self.end_placement(net, agent, start.about, placement, Departure::NoStore);
        }
    }

    fn start(&mut self, net: &mut Net, agent: &mut Agent, Join { start, nodes, winner, .. }: Join) {
        let (about, placement) = (start.about.clone(), start.placement);
        if !agent.known.insert((about.job_id.clone(), placement)) {
            return;
        }
        net.checks.placed(&about.job_id, placement);
        match Stay::claim(net, start, winner, &self.store_back_at) {
            Ok((stay, place, attempts)) => {
                let layout = Layout {
                    nodes: Some(nodes.len() as u32),
                    min_nodes: None,
                    ..net.layouts.get(&about.job).copied().unwrap_or_default()
                };
                let runner = Runner::start(
                    net,
                    &self.name,
                    about.clone(),
                    (place, layout, nodes),
                    attempts,
                    Some(stay),
                );
                self.runners.push(runner);
                self.records.push((about, placement));
            }
            Err(FenceError::Fenced(_)) => {}
            Err(_) => self.end_placement(net, agent, about, placement, Departure::NoStore),
        }
    }
}

fn assess(runner: &Runner) -> Option<Assessment> {
    let (attempt, is_hung) = runner.attempt()?;
    let finding = || FindingId::derive(&format!("{} {attempt}", runner.about.job_id));
    let sample = JobSample::starting(runner.about.job_id.clone(), runner.about.job.clone(), attempt);
    Some(Assessment {
        cpu_cores: 1.0,
        mean_cores: Some(1.0),
        has_findings: is_hung,
        symptoms: is_hung
            .then(|| Symptom { finding: finding(), confidence: 1.0, harm: Harm::Stalled })
            .into_iter()
            .collect(),
        ..Assessment::of(JobSample { save_time: Some(REPORT_EVERY), ..sample })
    })
}
