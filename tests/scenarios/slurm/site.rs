//! Slurm with an agent on each node.

use serde_json::Value;

use super::cluster::*;
use super::load;
use crate::cluster::*;
use crate::harness::*;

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
    let _slurm = Slurm::start_at(&scene, &site);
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
    let _slurm = Slurm::start_at(&scene, &site);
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
    let _slurm = Slurm::start_at(&scene, &site);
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
