//! A whole cluster in one thread, under a seeded schedule of faults, with relume's promises checked as it runs.
//!
//! These parts are the real ones: the controller with the cluster's state, the admission of requests, the agent's gate, peer
//! watch, the runner's supervisor, and the fence. Kafka, the network, the store, Slurm, the helpers, the jobs and the threads between
//! the parts are models.

mod checks;
mod collector;
mod faults;
mod host;
mod members;
mod runner;
mod slurm;
mod stay;
mod store;
mod workflows;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::rc::Rc;
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use relume_bus::ClusterKey;
use relume_control::admission::{ApiRequest, NewSubmission};
use relume_control::health::Health;
use relume_protocol::event::{Entry, Gang, JobRef, Priority, Terms};
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::job_file::{Job, Layout};
use relume_protocol::submission::{NewJob, Submission};
use serde::Serialize;

use checks::Checks;
use collector::Collector;
use host::Host;
use slurm::Slurm;

const TICK: Duration = Duration::from_millis(250);
const TICKS_IN_A_SECOND: u32 = 4;
/// Faults begin before this, and are over by the second.
const FAULTS_UNTIL: Duration = Duration::from_secs(60);
const CALM_FROM: Duration = Duration::from_secs(130);
const FINISHED_BY: Duration = Duration::from_secs(1200);
/// Kafka takes a silent collector's partitions away after this long.
const SESSION: Duration = Duration::from_secs(8);
/// Of each node.
const SLOTS: u32 = 2;
const UID: u32 = 1000;
const JOB: &str = "command = ['job']\nmax_restarts = 100\n[checkpoint]\npath = 'state.*'\nrequest = { signal = 'USR1' }\n\
                   [progress]\nstall_after = '1m'";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    /// The store lets an entry be replaced, so an old owner never meets a newer claim.
    Fence,
    /// Agents and runners take a repeated order for a new one.
    Deduplication,
}

impl FromStr for Sabotage {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        match text.to_ascii_lowercase().replace('-', "").as_str() {
            "fence" => Ok(Self::Fence),
            "deduplication" => Ok(Self::Deduplication),
            _ => Err("give fence or deduplication"),
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Tally {
    /// How often each fault, action and ending came up.
    pub counts: BTreeMap<String, u64>,
    /// The seed of each schedule that broke a promise, with the first that it broke.
    pub broken: Vec<(u64, String)>,
}

/// What lies between the hosts, and what all of them share.
struct Net {
    now: Duration,
    random: fastrand::Rng,
    sabotage: Option<Sabotage>,
    job: Job,
    key: ClusterKey,
    kafka_back_at: Duration,
    journal: Vec<Entry>,
    /// Sent in this tick.
    health: Vec<Health>,
    commands: Vec<(NodeName, Vec<u8>)>,
    store: Rc<RefCell<store::Store>>,
    slurm: Slurm,
    /// Of the submitted jobs, by their names.
    layouts: BTreeMap<String, Layout>,
    helpers: Vec<members::Presence>,
    checks: Checks,
}

impl Net {
    fn time(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + self.now
    }

    fn is_kafka_up(&self) -> bool {
        self.now >= self.kafka_back_at
    }

    /// Mostly short, and now and then many seconds.
    fn delay(&mut self) -> Duration {
        TICK * if self.random.u8(..25) == 0 { self.random.u32(..100) } else { self.random.u32(..2) }
    }

