//! Frames, and the spool that holds them.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use relume_agent::spool::Spool;
use relume_analytics::diagnoser::Diagnoser;
use relume_analytics::model::Model;
use relume_protocol::counters::{GpuCounter, NodeCounter, ProcessCounter};
use relume_protocol::frame::{Decoder, Encoder, Part};
use relume_protocol::id::JobId;
use relume_protocol::sample::{Gpu, Identity, JobSample, Process, Sample};

use super::{Parser, sample, with_files};

/// A full frame, and one that builds on it.
fn frames() -> [Vec<u8>; 2] {
    let (mut encoder, job, second) = (Encoder::default(), JobId::new(1, 1), Duration::from_secs(1));
    [1, 2].map(|tick: u32| {
        let value = u64::from(tick) << 20;
        let process = |pid| Process {
            identity: Arc::new(Identity {
                pid,
                parent: pid - 1,
                name: "p".into(),
                job: (pid > 1).then(|| job.clone()),
                rank: Some(pid),
                ..Identity::default()
            }),
            state: b'R',
            counters: ProcessCounter::ALL.iter().map(|&counter| (counter, value)).collect(),
        };
        let sample = Sample {
            sequence: tick.into(),
            monotonic: tick * second,
            counters: NodeCounter::ALL.iter().map(|&counter| (counter, value)).collect(),
            processes: (1..6 - tick).map(process).collect(),
            jobs: vec![JobSample {
                step: Some(value),
                total: Some(1 << 30),
                ..JobSample::starting(job.clone(), "j".into(), 1)
            }],
            gpus: vec![Gpu {
                uuid: "GPU-a".into(),
                name: "card".into(),
                counters: GpuCounter::ALL.iter().map(|&counter| (counter, 1)).collect(),
            }],
            ..Sample::empty("n1".parse().expect("it is a name"), 1, second)
        };
        encoder.encode(sample).remove(0)
    })
}

/// The input follows a full frame. What it decodes to must be in order, encode to the same again, and be diagnosed.
pub const FRAMES: Parser = Parser {
    name: "frames",
    seeds: || frames()[1..].into(),
    check: |bytes| {
        static START: LazyLock<(Vec<u8>, Arc<Model>)> =
            LazyLock::new(|| (frames()[0].clone(), Arc::new(Model::shipped())));
        let decode = |decoder: &mut Decoder, bytes: &[u8]| {
            Part::parse(bytes).and_then(|part| decoder.push(part)).ok().flatten()
        };
        let (mut decoder, mut diagnoser) = (Decoder::default(), Diagnoser::new(START.1.clone()));
        diagnoser.step(decode(&mut decoder, &START.0).expect("it is sound"));
        let Some(sample) = decode(&mut decoder, bytes) else { return false };
        assert!(sample.processes.is_sorted_by(|a, b| a.identity.pid < b.identity.pid));
        let mut again = Decoder::default();
        assert_eq!(
            Encoder::default()
                .encode(Sample::clone(&sample))
                .iter()
                .find_map(|part| decode(&mut again, part))
                .as_ref(),
            Some(&sample)
        );
        diagnoser.step(sample);
        true
    },
};

const SEGMENT: &str = "000000000001";

/// The input is a segment. Opening leaves it alone, and it gives only records that were written.
pub const SPOOL: Parser = Parser {
    name: "spool",
    seeds: || vec![sample(&format!("tests/formats/spool/{SEGMENT}"))],
    check: |bytes| {
        static WRITTEN: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| records(&(SPOOL.seeds)()[0]));
        let records = records(bytes);
        assert!(records.iter().all(|record| WRITTEN.contains(record)));
        !records.is_empty()
    },
};

fn records(segment: &[u8]) -> Vec<Vec<u8>> {
    with_files(&[(SEGMENT, segment)], |folder| {
        let records = Spool::open(folder, u64::MAX).and_then(|spool| spool.read(1)).unwrap_or_default();
        assert_eq!(std::fs::read(folder.join(SEGMENT)).ok().as_deref(), Some(segment));
        records
    })
}
