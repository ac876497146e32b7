//! Kafka as another team runs it: several brokers that fail, topics that exist already, and ACLs.

use std::time::{Duration, Instant};

use relume_bus::{Bus, ClusterKey, Received, Start, Topic};
use relume_protocol::config::Config;

use rustix::process::Signal;

use crate::cluster::*;
use crate::harness::*;
use crate::outages::{SAVING, STORE, submit};

/// With Kafka's defaults for replication, which `kafka.sh` would lower. Returns them with their addresses.
fn start_three(scene: &Scene) -> ([Killed; 3], String) {
    let first = ports();
    let ports = [0, 2, 4].map(|offset| first + offset);
    let voters: Vec<_> = (1..).zip(ports).map(|(id, port)| format!("{id}@127.0.0.1:{}", port + 1)).collect();
    let mut brokers = [1, 2, 3].map(|id| {
        let properties = format!(
            "node.id={id}\ncontroller.quorum.voters={}\noffsets.topic.replication.factor=3",
            voters.join(",")
        );
        scene.write(&format!("kafka{id}/more.properties"), &properties);
        launch_kafka(scene, &format!("kafka{id}"), ports[id - 1], "")
    });
    brokers.iter_mut().for_each(await_kafka);
    (brokers, ports.map(|port| format!("{SERVICES}:{port}")).join(","))
}

fn lose_the_journals_leader_and_a_node(signal: Signal) {
    let scene = Scene::alone();
    let (brokers, addresses) = start_three(&scene);
    let site = Site::start(&scene, &addresses, STORE, "", 2);
    let mut hosts = ["n1", "n2", "n3"].map(|name| {
        let args = format!("{} - - {AGENT} {}", host_number(), Site::agent_args(name));
        (name, Killed(scene.start(name, &script("host.sh"), &args)))
    });
    site.await_nodes(3);
    assert_eq!(checks(&scene, "topics"), [""; 0]);
    let journal = kafka_tools(
        &scene,
        &format!(
            "kafka-topics.sh --bootstrap-server {addresses} --describe --topic {}",
            site.topic("events")
        ),
    );
    assert!(
        journal.contains("ReplicationFactor: 3") && journal.contains("min.insync.replicas=2"),
        "{journal}"
    );
    let leader: usize = journal.split_once("Leader: ").unwrap().1[..1].parse().unwrap();
    scene.job(SAVING, "checkpoint.path = 's.*'");
    let job_id = site.command("submit job.toml");
    site.api().event("checkpoint_stored", 2);
    let node = site.api().event("attempt_started", 1)["node"].clone();

    let lost_at = Instant::now();
    brokers[leader - 1].0.signal(signal);
    hosts.iter_mut().find(|(name, _)| node == *name).unwrap().1.0.kill();
    assert_ne!(site.apis[0].event("attempt_started", 2)["node"], node);
    println!("taken over after {:.1?}", lost_at.elapsed());
    scene.write("go", "");

    let own = |placement| {
        relume_runner::journal::inspect(&scene.path(&format!(".relume/{job_id}/{placement}"))).unwrap().0
    };
    for api in &site.apis {
        assert_eq!(api.event("job_finished", 1)["outcome"], "succeeded");
        let events = api.events();
        assert_eq!(events.disturbances(), ["restart:node_lost"]);
        let written = [own(1), own(2)].concat().into_iter().filter(|entry| entry.is_from_runner());
        let written: Vec<_> = written.map(|entry| serde_json::to_value(entry).unwrap()).collect();
        let recorded: Vec<_> = events.0.into_iter().filter(|event| event["in_placement"].is_u64()).collect();
        assert_eq!(recorded, written);
    }
    wait_for(|| {
        checks(&scene, "topics")
            .iter()
            .any(|it| it.starts_with("limited") && it.contains("2 of 3"))
            .then_some(())
    });
}

#[test]
#[ignore = "needs Kafka and root: run tests/services/run.sh"]
fn a_job_is_taken_over_after_the_journals_leader_is_killed() {
    lose_the_journals_leader_and_a_node(Signal::KILL);
}

#[test]
#[ignore = "needs Kafka and root: run tests/services/run.sh"]
fn a_job_is_taken_over_after_the_journals_leader_goes_silent() {
    lose_the_journals_leader_and_a_node(Signal::STOP);
}

