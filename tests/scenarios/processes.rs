//! Processes now and in history, and charts that outlive a collector.

use serde_json::Value;

use crate::cluster::*;
use crate::harness::*;
use crate::morning_after::json_of;
use crate::site::up_with;

fn rows(scene: &Scene, args: &str) -> Vec<Value> {
    let listing: Value =
        serde_json::from_slice(&scene.output(&format!("ps --json {args}")).stdout).unwrap_or_default();
    listing["rows"].as_array().cloned().unwrap_or_default()
}

#[test]
fn a_hog_that_has_ended_is_named_and_a_jobs_chart_outlives_the_collector() {
    let scene = Scene::new();
    let (site, api) = up_with(&scene, "", "");
    let job = scene.shell("relume submit --name calm -- sh -c 'until [ -e go ]; do sleep 0.1; done'");
    scene.shell("cp /bin/sh hog; echo 'while :; do :; done' > spin");
    let hog = scene.start("hog", "./hog", "spin");
    let (pid, uid) = (hog.child.id(), rustix::process::getuid().as_raw());
    let is_hog = |row: &Value| {
        row["pid"] == pid && row["cpu_cores"].as_f64() > Some(0.1) && row["descriptors"].is_u64()
    };
    let seen = wait_for(|| rows(&scene, &format!("--user {uid}")).into_iter().find(is_hog));
    assert!(seen["name"] == "hog" && seen["uid"] == uid && seen["user"].is_string(), "{seen}");
    assert!(api.metric(&["relume_user_processes{", seen["user"].as_str().unwrap()]) >= Some(2.0));
    assert!(wait_for(|| rows(&scene, "--job calm --by job").pop())["job_id"] == *job);
    api.pass_samples(10);
    drop(hog);
    scene.write("go", "");
    scene.stdout(&format!("wait {job}"));
    drop(site);

    let _site = up_with(&scene, "", "");
    let time = seen["time"].as_str().unwrap();
    assert_eq!(rows(&scene, &format!("--at {time}")).into_iter().find(is_hog).as_ref(), Some(&seen));
    assert!(scene.stdout(&format!("ps {} --at {time}", seen["node"].as_str().unwrap())).contains(" hog "));
    assert!(
        wait_for(|| Some(rows(&scene, "--limit 10000")).filter(|rows| !rows.is_empty()))
            .iter()
            .all(|row| row["pid"] != pid)
    );
    assert!(scene.complaint("ps --at 2020-01-01", 1).contains("history has no sample"));
    assert!(json_of(&scene, "report calm --json")["points"].as_array().unwrap().len() >= 10);
}

#[test]
#[ignore = "needs Kafka and root: run tests/services/run.sh"]
fn any_collector_answers_for_all_and_says_when_one_is_missing() {
    let scene = Scene::new();
    let mut site = Site::start(&scene, &shared_kafka(), "--store store", "", 2);
    let _agents = ["n1", "n2", "n3", "n4", "n5", "n6"].map(|node| site.start_agent(node));
    let urls = Vec::from_iter(site.apis.iter().map(|api| api.0.clone()));
    let nodes = |listing: &Value| listing["rows"].as_array().map(Vec::len);
    let answers_for_all = |path: &str| {
        let has_samples = site.apis.iter().all(|api| api.metric(&["relume_user_processes{"]).is_some());
        (has_samples
            && site
                .apis
                .iter()
                .map(|api| api.json(path))
                .all(|it| nodes(&it) == Some(6) && it["gaps"] == serde_json::json!([])))
        .then_some(())
    };
    wait_for(|| answers_for_all("/api/v1/processes?by=node"));
    let time = jiff::Timestamp::now();
    wait_for(|| answers_for_all("/api/v1/usage?by=node"));
    wait_for(|| answers_for_all(&format!("/api/v1/processes?by=node&at={time}")));
    site.collectors[1].kill();
    assert!(scene.complaint(&format!("usage --by node --url {}", urls[0]), 0).contains("missing"));
}
