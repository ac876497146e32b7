//! Drawn workflows on one pool of processors, under three orders of the jobs that are ready.
//!
//! A workflow has layers of jobs, each of which waits for a few of the layers before. Each job runs one of a few
//! programs. A forecast is of the program's usual length, and is off by a factor that is the same for all its jobs.

use std::collections::BTreeSet;

use relume_analytics::queue::critical_path::{Step, path_lengths};
use serde::Serialize;

const PROGRAMS: usize = 8;
/// The deviations of logarithms: of the programs' lengths, and of one program's jobs.
const AMONG_PROGRAMS: f64 = 1.0;
const WITHIN_PROGRAM: f64 = 0.3;
/// A job's progress tells its length once it has run this share of that.
const TELLING_SHARE: f64 = 0.1;

#[derive(Clone, Copy)]
pub struct Setup {
    pub workflows: u32,
    pub jobs: usize,
    pub processors: usize,
    /// The deviation of the logarithm of a forecast's error.
    pub error: f64,
    pub seed: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Submission,
    CriticalPath,
    /// With the lengths that the running jobs of each program show.
    Corrected,
}

#[derive(Debug, Serialize)]
pub struct Score {
    pub name: &'static str,
    /// The time to a workflow's end, as a share of that in the order of submission: the geometric mean, and the worst.
    pub mean_ratio: f64,
    pub worst_ratio: f64,
}

struct Workflow {
    steps: Vec<Step>,
    programs: Vec<usize>,
    forecasts_s: [f64; PROGRAMS],
}

fn lognormal(random: &mut fastrand::Rng, deviation: f64) -> f64 {
    (deviation * (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos())
        .exp()
}

fn draw(random: &mut fastrand::Rng, setup: Setup) -> Workflow {
    let usual_s = [(); PROGRAMS].map(|()| 3600.0 * lognormal(random, AMONG_PROGRAMS));
    let (layers, mut steps, mut programs) = (random.usize(3..=10), Vec::<Step>::new(), Vec::new());
    let width = setup.jobs.div_ceil(layers);
    for job in 0..setup.jobs {
        let (program, earlier) = (random.usize(..PROGRAMS), job - job % width);
        for _ in 0..if earlier > 0 { random.usize(..=2) } else { 0 } {
            steps[random.usize(earlier.saturating_sub(2 * width)..earlier)].dependents.push(job);
        }
        steps.push(Step {
            length_s: usual_s[program] * lognormal(random, WITHIN_PROGRAM),
            dependents: Vec::new(),
        });
        programs.push(program);
    }
    Workflow { steps, programs, forecasts_s: usual_s.map(|usual_s| usual_s * lognormal(random, setup.error)) }
}

/// The time to the workflow's end.
fn run(Workflow { steps, programs, forecasts_s }: &Workflow, processors: usize, order: Order) -> f64 {
    let mut awaited = vec![0; steps.len()];
    steps.iter().flat_map(|step| &step.dependents).for_each(|&job| awaited[job] += 1);
    let mut ready: BTreeSet<_> = (0..steps.len()).filter(|&job| awaited[job] == 0).collect();
    let alone: BTreeSet<_> = ready.iter().copied().filter(|&job| steps[job].dependents.is_empty()).collect();
    let (mut now, mut running) = (0.0, Vec::<(usize, f64)>::new());
    loop {
        let length_s = |program: usize| {
            let is_telling = |&&(job, since): &&(usize, f64)| {
                programs[job] == program && now - since >= TELLING_SHARE * steps[job].length_s
            };
            let shown: Vec<_> =
                running.iter().filter(is_telling).map(|&(job, _)| steps[job].length_s).collect();
            if order == Order::Corrected && !shown.is_empty() {
                shown.iter().sum::<f64>() / shown.len() as f64
            } else {
                forecasts_s[program]
            }
        };
        let lengths_s: [f64; PROGRAMS] = std::array::from_fn(length_s);
        let believed =
            |(step, &program): (&Step, &usize)| Step { length_s: lengths_s[program], ..step.clone() };
        let paths = path_lengths(&Vec::from_iter(steps.iter().zip(programs).map(believed)));
        // The controller knows a job to be of a workflow only by a dependency.
        let rank = |job: usize| {
            if order == Order::Submission || alone.contains(&job) { 0.0 } else { paths[job] }
        };
        while running.len() < processors
            && let Some(&next) = ready.iter().min_by(|&&a, &&b| rank(b).total_cmp(&rank(a)))
        {
            ready.remove(&next);
            running.push((next, now));
        }
        let end = |&(job, since): &(usize, f64)| since + steps[job].length_s;
        running.sort_by(|a, b| end(b).total_cmp(&end(a)));
        let Some(ended) = running.pop() else { return now };
        now = end(&ended);
        for &job in &steps[ended.0].dependents {
            awaited[job] -= 1;
            ready.extend((awaited[job] == 0).then_some(job));
        }
    }
}

pub fn compare(setup: Setup) -> Vec<Score> {
    let mut random = fastrand::Rng::with_seed(setup.seed);
    let workflows: Vec<_> = (0..setup.workflows).map(|_| draw(&mut random, setup)).collect();
    let score = |(name, order)| {
        let ratio = |workflow| {
            run(workflow, setup.processors, order) / run(workflow, setup.processors, Order::Submission)
        };
        let ratios: Vec<f64> = workflows.iter().map(ratio).collect();
        let mean_ratio = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        Score { name, mean_ratio, worst_ratio: ratios.into_iter().fold(0.0, f64::max) }
    };
    super::pool::side_by_side(
        [
            ("as-submitted", Order::Submission),
            ("critical-path", Order::CriticalPath),
            ("corrected", Order::Corrected),
        ],
        score,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_that_was_submitted_last_starts_first_unless_its_forecast_is_wrong() {
        let graph: [(f64, &[usize]); 5] = [(1.0, &[4]), (1.0, &[4]), (1.0, &[3]), (5.0, &[4]), (0.0, &[])];
        let steps =
            graph.map(|(length_s, dependents)| Step { length_s, dependents: dependents.into() }).into();
        let mut workflow = Workflow { steps, programs: vec![0, 0, 1, 1, 1], forecasts_s: [1.0; PROGRAMS] };
        assert_eq!(
            [Order::Submission, Order::CriticalPath].map(|order| run(&workflow, 2, order)),
            [7.0, 6.0]
        );
        workflow.forecasts_s[0] = 100.0;
        assert_eq!(run(&workflow, 2, Order::CriticalPath), 7.0);
    }
}
