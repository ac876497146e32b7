//! An agent and a collector as separate processes, over the Apache Kafka that `RELUME_TEST_KAFKA` names.

use std::time::Duration;

use relume_bus::{Bus, ClusterKey, Topic};
use relume_protocol::config::Config;
use relume_protocol::event::{Event, EventKind, Origin, json_line};
use relume_protocol::frame::Encoder;
use relume_protocol::sample::Sample;
use rustix::process::Signal;

use crate::harness::*;

const CONFIG: &str = "--config site/relume.toml";
pub const ATTACHED: &str = "--agent socket";

pub struct Cluster {
    agent: Running,
    collector: Running,
    pub api: Api,
}

fn start_agent(scene: &Scene) -> Running {
    let args = format!("{CONFIG} --node n1 --state-dir agent --socket socket --interval 100ms");
    scene.start("agent", env!("CARGO_BIN_EXE_relume-agent"), &args)
}

fn start_collector(scene: &Scene, state: &str) -> (Running, Api) {
    let collector = scene.start("collector", RELUME, &format!("collector {CONFIG} --state-dir {state}"));
    let api = collector.api();
    (collector, api)
}

impl Cluster {
    pub fn start(scene: &Scene) -> Self {
        let brokers =
            std::env::var("RELUME_TEST_KAFKA").expect("tests/services/run.sh starts Kafka and sets this");
        let prefix = format!("test{:x}", relume_protocol::id::random());
        scene.stdout(&format!(
            "init site --kafka {brokers} --listen {ANY_PORT} --mode auto --topic-prefix {prefix}"
        ));
        let (collector, api) = start_collector(scene, "collector");
        let cluster = Self { agent: start_agent(scene), collector, api };
        cluster.await_node();
        cluster
    }

    fn await_node(&self) {
        wait_for(|| self.api.metric(&["relume_node_up", "n1"]).filter(|&up| up == 1.0));
    }

