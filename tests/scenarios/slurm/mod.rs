//! Batch jobs on a real Slurm.

mod arrays;
mod cluster;
mod listener;
mod members;
mod preemption;
mod site;
mod steps;
mod sweeps;

use crate::harness::*;
use cluster::*;

fn load(steps: u32) -> String {
    format!("{} --steps {steps} --step-time 50ms", LOAD.replace("exec ", ""))
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_job_outlives_its_time_limit() {
    let scene = Scene::new();
    let _slurm = Slurm::start(&scene);
    scene.example("slurm", ".");
    let job = scene.shell("sbatch --parsable long.sbatch");
    assert_eq!(ending(&scene, &job), ["COMPLETED", "1"]);
    scene.assert_right_result(700);
    let events = Events::parse(&scene.stdout("events --json"));
    assert_eq!(events.disturbances(), ["restart:time_limit"]);
    assert_eq!(events.field("job_requeued", "slurm_job"), [job.as_str()]);
    assert_eq!(scene.read(&format!("slurm-{job}.out")).matches("step 10 of ").count(), 1);
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_preempted_job_resumes_whether_slurm_requeues_it_or_not_and_ignores_fresh() {
    let scene = Scene::new();
    let _slurm = Slurm::start(&scene);
    let jobs = ["normal", "scavenge"].map(|partition| {
        // It waits for its preemption, however late that comes.
        let script = format!("{}\n[ -n \"$SLURM_RESTART_COUNT\" ] || sleep 600", load(100));
        scene.write(&format!("{partition}/job.sh"), &script);
        let settings = PROTECTED.replace("request = { signal = 'USR1' }\n", "");
        scene.write(
            &format!("{partition}/job.toml"),
            &format!("command = ['sh', 'job.sh']\n{settings}{REQUEUE}"),
        );
        (partition, sbatch_in(&scene, partition, &format!("-p {partition} -w n1"), &format!("{RUN} --fresh")))
    });
    for (folder, _) in &jobs {
        wait_for(|| events_in(&scene, folder).named("checkpoint_completed").first().map(drop));
    }
    preempt(&scene, "n1");
    scene.stdout("load --steps 100 --step-time 1us --result expected");
    for (folder, job) in &jobs {
        assert_eq!(ending(&scene, job), ["COMPLETED", "1"], "{folder}");
        assert_eq!(scene.read(&format!("{folder}/result")), scene.read("expected"));
        assert!(events_in(&scene, folder).named("attempt_started")[1]["checkpoint"].is_string());
    }
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_cancelled_job_stays_cancelled_and_one_that_requeues_itself_is_requeued_once() {
    let scene = Scene::new();
    let _slurm = Slurm::start(&scene);
    scene.job(&format!("exec srun {}", load(100_000)), &format!("{PROTECTED}{REQUEUE}"));
    let job = sbatch(&scene, "--time=10", RUN);
    scene.event("checkpoint_completed", 1);
    scene.shell(&format!("scancel {job}"));
    assert_eq!(ending(&scene, &job), ["CANCELLED", "0"]);
    assert_eq!(scene.events().field("job_finished", "outcome"), ["cancelled"]);

    let script = format!("{}\n[ -n \"$SLURM_RESTART_COUNT\" ] || scontrol requeue $SLURM_JOB_ID", load(30));
    scene.job(&script, &format!("{PROTECTED}{REQUEUE}"));
    let job = sbatch(&scene, "--time=10", &format!("{RUN} --fresh"));
    assert_eq!(ending(&scene, &job), ["COMPLETED", "1"]);
    assert_eq!(scene.events().field("job_finished", "outcome"), ["cancelled", "succeeded"]);
}
