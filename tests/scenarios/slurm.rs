//! Batch jobs on a real two-node Slurm, without agents and with them.

use rustix::process::Signal;
use serde_json::Value;

use crate::cluster::*;
use crate::harness::*;

const REQUEUE: &str = "[slurm]\nrequeue = true\n";
const RUN: &str = "exec relume run job.toml --events events --interval 100ms";

/// With a site, each node has an agent.
fn start_slurm(scene: &Scene, site: Option<&Site>) -> [Killed; 3] {
    shared_kafka();
    let part = |name, more: String| {
        Killed(scene.start(name, &script("slurm.sh"), format!("slurm {name} {more}").trim_end()))
    };
    let node = |name| {
        part(
            name,
            site.map_or_else(String::new, |_| {
                format!("{AGENT} {} --peer-listen {ANY_PORT}", Site::agent_args(name))
            }),
        )
    };
    let parts = [part("head", ports().to_string()), node("n1"), node("n2")];
    wait_for(|| (scene.shell("sinfo -h -p normal -o '%T %D' || true") == "idle 2").then_some(()));
    site.iter().for_each(|site| site.await_nodes(2));
    parts
}

fn sbatch(scene: &Scene, flags: &str, script: &str) -> String {
    scene.write("job.sbatch", &format!("#!/bin/sh\n{script}\n"));
    scene.shell(&format!("sbatch --parsable --open-mode=append --output=run.out {flags} job.sbatch"))
}

fn field(scene: &Scene, job: &str, name: &str) -> String {
    let shown = scene.shell(&format!("scontrol show job {job}"));
    shown.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('=')).unwrap().to_owned()
}

/// Its last state, and how often it was requeued.
fn ending(scene: &Scene, job: &str) -> [String; 2] {
    wait_for(|| scene.shell(&format!("squeue -h -j {job}")).is_empty().then_some(()));
    eprintln!("{}", scene.shell("grep -hv -e '^step' -e '^relume: {' *.out || true"));
    ["JobState", "Restarts"].map(|name| field(scene, job, name))
}

