//! The agents of a large site, and the collectors that diagnose it, as a controller hears them through Kafka.
//!
//! Every node has one slot. The agents obey their commands. Once every node has a job, some jobs end in each second, and as
//! many are submitted.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_analytics::diagnoser::{Assessment, RankUse};
use relume_bus::{Received, Start, Topic};
use relume_control::health::{Load, Summary};
use relume_control::thinning::{self, Thinning};
use relume_protocol::command::{AgentCommand, ToAgent};
use relume_protocol::event::{JobRef, Origin, json_line};
use relume_protocol::health::{Fact, NodeReport, Reach};
use relume_protocol::sample::{JobSample, Phase, Sample};

use crate::Outcome;
use crate::jobs::Sender;

const SECOND: Duration = Duration::from_secs(1);
/// A second's messages leave in this many bursts.
const BURSTS: usize = 20;
const STARTS_A_SECOND: usize = 20;
/// While the site fills, and of a backlog in each burst.
const MOST_QUEUED: usize = 1000;
/// As `relume init` makes the commands topic.
const COMMAND_PARTITIONS: usize = 16;
/// That diagnose the site, in all its collectors.
const THREADS: usize = 8;

struct Agent {
    report: NodeReport,
    full: Option<NodeReport>,
    thinning: Thinning,
    job: Option<(JobRef, Origin)>,
}

impl Agent {
    fn new(number: usize) -> Self {
        let node = format!("n{number:05}").parse().expect("it is a name");
        let facts = [
            (Fact::Kernel, "5.14.0-427.13.1.el9_4.x86_64"),
            (Fact::Governor, "performance"),
            (Fact::HugePages, "always"),
            (Fact::Cpus, "128"),
            (Fact::Memory, "540000000000"),
            (Fact::Mtu, "9000"),
        ];
        let report = NodeReport {
            peer_address: Some(([10, 1, (number >> 8) as u8, number as u8], 9471).into()),
            slots: 1,
            facts: facts.into_iter().map(|(fact, value)| (fact, value.into())).collect(),
            ..crate::fleet::report(&Sample::empty(node, number as u64 + 1, SECOND))
        };
        Self { report, full: None, thinning: Thinning::default(), job: None }
    }

    fn speak(&mut self, sender: &mut Sender, number: usize, now: Duration, nodes: usize) {
        self.report.made.monotonic = now;
        let abridged = self.full.as_ref().and_then(|full| self.report.abridged(full));
        if abridged.is_none() {
            self.full = Some(self.report.clone());
        }
        let key = relume_bus::report_key(self.report.node.as_str(), (number % COMMAND_PARTITIONS) as i32);
        sender.post(
            Topic::Health,
            &key,
            &abridged.map_or_else(|| json_line(&self.report), |it| json_line(&it)),
        );

        let assess = |(about, _): &(JobRef, Origin)| Assessment {
            cpu_cores: 127.3,
            wait_share: Some(0.0123),
            memory_bytes: Some(200 << 30),
            ranks: (0..8)
                .map(|rank| RankUse {
                    rank,
                    cpu_cores: 0.9937,
                    wait_cores: Some(0.0123),
                    memory_bytes: Some(1 << 30),
                })
                .collect(),
            rank_count: Some(128),
            ..Assessment::of(JobSample {
                phase: Phase::Running,
                ..JobSample::starting(about.job_id.clone(), about.job.clone(), 1)
            })
        };
        let summary = Summary {
            time: Some(Timestamp::now()),
            skips: thinning::skips(nodes / THREADS, SECOND),
            load: Load { processes: Some(1400), cpu_busy_share: Some(0.99), ..Load::default() },
            jobs: self.job.iter().map(assess).collect(),
            ..Summary::idle(self.report.node.clone(), self.report.made, SECOND)
        };
        if self.thinning.is_due(&summary) {
            sender.post(Topic::Health, summary.node.as_str(), &json_line(&summary));
        }
    }
}

/// Prints `steady` once the site is full, and `backlog` further jobs wait. After `seconds` more it prints the jobs that have started since, the median
/// milliseconds from a submission to its start, the bytes of all commands, and those of the fullest partition.
pub fn run(nodes: usize, seconds: u64, backlog: usize, config: &Path) -> Outcome {
    let (mut sender, mut collector) = (Sender::to(config)?, Origin::new("bench", 1));
    let mut commands = sender.bus.subscribe(Topic::Commands, Start::Offset(0))?;
    let mut agents = Vec::from_iter((0..nodes).map(Agent::new));
    let (began, mut steady_since, mut submitted) = (Instant::now(), None::<Instant>, 0);
    let (mut running, mut queued, mut waits) = (VecDeque::new(), HashMap::new(), Vec::new());
    let mut command_bytes = BTreeMap::<i32, usize>::new();
    for burst in 1.. {
        for number in (burst % BURSTS..nodes).step_by(BURSTS) {
            agents[number].speak(&mut sender, number, began.elapsed(), nodes);
        }
        if steady_since.is_none() && running.len() == nodes && queued.len() == backlog {
            println!("steady");
            steady_since = Some(Instant::now());
            waits.clear();
            command_bytes.clear();
        } else if steady_since.is_some_and(|since| since.elapsed().as_secs() >= seconds) {
            break;
        }
        for _ in 0..steady_since.map_or(0, |_| STARTS_A_SECOND / BURSTS) {
            let Some(Agent { job, report, .. }) =
                running.pop_front().map(|number: usize| &mut agents[number])
            else {
                break;
            };
            for ((about, runner), (_, placement)) in job.take().into_iter().zip(report.placements.drain(..)) {
                sender.end(&about, runner, placement);
            }
        }
        let wanted = backlog + (nodes - running.len()).min(MOST_QUEUED);
        for _ in 0..wanted.saturating_sub(queued.len()).min(MOST_QUEUED) {
            submitted += 1;
            queued.insert(sender.submit(&mut collector, submitted).job_id, Instant::now());
        }
        let next_at = began + SECOND * burst as u32 / BURSTS as u32;
        loop {
            let message = match commands.next(next_at.saturating_duration_since(Instant::now())) {
                Received::Message(message) => message,
                _ if Instant::now() >= next_at => break,
                _ => continue,
            };
            *command_bytes.entry(message.place.map_or(0, |place| place.partition)).or_default() +=
                message.payload.len();
            let number: usize = message.key[1..].parse()?;
            let agent = &mut agents[number];
            match serde_json::from_slice(&message.payload)? {
                ToAgent::Duty { duty: AgentCommand::Watch(peers), .. } => {
                    agent.report.peers = peers.into_iter().map(|peer| (peer, Reach::Answers)).collect();
                }
                ToAgent::Duty { duty: AgentCommand::Start(start), .. } if agent.job.is_none() => {
                    let Some(submitted_at) = queued.remove(&start.about.job_id) else { continue };
                    waits.push(submitted_at.elapsed());
                    agent.report.placements.push((start.about.job_id.clone(), start.placement));
                    agent.job = Some((
                        start.about.clone(),
                        sender.start(&start.about, &agent.report.node, start.placement),
                    ));
                    running.push_back(number);
                }
                _ => {}
            }
        }
    }
    waits.sort();
    let (all, most) =
        (command_bytes.values().sum::<usize>(), command_bytes.values().max().ok_or("no command came")?);
    println!(
        "{} {} {all} {most}",
        waits.len(),
        waits.get(waits.len() / 2).ok_or("no job started")?.as_millis()
    );
    sender.finish()
}
