//! Replays the memory of tasks that ended well, each as a job, and counts those that are called a leak. Or tries the advice on memory on them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use relume_analytics::diagnoser::Diagnoser;
use relume_analytics::model::Model;
use relume_analytics::usage::advice::{Run, advise};
use relume_protocol::counters::ProcessCounter as C;
use relume_protocol::id::JobId;
use relume_protocol::sample::{Identity, JobSample, Phase, Process, Sample};

use crate::Outcome;

const INTERVAL: Duration = Duration::from_secs(2);
const MIB: f64 = 1048576.0;
/// The figure of a task that passes this share of its limit may be page cache.
const FULL: f64 = 0.95;

/// By tool and number: the limit, and the MiB in use at each second.
type Tasks = BTreeMap<(String, u32), (f64, Vec<(f64, f64)>)>;

/// Each row of standard input is `task,tool,limit_mib,second,used_mib`.
fn read() -> Result<Tasks, Box<dyn std::error::Error>> {
    let mut tasks = Tasks::new();
    for line in std::io::stdin().lines().skip(1) {
        let line = line?;
        let [task, tool, limit, second, used] = line.split(',').collect::<Vec<_>>()[..] else {
            return Err(format!("{line:?} has not five columns").into());
        };
        let curve = tasks.entry((tool.to_owned(), task.parse()?)).or_insert((limit.parse()?, Vec::new()));
        curve.1.push((second.parse()?, used.parse()?));
    }
    Ok(tasks)
}

/// Each task gets the advice from the tasks of its tool with lower numbers. A tool's first gets none.
pub fn advise_memory() -> Outcome {
    let (mut earlier, mut sums) = (BTreeMap::<_, Vec<Run>>::new(), BTreeMap::<_, [f64; 4]>::new());
    for ((tool, _), (limit, curve)) in read()? {
        let (peak, seconds) =
            (curve.iter().map(|it| it.1).fold(0.0, f64::max), curve.last().map_or(0.0, |it| it.0));
        let runs = earlier.entry(tool).or_default();
        if let Some(advised) = advise(runs).map(|advice| advice.memory_mib as f64) {
            let figures = [1.0, f64::from(advised < peak), advised * seconds, limit * seconds];
            for group in ["all", if peak > FULL * limit { "past 95%" } else { "below 95%" }] {
                sums.entry(group).or_default().iter_mut().zip(figures).for_each(|(sum, more)| *sum += more);
            }
        }
        runs.push(Run { peak_memory_bytes: (peak * MIB) as u64, ..Run::default() });
    }
    for (group, [tasks, too_low, advised, asked]) in sums {
        println!(
            "{group}: too low for {too_low} of {tasks} tasks; {:.3} of the memory that was asked for, over time",
            advised / asked
        );
    }
    Ok(())
}

pub fn run() -> Outcome {
    let tasks = read()?;
    let (model, mut tools) = (Arc::new(Model::shipped()), BTreeMap::<_, [usize; 3]>::new());
    for ((tool, _), (limit, curve)) in &tasks {
        let (is_called, is_acted_on) = replay(Diagnoser::new(model.clone()), *limit, curve);
        let counts = tools.entry((tool, curve.iter().any(|(_, used)| *used > FULL * limit))).or_default();
        *counts = [counts[0] + 1, counts[1] + usize::from(is_called), counts[2] + usize::from(is_acted_on)];
    }
    println!(
        "{:<24} {:>9} {:>6} {:>13} {:>14}",
        "tool", "past 95%", "tasks", "called a leak", "may be acted on"
    );
    for ((tool, is_full), [all, called, acted_on]) in tools {
        println!("{tool:<24} {is_full:>9} {all:>6} {called:>13} {acted_on:>14}");
    }
    Ok(())
}

/// Whether it gets a finding, and whether that may lead to an action.
fn replay(mut diagnoser: Diagnoser, limit_mib: f64, curve: &[(f64, f64)]) -> (bool, bool) {
    let id = JobId::new(1000, 1);
    let identity = Arc::new(Identity { pid: 2, job: Some(id.clone()), ..Identity::default() });
    let memory_limit_bytes = Some((limit_mib * MIB) as u64);
    let job =
        JobSample { phase: Phase::Running, memory_limit_bytes, ..JobSample::starting(id, "task".into(), 1) };
    let mut verdict = (false, false);
    for (sequence, &(second, used_mib)) in (0..).zip(curve) {
        let counters = [(C::AnonBytes, (used_mib * MIB) as u64)].into_iter().collect();
        let sample = Sample {
            sequence,
            monotonic: Duration::from_secs_f64(second),
            processes: vec![Process { identity: identity.clone(), state: b'R', counters }],
            jobs: vec![job.clone()],
            ..Sample::empty("n1".parse().expect("it is a node's name"), 1, INTERVAL)
        };
        for seen in diagnoser.step(Arc::new(sample)).jobs {
            verdict.0 |= seen.has_findings;
            verdict.1 |= seen.symptoms.iter().any(|symptom| seen.may_lead_to_action(symptom, INTERVAL));
        }
    }
    verdict
}
