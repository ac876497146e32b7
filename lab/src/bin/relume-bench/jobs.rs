//! The entries of made-up submitted jobs.

use std::collections::VecDeque;
use std::error::Error;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use relume_bus::{Bus, ClusterKey, Fate, Receipt, Topic};
use relume_protocol::config::Config;
use relume_protocol::event::{
    Allows, Entry, Event, EventKind, JobRef, Origin, Outcome, Submitted, json_line,
};
use relume_protocol::id::{JobId, NodeName};

use crate::Outcome as Ending;

/// Few enough for the producer's queue.
const IN_FLIGHT: usize = 2000;
const USERS: u64 = 200;

/// Sends as fast as Kafka takes it.
pub struct Sender {
    pub bus: Bus,
    receipts: VecDeque<Receipt>,
    lost: usize,
}

impl Sender {
    pub fn to(config: &Path) -> Result<Self, Box<dyn Error>> {
        let config = Config::load(config)?;
        Ok(Self {
            bus: Bus::kafka(&config.kafka, ClusterKey::load(&config.key_file)?)?,
            receipts: VecDeque::new(),
            lost: 0,
        })
    }

    pub fn post(&mut self, topic: Topic, key: &str, payload: &[u8]) {
        self.receipts.push_back(self.bus.post(topic, key, payload));
        self.await_all_but(IN_FLIGHT);
    }

    fn await_all_but(&mut self, kept: usize) {
        let oldest = self.receipts.drain(..self.receipts.len().saturating_sub(kept));
        self.lost +=
            oldest.filter(|receipt| receipt.wait(Duration::from_secs(60)) != Some(Fate::Delivered)).count();
    }

    pub fn finish(mut self) -> Ending {
        self.await_all_but(0);
        if self.lost == 0 { Ok(()) } else { Err(format!("Kafka did not take {} messages", self.lost).into()) }
    }

    pub fn record(
        &mut self,
        writer: &mut Origin,
        in_placement: Option<u32>,
        what: EventKind,
        about: &JobRef,
    ) {
        let entry = writer.stamp(Event { time: Timestamp::now(), what, about: Some(about.clone()) });
        self.post(Topic::Events, "bench", &json_line(&Entry { in_placement, ..entry }));
    }

    /// Each user's jobs have one of twenty names.
    pub fn submit(&mut self, writer: &mut Origin, number: u64) -> JobRef {
        let uid = 1000 + (number % USERS) as u32;
        let about = JobRef {
            job: format!("job{}", number / USERS % 20),
            job_id: JobId::new(uid, number << 16),
            attempt: 1,
        };
        let submitted = Submitted {
            uid,
            slots: 1,
            allows: allows(),
            home: format!("{uid}-{number}"),
            sealed: "x".repeat(400),
            terms: Default::default(),
        };
        self.record(writer, None, EventKind::JobSubmitted(submitted), &about);
        about
    }

    /// Returns the job's runner.
    pub fn start(&mut self, about: &JobRef, node: &NodeName, placement: u32) -> Origin {
        let mut runner = Origin::new(about.job_id.as_str(), placement.into());
        let (node, nodes) = (node.clone(), vec![node.clone()]);
        let started = EventKind::AttemptStarted {
            node,
            pid: 7,
            checkpoint: None,
            allows: allows(),
            slurm_job: None,
            slurm_nodes: None,
            nodes,
        };
        self.record(&mut runner, Some(placement), started, about);
        runner
    }

    pub fn end(&mut self, about: &JobRef, mut runner: Origin, placement: u32) {
        let ended = EventKind::AttemptEnded { exit_code: Some(0), signal: None, step: None };
        for what in [
            ended,
            EventKind::JobFinished { outcome: Outcome::Succeeded, attempts: 1, detail: String::new() },
        ] {
            self.record(&mut runner, Some(placement), what, about);
        }
    }
}

fn allows() -> Allows {
    Allows {
        actions: true,
        restart: true,
        resume: true,
        checkpoint: true,
        by_hand: true,
        ..Allows::default()
    }
}

/// Five entries for each of these jobs, from its submission to its end.
pub fn finish(numbers: std::ops::Range<u64>, config: &Path) -> Ending {
    let (mut sender, mut collector) = (Sender::to(config)?, Origin::new("bench", numbers.start));
    let node: NodeName = "n1".parse()?;
    for number in numbers {
        let about = sender.submit(&mut collector, number);
        sender.record(
            &mut collector,
            None,
            EventKind::JobPlaced { node: node.clone(), placement: 1 },
            &about,
        );
        let runner = sender.start(&about, &node, 1);
        sender.end(&about, runner, 1);
    }
    sender.finish()
}