    /// The job's events in the site's journal, once it has finished.
    pub fn journal(&self, scene: &Scene) -> Events {
        wait_for(|| {
            let mut events = Events::parse(&scene.stdout(&format!("events --json --url {}", self.api.0)));
            events.0.retain(|event| event["job_id"].is_string());
            (!events.named("job_finished").is_empty()).then_some(events)
        })
    }
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn corrupt_forged_repeated_and_late_messages_are_counted_and_skipped() {
    let scene = Scene::new();
    let cluster = Cluster::start(&scene);
    let config = Config::load(&scene.path("site/relume.toml")).unwrap();
    let ours = Bus::kafka(&config.kafka, ClusterKey::load(&config.key_file).unwrap()).unwrap();
    let stranger = Bus::kafka(&config.kafka, ClusterKey::generate()).unwrap();

    let (mut encoder, mut origin) = (Encoder::default(), Origin::new("test", 1));
    let sample = Sample::empty("n2".parse().unwrap(), 1, Duration::from_secs(1));
    let frames = [0, 1].map(|sequence| encoder.encode(Sample { sequence, ..sample.clone() }).remove(0));
    let joined = |node: &str| Event {
        time: sample.time,
        what: EventKind::NodeJoined { node: node.parse().unwrap() },
        about: None,
    };
    let entries = ["n3", "n4"].map(|node| json_line(&origin.stamp(joined(node))));
    for (topic, [first, second]) in [(Topic::Telemetry, frames), (Topic::Events, entries)] {
        assert!(stranger.deliver(topic, "n2", &[&first]));
        for payload in [&b"\xff\xff junk"[..], &first, &second, &second, &first] {
            assert!(ours.deliver(topic, "n2", &[payload]));
        }
        for reason in ["unauthenticated", "corrupt", "repeated", "out_of_order"] {
            assert_eq!(
                wait_for(|| cluster
                    .api
                    .metric(&["relume_messages_skipped_total", topic.as_str(), reason])
                    .filter(|&count| count > 0.0)),
                1.0
            );
        }
    }
    let nodes = || {
        Events::parse(&scene.stdout(&format!("events --json --url {}", cluster.api.0)))
            .field("node_joined", "node")
    };
    let mut joined = wait_for(|| Some(nodes()).filter(|nodes| nodes.len() >= 4));
    joined.sort();
    assert_eq!(joined, ["n1", "n2", "n3", "n4"]);
    cluster.await_node();
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn killing_the_agent_and_the_collector_restarts_no_job_and_loses_no_event() {
    let scene = Scene::new();
    let mut cluster = Cluster::start(&scene);
    let script = "until [ -e go ]; do n=$((n + 1)); echo data > s.$n; echo $n; sleep 0.5; done";
    scene.job(script, "checkpoint.path = 's.*'\nprogress.stall_after = '5s'");
    let mut run = scene.run(ATTACHED);
    scene.event("checkpoint_completed", 2);
    for daemon in [&mut cluster.agent, &mut cluster.collector] {
        daemon.signal(Signal::KILL);
        daemon.status();
    }
    scene.event("checkpoint_completed", 6);

    // With an empty state folder, the journal comes from Kafka alone.
    (cluster.collector, cluster.api) = start_collector(&scene, "second-collector");
    cluster.agent = start_agent(&scene);
    // The job saves so often that every look at it may find a save under way.
    wait_for(|| {
        ["running", "saving"].into_iter().find_map(|state| cluster.api.metric(&["relume_jobs", state]))
    });
    scene.write("go", "");
    assert_eq!(run.status(), Some(0));
    scene.events().assert_untroubled();
    assert_eq!(cluster.journal(&scene).0, scene.events().0);
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn a_collector_acts_on_nothing_in_its_backlog() {
    let scene = Scene::alone();
    let mut cluster = Cluster::start(&scene);
    cluster.collector.signal(Signal::TERM);
    assert_eq!(cluster.collector.status(), Some(0));

    // A leak that would call for a restart, and that is over before any collector sees it.
    let script = "relume inject memory_leak --rate 30MiB --for 8s; sleep 3; echo > leaked; until [ -e go ]; do sleep 0.1; done";
    scene.job(script, "memory_limit = '256MiB'\ncheckpoint.path = 's.*'");
    let mut run = scene.run(ATTACHED);
    scene.line_of("leaked");
    (cluster.collector, cluster.api) = start_collector(&scene, "collector");
    wait_for(|| {
        cluster.api.metric(&["relume_findings_total{kind=\"memory_leak\"}"]).filter(|&count| count > 0.0)
    });
    cluster.await_node();
    cluster.api.pass_samples(20);
    scene.write("go", "");
    assert_eq!(run.status(), Some(0));
    assert!(cluster.journal(&scene).named("action_started").is_empty());
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn init_keeps_its_secrets_private_and_never_replaces_a_key() {
    use std::os::unix::fs::PermissionsExt;
    let scene = Scene::new();
    let brokers = std::env::var("RELUME_TEST_KAFKA").unwrap();
    let init = format!("init site --kafka {brokers} --store store --allow-root-jobs");
    scene.stdout(&init);
    let key = scene.read("site/cluster.key");
    for secret in ["site/cluster.key", "site/operator.token"] {
        assert_eq!(scene.path(secret).metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    assert!(scene.read("site/relume.toml").contains("mode = \"observe\""));
    assert_eq!((scene.output(&init).status.code(), scene.read("site/cluster.key")), (Some(2), key));
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn while_kafka_is_frozen_a_crashed_job_is_restarted_and_no_event_is_lost() {
    /// Thaws the broker for the other scenarios, however this one ends.
    struct Frozen(String);
    impl Drop for Frozen {
        fn drop(&mut self) {
            signal(&self.0, Signal::CONT);
        }
    }
    let scene = Scene::alone();
    let cluster = Cluster::start(&scene);
    // The freeze ends the controller's term, and an interval that it chose just then would not reach the job's own record.
    let settings = PROTECTED.replace("[progress]", "interval = '1h'\n[progress]");
    scene.job(&format!("{LOAD} --steps 1000"), &format!("{settings}stall_after = '5s'"));
    let mut run = scene.run(ATTACHED);
    scene.event("checkpoint_completed", 2);

    let frozen = Frozen(std::env::var("RELUME_TEST_KAFKA_PID").unwrap());
    signal(&frozen.0, Signal::STOP);
    signal(&scene.event("attempt_started", 1)["pid"], Signal::KILL);
    scene.event("attempt_started", 2);
    wait_for(|| (cluster.agent.log().matches("waiting for the bus").count() >= 2).then_some(()));
    drop(frozen);
    assert_eq!(run.status(), Some(0));
    assert_eq!(scene.events().restarts(), ["crash"]);
    assert_eq!(cluster.journal(&scene).0, scene.events().0);
    scene.assert_right_result(1000);
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn a_node_whose_clock_is_two_hours_ahead_is_live_and_its_skew_is_reported() {
    let scene = Scene::new();
    let cluster = Cluster::start(&scene);
    let listen = cluster.api.0.trim_start_matches("http://");
    scene.write("site/relume.toml", &scene.read("site/relume.toml").replace(ANY_PORT, listen));
    let config = Config::load(&scene.path("site/relume.toml")).unwrap();
    let bus = Bus::kafka(&config.kafka, ClusterKey::load(&config.key_file).unwrap()).unwrap();
    let (mut encoder, started) = (Encoder::default(), std::time::Instant::now());
    let mut sample = Sample::empty("ahead".parse().unwrap(), 1, Duration::from_secs(5));
    let skew = wait_for(|| {
        sample.sequence += 1;
        (sample.time, sample.monotonic) =
            (jiff::Timestamp::now() + Duration::from_secs(7200), started.elapsed());
        assert!(bus.deliver(Topic::Telemetry, "ahead", &[&encoder.encode(sample.clone())[0]]));
        cluster.api.metric(&["relume_node_clock_skew_seconds", "ahead"])
    });
    assert_eq!((skew / 60.0).round(), 120.0);
    assert!(scene.stdout(&format!("doctor {CONFIG}")).contains("ahead is +7"));
}
