//! Other work takes the CPUs that the subject wants.

use std::collections::BTreeSet;

use relume_protocol::counters::{NodeCounter, ProcessCounter};
use relume_protocol::sample::Process;

use super::reading::{Reading, percent, score};
use super::suspects::Suspects;
use super::{Harm, OPEN_SCORE};
use crate::features::Features;
use crate::model::Model;
use crate::signals::{Activity, Signals};

const MEMORY_SAMPLES: f64 = 8.0;
/// In cores: a member that waits less is not being held up, and a process that runs less holds up nobody.
const NOTABLE: f64 = 0.05;
/// Work on other CPUs than those the job waits for counts this much.
const ELSEWHERE: f64 = 0.25;
/// A job that fills its node loses less than these shares of its time, and of its pace, to the node's own daemons.
const NOTABLE_WAIT: f64 = 0.18;
const NOTABLE_LOSS: f64 = 0.3;
/// A count of ready threads is of one instant, and so must hold for longer than a job's measured wait.
const NODE_SAMPLES: u32 = 12;

#[derive(Default)]
pub struct CpuContention {
    suspects: Suspects,
    /// The job's lowest share of waiting so far.
    calmest: Option<f64>,
    /// In a row, in which the forest was sure.
    samples: u32,
}

impl CpuContention {
    pub fn read(&mut self, signals: &Signals, features: &Features, model: &Model) -> Option<Reading> {
        self.weigh(signals);
        let row = features.cpu_row()?;
        let share = features.lost_share();
        let calmest = *self.calmest.insert(self.calmest.map_or(share, |calmest| calmest.min(share)));
        let score = score(model, &row);
        self.samples = if score >= Some(OPEN_SCORE) { self.samples + 1 } else { 0 };
        let score = score?;

        let evidence = match signals.job {
            Some(_) if calmest < share / 2.0 => {
                format!("waited for a CPU {} of the time; usually {}", percent(share), percent(calmest))
            }
            Some(_) => format!("waited for a CPU {} of the time, while other processes ran", percent(share)),
            None => format!(
                "more threads were ready to run than the node's {} CPUs in {} of the last {} samples",
                signals.sample.counters.get(NodeCounter::Cpus)?,
                percent(row.values[0]),
                row.span,
            ),
        };
        let harm = if signals.job.is_some() {
            Harm::Waiting { share: share.min(features.displaced_share()) }
        } else {
            Harm::Reported { share: None }
        };
        let reading = Reading::new(score, harm, self.hog(signals).map(Into::into), evidence)
            .with_pace(&features.window);
        let matters = match harm {
            Harm::Waiting { share } => {
                share >= NOTABLE_WAIT || features.window.lost_pace() >= Some(NOTABLE_LOSS)
            }
            _ => self.samples >= NODE_SAMPLES,
        };
        let reading = Reading { matters, ..reading };
        Some(if signals.sample.processes.is_empty() { reading.lacking("processes") } else { reading })
    }

    fn weigh(&mut self, signals: &Signals) {
        let cpu = |activity: &Activity| activity.process.counters.get(ProcessCounter::LastCpu);
        let waiting = signals.members().filter(|member| member.wait_cores > Some(NOTABLE));
        let contended: BTreeSet<_> = waiting.filter_map(cpu).collect();
        let allowed = signals.allowed_cpus();
        let others: Vec<_> = match signals.job {
            Some(_) => signals.rivals().filter(|rival| !rival.avoids(allowed)).collect(),
            None => signals.activities.iter().collect(),
        };
        let weight = |other: &Activity| match cpu(other) {
            Some(cpu) if signals.job.is_some() && !contended.contains(&cpu) => ELSEWHERE * other.cpu_cores,
            _ => other.cpu_cores,
        };
        self.suspects.weigh(MEMORY_SAMPLES, others.into_iter().map(|other| (other, weight(other))));
    }

    /// On a node without jobs nothing says whose the CPUs are, so the busy process that came last is named.
    fn hog<'a>(&self, signals: &Signals<'a>) -> Option<&'a Process> {
        let (prime, most) = self.suspects.prime(signals.activities).filter(|&(_, most)| most > NOTABLE)?;
        if signals.job.is_some() {
            return Some(prime);
        }
        let busy = self.suspects.among(signals.activities).filter(|&(_, tally)| tally > most / 4.0);
        busy.map(|(process, _)| process)
            .max_by_key(|process| (process.identity.start_ticks, process.identity.pid))
    }
}
