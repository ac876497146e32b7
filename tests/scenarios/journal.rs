//! A journal that is lost, restored or trimmed under running jobs.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::*;
use crate::harness::*;
use crate::outages::{STORE, submit};

fn events_topic(site: &Site, flags: &str) {
    let (brokers, topic) = (shared_kafka(), site.topic("events"));
    kafka_tools(site.scene, &format!("kafka-topics.sh --bootstrap-server {brokers} --topic {topic} {flags}"));
}

/// The first collector's copy goes too.
fn lose_journal(site: &mut Site) {
    site.collectors.clear();
    std::fs::remove_dir_all(site.scene.path("c0")).unwrap();
    events_topic(site, "--delete");
    events_topic(site, "--create --config retention.ms=-1");
}

fn restore(scene: &Scene) {
    // It gives up if the job happens to save during each of its tries.
    wait_for(|| scene.output(&format!("restore journal.backup {CONFIG}")).status.success().then_some(()));
}

fn kill_runner(scene: &Scene, job_id: &str, placement: u32) {
    let record: Value =
        serde_json::from_str(&scene.shell(&format!("cat n?/nodes/n?/jobs/{job_id}.{placement}"))).unwrap();
    signal(&record["pid"], Signal::KILL);
}

fn warnings(api: &Api) -> Value {
    wait_for(|| api.get("/healthz"));
    api.json("/api/v1/status")["warnings"].clone()
}