fn load(steps: u32) -> String {
    format!("{} --steps {steps} --step-time 50ms", LOAD.replace("exec ", ""))
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_job_outlives_its_time_limit() {
    let scene = Scene::alone();
    let _slurm = start_slurm(&scene, None);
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
fn a_preempted_job_resumes_whether_slurm_requeues_it_or_not() {
    for partition in ["normal", "scavenge"] {
        let scene = Scene::alone();
        let _slurm = start_slurm(&scene, None);
        // Long enough for the runner's next look at Slurm.
        scene.job(
            &format!("exec {}", load(if partition == "normal" { 100 } else { 500 })),
            &format!("{PROTECTED}{REQUEUE}"),
        );
        let job = sbatch(&scene, &format!("-p {partition} -w n1 -c 2 --time=10"), &format!("{RUN} --fresh"));
        scene.event("checkpoint_completed", 1);
        scene.shell("sbatch -p urgent -w n1 -c 2 --wrap true");
        assert_eq!(ending(&scene, &job), ["COMPLETED", "1"], "{partition}");
        scene.assert_right_result(if partition == "normal" { 100 } else { 500 });
        assert!(scene.event("attempt_started", 2)["checkpoint"].is_string());
    }
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_cancelled_job_stays_cancelled_and_one_that_requeues_itself_is_requeued_once() {
    let scene = Scene::alone();
    let _slurm = start_slurm(&scene, None);
    scene.job(&format!("exec srun {}", load(100_000)), &format!("{PROTECTED}{REQUEUE}"));
    let job = sbatch(&scene, "--time=10", RUN);
    scene.event("checkpoint_completed", 1);
    scene.shell(&format!("scancel {job}"));
    assert_eq!(ending(&scene, &job), ["CANCELLED", "0"]);
    assert_eq!(scene.events().field("job_finished", "outcome"), ["cancelled"]);

    let script = format!("{}\n[ -n \"$SLURM_RESTART_COUNT\" ] || scontrol requeue $SLURM_JOB_ID", load(30));
    scene.job(&script, &format!("{PROTECTED}{REQUEUE}"));
    let job = sbatch(&scene, "--time=10", &format!("{RUN} --fresh"));
    wait_for(|| {
        (field(&scene, &job, "JobState") == "PENDING" && field(&scene, &job, "Restarts") == "1").then_some(())
    });
    scene.shell(&format!("scontrol update JobId={job} StartTime=now+1"));
    assert_eq!(ending(&scene, &job), ["COMPLETED", "1"]);
    assert_eq!(scene.events().field("job_finished", "outcome"), ["cancelled", "succeeded"]);
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn tasks_on_both_nodes_are_signalled_and_a_restart_waits_for_the_old_step() {
    let scene = Scene::alone();
    let _slurm = start_slurm(&scene, None);
    // A task that ran beside its predecessor would not get the lock.
    let task = "exec 9> lock.$SLURM_PROCID; flock -n 9 || touch overlap
        trap 'echo $n > ck/new.$SLURM_PROCID; mv ck/new.$SLURM_PROCID ck/state.$SLURM_PROCID' USR1
        n=0; until [ -e enough ]; do n=$((n + 1)); echo $n >> steps.$SLURM_PROCID; sleep 0.1 9>&-; done";
    scene.write("task.sh", task);
    scene.job(
        "mkdir -p ck; srun --overlap --export=NONE /bin/sh task.sh",
        "[checkpoint]\npath = 'ck/state.0'\nrequest = { signal = 'USR1', to = 'ranks' }\ninterval = '1s'\n",
    );
    let job = sbatch(&scene, "-N 2", RUN);
    wait_for(|| scene.path("ck/state.1").exists().then_some(()));
    scene.event("checkpoint_completed", 1);
    let sruns = scene.shell(&format!(
        "for pid in $(pgrep -x srun); do [ $(readlink /proc/$pid/cwd) != {} ] || echo $pid; done",
        scene.path(".").canonicalize().unwrap().display()
    ));
    signal(sruns.lines().next().unwrap(), Signal::KILL);
    wait_for(|| (scene.read("steps.1").lines().filter(|line| *line == "1").count() == 2).then_some(()));
    scene.write("enough", "");
    assert_eq!(ending(&scene, &job), ["COMPLETED", "0"]);
    assert!(!scene.path("overlap").exists());
    assert!(scene.read("run.out").contains("watching only n1 of the job's 2 nodes"));
}

fn attached() -> String {
    format!("{RUN} --agent $SLURMD_NODENAME.socket")
}

#[test]
#[ignore = "needs Slurm, Kafka and root: run tests/services/run.sh"]
fn a_job_leaves_a_bad_node_for_good() {
    let scene = Scene::alone();
    let site = Site::start(
        &scene,
        &shared_kafka(),
        "--store store",
        "[[alerts]]\nmatch = { alertname = 'Hot' }\naction = 'migrate'\n",
        1,
    );
    let _slurm = start_slurm(&scene, Some(&site));
    scene.job(&format!("exec srun {}", load(300)), &format!("{PROTECTED}{REQUEUE}"));
    let job = sbatch(&scene, "--time=10", &attached());
    let node = site.api().event("attempt_started", 1)["node"].clone();
    site.api().event("checkpoint_completed", 1);
    // Its task is no descendant of the runner.
    wait_for(|| site.api().metric(&["relume_job_ranks", "job_name=\"job\""]));
    let alert = serde_json::json!({"alerts": [{"status": "firing", "fingerprint": "1", "startsAt": "2026-01-01T00:00:00Z", "labels": {"alertname": "Hot", "node": node}}]});
    assert_eq!(site.api().post("/api/v1/alerts", scene.read("site/operator.token").trim(), &alert).0, 200);

    assert_eq!(ending(&scene, &job), ["COMPLETED", "1"]);
    scene.assert_right_result(300);
    assert_eq!(field(&scene, &job, "ExcNodeList"), node);
    site.api().event("job_finished", 1);
    let events = site.api().events();
    assert_eq!(events.disturbances(), ["migrate:alert"]);
    assert_ne!(events.named("attempt_started")[1]["node"], node);
}

#[test]
#[ignore = "needs Slurm, Kafka and root: run tests/services/run.sh"]
fn a_site_sees_every_job_and_drains_in_slurm_without_undoing_anothers_drain() {
    let scene = Scene::alone();
    let site = Site::start(&scene, &shared_kafka(), "--store store", "", 1);
    let _slurm = start_slurm(&scene, Some(&site));
    let reason = |node| scene.shell(&format!("sinfo -h -p normal -n {node} -o %E"));
    scene.example("site", ".");
    scene.write(
        "tour.sh",
        &scene.read("tour.sh").replace("--name tour", r"--agent \$SLURMD_NODENAME.socket --name tour"),
    );
    scene.shell("sh tour.sh site/relume.toml");
    let is_plain = |job: &&Value| job["job"] == "slurm-1" && job["state"] == "watched" && job["ranks"] == 2;
    wait_for(|| site.api().json("/api/v1/status")["jobs"].as_array()?.iter().find(is_plain).map(drop));
    assert!(site.command("explain u0-slurm-1").contains("watched"));
    assert_eq!([ending(&scene, "1"), ending(&scene, "2")], [["COMPLETED", "0"], ["COMPLETED", "1"]]);
    scene.assert_right_result(300);

    let (drained, other) = if reason("n1") == "none" { ("n2", "n1") } else { ("n1", "n2") };
    assert!(reason(drained).starts_with("relume: "));
    scene.shell(&format!("scontrol update NodeName={other} State=DRAIN Reason=fans"));
    assert!(site.command(&format!("drain {other} --wait")).contains("closed already (fans)"));
    site.command(&format!("undrain {other}"));
    site.command(&format!("undrain {drained}"));
    wait_for(|| (reason(drained) == "none").then_some(()));
    assert_eq!(reason(other), "fans");
}

#[test]
#[ignore = "needs Slurm, Kafka and root: run tests/services/run.sh"]
fn a_job_that_nobody_wrapped_is_diagnosed_and_left_alone() {
    let scene = Scene::alone();
    let site = Site::start(&scene, &shared_kafka(), "--store store", "", 1);
    let _slurm = start_slurm(&scene, Some(&site));
    let spin = "taskset -c 0 sh -c 'while :; do :; done'";
    let victim = sbatch(&scene, "-w n1", &format!("srun {spin}"));
    let hog = sbatch(&scene, "-w n1", &format!("{spin} & {spin}"));
    let is_it = |it: &&Value| it["job"] == format!("slurm-{victim}");
    let finding =
        wait_for(|| site.api().events().findings("cpu_contention").into_iter().find(is_it).cloned());
    assert_eq!(finding["culprit"]["slurm_job"].to_string(), hog);
    site.api().pass_samples(20);
    assert!(site.api().events().named("action_started").is_empty());
}
