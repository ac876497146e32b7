//! The rows of `processes` that await their segment. They are most of history, so they are held as columns.

use std::collections::HashMap;

use relume_protocol::cgroup_unit;
use relume_protocol::counters::ProcessCounter;
use relume_protocol::sample::Process;

use super::column::{Cells, Column, Texts, flags};

#[derive(Default)]
pub struct ProcessRows {
    /// Of each row.
    pub samples: Vec<usize>,
    ended: Vec<bool>,
    pid: Cells<u64>,
    start_ticks: Cells<u64>,
    parent: Cells<u64>,
    name: Texts,
    job_id: Texts,
    rank: Cells<u64>,
    slurm_job: Cells<u64>,
    container: Texts,
    pod: Texts,
    unit: Texts,
    /// Of this segment, by their keys.
    units: HashMap<[u64; 3], Option<String>>,
    state: Texts,
    counters: Vec<Cells<u64>>,
}

impl ProcessRows {
    pub fn push(&mut self, sample: usize, processes: &[&Process], have_ended: bool) {
        let (row, identities) = (self.samples.len(), || processes.iter().map(|process| &*process.identity));
        self.samples.resize(row + processes.len(), sample);
        self.ended.resize(row + processes.len(), have_ended);
        self.pid.put(row, identities().map(|it| Some(it.pid.into())));
        self.start_ticks.put(row, identities().map(|it| Some(it.start_ticks)));
        self.parent.put(row, identities().map(|it| Some(it.parent.into())));
        self.name.put(row, identities().map(|it| Some(it.name.as_str())));
        self.job_id.put(row, identities().map(|it| it.job.as_ref().map(|job| job.as_str())));
        self.rank.put(row, identities().map(|it| it.rank.map(u64::from)));
        self.slurm_job.put(row, identities().map(|it| it.labels.slurm_job.map(u64::from)));
        self.container.put(row, identities().map(|it| it.labels.container.as_deref()));
        self.pod.put(row, identities().map(|it| it.labels.pod.as_deref()));
        let keys = Vec::from_iter(processes.iter().map(|process| cgroup_unit::key(&process.counters)));
        for run in keys.chunk_by(PartialEq::eq) {
            self.units.entry(run[0]).or_insert_with(|| cgroup_unit::name(run[0]));
        }
        let units = keys
            .chunk_by(PartialEq::eq)
            .flat_map(|run| std::iter::repeat_n(self.units[&run[0]].as_deref(), run.len()));
        self.unit.put(row, units);
        self.state.put(row, processes.iter().map(|it| letter(it.state)));
        self.counters.resize_with(ProcessCounter::ALL.len(), Cells::default);
        let known = processes.iter().fold(0, |known, process| known | process.counters.known());
        for (cells, &counter) in self.counters.iter_mut().zip(ProcessCounter::ALL) {
            if known >> usize::from(counter) & 1 == 1 {
                cells.put(row, processes.iter().map(|process| process.counters.get(counter)));
            }
        }
    }

    /// Gives each row's sample a new number, or drops the row.
    pub fn renumber(&mut self, new: impl Fn(usize) -> Option<usize>) {
        let kept: Vec<bool> = self.samples.iter().map(|&sample| new(sample).is_some()).collect();
        self.samples = self.samples.iter().filter_map(|&sample| new(sample)).collect();
        self.ended = self
            .ended
            .iter()
            .zip(&kept)
            .filter_map(|(&has_ended, is_kept)| is_kept.then_some(has_ended))
            .collect();
        let numbers =
            [&mut self.pid, &mut self.start_ticks, &mut self.parent, &mut self.rank, &mut self.slurm_job];
        numbers.into_iter().chain(&mut self.counters).for_each(|cells| cells.retain(&kept));
        for texts in [
            &mut self.name,
            &mut self.job_id,
            &mut self.container,
            &mut self.pod,
            &mut self.unit,
            &mut self.state,
        ] {
            texts.keys.retain(&kept);
        }
    }

    /// One at a time, so that a segment is never in memory twice. No row is left after the last.
    pub fn take_columns(&mut self) -> impl Iterator<Item = Column> {
        let rows = std::mem::take(&mut self.samples).len();
        self.units.clear();
        let described = [
            self.pid.take("pid", rows),
            self.start_ticks.take("start_ticks", rows),
            self.parent.take("parent", rows),
            self.name.take("name", rows),
            self.job_id.take("job_id", rows),
            self.rank.take("rank", rows),
            self.slurm_job.take("slurm_job", rows),
            self.container.take("container", rows),
            self.pod.take("pod", rows),
            self.unit.take("unit", rows),
            self.state.take("state", rows),
            flags("ended", &std::mem::take(&mut self.ended), |&has_ended| has_ended),
        ];
        let counters = self.counters.iter_mut().zip(ProcessCounter::ALL);
        described.into_iter().chain(counters.map(move |(cells, counter)| cells.take(counter.as_str(), rows)))
    }
}

fn letter(state: u8) -> Option<&'static str> {
    static ASCII: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| ('\0'..='\x7f').collect());
    ASCII.get(usize::from(state)..=usize::from(state))
}
