//! Whose process it is, under Slurm.

use super::*;

/// A step daemon (10), its task (11), and a process of the task's that has lost its parent (12).
fn node(daemons_group: &str, group: &str) -> Host {
    let mut host = Host::new();
    host.runners.clear();
    for (pid, name, parent, group) in
        [(10, "slurmstepd", 5, daemons_group), (11, "lmp", 10, group), (12, "helper", 5, group)]
    {
        host.write(&format!("{pid}/stat"), stat(pid, name.as_bytes(), 'R', parent, 1, pid.into()));
        host.write(&format!("{pid}/cgroup"), format!("{group}\n"));
    }
    host.write("10/cmdline", "slurmstepd: [7.0]\0");
    host.write("11/environ", "SLURM_JOB_ID=99\0SLURM_STEP_ID=0\0SLURM_PROCID=3\0");
    host
}

fn own_id() -> JobId {
    JobId::of_slurm(rustix::process::geteuid().as_raw(), 7)
}

fn jobs(sample: &Sample) -> Vec<Option<JobId>> {
    sample.processes.iter().map(|process| process.identity.job.clone()).collect()
}

#[test]
fn a_job_and_its_ranks_are_found_under_each_layout() {
    let scope = "0::/system.slice/slurmstepd.scope";
    for (daemons, tasks, has_orphan) in [
        ("4:memory:/slurm/system".into(), "4:memory:/slurm/uid_1000/job_7/step_0".into(), true),
        (
            "4:freezer:/slurm_n01/uid_1000/job_7/step_0".into(),
            "4:freezer:/slurm_n01/uid_1000/job_7/step_0/task_0".into(),
            true,
        ),
        (format!("{scope}/job_7/step_0/slurm"), format!("{scope}/job_7/step_0/user/task_0"), true),
        (
            "0::/hpc.slice/n01_slurmstepd.scope/system".into(),
            "0::/hpc.slice/n01_slurmstepd.scope/job_7/step_batch/user/task_0".into(),
            true,
        ),
        (
            format!("{scope}/sEKNKTV3WPV500/step_0/slurm"),
            format!("{scope}/sEKNKTV3WPV500/step_0/user/task_0"),
            true,
        ),
        ("0::/system.slice/slurmd.service".into(), String::from("0::/system.slice/slurmd.service"), false),
    ] {
        let mut host = node(&daemons, &tasks);
        let sample = wait_for(|| {
            Some(host.sample()).filter(|it| it.processes[1].identity.rank == Some(3) && !it.jobs.is_empty())
        });
        assert_eq!(jobs(&sample), [None, Some(own_id()), has_orphan.then(own_id)], "{tasks}");
        assert_eq!((sample.jobs.len(), sample.jobs[0].name.as_str()), (1, "slurm-7"));
        assert_eq!(sample.processes[1].identity.labels.slurm_job, Some(7));
    }
}

#[test]
fn a_job_with_a_runner_has_the_tasks_that_it_names_and_no_second_account() {
    let group = "0::/system.slice/slurmstepd.scope/job_7/step_0/user";
    let mut host = node("0::/", group);
    host.write("13/stat", stat(13, b"child", 'R', 11, 1, 13));
    host.sample();
    let wrapped = JobId::new(1, 1);
    host.runners.insert(12, wrapped.clone());
    host.sampler.adopt(Tasks::from([((11, 11), wrapped.clone()), ((10, 999), wrapped.clone())]));
    let sample = host.sample();
    assert_eq!(
        (jobs(&sample), sample.jobs.len()),
        (vec![None, Some(wrapped.clone()), None, Some(wrapped)], 0)
    );
}
