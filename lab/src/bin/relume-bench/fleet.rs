//! Many nodes, made from two recordings of one job each: `healthy`, and `leaking` for one node in twenty.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use relume_analytics::recording;
use relume_bus::Topic;
use relume_collector::history::Writer;
use relume_protocol::command::Expiry;

use relume_protocol::counters::ProcessCounter as C;
use relume_protocol::event::json_line;
use relume_protocol::frame::{Encoder, FULL_EVERY};
use relume_protocol::health::{Hosts, NodeReport};
use relume_protocol::id::JobId;
use relume_protocol::sample::{self, Sample};

use crate::Outcome;
use crate::jobs::Sender;

pub const SECONDS: usize = 60;
/// Each node begins at another of this many samples, after as many of the job's start.
const OFFSETS: usize = 8;
const SCALED: [C; 6] =
    [C::AnonBytes, C::RssBytes, C::MinorFaults, C::ReadChars, C::WriteChars, C::VoluntarySwitches];

#[derive(PartialEq)]
pub enum Pace {
    /// With reports, and a second's frames in each second.
    Live,
    /// Frames alone, all at once.
    Backlog,
}

pub struct Fleet {
    recordings: [Vec<Arc<Sample>>; 2],
    pub nodes: usize,
    start: Timestamp,
    /// A little more than the leaking job has at the end, so that the leak is one to report.
    leak_limit_bytes: u64,
}

impl Fleet {
    pub fn load(folder: &Path, nodes: usize) -> Result<Self, Box<dyn Error>> {
        let mut recordings = [Vec::new(), Vec::new()];
        for (samples, name) in recordings.iter_mut().zip(["healthy", "leaking"]) {
            recording::replay(&folder.join(name), |sample| samples.push(sample))?;
            if samples.len() < SECONDS + 2 * OFFSETS {
                return Err(format!("the recording {name} is too short").into());
            }
        }
        let last = recordings[1][SECONDS + 2 * OFFSETS - 1]
            .processes
            .iter()
            .filter(|process| process.identity.job.is_some());
        let leak_limit_bytes =
            last.filter_map(|process| process.counters.get(C::AnonBytes)).sum::<u64>() / 10 * 11;
        Ok(Self { recordings, nodes, start: Timestamp::now(), leak_limit_bytes })
    }

    /// Nodes differ in where they are in the recording, in their ids, and by up to a fifth in their counters.
    pub fn sample(&self, node: usize, second: usize) -> Sample {
        let is_leaking = node.is_multiple_of(20);
        let mut sample =
            Sample::clone(&self.recordings[usize::from(is_leaking)][OFFSETS + node % OFFSETS + second]);
        let (id, mut rng) = (JobId::new(1000, (node as u64) << 16), fastrand::Rng::with_seed(node as u64));
        sample.node = format!("{}{node:05}", if is_leaking { "leaking" } else { "healthy" })
            .parse()
            .expect("it is a name");
        sample.agent_run = node as u64;
        sample.sequence = node as u64 % FULL_EVERY + second as u64;
        sample.time = self.start + Duration::from_secs(second as u64);
        sample.jobs.iter_mut().for_each(|job| job.id = id.clone());
        sample.processes.retain(|process| process.identity.job.is_some());
        let (percent, age) = (rng.u64(80..120), rng.u64(..1 << 36));
        if is_leaking {
            sample
                .jobs
                .iter_mut()
                .for_each(|job| job.memory_limit_bytes = Some(self.leak_limit_bytes * percent / 100));
        }
        for process in &mut sample.processes {
            Arc::make_mut(&mut process.identity).job = Some(id.clone());
            let counters = &mut process.counters;
            SCALED.into_iter().for_each(|counter| {
                counters.set(counter, counters.get(counter).map(|value| value * percent / 100))
            });
            counters.set(C::CpuMicros, counters.get(C::CpuMicros).map(|micros| micros + age));
        }
        sample
    }

    /// In segments of the size that a collector writes.
    pub fn write(&self, history: &Path) -> Outcome {
        let mut writer = Writer::open(history, u64::MAX)?;
        for second in 0..SECONDS {
            for node in 0..self.nodes {
                writer.push(&Arc::new(self.sample(node, second)));
                if writer.is_full() {
                    writer.flush(self.start)?;
                }
            }
        }
        Ok(writer.flush(self.start)?)
    }

    /// Prints `sending` when it begins, and at the end the counts of values, of changed processes and of the frames' bytes, and
    /// the seconds that it took. A machine that cannot keep the pace takes longer.
    pub fn send(&self, config: &Path, pace: Pace) -> Outcome {
        let mut sender = Sender::to(config)?;
        // Beforehand, so that the making takes no CPU from what is measured.
        let (mut seconds, mut values, mut changed) = (vec![Vec::new(); SECONDS], 0, 0);
        for node in 0..self.nodes {
            let (mut encoder, mut before, mut full) = (Encoder::default(), Vec::new(), None);
            for (second, messages) in seconds.iter_mut().enumerate() {
                let sample = self.sample(node, second);
                values += sample
                    .processes
                    .iter()
                    .flat_map(|it| C::ALL.iter().filter_map(|&c| it.counters.get(c)))
                    .count();
                changed += sample::changed(&before, &sample.processes).count();
                before.clone_from(&sample.processes);
                let report = report(&sample);
                let abridged = full.as_ref().and_then(|full| report.abridged(full));
                let word = abridged.map_or_else(|| json_line(full.insert(report)), |it| json_line(&it));
                messages.push((sample.node.clone(), word, encoder.encode(sample)));
            }
        }
        let bytes: usize = seconds.iter().flatten().flat_map(|message| &message.2).map(Vec::len).sum();
        println!("sending");
        let (start, step) = (Instant::now(), Duration::from_secs(1) / self.nodes as u32);
        for (index, (node, report, parts)) in seconds.iter().flatten().enumerate() {
            if pace == Pace::Live {
                let early = (step * index as u32).saturating_sub(start.elapsed());
                std::thread::sleep(if early.as_millis() >= 10 { early } else { Duration::ZERO });
                sender.post(Topic::Health, node.as_str(), report);
            }
            parts.iter().for_each(|part| sender.post(Topic::Telemetry, node.as_str(), part));
        }
        sender.finish()?;
        println!("{values} {changed} {bytes} {:.1}", start.elapsed().as_secs_f64());
        Ok(())
    }
}

pub fn report(sample: &Sample) -> NodeReport {
    NodeReport {
        node: sample.node.clone(),
        made: Expiry { agent_run: sample.agent_run, monotonic: sample.monotonic },
        peer_address: None,
        slots: 0,
        hosts: Hosts::Everyone,
        placements: Vec::new(),
        peers: Vec::new(),
        counts: Default::default(),
        facts: Default::default(),
        slurm_drain: None,
    }
}
