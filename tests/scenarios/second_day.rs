//! What an operator does to a site that is running, and what must not wear it down.

use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::*;
use crate::harness::*;
use crate::outages::{SAVING, STORE, submit};
use crate::site::up;

#[test]
fn idle_connections_lock_nobody_out() {
    let scene = Scene::new();
    let args = format!("--nofile=400 relume up --state-dir up --socket socket --listen {ANY_PORT}");
    let site = scene.start("up", "prlimit", &args);
    let api = site.api();
    let _idle: Vec<_> =
        (0..500).map(|_| TcpStream::connect(api.0.trim_start_matches("http://")).unwrap()).collect();
    assert_eq!(api.get("/readyz").as_deref(), Some("ready\n"));
}

#[test]
fn an_emptied_journal_is_refused_and_hup_ends_nothing() {
    let scene = Scene::new();
    let (site, api) = up(&scene, "auto");
    site.signal(Signal::HUP);
    wait_for(|| site.log().contains("runs on").then_some(()));
    assert!(api.get("/readyz").is_some());
    drop(site);
    scene.write("up/journal.sqlite", "");
    assert!(
        scene.complaint(&format!("up --state-dir up --listen {ANY_PORT}"), 2).contains("has been emptied")
    );
}

#[test]
fn the_record_of_a_killed_run_ends_and_events_can_be_picked_out() {
    let scene = Scene::new();
    let (_site, api) = up(&scene, "auto");
    let events =
        |flags: &str| Events::parse(&scene.stdout(&format!("events --json --url {} {flags}", api.0)));
    scene.job("echo $$ > pid; exec sleep 600", "");
    let mut run = scene.run("--agent socket");
    let started = api.event("attempt_started", 1);
    let job = scene.line_of("pid");
    run.kill();
    signal(job, Signal::KILL);
    let end = api.event("job_finished", 1);
    assert_eq!([&end["outcome"], &end["detail"]], ["failed", "its `relume run` was killed"]);

    let [id, node, time] =
        [&started["job_id"], &started["node"], &end["time"]].map(|it| it.as_str().unwrap());
    for (flags, counts) in [
        ("--job job".into(), [1, 1, 0]),
        (format!("--job {id}"), [1, 1, 0]),
        ("--job other".into(), [0, 0, 0]),
        (format!("--node {node}"), [1, 0, 0]),
        (format!("--since {time}"), [0, 1, 0]),
        (format!("--since 1h --until {time}"), [1, 0, 1]),
        ("--since now".to_owned(), [0, 0, 0]),
    ] {
        let found = events(&flags);
        assert_eq!(
            ["attempt_started", "job_finished", "controller_elected"].map(|name| found.named(name).len()),
            counts,
            "{flags}"
        );
    }
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn settings_are_reloaded_and_collectors_that_differ_say_so() {
    let scene = Scene::new();
    let site = Site::start(&scene, &shared_kafka(), STORE, "", 2);
    let (leader, other) = (site.controller(), 1 - site.controller());
    let status = |number: usize| site.apis[number].json("/api/v1/status");
    let settings = scene.read("site/relume.toml");
    scene.write("site/relume.toml", "mode = ");
    site.collectors[leader].signal(Signal::HUP);
    wait_for(|| site.collectors[leader].log().contains("stay in use").then_some(()));
    assert_eq!(status(leader)["mode"], "auto");

    scene.write("site/relume.toml", &settings.replace("\"auto\"", "\"approve\""));
    site.collectors[leader].signal(Signal::HUP);
    let has = |warnings: usize| {
        let status = status(other);
        (status["mode"] == "approve" && status["warnings"].as_array()?.len() == warnings).then_some(())
    };
    wait_for(|| has(1));
    site.collectors[other].signal(Signal::HUP);
    wait_for(|| has(0));
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn a_token_is_revoked_on_every_collector_and_the_webhooks_refusals_are_counted() {
    let scene = Scene::new();
    let site = Site::start(&scene, &shared_kafka(), STORE, "", 2);
    let [lost, kept] =
        [7, 8].map(|uid| site.command(&format!("token --user {uid} --role operator --expires 1h")));
    let deliver = |api: &Api, token: &str| api.post("/api/v1/alerts", token, &json!({"alerts": []})).0;
    assert_eq!(deliver(site.api(), &lost), 200);
    scene.write("lost.token", &format!("{lost}\r\n"));
    assert!(site.command("token --revoke lost.token").contains("revoked"));
    for api in &site.apis {
        api.event("token_revoked", 1);
        assert_eq!([deliver(api, &lost), deliver(api, &kept)], [401, 200]);
        assert_eq!(api.metric(&["relume_webhook_refusals_total"]), Some(1.0));
        let expiry = api.metric(&["relume_webhook_token_expiry_timestamp_seconds"]).unwrap();
        assert_eq!(((expiry - jiff::Timestamp::now().as_second() as f64) / 3600.0).round(), 1.0);
    }
    assert!(scene.complaint(&format!("token --revoke site/operator.token {CONFIG}"), 2).contains("HUP"));
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn one_user_at_the_limits_keeps_no_other_from_submitting() {
    let scene = Scene::new();
    let site =
        Site::start(&scene, &shared_kafka(), STORE, "[users]\nmax_jobs = 1\njournal_per_hour = '100KiB'", 1);
    for uid in [7, 8] {
        scene.write(&format!("{uid}.token"), &site.command(&format!("token --user {uid}")));
    }
    scene.write("a.toml", "command = ['true']");
    scene.write("large.toml", &format!("command = ['true', '{}']", "x".repeat(200_000)));
    let by = |uid: u32, args: &str| format!("{args} {CONFIG} --token-file {uid}.token");
    scene.stdout(&by(7, "submit large.toml"));
    assert!(scene.complaint(&by(7, "submit a.toml"), 1).contains("limit of 1 unfinished"));
    scene.stdout(&by(7, "cancel large --wait"));
    assert!(scene.complaint(&by(7, "submit a.toml"), 1).contains("to the journal in an hour"));
    scene.stdout(&by(8, "submit a.toml"));
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn only_a_finished_job_leaves_the_store_and_only_a_silent_node_the_site() {
    let scene = Scene::new();
    let site = Site::start(&scene, &shared_kafka(), STORE, "", 1);
    let agents = ["n1", "n2"].map(|node| site.start_agent(node));
    let (job_id, node) = submit(&site);
    scene.write("store/u5-000000000001/log/0", "of another site");
    let clean = |flags: &str| site.command(&format!("clean-store --older-than {flags}"));
    assert_eq!(clean("1ms"), "");
    assert!(scene.complaint(&format!("forget {node} {CONFIG}"), 1).contains("still heard"));

    site.command("cancel job --wait");
    assert_eq!(clean("1h"), "");
    assert!(scene.complaint(&format!("clean-store --older-than 6M {CONFIG}"), 2).contains("months"));
    assert!(clean("1ms --dry-run").ends_with(&job_id) && scene.path(&format!("store/{job_id}")).exists());
    wait_for(|| {
        scene.path(&format!("{node}/nodes/{node}/jobs")).read_dir().unwrap().next().is_none().then_some(())
    });
    clean("1ms");
    assert_eq!(scene.shell("ls store"), "u5-000000000001");

    let [_kept, gone] = agents;
    drop(gone);
    wait_for(|| scene.output(&format!("forget n2 {CONFIG}")).status.success().then_some(()));
    let nodes = site.api().json("/api/v1/nodes")["items"].clone();
    assert_eq!(Vec::from_iter(nodes.as_array().unwrap().iter().map(|it| &it["node"])), ["n1"]);
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn a_heartbeat_rests_while_its_node_is_heard_and_goes_on_without_its_agent() {
    let scene = Scene::alone();
    let site = Site::start(&scene, &shared_kafka(), STORE, "", 1);
    let mut agents = ["n1", "n2"].map(|node| (node, site.start_agent(node)));
    let (job_id, node) = submit(&site);
    let count = || scene.read(&format!("store/{job_id}/heartbeat-1")).parse::<u64>().unwrap();
    let rests_for_five_seconds = || {
        let before = count();
        site.api().pass_samples(40);
        (count() == before).then_some(before)
    };
    let resting = wait_for(rests_for_five_seconds);
    agents.iter_mut().find(|(name, _)| *name == node).unwrap().1.kill();
    // For longer than a takeover would take.
    wait_for(|| (count() > resting + 20).then_some(()));
    let _agent = site.start_agent(&node);
    wait_for(rests_for_five_seconds);
    site.command("cancel job --wait");
    assert!(site.api().events().disturbances().is_empty());
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn the_events_of_a_user_past_the_quota_are_delayed_and_none_is_lost() {
    let scene = Scene::new();
    let site = Site::start(&scene, &shared_kafka(), STORE, "[users]\njournal_per_hour = '2KiB'", 1);
    let mut agent = site.start_agent("n1");
    site.await_nodes(1);
    scene.job(SAVING, "checkpoint.path = 's.*'");
    let mut run = scene.run("--agent n1.socket");
    wait_for(|| agent.log().contains("past users.journal_per_hour").then_some(()));
    let saves = scene.events().named("checkpoint_completed").len() + 3;
    scene.event("checkpoint_completed", saves);
    assert!(site.api().events().named("checkpoint_completed").len() < saves - 1);

    agent.kill();
    scene.write("site/relume.toml", &scene.read("site/relume.toml").replace("2KiB", "1MiB"));
    let _agent = site.start_agent("n1");
    site.api().event("checkpoint_completed", saves);
    scene.write("go", "");
    assert_eq!(run.status(), Some(0));
    site.api().event("job_finished", 1);
    let saved = |events: Events| events.field("checkpoint_completed", "path");
    assert_eq!(saved(site.api().events()), saved(scene.events()));
}

#[test]
#[ignore = "needs Kafka and SeaweedFS: run tests/services/run.sh"]
fn doctor_fails_a_bucket_that_is_missing_or_cannot_be_listed() {
    let scene = Scene::new();
    let (_s3, tables) = start_s3(&scene);
    let _site = Site::start(&scene, &shared_kafka(), "--store s3://saves/relume", &tables, 1);
    let store = || checks(&scene, "store").concat();
    wait_for(|| store().starts_with("ok").then_some(()));
    scene.write("site/s3.keys", "blind\nsecret\n");
    assert!(store().contains("failed") && store().contains("s3:ListBucket"), "{}", store());

    scene.write("site/s3.keys", "id\nsecret\n");
    let config = relume_protocol::config::Config::load(&scene.path("site/relume.toml")).unwrap();
    let read_from = |url: &str| {
        relume_store::Access::new(vec![url.parse().unwrap()], &config.s3).unwrap().open().unwrap()[0]
            .read("absent", 1)
    };
    assert_eq!(read_from("s3://saves/relume"), Ok(None));
    assert!(read_from("s3://nowhere/relume").unwrap_err().to_string().contains("bucket does not exist"));
}
