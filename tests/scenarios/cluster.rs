//! A site with several agents and collectors, and the services around it, for the scenarios that fail its parts.

use std::net::TcpStream;
use std::sync::atomic::{AtomicU8, AtomicU16, Ordering};

use relume_bus::{Bus, ClusterKey};
use relume_protocol::config::Config;
use serde_json::Value;

use crate::harness::*;

/// On the loopback of the namespace that `with-kafka.sh` makes, and in reach of its hosts.
pub const SERVICES: &str = "10.77.0.1";
pub const CONFIG: &str = "--config site/relume.toml";
pub const AGENT: &str = env!("CARGO_BIN_EXE_relume-agent");

pub fn script(name: &str) -> String {
    format!("{}/tests/services/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The first of ten that no other scenario gets. The namespace has no other user.
pub fn ports() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(10_000);
    NEXT.fetch_add(10, Ordering::Relaxed)
}

/// The same for a test host's number.
pub fn host_number() -> u8 {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn shared_kafka() -> String {
    std::env::var("RELUME_TEST_KAFKA").expect("tests/services/run.sh starts Kafka and sets this")
}

/// A service that is killed with the scenario, since it would take long to stop.
pub struct Killed(pub Running);

impl Drop for Killed {
    fn drop(&mut self) {
        if self.0.child.try_wait().unwrap().is_none() {
            self.0.kill();
        }
    }
}

/// A broker of the scenario's own, with its data in `kafka`.
pub fn start_kafka(scene: &Scene, port: u16, more: &str) -> Killed {
    let mut broker = launch_kafka(scene, "kafka", port, more);
    await_kafka(&mut broker);
    broker
}

pub fn launch_kafka(scene: &Scene, name: &str, port: u16, more: &str) -> Killed {
    shared_kafka();
    let args = format!("{} {SERVICES} {port} {more}", scene.path(name).display());
    Killed(scene.start(name, &script("kafka.sh"), args.trim_end()))
}

pub fn await_kafka(broker: &mut Killed) {
    wait_for(|| {
        assert!(broker.0.child.try_wait().unwrap().is_none());
        broker.0.log().contains("Kafka Server started").then_some(())
    });
}

/// Runs lines of `kafka-topics.sh` and `kafka-acls.sh`, and returns what they print.
#[track_caller]
pub fn kafka_tools(scene: &Scene, lines: &str) -> String {
    let java = r#"java -XX:TieredStopAtLevel=1 -cp "$RELUME_TEST_KAFKA_JARS/*" org.apache.kafka.tools"#;
    let lines = lines.replace("kafka-topics.sh", &format!("{java}.TopicCommand"));
    scene.shell(&lines.replace("kafka-acls.sh", &format!("{java}.AclCommand")))
}

/// The state and the detail of each of `doctor`'s checks of this name.
pub fn checks(scene: &Scene, name: &str) -> Vec<String> {
    let report: Value =
        serde_json::from_slice(&scene.output(&format!("doctor --json {CONFIG}")).stdout).unwrap();
    let found = report["checks"].as_array().unwrap().iter().filter(|check| check["check"] == name);
    found.map(|it| format!("{}: {}", it["state"].as_str().unwrap(), it["detail"].as_str().unwrap())).collect()
}

/// SeaweedFS with the bucket `saves`. Returns the settings that lead there.
pub fn start_s3(scene: &Scene) -> (Killed, String) {
    let port = ports();
    let identity = r#"{"identities": [{"name": "test", "credentials": [{"accessKey": "id", "secretKey": "secret"}],
        "actions": ["Admin", "Read", "List", "Write"]},
        {"name": "blind", "credentials": [{"accessKey": "blind", "secretKey": "secret"}], "actions": ["Read", "Write"]}]}"#;
    scene.write("s3/identities.json", identity);
    scene.write("site/s3.keys", "id\nsecret\n");
    let services = ["master", "volume", "filer", "s3"].iter().zip((port..).step_by(2));
    let ports: String =
        services.map(|(name, port)| format!(" -{name}.port={port} -{name}.port.grpc={}", port + 1)).collect();
    let args = format!(
        "server -dir=s3 -ip={SERVICES} -ip.bind={SERVICES} -master.volumeSizeLimitMB=64 -master.telemetry=false -s3 -s3.port.iceberg=0 -s3.config=s3/identities.json{ports}"
    );
    let started = std::time::Instant::now();
    let server = Killed(scene.start("s3", "weed", &args));
    wait_for(|| TcpStream::connect((SERVICES, port + 6)).ok());
    let create =
        format!("echo s3.bucket.create -name saves | weed shell -master={SERVICES}:{port}.{}", port + 1);
    wait_for(|| {
        String::from_utf8_lossy(&scene.command("sh", &["-c", &create]).output().unwrap().stdout)
            .contains("created")
            .then_some(())
    });
    // The first write has it add volumes to the bucket. In its first 20 s it stalls over that, and so does every write.
    let endpoint = Some(format!("http://{SERVICES}:{}", port + 6));
    let settings =
        relume_protocol::config::S3 { endpoint, region: None, keys_file: Some(scene.path("site/s3.keys")) };
    let bucket = relume_store::Access::new(vec!["s3://saves/warm".parse().unwrap()], &settings).unwrap();
    wait_for(|| bucket.open().unwrap()[0].create("large", vec![1; 1 << 20]).ok());
    let has_volumes = || server.0.log().matches("collection:saves").count() > 1;
    wait_for(|| (has_volumes() || started.elapsed().as_secs() > 30).then_some(()));
    (server, format!("[s3]\nendpoint = 'http://{SERVICES}:{}'\nkeys_file = 's3.keys'\n", port + 6))
}

