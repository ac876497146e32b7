//! A program that cannot checkpoint.

use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::cluster::*;
use crate::harness::*;

#[test]
fn a_criu_that_is_too_old_or_not_permitted_is_named_before_the_job_starts() {
    let scene = Scene::new();
    scene.job("touch started", "[checkpoint]\nformat = 'criu'\n");
    for (version, expected) in [("3.17.1", "CRIU 3.17.1 is too old"), ("4.1", "CRIU 4.1 is not permitted")] {
        scene.write("bin/criu", &format!("#!/bin/sh\n[ $1 = --version ] && echo Version: {version}\n"));
        std::fs::set_permissions(scene.path("bin/criu"), PermissionsExt::from_mode(0o755)).unwrap();
        for command in ["! relume run job.toml", "! relume run job.toml --check", "relume doctor"] {
            let said = scene.shell(&format!("PATH=$PWD/bin:$PATH; {command} 2>&1"));
            assert!(said.contains(expected), "{command}: {said}");
        }
    }
    assert!(!scene.path("started").exists());
}

/// Each step at most twice, and the first once.
#[track_caller]
fn assert_carried_on(output: &str) {
    assert_eq!(
        [output.matches("step 200\n").count(), output.matches("step 40000\n").count()],
        [1, 1],
        "{output}"
    );
}

#[test]
#[ignore = "needs CRIU and root: run tests/services/run.sh"]
fn a_killed_job_is_restored() {
    let scene = Scene::alone();
    scene.example("criu", ".");
    scene.write("job.toml", &scene.read("primes.toml"));
    let mut run = scene.run("");
    scene.event("checkpoint_completed", 1);
    signal(&scene.event("attempt_started", 1)["pid"], Signal::KILL);
    assert_eq!((run.status(), scene.read("primes.txt").as_str()), (Some(0), "4203\n"));
    assert_eq!(scene.events().restarts(), ["crash"]);
    assert_carried_on(&scene.read("run.out"));
}

#[test]
#[ignore = "needs CRIU, Kafka and root: run tests/services/run.sh"]
fn a_job_moves_to_a_host_with_another_disk() {
    let scene = Scene::alone();
    ["work", "disk-n1", "disk-n2"].iter().for_each(|folder| scene.example("criu", folder));
    let site = Site::start(&scene, &shared_kafka(), "--store store --allow-root-jobs", "", 1);
    let host = |name| {
        let args = format!("{} disk-{name} work {AGENT} {}", host_number(), Site::agent_args(name));
        Killed(scene.start(name, &script("host.sh"), &args))
    };
    let _hosts = ["n1", "n2"].map(host);
    site.await_nodes(2);
    site.command("submit work/primes.toml");
    wait_for(|| site.api().json("/api/v1/status")["jobs"][0]["step"].as_u64().filter(|&step| step > 1000));
    site.command("migrate primes --wait");

    assert_eq!(site.api().event("job_finished", 1)["outcome"], "succeeded");
    let nodes = site.api().events().field("attempt_started", "node");
    assert!(nodes.len() == 2 && nodes[0] != nodes[1], "{nodes:?}");
    assert_eq!(scene.read(&format!("disk-{}/primes.txt", nodes[1])), "4203\n");
    let output = scene.shell(&format!("cat disk-{}/*.out disk-{}/*.out | grep ^step", nodes[0], nodes[1]));
    assert_eq!(output.lines().count(), 200, "{output}");
}