    /// Now and then an earlier entry is written again, as by a retry or a replay.
    fn append(&mut self, entry: Entry) {
        let repeat = (self.random.u8(..8) == 0).then(|| self.random.choice(&self.journal).cloned()).flatten();
        for entry in [entry].into_iter().chain(repeat) {
            self.checks.appended(self.now, &entry);
            self.journal.push(entry);
        }
    }
}

struct World {
    net: Net,
    hosts: Vec<Host>,
    collectors: Vec<Collector>,
    leadership: Option<usize>,
    /// Each waits for a collector that is up.
    asks: Vec<ApiRequest>,
    /// Those that are yet to be made, by their time.
    submissions: VecDeque<(Duration, ApiRequest)>,
    /// The submitted ones. The batch job has the next number.
    jobs: usize,
}

/// Four schedules in five have jobs of several nodes, and the faults that only those can meet.
fn has_members(seed: u64) -> bool {
    (1..9).contains(&(seed % 10))
}

/// Runs one schedule, and returns its trace.
pub fn run(seed: u64, sabotage: Option<Sabotage>, tally: &mut Tally) -> Vec<String> {
    let mut world = World::new(seed, sabotage);
    let (mut schedule, is_harmless) = faults::schedule(&mut world.net.random, has_members(seed));
    while world.net.now < FINISHED_BY
        && world.net.checks.broken.is_none()
        && !world.is_at_rest(schedule.is_empty())
    {
        while let Some((_, fault)) = schedule.pop_front_if(|(at, _)| *at <= world.net.now) {
            fault.strike(&mut world);
        }
        world.tick();
    }
    if !world.net.slurm.is_over() && world.net.checks.broken.is_none() {
        world.net.checks.fail("a job finishes: the batch job does not".into());
    }
    let Checks { broken, counts, story, .. } = world.net.checks.conclude(world.jobs, is_harmless);
    for (what, count) in counts.into_iter().chain([
        ("schedules".into(), 1),
        ("schedules with a job of several nodes".into(), has_members(seed).into()),
    ]) {
        *tally.counts.entry(what).or_default() += count;
    }
    tally.broken.extend(broken.map(|promise| (seed, promise)));
    story
}

impl World {
    fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (nodes, collectors, is_crowded) = (random.usize(2..=5), random.usize(1..=3), random.u8(..3) == 0);
        let jobs = if is_crowded { nodes + 2 } else { random.usize(1..=3) };
        let batch_job = JobRef { job: format!("j{jobs}"), job_id: JobId::new(UID, 1), attempt: 1 };
        let path = Path::new("/job.toml");
        let job = Job::from_text(path, JOB).expect("a test runs this constant");
        let (mut layouts, has_members) = (BTreeMap::new(), has_members(seed));
        let submit = |number| {
            let submission =
                Submission { path: path.into(), text: JOB.into(), environment: BTreeMap::new(), umask: 0 };
            // The first jobs fill a crowded site, and the others come while those run.
            let at = if number < nodes { Duration::ZERO } else { TICK * 60 * (1 + number - nodes) as u32 };
            let priority = Priority::ALL[random.usize(..Priority::ALL.len())];
            let job = NewJob {
                name: format!("j{number}"),
                uid: None,
                caller_uid: UID,
                slots: if is_crowded { SLOTS } else { 1 },
                allows: job.allows(false),
                submission,
                terms: Terms { priority, preemptible: is_crowded && random.bool(), ..Terms::default() },
            };

            let layout = if has_members && (number == 0 || random.u8(..3) == 0) {
                let size = random.u32(2..=3).min(nodes as u32);
                members::draw_layout(&mut random, size)
            } else {
                Layout::default()
            };
            layouts.insert(job.name.clone(), layout);
            let mut new = NewSubmission::of(job, Gang::of(layout));
            if seed.is_multiple_of(3) {
                workflows::draw(&mut random, number, &mut new);
            }
            (at, ApiRequest::SubmitWith(Box::new(new), Vec::new()))
        };
        let submissions = (0..jobs).map(submit).collect();
        Self {
            hosts: (0..nodes).map(Host::new).collect(),
            collectors: (0..collectors).map(Collector::new).collect(),
            leadership: None,
            asks: Vec::new(),
            submissions,
            jobs,
            net: Net {
                now: Duration::ZERO,
                store: Rc::new(RefCell::new(store::Store::new(
                    random.u64(..),
                    sabotage == Some(Sabotage::Fence),
                ))),
                slurm: Slurm::new(batch_job, &mut random, has_members),
                random,
                sabotage,
                job,
                key: ClusterKey::generate(),
                kafka_back_at: Duration::ZERO,
                journal: Vec::new(),
                health: Vec::new(),
                commands: Vec::new(),
                layouts,
                helpers: Vec::new(),
                checks: Checks::default(),
            },
        }
    }

    fn is_at_rest(&self, has_struck_all: bool) -> bool {
        has_struck_all
            && self.net.checks.finished_jobs() == self.jobs
            && self.net.slurm.is_over()
            && self.hosts.iter().all(Host::is_at_rest)
    }

