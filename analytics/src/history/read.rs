//! Gives back the samples that went into history.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use relume_protocol::frame::Seen;
use relume_protocol::id::NodeName;
use relume_protocol::sample::{Gpu, JobSample, Sample};

use super::processes::Processes;
use super::table::{Read, Table};
use super::{GPUS, HistoryError, JOBS, NODES, PROCESSES, segments};

/// Gives `each` every sample once: first those that came live, in the order in which the collector had them, and then
/// those that came late.
///
/// A damaged segment is passed over, and is among the errors that are returned. It fails if no segment can be read.
pub fn replay(folder: &Path, each: &mut dyn FnMut(Arc<Sample>)) -> Read<Vec<HistoryError>> {
    let mut cursor = Cursor::default();
    each_segment(folder, &mut |segment| {
        cursor.read(segment, 0..segment.samples.len(), |_, sample| each(sample))
    })
}

/// The same with a thread for each of the `workers`, which share the nodes. `each` gets what they make of the samples, in
/// the samples' order.
pub fn replay_shared<T: Send>(
    folder: &Path,
    workers: &mut [impl FnMut(Arc<Sample>) -> T + Send],
    each: &mut dyn FnMut(T),
) -> Read<Vec<HistoryError>> {
    let (count, mut numbers) = (workers.len(), HashMap::new());
    let mut cursors = Vec::from_iter(workers.iter().map(|_| Cursor::default()));
    each_segment(folder, &mut |segment| {
        // One node after the other, so that its last sample is still in the CPU's cache.
        let number = |sample: &Sample| {
            let next = numbers.len();
            *numbers.entry(sample.node.clone()).or_insert(next)
        };
        let mut order = Vec::from_iter(segment.samples.iter().map(number).zip(0..));
        order.sort_unstable();
        let shares = std::thread::scope(|scope| {
            let threads = Vec::from_iter(workers.iter_mut().zip(&mut cursors).zip(0..).map(
                |((worker, cursor), share)| {
                    let own =
                        order.iter().filter(move |(node, _)| node % count == share).map(|&(_, index)| index);
                    scope.spawn(move || {
                        let mut made = Vec::new();
                        let read =
                            cursor.read(segment, own, |index, sample| made.push((index, worker(sample))));
                        (made, read)
                    })
                },
            ));
            Vec::from_iter(
                threads
                    .into_iter()
                    .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
            )
        });
        let (made, reads): (Vec<_>, Vec<_>) = shares.into_iter().unzip();
        let mut made = Vec::from_iter(made.into_iter().flatten());
        made.sort_unstable_by_key(|(index, _)| *index);
        made.into_iter().for_each(|(_, result)| each(result));
        reads.into_iter().collect()
    })
}

/// Gives `each` the samples that one segment has of each of these nodes, of that agent's last run.
pub(super) fn each_node<'a>(
    folder: &Path,
    name: &Path,
    nodes: impl Iterator<Item = &'a NodeName>,
    each: &mut dyn FnMut(&[Arc<Sample>]),
) -> Read<()> {
    let mut segment = Segment::read(folder, name, false)?;
    segment.late.fill(None);
    for node in nodes {
        let (own, mut samples) =
            ((0..segment.samples.len()).filter(|&at| segment.samples[at].node == *node), Vec::new());
        Cursor::default().read(&segment, own, |_, sample| samples.push(sample))?;
        let run = samples.iter().max_by_key(|sample| sample.time).map(|sample| sample.agent_run);
        samples.retain(|sample| Some(sample.agent_run) == run);
        samples.sort_by_key(|sample| sample.sequence);
        each(&samples);
    }
    Ok(())
}

/// Another thread reads the next segment meanwhile.
fn each_segment(folder: &Path, each: &mut dyn FnMut(&Segment) -> Read<()>) -> Read<Vec<HistoryError>> {
    let mut pending: VecDeque<_> = segments(folder)?.into_iter().map(|(_, name)| (name, false)).collect();
    let (count, mut damaged) = (pending.len(), Vec::new());
    std::thread::scope(|scope| {
        let (sender, read) = sync_channel(0);
        scope.spawn(move || {
            while let Some((name, wants_late)) = pending.pop_front() {
                let segment = Segment::read(folder, &name, wants_late);
                if !wants_late && segment.as_ref().is_ok_and(|segment| segment.late.contains(&Some(true))) {
                    pending.push_back((name, true));
                }
                if sender.send(segment).is_err() {
                    return;
                }
            }
        });
        for segment in read {
            match segment.and_then(|segment| each(&segment)) {
                Ok(()) => {}
                Err(error) if error.is_newer => return Err(error),
                Err(error) => damaged.push(error),
            }
        }
        Ok(())
    })?;
    if count > 0 && damaged.len() == count { Err(damaged.remove(0)) } else { Ok(damaged) }
}

struct Segment {
    /// Without their processes, jobs and cards.
    samples: Vec<Sample>,
    late: Vec<Option<bool>>,
    /// Whether those that came late are to be given, or the others.
    wants_late: bool,
    processes: Processes,
    /// These two are in the order of their samples.
    jobs: Vec<(u64, JobSample)>,
    gpus: Vec<(u64, Gpu)>,
}

impl Segment {
    fn read(folder: &Path, name: &Path, wants_late: bool) -> Read<Self> {
        let table = |table: &str| Table::read(folder.join(table).join(name));
        let nodes = table(NODES)?;
        let samples = nodes.samples()?;
        let has_gpus = folder.join(GPUS).join(name).exists();
        Ok(Self {
            late: nodes.flags("late")?,
            wants_late,
            processes: Processes::of(table(PROCESSES)?, samples.len())?,
            jobs: table(JOBS)?.jobs()?,
            gpus: if has_gpus { table(GPUS)?.gpus()? } else { Vec::new() },
            samples,
        })
    }
}

fn rows_of<T: Clone>(rows: &[(u64, T)], index: usize) -> Vec<T> {
    let from_first = &rows[rows.partition_point(|row| row.0 < index as u64)..];
    from_first.iter().take_while(|row| row.0 == index as u64).map(|row| row.1.clone()).collect()
}

/// How far some nodes have been read.
#[derive(Default)]
struct Cursor {
    /// A collector that crashed before its commit has written some samples again.
    seen: HashMap<NodeName, Seen>,
    latest: HashMap<NodeName, Arc<Sample>>,
}

impl Cursor {
    /// `indices` are those of all of some nodes' samples, and rise for each node.
    fn read(
        &mut self,
        segment: &Segment,
        indices: impl Iterator<Item = usize>,
        mut each: impl FnMut(usize, Arc<Sample>),
    ) -> Read<()> {
        let mut begun = HashSet::new();
        for index in indices {
            let head = &segment.samples[index];
            let before = self.latest.get(&head.node).map_or(&[][..], |before| &before.processes);
            let sample = Arc::new(Sample {
                processes: segment.processes.of_sample(index, before, begun.insert(&head.node))?,
                jobs: rows_of(&segment.jobs, index),
                gpus: rows_of(&segment.gpus, index),
                ..head.clone()
            });
            self.latest.insert(head.node.clone(), sample.clone());
            let is_wanted = segment.late[index].unwrap_or(false) == segment.wants_late;
            if is_wanted
                && self.seen.entry(head.node.clone()).or_default().insert(head.agent_run, head.sequence)
            {
                each(index, sample);
            }
        }
        Ok(())
    }
}