/// Waits until this attempt has started from a checkpoint.
fn await_resume(site: &Site, attempt: u32) {
    let is_it = |event: &&Value| event["attempt"] == attempt && event["checkpoint"].is_string();
    wait_for(|| site.api().events().named("attempt_started").iter().any(is_it).then_some(()));
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn a_running_job_outlasts_the_loss_of_the_events_topic_and_of_its_collectors_copy() {
    let scene = Scene::alone();
    let mut site = Site::start(&scene, &shared_kafka(), STORE, "", 2);
    let _agents = ["n1", "n2"].map(|node| site.start_agent(node));
    let (job_id, _) = submit(&site);
    site.apis[1].event("attempt_started", 1);
    site.collectors.pop();
    events_topic(&site, "--delete");
    wait_for(|| {
        site.apis[0].json("/api/v1/status")["no_controller"].as_str()?.contains("has no topic").then_some(())
    });
    events_topic(&site, "--create --config retention.ms=-1");
    // Their own copies keep the job, in a collector that has run on and in one that starts now, and again after that.
    for _ in 0..2 {
        site.collectors.truncate(1);
        site.collectors.push(site.start_collector(1));
        for api in &site.apis {
            wait_for(|| warnings(api)[0].as_str()?.contains("relume backup").then_some(()));
        }
        site.apis[1].event("checkpoint_stored", site.apis[1].events().named("checkpoint_stored").len() + 1);
    }
    site.command("backup journal.backup");
    let backup = scene.read("journal.backup");
    assert!(
        scene.complaint(&format!("restore journal.backup {CONFIG}"), 1).contains("a collector is running")
    );
    site.collectors.clear();
    std::fs::remove_dir_all(scene.path("c0")).unwrap();

    scene.write("cut.backup", backup.trim_end().rsplit_once('\n').unwrap().0);
    assert!(scene.complaint(&format!("restore cut.backup {CONFIG}"), 2).contains("not whole"));
    restore(&scene);
    site.collectors = vec![site.start_collector(0), site.start_collector(1)];
    site.await_nodes(2);
    kill_runner(&scene, &job_id, 1);
    await_resume(&site, 2);
    site.command("cancel job --wait");
    for api in &site.apis {
        api.event("job_finished", 1);
        let events = api.events();
        assert_eq!((events.named("job_submitted").len(), warnings(api)), (1, json!([])));
        assert_eq!(events.disturbances(), ["restart:runner_lost"]);
    }
    assert_eq!(scene.shell("ls c? | grep -c 'journal.before-.*sqlite$'"), "1");
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn without_a_backup_the_site_adopts_its_running_jobs_and_protects_them() {
    let scene = Scene::alone();
    let mut site = Site::start(&scene, &shared_kafka(), STORE, "", 1);
    let agents = ["n1", "n2"].map(|node| site.start_agent(node));
    let (job_id, node) = submit(&site);
    scene.write("local.toml", "command = ['sleep', '600']\nmax_restarts = 1");
    let _local = scene.start("local", RELUME, "run local.toml --agent n1.socket");
    site.api().event("attempt_started", 2);
    // The agents that saw the attempts begin are gone too.
    drop(agents);
    lose_journal(&mut site);
    let _agents = ["n1", "n2"].map(|node| site.start_agent(node));
    site.collectors.push(site.start_collector(0));

    site.api().event("job_adopted", 2);
    site.await_nodes(2);
    let jobs = site.api().json("/api/v1/jobs")["items"].clone();
    let job = jobs.as_array().unwrap().iter().find(|job| job["job_id"] == job_id.as_str()).unwrap();
    assert_eq!([&job["node"], &job["priority"]], [&node, "normal"]);
    assert!(!site.command("events --json").contains("sealed"));
    assert!(scene.complaint(&format!("submit job.toml {CONFIG}"), 1).contains(&job_id));
    assert!(site.api().events().disturbances().is_empty());

    site.command("cancel local --wait");
    kill_runner(&scene, &job_id, 1);
    await_resume(&site, 2);
    scene.write("go", "");
    assert_eq!(site.api().event("job_finished", 2)["outcome"], "succeeded");
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn a_job_that_has_moved_since_the_backup_is_left_where_it_runs() {
    let scene = Scene::alone();
    let mut site = Site::start(&scene, &shared_kafka(), STORE, "", 1);
    let _agents = ["n1", "n2"].map(|node| site.start_agent(node));
    let (job_id, first_node) = submit(&site);
    site.command("backup journal.backup");
    site.command("migrate job --wait");
    site.collectors.clear();
    assert!(
        scene
            .complaint(&format!("restore journal.backup {CONFIG}"), 1)
            .contains("still has the site's journal")
    );
    lose_journal(&mut site);
    restore(&scene);
    site.collectors.push(site.start_collector(0));

    let adopted = site.api().event("job_adopted", 1);
    assert!(adopted["attempt"] == 2 && adopted["node"] != first_node.as_str());
    // For longer than a takeover would take.
    site.api().pass_samples(80);
    scene.write("go", "");
    let finished = site.api().event("job_finished", 1);
    assert_eq!(
        [&finished["job_id"], &finished["outcome"], &finished["attempts"]],
        [&json!(job_id), &json!("succeeded"), &json!(2)]
    );
    assert!(site.api().events().disturbances().is_empty());
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn a_trimmed_journal_leaves_every_collector_and_a_backup_with_the_whole_state() {
    let scene = Scene::alone();
    let mut site = Site::start(&scene, &shared_kafka(), STORE, "", 3);
    let _agents = ["n1", "n2"].map(|node| site.start_agent(node));
    let token = site.command("token --user 7");
    site.command(&format!("token --revoke {token}"));
    let (job_id, _) = submit(&site);
    site.apis.iter().for_each(|api| drop(api.event("attempt_started", 1)));
    site.collectors.clear();
    let args = format!("collector {CONFIG} --state-dir c0 --journal-age 3s");
    site.collectors.push(scene.start("c0", RELUME, &args));
    let has_state = |api: &Api| {
        wait_for(|| api.get("/readyz"));
        wait_for(|| api.events().named("attempt_started").is_empty().then_some(()));
        let job = &api.json("/api/v1/status")["jobs"][0];
        assert_eq!(
            [&job["job_id"], &job["attempt"], &warnings(api)],
            [&json!(job_id), &json!(1), &json!([])]
        );
        assert_eq!(api.post("/api/v1/pause", &token, &json!({})).0, 401);
    };
    has_state(&site.apis[0]);

    // One has a copy that ends before what the topic still has, and the other has none.
    let bus = site.bus();
    let end = bus.journal_offsets().unwrap().end;
    wait_for(|| (bus.journal_offsets().unwrap().start > end).then_some(()));
    std::fs::remove_dir_all(scene.path("c2")).unwrap();
    site.collectors.extend([site.start_collector(1), site.start_collector(2)]);
    site.apis.iter().for_each(has_state);

    site.collectors.remove(0);
    assert!(site.command("backup journal.backup").contains("a snapshot and"));
    assert!(
        String::from_utf8(scene.output(&format!("events {CONFIG}")).stderr)
            .unwrap()
            .contains("have been trimmed")
    );
    lose_journal(&mut site);
    restore(&scene);
    site.collectors = vec![site.start_collector(0), site.start_collector(1)];
    site.apis[..2].iter().for_each(has_state);
    site.await_nodes(2);
    kill_runner(&scene, &job_id, 1);
    await_resume(&site, 2);
    site.command("cancel job --wait");
    assert!(site.api().events().named("job_adopted").is_empty());
}