    fn tick(&mut self) {
        let net = &mut self.net;
        net.now += TICK;
        net.store.borrow_mut().now = net.now;
        while let Some((_, submission)) = self.submissions.pop_front_if(|(at, _)| *at <= net.now) {
            self.asks.push(submission);
        }
        slurm::tick(net, &mut self.hosts);
        net.helpers = self.hosts.iter().flat_map(|host| host.presences(net.now)).collect();
        let answering: Vec<NodeName> =
            self.hosts.iter().filter(|host| host.answers(net.now)).map(|host| host.name.clone()).collect();
        self.hosts.iter_mut().for_each(|host| host.tick(net, &answering));
        for health in std::mem::take(&mut net.health) {
            self.collectors.iter_mut().for_each(|collector| collector.hear(net, health.clone()));
        }

        if net.is_kafka_up()
            && self.leadership.is_none_or(|holder| net.now > self.collectors[holder].heard_at + SESSION)
        {
            let is_up = |&index: &usize| net.now <= self.collectors[index].heard_at + TICK;
            self.leadership = net.random.choice((0..self.collectors.len()).filter(is_up).collect::<Vec<_>>());
        }
        if net.now > CALM_FROM && self.asks.is_empty() {
            self.asks.extend(net.checks.drained_nodes().map(ApiRequest::Undrain));
            self.asks.extend(net.checks.held_jobs().into_iter().map(|job| ApiRequest::Cancel { job }));
        }
        for (index, collector) in self.collectors.iter_mut().enumerate() {
            collector.tick(net, self.leadership == Some(index), &mut self.asks);
        }
        for (node, payload) in std::mem::take(&mut net.commands) {
            self.hosts.iter_mut().filter(|host| host.name == node).for_each(|host| host.hear(net, &payload));
        }
        if let Some(promise) = net.store.borrow_mut().broken.take() {
            net.checks.fail(promise);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(schedules: u64, sabotage: Option<Sabotage>) -> Tally {
        let mut tally = Tally::default();
        (1..=schedules).for_each(|seed| drop(run(seed, sabotage, &mut tally)));
        tally
    }

    #[test]
    fn the_promises_hold_through_crashes_delays_duplicates_and_partitions() {
        let tally = tally(300, None);
        assert_eq!(tally.broken, []);
        for what in [
            "restart for node_lost: succeeded",
            "migrate for requested: succeeded",
            "restart for hang: succeeded",
            "migrate for giving_way: succeeded",
            "restart for time_limit: succeeded",
            "restart for preempted: succeeded",
            "withheld: not_recorded",
            "collector restored from its disk",
            "left: fenced",
            "attempt on 3 nodes",
            "one member restarted",
            "not counted: superseded",
        ] {
            assert!(tally.counts.get(what).is_some_and(|&count| count >= 5), "{what}: {:#?}", tally.counts);
        }
        assert!(tally.counts.contains_key("member replaced in its placement"));
    }

    #[test]
    fn the_promises_hold_in_rare_races() {
        let mut tally = Tally::default();
        let seeds = [
            4699, 5090,  // Another attempt overtakes a restart.
            7310,  // A TERM comes while Slurm does not answer.
            78126, // The same, while the nodes are checked.
            13318, 40338, 99998, // A helper is out of reach at each start.
            79565, 90541, // A requeue overtakes the record of an action.
            1392,  // A takeover is wanted while the journal cannot be written.
            92969, 103641, // So is a start.
            64507,  // An attempt begins on a node that has just been replaced.
            40957,  // Word of a replacement reaches the next placement's runner.
        ];
        for seed in seeds {
            run(seed, None, &mut tally);
        }
        assert_eq!(tally.broken, []);
    }

    #[test]
    fn without_the_fence_or_the_deduplication_they_do_not() {
        for (sabotage, promise) in [(Sabotage::Fence, "one owner"), (Sabotage::Deduplication, "at most once")]
        {
            let breaks_it = |seed| {
                let mut tally = Tally::default();
                run(seed, Some(sabotage), &mut tally);
                tally.broken.iter().any(|(_, broken)| broken.contains(promise))
            };
            assert!((1..=300).any(breaks_it), "{sabotage:?}");
        }
    }

    #[test]
    fn a_seed_gives_one_story() {
        assert_eq!(run(7, None, &mut Tally::default()), run(7, None, &mut Tally::default()));
    }
}
