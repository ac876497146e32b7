//! How much of its workflow still lies behind each job. The job with most is on the critical path.

/// A job of a workflow. Jobs are known by their places in a list.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub length_s: f64,
    /// Those that wait for it.
    pub dependents: Vec<usize>,
}

/// For each job, the time from its start to its workflow's end, on a site without a queue.
pub fn path_lengths(steps: &[Step]) -> Vec<f64> {
    let mut awaited = vec![0; steps.len()];
    steps.iter().flat_map(|step| &step.dependents).for_each(|&dependent| awaited[dependent] += 1);
    let mut order: Vec<_> = (0..steps.len()).filter(|&job| awaited[job] == 0).collect();
    let mut next = 0;
    while let Some(&job) = order.get(next) {
        for &dependent in &steps[job].dependents {
            awaited[dependent] -= 1;
            if awaited[dependent] == 0 {
                order.push(dependent);
            }
        }
        next += 1;
    }
    let mut lengths = vec![0.0; steps.len()];
    for job in order.into_iter().rev() {
        lengths[job] =
            steps[job].length_s + steps[job].dependents.iter().map(|&it| lengths[it]).fold(0.0, f64::max);
    }
    lengths
}

/// For each job, the first in the list that belongs to the same workflow.
pub fn workflows(steps: &[Step]) -> Vec<usize> {
    fn first(links: &mut [usize], mut job: usize) -> usize {
        while links[job] != job {
            links[job] = links[links[job]];
            job = links[job];
        }
        job
    }
    let mut links: Vec<_> = (0..steps.len()).collect();
    for (job, step) in steps.iter().enumerate() {
        for &dependent in &step.dependents {
            let (a, b) = (first(&mut links, job), first(&mut links, dependent));
            links[a.max(b)] = a.min(b);
        }
    }
    (0..steps.len()).map(|job| first(&mut links, job)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_way_to_the_end_counts_and_workflows_are_told_apart() {
        let graph: [(f64, &[usize]); 6] =
            [(1.0, &[3]), (1.0, &[4]), (5.0, &[]), (1.0, &[]), (10.0, &[3]), (2.0, &[2])];
        let steps = graph.map(|(length_s, dependents)| Step { length_s, dependents: dependents.into() });
        assert_eq!(path_lengths(&steps), [2.0, 12.0, 5.0, 1.0, 11.0, 7.0]);
        assert_eq!(workflows(&steps), [0, 0, 2, 0, 0, 2]);
    }
}
