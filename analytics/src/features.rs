//! What the forests see: a few statistics of the signals over windows that count in samples.
//!
//! No feature depends on the sampling interval, the size of the machine or the size of the job.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use relume_protocol::event::FindingKind;
use relume_protocol::sample::Sample;
use serde::{Deserialize, Serialize};

use crate::signals::{Cpu, Deriver, Signals, Subject};

const CPU_WINDOW: usize = 12;
/// Memory is judged by the lowest value in each of [`BLOCKS`] blocks, which a saw-tooth does not disturb. Longer
/// blocks show leaks that come in rare steps.
const BLOCK_SAMPLES: [usize; 3] = [3, 12, 48];
const BLOCKS: usize = 5;
/// A count of threads or cores says no more above this than at it.
const MANY: f64 = 2.0;

/// One forest's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum View {
    JobCpu,
    /// For a node without jobs, and for recordings without processes.
    NodeCpu,
    Memory,
}

impl View {
    pub const ALL: [Self; 3] = [Self::JobCpu, Self::NodeCpu, Self::Memory];

    pub fn kind(self) -> FindingKind {
        match self {
            Self::JobCpu | Self::NodeCpu => FindingKind::CpuContention,
            Self::Memory => FindingKind::MemoryLeak,
        }
    }

    pub fn features(self) -> [&'static str; 4] {
        match self {
            Self::JobCpu => ["displaced_low", "displaced_median", "wait_share", "foreign_median"],
            Self::NodeCpu => ["oversubscribed_share", "excess_low", "excess_median", "busy_median"],
            Self::Memory => ["rising_share", "weakest_rise", "latest_rise", "strongest_rise"],
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub view: View,
    pub values: [f64; 4],
    /// How many samples it looks back over.
    pub span: usize,
    /// False while a block is filling, and the row stays as it was.
    pub is_new: bool,
}

/// Memory that has grown over a window.
#[derive(Clone, Debug)]
pub struct Growth {
    pub row: Row,
    pub from_bytes: u64,
    pub bytes_per_second: f64,
}

/// One subject's windows.
#[derive(Default)]
pub struct Features {
    cpu: VecDeque<Cpu>,
    floors: [Floors; BLOCK_SAMPLES.len()],
    memory_bytes: Option<u64>,
}

#[derive(Default)]
struct Floors {
    /// When each block ended, and its lowest value.
    closed: VecDeque<(Duration, u64)>,
    open_samples: usize,
    open_floor: u64,
}

fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(share * (values.len() - 1) as f64) as usize]
}

impl Features {
    fn push(&mut self, signals: &Signals) {
        match signals.cpu {
            Some(cpu) => self.cpu.push_back(cpu),
            None => drop(self.cpu.pop_front()),
        }
        self.cpu.drain(..self.cpu.len().saturating_sub(CPU_WINDOW));

        self.memory_bytes = signals.memory_bytes;
        let Some(bytes) = signals.memory_bytes else { return };
        for (floors, block) in self.floors.iter_mut().zip(BLOCK_SAMPLES) {
            floors.open_floor = if floors.open_samples == 0 { bytes } else { floors.open_floor.min(bytes) };
            floors.open_samples = (floors.open_samples + 1) % block;
            if floors.open_samples == 0 {
                floors.closed.push_back((signals.sample.monotonic, floors.open_floor));
                floors.closed.drain(..floors.closed.len().saturating_sub(BLOCKS));
            }
        }
    }

    fn job_cpu(&self) -> impl Iterator<Item = (f64, f64, f64)> {
        self.cpu.iter().filter_map(|cpu| match *cpu {
            Cpu::Job { run, wait, foreign } => Some((run, wait, foreign)),
            Cpu::Node { .. } => None,
        })
    }

    fn node_cpu(&self) -> impl Iterator<Item = (f64, f64)> {
        self.cpu.iter().filter_map(|cpu| match *cpu {
            Cpu::Node { busy, excess } => Some((busy, excess)),
            Cpu::Job { .. } => None,
        })
    }

    /// Of the time in which a job's threads wanted a CPU, the share in which they had none.
    pub fn wait_share(&self) -> f64 {
        let (run, wait) =
            self.job_cpu().fold((0.0, 0.0), |(runs, waits), (run, wait, _)| (runs + run, waits + wait));
        if wait > 0.0 { wait / (run + wait) } else { 0.0 }
    }