/// Makes the four topics of `prefix` with six partitions each, and with the `--config` flags that `settings` gives each.
fn make_topics(scene: &Scene, brokers: &str, prefix: &str, settings: [&str; 4]) {
    for (topic, settings) in ["telemetry", "events", "commands", "health"].into_iter().zip(settings) {
        let flags: String =
            settings.split_whitespace().map(|setting| format!(" --config {setting}")).collect();
        kafka_tools(
            scene,
            &format!(
                "kafka-topics.sh --bootstrap-server {brokers} --create --topic {prefix}.{topic} --partitions 6{flags}"
            ),
        );
    }
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn topics_with_six_partitions_and_any_codec_serve_nodes_whose_clocks_are_off() {
    let (scene, port) = (Scene::alone(), ports());
    // So that a record which looks old is gone at once.
    scene.write("kafka/more.properties", "log.initial.task.delay.ms=0\nlog.retention.check.interval.ms=200");
    let _broker = start_kafka(&scene, port, "");
    let brokers = format!("{SERVICES}:{port}");
    let own = [
        "",
        "retention.ms=-1 compression.type=zstd",
        "compression.type=gzip",
        "compression.type=snappy cleanup.policy=compact",
    ];
    // To these topics every clock is too far off.
    let settings =
        own.map(|own| format!("{own} message.timestamp.before.max.ms=0 message.timestamp.after.max.ms=0"));
    make_topics(&scene, &brokers, "theirs", settings.each_ref().map(String::as_str));
    let site = Site::start(&scene, &brokers, &format!("{STORE} --topic-prefix theirs"), "", 2);
    let _agents = ["n1", "n2"].map(|node| site.start_agent(node));
    submit(&site);
    site.command("cancel job --wait");
    let controllers = site.apis.iter().map(|api| api.metric(&["relume_controller "]).unwrap());
    assert_eq!(controllers.sum::<f64>(), 1.0);

    let config = Config::load(&scene.path("site/relume.toml")).unwrap();
    let bus = Bus::kafka(&config.kafka, ClusterKey::load(&config.key_file).unwrap()).unwrap();
    for topic in [Topic::Telemetry, Topic::Commands] {
        let mut messages = bus.subscribe(topic, Start::Offset(0)).unwrap();
        let oldest = wait_for(|| {
            if let Received::Message(it) = messages.next(Duration::from_secs(1)) { it.place } else { None }
        });
        assert_eq!(oldest.offset, 0);
    }
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn a_journal_that_would_lose_entries_is_refused_by_init_doctor_and_each_daemon() {
    let (scene, brokers) = (Scene::alone(), shared_kafka());
    make_topics(&scene, &brokers, "lossy", ["", "cleanup.policy=compact,delete retention.ms=600000", "", ""]);
    let names_both = |text: &str| {
        text.contains("lossy.events has cleanup.policy=compact")
            && text.contains("lossy.events has retention.ms=600000")
    };
    assert!(names_both(&scene.complaint(&format!("init site --kafka {brokers} --topic-prefix lossy"), 1)));
    assert!(!scene.path("site").exists());

    let created =
        scene.output(&format!("init site --kafka {brokers} --listen {ANY_PORT} --topic-prefix sound"));
    assert!(String::from_utf8_lossy(&created.stderr).contains("sound.events has a single copy"));
    scene.write("site/relume.toml", &scene.read("site/relume.toml").replace("sound", "lossy"));
    for daemon in ["collector", "agent"] {
        assert!(names_both(&scene.complaint(&format!("{daemon} {CONFIG} --state-dir {daemon}"), 1)));
    }
    assert!(names_both(
        &checks(&scene, "topics").into_iter().filter(|it| it.starts_with("failed")).collect::<String>()
    ));
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn the_printed_topics_and_acls_are_all_that_a_site_needs_and_a_dead_broker_leaves_no_controller() {
    let (scene, port) = (Scene::alone(), ports());
    let properties = format!(
        "listeners=SASL_PLAINTEXT://{SERVICES}:{port},CONTROLLER://127.0.0.1:{},INNER://127.0.0.1:{}
        listener.security.protocol.map=SASL_PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT,INNER:PLAINTEXT
        inter.broker.listener.name=INNER
        authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
        super.users=User:ANONYMOUS
        sasl.enabled.mechanisms=PLAIN
        listener.name.sasl_plaintext.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_hpc=\"sesame\";",
        port + 1,
        port + 2,
    );
    scene.write("kafka/more.properties", &properties);
    let broker = start_kafka(&scene, port, "");
    let brokers = format!("{SERVICES}:{port}");
    let login = [
        "security.protocol=SASL_PLAINTEXT",
        "sasl.mechanism=PLAIN",
        "sasl.username=hpc",
        "sasl.password=sesame",
    ];
    let flags = format!("{STORE} --topic-prefix ours --kafka-property {}", login.join(" --kafka-property "));
    assert!(scene.complaint(&format!("init site --kafka {brokers} {flags}"), 1).contains("ACLs"));

    let printed =
        scene.stdout(&format!("init site --kafka {brokers} {flags} --print --replication-factor 1"));
    kafka_tools(&scene, &printed.replace(&brokers, &format!("127.0.0.1:{}", port + 2)));
    let site = Site::start(&scene, &brokers, &flags, "", 1);
    let _agents = ["n1", "n2"].map(|node| site.start_agent(node));
    submit(&site);
    site.command("cancel job --wait");
    assert_eq!(
        checks(&scene, "topics"),
        ["limited: ours.events has a single copy, so the loss of one broker stops recovery"]
    );
    assert!(checks(&scene, "controller")[0].starts_with("ok"));

    drop(broker);
    let api = &site.apis[0];
    wait_for(|| api.json("/api/v1/status")["no_controller"].as_str()?.contains(&brokers).then_some(()));
    assert_eq!((api.get("/readyz"), api.metric(&["relume_controller "])), (None, Some(0.0)));
    for said in [site.command("status"), api.get("/").unwrap()] {
        assert!(said.contains("There is no controller") && !said.contains("The controller"), "{said}");
    }
    assert!(checks(&scene, "controller")[0].starts_with("failed"));
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn agents_get_their_orders_on_partitions_that_were_added_under_a_running_site() {
    let (scene, brokers) = (Scene::new(), shared_kafka());
    let site = Site::start(&scene, &brokers, STORE, "", 1);
    let _first = ["n1", "n2"].map(|node| site.start_agent(node));
    site.await_nodes(2);
    kafka_tools(
        &scene,
        &format!(
            "kafka-topics.sh --bootstrap-server {brokers} --alter --topic {} --partitions 40",
            site.topic("commands")
        ),
    );
    let added = (3..)
        .map(|number| format!("node-{number}"))
        .find(|name| matches!(Start::next_for(name), Start::NextOfOne(hash) if hash % 40 >= 16))
        .unwrap();
    let _added = site.start_agent(&added);
    // It learns of its neighbours by an order.
    site.await_nodes(3);
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn dead_partitions_of_health_and_commands_hold_up_neither_the_journal_nor_an_agents_reports() {
    let scene = Scene::alone();
    let (mut brokers, addresses) = start_three(&scene);
    // Each has its only copy on a broker of its own.
    for (topic, broker) in [("health", 2), ("commands", 3)] {
        let create = format!("--create --topic apart.{topic} --replica-assignment {broker}");
        kafka_tools(&scene, &format!("kafka-topics.sh --bootstrap-server {addresses} {create}"));
    }
    let site = Site::start(&scene, &addresses, &format!("{STORE} --topic-prefix apart"), "", 1);
    let status = || site.apis[0].json("/api/v1/status");
    site.api();

    brokers[2].0.kill();
    let _agent = site.start_agent("n1");
    wait_for(|| (status()["nodes"][0]["slots"] == 0).then_some(()));
    brokers[2] = launch_kafka(&scene, "kafka3", addresses.rsplit(':').next().unwrap().parse().unwrap(), "");
    wait_for(|| (status()["nodes"][0]["slots"] == 1).then_some(()));
    wait_for(|| checks(&scene, "topics").iter().all(|it| !it.contains("in sync")).then_some(()));

    brokers[1].0.kill();
    wait_for(|| status()["no_controller"].as_str()?.contains("apart.health has no leader").then_some(()));
    scene.job("true", "");
    assert_eq!(scene.run("--agent n1.socket").status(), Some(0));
    assert_eq!(site.apis[0].event("job_finished", 1)["outcome"], "succeeded");
}
