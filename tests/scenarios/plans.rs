//! Intervals, forecasts and deadlines, live and on traces.

use serde_json::Value;

use crate::harness::*;

/// Forty jobs of root's called `job`, each of ten minutes.
fn write_log(scene: &Scene) {
    let row = |n| {
        format!("{n}|root|job|1|{0}|{0}|{1}|01:00:00\n", 1_700_000_000 + 400 * n, 1_700_000_600 + 400 * n)
    };
    let user = rustix::process::geteuid().as_raw().to_string();
    let rows = (1..=40).map(row).collect::<String>().replace("root", &user);
    scene.write("jobs.txt", &format!("JobID|User|JobName|NCPUS|Submit|Start|End|Timelimit\n{rows}"));
}

#[test]
fn a_log_is_forecast_and_each_simulator_prints_a_table_and_writes_a_chart() {
    let scene = Scene::new();
    write_log(&scene);
    assert!(scene.stdout("forecast jobs.txt --out out.csv").contains("MEDIAN ERROR"));
    let rows = scene.read("out.csv");
    assert!(
        rows.starts_with("job,predicted_s,upper_s\n1,")
            && rows.lines().nth(40).unwrap().starts_with("40,600,"),
        "{rows}"
    );
    scene.shell("ln jobs.txt linked.txt; mkdir data; touch data/labels.csv");
    assert!(scene.complaint("train data --out data/labels.csv", 2).contains("would replace"));
    for command in
        ["forecast jobs.txt --out", "simulate deadlines linked.txt --chart", "train jobs.txt --out"]
    {
        assert!(scene.complaint(&format!("{command} jobs.txt"), 2).contains("would replace"), "{command}");
    }

    scene.write("failures.csv", "Node failures\nNode;Time\na;2026-01-01 00:00\n\nb;2026-01-01 10:00\n");
    let json = scene.stdout(
        "simulate checkpoints --failures failures.csv --checkpoint-cost 5m --restart-cost 10m --json",
    );
    let policies = serde_json::from_str::<Value>(&json).unwrap()["policies"].clone();
    assert!(
        policies[0]["name"] == "adaptive" && (policies[1]["waste"].as_f64().unwrap() - 0.1).abs() < 1e-9,
        "{json}"
    );
    for (subject, args, policy) in [
        ("checkpoints", "--failures failures.csv --job-nodes 1 --warned 0.5", "mean-failure"),
        ("replication", "jobs.txt --failures failures.csv --processors 4", "idle-replicas"),
        ("deadlines", "jobs.txt --processors 1", "earliest-deadline"),
    ] {
        assert!(scene.stdout(&format!("simulate {subject} {args}")).contains(policy));
        assert!(scene.read(&format!("{subject}.svg")).contains(&format!(">{policy}</text>")));
    }
    scene.write("failures.csv", "time,node\n2026-01-01T00:00:00Z,a\n02/01/2026,b\n");
    assert!(scene.complaint("simulate checkpoints --failures failures.csv", 2).contains("line 3"));
}

#[test]
fn a_job_alone_shows_its_end_and_the_arithmetic_of_its_interval() {
    let scene = Scene::new();
    scene.job(&format!("{LOAD} --steps 100000"), &format!("{PROTECTED}total = 100000\n"));
    let _run = scene.run("");
    assert_eq!(scene.event("interval_chosen", 1)["interval_s"], 600.0);
    scene.stdout("checkpoint job --wait");
    wait_for(|| scene.stdout("explain job").contains("Daly's optimum").then_some(()));
    scene.event("end_forecast", 1);
    assert!(scene.stdout("status").lines().any(|line| line.contains("running") && line.contains("  in ")));
}

#[test]
fn a_seeded_site_knows_at_once_that_a_job_will_miss_its_deadline() {
    let scene = Scene::new();
    write_log(&scene);
    let up = scene.start("up", RELUME, &format!("up --listen {ANY_PORT} --state-dir up --socket up.socket --slots 1 --allow-root-jobs --job-log jobs.txt"));
    let api = up.api();
    let site = format!("--url {} --token-file up/operator.token", api.0);
    scene.job("sleep 600", "");
    assert!(
        scene.complaint(&format!("submit job.toml --deadline 2001-01-01 {site}"), 2).contains("has passed")
    );
    scene.stdout(&format!("submit job.toml --deadline 5m --priority high {site}"));
    assert!(api.event("deadline_at_risk", 1)["detail"].as_str().unwrap().contains("about 10 min to run"));
    wait_for(|| api.get("/").filter(|page| page.contains("in 10 min")));
    assert_eq!(api.metric(&["relume_jobs_late"]), Some(1.0));
    scene.stdout(&format!("cancel job --wait {site}"));
}

#[test]
fn a_preemptible_job_gives_way_to_an_urgent_one_and_ends_with_the_right_result() {
    let scene = Scene::new();
    let up = scene.start("up", RELUME, &format!("up --listen {ANY_PORT} --state-dir up --socket up.socket --slots 1 --allow-root-jobs --interval 100ms"));
    let api = up.api();
    let site = format!("--url {} --token-file up/operator.token", api.0);
    // It ends only after the other.
    scene.job(
        &format!("[ -e urgent ] && steps=3000 || steps=999999; {LOAD} --steps $steps --step-time 5ms"),
        PROTECTED,
    );
    scene.write("urgent.toml", "command = ['touch', 'urgent']");
    assert!(
        scene.complaint(&format!("submit urgent.toml --preemptible {site}"), 2).contains("saves when asked")
    );
    scene.stdout(&format!("submit job.toml --preemptible --priority low --time 1h {site}"));
    api.event("checkpoint_stored", 1);
    scene.stdout(&format!("submit urgent.toml --priority high {site}"));
    assert_eq!(api.event("job_finished", 2)["outcome"], "succeeded");
    scene.assert_right_result(3000);
    let events = api.events();
    assert_eq!(events.field("attempt_started", "job"), ["job", "urgent", "job"]);
    assert_eq!(events.disturbances(), ["migrate:giving_way"]);
    assert!(events.field("action_finished", "outcome").iter().all(|outcome| outcome == "succeeded"));
}