    pub fn cpu_row(&self) -> Option<Row> {
        let (view, values) = match self.cpu.get(CPU_WINDOW - 1)? {
            Cpu::Job { .. } => {
                // A job that waits only for its own threads is not contended, nor is one with CPUs to spare.
                let displaced = || self.job_cpu().map(|(_, wait, foreign)| wait.min(foreign).min(MANY));
                let foreign = quantile(self.job_cpu().map(|(.., foreign)| foreign.min(MANY)), 0.5);
                (
                    View::JobCpu,
                    [quantile(displaced(), 0.25), quantile(displaced(), 0.5), self.wait_share(), foreign],
                )
            }
            Cpu::Node { .. } => {
                let excess = || self.node_cpu().map(|(_, excess)| excess.clamp(-MANY, MANY));
                let share = excess().filter(|&excess| excess > 0.0).count() as f64 / CPU_WINDOW as f64;
                let busy = quantile(self.node_cpu().map(|(busy, _)| busy), 0.5);
                (View::NodeCpu, [share, quantile(excess(), 0.25), quantile(excess(), 0.5), busy])
            }
        };
        Some(Row { view, values, span: CPU_WINDOW, is_new: true })
    }

    /// The windows over which memory has grown and has not been given back since, shortest first.
    pub fn growths(&self) -> impl Iterator<Item = Growth> {
        self.floors.iter().zip(BLOCK_SAMPLES).filter_map(|(floors, block)| {
            let (&(began, first), &(ended, last)) = (floors.closed.front()?, floors.closed.get(BLOCKS - 1)?);
            if last <= first || self.memory_bytes? < last {
                return None;
            }
            let mean_rise = (last - first) as f64 / (BLOCKS - 1) as f64;
            // Each rise as a multiple of the mean: all are 1 in a steady leak, whatever its rate.
            let rises: [f64; BLOCKS - 1] = std::array::from_fn(|at| {
                ((floors.closed[at + 1].1 as f64 - floors.closed[at].1 as f64) / mean_rise)
                    .clamp(-1.0, BLOCKS as f64)
            });
            let rising = rises.iter().filter(|&&rise| rise > 0.25).count() as f64 / rises.len() as f64;
            let values = [
                rising,
                quantile(rises.into_iter(), 0.0),
                rises[BLOCKS - 2],
                quantile(rises.into_iter(), 1.0),
            ];
            Some(Growth {
                row: Row {
                    view: View::Memory,
                    values,
                    span: BLOCKS * block,
                    is_new: floors.open_samples == 0,
                },
                from_bytes: first,
                bytes_per_second: (last - first) as f64 / (ended - began).as_secs_f64(),
            })
        })
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.cpu_row().into_iter().chain(self.growths().map(|growth| growth.row))
    }
}

/// Follows one node's samples, and keeps the windows and some further state `S` for each subject.
pub struct Observer<S> {
    before: Option<Arc<Sample>>,
    deriver: Deriver,
    subjects: BTreeMap<Subject, (Features, S)>,
}

impl<S> Default for Observer<S> {
    fn default() -> Self {
        Self { before: None, deriver: Deriver::default(), subjects: BTreeMap::new() }
    }
}

impl<S: Default> Observer<S> {
    /// Calls `each` for every subject, and returns the state of those that are no more.
    pub fn push(&mut self, sample: Arc<Sample>, mut each: impl FnMut(&Signals, &Features, &mut S)) -> Vec<S> {
        let before =
            self.before.replace(sample.clone()).filter(|before| before.agent_run == sample.agent_run);
        let mut earlier = std::mem::take(&mut self.subjects);
        if let Some(before) = before.filter(|before| before.monotonic < sample.monotonic) {
            self.deriver.derive(&before, &sample, |signals| {
                let (mut features, mut state) = earlier.remove(&signals.subject()).unwrap_or_default();
                features.push(signals);
                each(signals, &features, &mut state);
                self.subjects.insert(signals.subject(), (features, state));
            });
        }
        earlier.into_values().map(|(_, state)| state).collect()
    }

    pub fn into_states(self) -> impl Iterator<Item = S> {
        self.subjects.into_values().map(|(_, state)| state)
    }
}