pub struct Site<'a> {
    pub scene: &'a Scene,
    pub collectors: Vec<Running>,
    pub apis: Vec<Api>,
    port: u16,
}

impl<'a> Site<'a> {
    /// Writes the settings, with `flags` for `init` and `tables` at their end, and starts the collectors.
    pub fn start(scene: &'a Scene, brokers: &str, flags: &str, tables: &str, collectors: u16) -> Self {
        let port = ports();
        let prefix = if flags.contains("--topic-prefix") {
            String::new()
        } else {
            format!(" --topic-prefix test{port}")
        };
        scene.stdout(&format!(
            "init site --kafka {brokers} --listen 127.0.0.1:{port} --mode auto{prefix} {flags}"
        ));
        let addresses: Vec<_> = (port..port + collectors).map(|port| format!("127.0.0.1:{port}")).collect();
        scene.write(
            "site/relume.toml",
            &format!("collectors = {addresses:?}\n{}\n{tables}", scene.read("site/relume.toml")),
        );
        let apis = addresses.iter().map(|address| Api(format!("http://{address}"))).collect();
        let mut site = Self { scene, collectors: Vec::new(), apis, port };
        site.collectors = (0..collectors.into()).map(|number| site.start_collector(number)).collect();
        for port in port..port + collectors {
            wait_for(|| TcpStream::connect(("127.0.0.1", port)).ok());
        }
        site
    }

    pub fn start_collector(&self, number: usize) -> Running {
        self.start_collector_with(number, "")
    }

    /// Each of the `variables` is `NAME=value` and a space.
    pub fn start_collector_with(&self, number: usize, variables: &str) -> Running {
        let args = format!(
            "{variables}relume collector {CONFIG} --state-dir c{number} --listen 127.0.0.1:{}",
            self.port + number as u16
        );
        self.scene.start(&format!("c{number}"), "env", &args)
    }

    pub fn agent_args(node: &str) -> String {
        format!("{CONFIG} --node {node} --state-dir {node} --socket {node}.socket --interval 250ms --slots 1")
    }

    pub fn start_agent(&self, node: &str) -> Running {
        self.start_agent_with(node, "")
    }

    pub fn start_agent_with(&self, node: &str, variables: &str) -> Running {
        self.scene.start(
            node,
            "env",
            &format!("{variables}{AGENT} {} --peer-listen {ANY_PORT}", Self::agent_args(node)),
        )
    }

    pub fn bus(&self) -> Bus {
        let config = Config::load(&self.scene.path("site/relume.toml")).unwrap();
        Bus::kafka(&config.kafka, ClusterKey::load(&config.key_file).unwrap()).unwrap()
    }

    /// The name of one of its topics.
    pub fn topic(&self, ending: &str) -> String {
        format!("test{}.{ending}", self.port)
    }

    /// The first that is ready.
    pub fn api(&self) -> &Api {
        wait_for(|| self.apis.iter().find(|api| api.get("/readyz").is_some()))
    }

    pub fn controller(&self) -> usize {
        wait_for(|| self.apis.iter().position(|api| api.metric(&["relume_controller "]) == Some(1.0)))
    }

    /// Waits until the controller has this many nodes that are sampled, and that all their neighbours answer.
    pub fn await_nodes(&self, count: usize) {
        let is_whole = |node: &&Value| node["live"] == true && node["peers_answering"] == count - 1;
        wait_for(|| {
            let status = self.apis[self.controller()].json("/api/v1/status");
            (status["nodes"].as_array()?.iter().filter(is_whole).count() == count).then_some(())
        });
    }

    #[track_caller]
    pub fn command(&self, args: &str) -> String {
        self.scene.stdout(&format!("{args} {CONFIG}")).trim().to_owned()
    }
}

impl Drop for Site<'_> {
    /// Runners outlive their agents, so a scenario that fails ends them by their pids.
    fn drop(&mut self) {
        if std::thread::panicking() {
            for node in ["n1", "n2", "n3"] {
                for record in self
                    .scene
                    .path(&format!("{node}/nodes/{node}/jobs"))
                    .read_dir()
                    .into_iter()
                    .flatten()
                    .flatten()
                {
                    let record: Value =
                        serde_json::from_slice(&std::fs::read(record.path()).unwrap_or_default())
                            .unwrap_or_default();
                    let is_ours = std::fs::read_link("/proc/self/ns/pid")
                        .is_ok_and(|own| record["pid_namespace"] == own.to_str().unwrap());
                    if is_ours && is_alive(&record["pid"]) {
                        signal(&record["pid"], rustix::process::Signal::TERM);
                    }
                }
            }
        }
    }
}
