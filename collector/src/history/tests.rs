use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use relume_analytics::history::replay;
use relume_analytics::testing::{Node, process};
use relume_protocol::counters::{GpuCounter, ProcessCounter};
use relume_protocol::sample::{Gpu, Labels, Sample};

use super::*;

fn samples() -> Vec<Arc<Sample>> {
    let mut nodes = [(); 2].map(|()| Node::new(Duration::from_millis(100)));
    nodes[1].0.node = "n2".parse().unwrap();
    nodes[1].0.jobs.clear();
    let mut samples = Vec::new();
    for index in 0..12 {
        nodes[0].run(index % 2, 1.0, 0.5);
        nodes[0].advance();
        // A process that ends, and whose pid is taken by another with an odd name.
        nodes[0].0.processes.truncate(3);
        if index % 4 > 0 {
            let mut extra = process(30, 10, "a) R 1 (b\n", None);
            Arc::make_mut(&mut extra.identity).start_ticks = index as u64 / 2;
            Arc::make_mut(&mut extra.identity).labels =
                Labels { slurm_job: Some(7), container: Some("c".into()), pod: Some("p".into()) };
            nodes[0].0.processes.push(extra);
            let counters = [(GpuCounter::FirstXid, index as u64)].into_iter().collect();
            nodes[1].0.gpus = vec![Gpu { uuid: "GPU-a".into(), name: "card".into(), counters }; index % 3];
        }
        samples.extend(nodes.each_mut().map(Node::next));
    }
    samples
}

fn write(folder: &Path, max_bytes: u64, segments: &[&[Arc<Sample>]]) {
    for segment in segments {
        let mut writer = Writer::open(folder, max_bytes).unwrap();
        segment.iter().for_each(|sample| writer.push(sample));
        writer.flush(Timestamp::UNIX_EPOCH).unwrap();
    }
}

fn read(folder: &Path) -> Result<Vec<Arc<Sample>>, HistoryError> {
    let mut samples = Vec::new();
    replay(folder, &mut |sample| samples.push(sample)).map(|_| samples)
}

#[test]
fn samples_come_back_as_they_were_and_once_each() {
    let (folder, samples) = (tempfile::tempdir().unwrap(), samples());
    write(folder.path(), u64::MAX, &[&samples[..10], &samples[6..23], &samples[23..]]);
    assert_eq!(read(folder.path()).unwrap(), samples);
}

#[test]
fn past_the_bound_the_oldest_segments_go_and_the_rest_stand_alone() {
    let (folder, samples) = (tempfile::tempdir().unwrap(), samples());
    write(folder.path(), 1, &[&samples[..10], &samples[10..]]);
    assert_eq!(read(folder.path()).unwrap(), samples[10..]);
}

#[test]
fn a_damaged_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), u64::MAX, &[&samples()]);
    std::fs::write(folder.path().join("jobs/day=1970-01-01/00000001.parquet"), "PAR1").unwrap();
    assert!(read(folder.path()).unwrap_err().to_string().contains("jobs/day=1970-01-01/00000001.parquet"));
}

#[test]
fn a_damaged_segment_leaves_the_others_readable() {
    let (folder, samples) = (tempfile::tempdir().unwrap(), samples());
    write(folder.path(), u64::MAX, &[&samples[..10], &samples[10..20], &samples[20..]]);
    std::fs::write(folder.path().join("processes/day=1970-01-01/00000002.parquet"), "PAR1").unwrap();
    assert_eq!(read(folder.path()).unwrap(), [&samples[..10], &samples[20..]].concat());
    assert_eq!(replay(folder.path(), &mut drop).unwrap().len(), 1);
}

