//! The tasks of an array, and the jobs that they submit.

use super::cluster::*;
use super::listener::*;
use crate::harness::*;

/// It saves its own index, and stays until there is a file `enough`.
const SWEEP: &str = r#"name = "sweep"
command = ["sh", "-c", """
    cat $RELUME_CHECKPOINT /dev/null > resumed.{task}
    echo {task} > state.{task}.$RELUME_ATTEMPT
    until [ -e enough ]; do sleep 0.1; done"""]
"#;

fn start_task(scene: &Scene, index: u32, args: &str) -> Running {
    let args = format!("SLURM_ARRAY_TASK_ID={index} relume run --no-agent --events events.{{task}} {args}");
    scene.start(&format!("task{index}"), "env", &args)
}

fn await_event(scene: &Scene, index: u32, name: &str) -> serde_json::Value {
    wait_for(|| Events::parse(&scene.read(&format!("events.{index}"))).named(name).first().cloned().cloned())
}

#[test]
fn each_task_is_a_job_of_its_own_also_without_the_placeholder() {
    let scene = Scene::new();
    scene.job("until [ -e enough ]; do sleep 0.1; done", "");
    let mut tasks = [
        (1, "job.toml", "job-1"),
        (2, "job.toml", "job-2"),
        (3, "-- sh job.sh", "sh-3"),
        (4, "-- sh job.sh", "sh-4"),
        (5, "job.toml --state-dir state --name run", "run-5"),
        (6, "job.toml --state-dir state --name run-6", "run-6"),
    ]
    .map(|(index, args, name)| {
        let task = start_task(&scene, index, args);
        assert_eq!(await_event(&scene, index, "attempt_started")["job"], name);
        task
    });
    scene.write("enough", "");
    assert_eq!(tasks.each_mut().map(Running::status), [Some(0); 6]);
}

#[test]
fn a_task_never_takes_the_checkpoints_of_another_with_the_same_path() {
    let scene = Scene::new();
    scene.write("job.toml", &format!("{SWEEP}[checkpoint]\npath = 'state.*'"));
    let assert_refused = || {
        let mut second = start_task(&scene, 2, "job.toml");
        assert_eq!(second.status(), Some(2));
        assert!(second.log().contains("Put {task} in checkpoint.path"), "{}", second.log());
    };
    let first = start_task(&scene, 1, "job.toml");
    await_event(&scene, 1, "checkpoint_completed");
    assert_refused();
    drop(first);
    assert_refused();

    scene.write("enough", "");
    for index in [1, 2] {
        assert_eq!(start_task(&scene, index, "job.toml").status(), Some(0));
    }
    assert_eq!([scene.read("resumed.1"), scene.read("resumed.2")], ["1\n", ""]);
}

#[test]
fn outside_an_array_the_placeholder_reaches_the_job_and_the_check_says_so() {
    let scene = Scene::new();
    assert_eq!(scene.stdout("run --no-agent -- echo {task}"), "{task}\n");
    assert!(scene.stdout("run --check -- echo {task}").contains("{task} is left as it is"));
    let as_task = scene.shell("SLURM_ARRAY_TASK_ID=4 relume run --check --checkpoint 'ck{task}/*' -- echo");
    assert!(as_task.contains("named echo-4") && as_task.contains("checkpoints: ck4/*"), "{as_task}");
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn one_task_is_requeued_or_cancelled_and_the_others_run_on() {
    let scene = Scene::new();
    let _slurm = Slurm::start(&scene);
    scene.write("job.toml", &format!("{SWEEP}{REQUEUE}[checkpoint]\npath = 'state.{{task}}.*'"));
    // Two tasks fill a node. The last has the number of the whole array, and is alone on the other.
    let array = sbatch(&scene, "-p scavenge --array=1-3 -c 8", &RUN.replace("s events", "s 'events.{task}'"));
    let task = |index| format!("{array}_{index}");
    for index in 1..=3 {
        await_event(&scene, index, "checkpoint_completed");
    }
    assert_eq!(field(&scene, &task(3), "JobId"), array);
    let status = scene.stdout("status");
    assert!(["sweep-1", "sweep-2", "sweep-3"].iter().all(|name| status.contains(name)), "{status}");

    preempt(&scene, &field(&scene, &task(3), "NodeList"));
    await_event(&scene, 3, "job_requeued");
    scene.stdout("cancel sweep-2");
    scene.write("enough", "");
    let endings = [1, 2, 3].map(|index| ending(&scene, &task(index)));
    assert_eq!(endings, [["COMPLETED", "0"], ["FAILED", "0"], ["COMPLETED", "1"]]);
    assert_eq!([1, 2, 3].map(|index| scene.read(&format!("resumed.{index}"))), ["", "", "3\n"]);
    for (name, outcome) in [("sweep-1", "succeeded"), ("sweep-2", "cancelled"), ("sweep-3", "succeeded")] {
        assert!(scene.stdout(&format!("report {name}")).contains(outcome), "{name}");
    }
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_job_that_a_requeued_task_has_submitted_is_not_taken_for_that_task() {
    let scene = Scene::new();
    let _slurm = Slurm::start(&scene);
    let partitions = ["normal", "scavenge"];
    let mut script =
        "[ -n \"$SLURM_RESTART_COUNT\" ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; }\n".to_owned();
    for partition in partitions {
        let run = Listener::prepare(&scene, partition, Variant::default());
        script += &format!(
            "(cd {partition}; sbatch --parsable -p {partition} -w n2 --open-mode=append --output=run.out \
             --wrap 'echo $SLURM_ARRAY_TASK_ID/$SLURM_RESTART_COUNT >> inherited; {run}' > id)\n"
        );
    }
    let parent = format!("{}_5", sbatch(&scene, "--array=5 -w n1", &format!("{script}sleep 600")));
    wait_for(|| {
        hasten(&scene);
        scene.path("normal/id").exists().then_some(())
    });
    let children = partitions
        .map(|folder| Listener::await_start(&scene, folder, scene.line_of(&format!("{folder}/id"))));
    preempt(&scene, "n2");
    for child in children {
        assert!(child.read("inherited").starts_with("5/1\n"));
        assert_eq!(child.signals_before_resuming(), ["TERM from relume"]);
        assert_eq!(child.events().field("attempt_started", "job"), ["job"; 2]);
    }
    assert_eq!(["JobState", "Restarts"].map(|name| field(&scene, &parent, name)), ["RUNNING", "1"]);
}