#[test]
fn what_the_disk_refuses_is_written_once_it_has_room_or_else_counted() {
    for (max_bytes, dropped) in [(u64::MAX, 0), (1, 10)] {
        let (folder, samples) = (tempfile::tempdir().unwrap(), samples());
        let mut writer = Writer::open(folder.path(), max_bytes).unwrap();
        std::fs::write(folder.path().join(JOBS), "a file, where a folder must be").unwrap();
        samples[..10].iter().for_each(|sample| writer.push(sample));
        assert!(writer.flush(Timestamp::UNIX_EPOCH).is_err());
        std::fs::remove_file(folder.path().join(JOBS)).unwrap();
        samples[10..].iter().for_each(|sample| writer.push(sample));
        writer.flush(Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!(writer.dropped_samples, dropped as u64);
        assert_eq!(read(folder.path()).unwrap(), samples[dropped..]);
    }
}

#[test]
fn late_samples_come_after_the_others_and_a_discarded_node_leaves_the_rest_as_it_was() {
    let (folder, samples) = (tempfile::tempdir().unwrap(), samples());
    let mut writer = Writer::open(folder.path(), u64::MAX).unwrap();
    let (late, live) = (&samples[4..10], [&samples[..4], &samples[10..]].concat());
    live[..8].iter().for_each(|sample| writer.push(sample));
    samples[2..10].iter().for_each(|sample| writer.push_late(sample));
    live[8..].iter().for_each(|sample| writer.push(sample));
    writer.discard(&[samples[1].node.clone()].into());
    writer.flush(Timestamp::UNIX_EPOCH).unwrap();
    let expected = live.iter().chain(late).filter(|sample| sample.node == samples[0].node);
    assert_eq!(read(folder.path()).unwrap(), expected.cloned().collect::<Vec<_>>());
}

#[test]
fn segments_go_with_age_and_a_crash_leaves_nothing_behind() {
    let (folder, samples) = (tempfile::tempdir().unwrap(), samples());
    let path = |name: &str| folder.path().join(name);
    write(folder.path(), u64::MAX, &[&samples[..10], &samples[10..20], &samples[20..]]);
    std::fs::rename(
        path("nodes/day=1970-01-01/00000003.parquet"),
        path("nodes/day=1970-01-01/00000003.draft"),
    )
    .unwrap();
    for table in [NODES, PROCESSES, JOBS, GPUS] {
        let oldest = std::fs::File::open(path(table).join("day=1970-01-01/00000001.parquet")).unwrap();
        oldest.set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    Writer::open(folder.path(), u64::MAX).unwrap().expire(Timestamp::from_second(1).unwrap());
    assert_eq!(read(folder.path()).unwrap(), samples[10..20]);
    for table in [NODES, PROCESSES, JOBS, GPUS] {
        assert_eq!(path(table).join("day=1970-01-01").read_dir().unwrap().count(), 1);
    }
}

#[test]
fn a_large_segment_keeps_the_largest_values_and_every_gap() {
    let (folder, mut node) = (tempfile::tempdir().unwrap(), Node::new(Duration::from_secs(1)));
    let mut rng = fastrand::Rng::with_seed(1);
    node.0.processes = (1..=120_000).map(|pid| process(pid, 0, "p", None)).collect();
    for process in &mut node.0.processes {
        let value = rng.choice([None, Some(0), Some(u64::MAX), Some(1 << 63), Some(7)]).flatten();
        process.counters.set(ProcessCounter::AllowedCpus, value);
    }
    let samples = [node.next()];
    write(folder.path(), u64::MAX, &[&samples]);
    assert!(read(folder.path()).unwrap() == samples);
}

#[test]
fn threads_that_share_the_nodes_give_the_samples_in_the_same_order() {
    let (folder, samples) = (tempfile::tempdir().unwrap(), samples());
    write(folder.path(), u64::MAX, &[&samples[..7], &samples[7..]]);
    let mut shared = Vec::new();
    relume_analytics::history::replay_shared(folder.path(), &mut [|sample| sample; 3], &mut |sample| {
        shared.push(sample)
    })
    .unwrap();
    assert_eq!(shared, samples);
}
