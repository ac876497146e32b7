//! The main job, two-rank LAMMPS, through each fault: once embedded, and once over Kafka.

use std::process::Stdio;
use std::sync::OnceLock;

use relume_host::procfs::Proc;
use rustix::process::{Resource, Rlimit, Signal};

use crate::harness::*;
use crate::kafka::{ATTACHED, Cluster};

pub const INPUT: &str = include_str!("../../examples/lammps/in.melt");
pub const JOB: &str = include_str!("../../examples/lammps/melt.toml");
pub const MPIRUN: &str = r#"["mpirun", "#;

#[derive(Clone, Copy, PartialEq)]
enum Wiring {
    Embedded,
    Kafka,
}

struct Melt {
    run: Running,
    api: Api,
    cluster: Option<Cluster>,
    scene: Scene,
}

/// `final.dump` of a run without relume.
pub fn undisturbed(scene: &Scene) -> &'static str {
    static DUMP: OnceLock<String> = OnceLock::new();
    DUMP.get_or_init(|| {
        scene.write("plain/in.melt", INPUT);
        let mut command = scene.command("mpirun", &["-np", "2", "lmp", "-in", "in.melt"]);
        let output =
            command.current_dir(scene.path("plain")).output().expect("LAMMPS and Open MPI are installed");
        assert!(
            output.status.success() && scene.read("plain/final.dump").lines().count() > 4000,
            "{output:?}"
        );
        scene.read("plain/final.dump")
    })
}

impl Melt {
    fn start(wiring: Wiring, job: &str) -> Self {
        let scene = Scene::alone();
        undisturbed(&scene);
        scene.write("in.melt", INPUT);
        scene.write("job.toml", job);
        let cluster = (wiring == Wiring::Kafka).then(|| Cluster::start(&scene));
        let run =
            scene.run(&if cluster.is_some() { ATTACHED.into() } else { format!("--listen {ANY_PORT}") });
        let api = cluster.as_ref().map_or_else(|| run.api(), |cluster| Api(cluster.api.0.clone()));
        Self { run, api, cluster, scene }
    }

    fn ranks(&self, attempt: usize) -> Vec<u32> {
        let mpirun = self.scene.event("attempt_started", attempt)["pid"].clone();
        let mut proc = Proc::host();
        let mut ranks = proc.numbered("");
        ranks.retain(|&pid| proc.stat(pid).is_some_and(|stat| mpirun == stat.parent && stat.name == "lmp"));
        assert_eq!(ranks.len(), 2);
        ranks
    }

    /// Checks the result, and gives the events: over Kafka, those in the site's journal.
    fn finish(&mut self) -> Events {
        assert_eq!(self.run.status(), Some(0));
        assert!(self.scene.read("final.dump") == undisturbed(&self.scene), "final.dump differs");
        self.cluster.as_ref().map_or_else(|| self.scene.events(), |cluster| cluster.journal(&self.scene))
    }
}

fn torn_checkpoint(wiring: Wiring) {
    const TORN_AT: u64 = 200_000;
    let mut melt = Melt::start(wiring, JOB);
    melt.scene.event("checkpoint_completed", 2);
    // The kernel now kills LAMMPS in the middle of its next restart file.
    for rank in melt.ranks(1) {
        for (resource, limit) in [(Resource::Core, 0), (Resource::Fsize, TORN_AT)] {
            rustix::process::prlimit(
                Some(pid(rank)),
                resource,
                Rlimit { current: Some(limit), maximum: Some(limit) },
            )
            .unwrap();
        }
    }
    let torn = melt.scene.event("checkpoint_rejected", 1)["path"].as_str().unwrap().to_owned();
    assert_eq!(std::fs::metadata(&torn).unwrap().len(), TORN_AT);
    let step: u64 = torn.rsplit('.').nth(1).unwrap().parse().unwrap();
    let before = melt.scene.path(&format!("ck/melt.{}.rst", step - 1000));
    assert_eq!(melt.scene.event("attempt_started", 2)["checkpoint"], before.to_str().unwrap());

    // Then the launcher is killed, which leaves its ranks to the runner.
    melt.scene.event("checkpoint_completed", melt.scene.events().named("checkpoint_completed").len() + 2);
    let ranks = melt.ranks(2);
    signal(&melt.scene.event("attempt_started", 2)["pid"], Signal::KILL);
    melt.scene.event("attempt_started", 3);
    assert!(!ranks.into_iter().any(is_alive));
    assert_eq!(melt.finish().restarts(), ["crash"; 2]);
}

fn cpu_hog(wiring: Wiring) {
    let mut melt = Melt::start(wiring, JOB);
    melt.scene.event("checkpoint_completed", 1);
    let hog = melt.scene.start("hog", "taskset", "-c 0 relume inject cpu_contention --for 5m");
    let finding = melt.scene.finding("cpu_contention");
    assert_eq!(finding["culprit"]["pid"], hog.child.id());
    assert_eq!(melt.api.metric(&["relume_findings_open", "cpu_contention"]), Some(1.0));
    let series =
        ["relume_finding_confidence_ratio", "cpu_contention", r#"culprit="relume""#, r#"job_name="melt""#];
    assert_eq!(melt.api.metric(&series), finding["confidence"].as_f64());

    melt.scene.write("metrics", &melt.api.get("/metrics").unwrap());
    let mut promtool = melt.scene.command("promtool", &["check", "metrics"]);
    let checked = promtool
        .stdin(Stdio::from(std::fs::File::open(melt.scene.path("metrics")).unwrap()))
        .output()
        .unwrap();
    assert!(checked.status.success(), "{checked:?}");
    drop(hog);
    assert!(melt.finish().restarts().is_empty());
}

fn leak(wiring: Wiring) {
    const LIMIT: f64 = 400e6;
    let leaking = r#"["sh", "-c", '[ $RELUME_ATTEMPT != 1 ] || relume inject memory_leak --rate 36MiB --for 5m & exec "$@"', "-", "mpirun", "#;
    let mut melt = Melt::start(
        wiring,
        &format!("memory_limit = '400MB'\n{}", JOB.replace(MPIRUN, leaking).replace("total", "# total")),
    );
    let mut peak = 0.0f64;
    wait_for(|| {
        peak = peak.max(melt.api.metric(&["relume_job_memory_bytes"]).unwrap_or(0.0));
        melt.scene.events().named("attempt_ended").first().map(|_| ())
    });
    assert!((LIMIT / 3.0..LIMIT).contains(&peak), "{peak}");
    let events = melt.finish();
    assert_eq!(events.restarts(), ["memory_leak"]);
    let story: Vec<_> = events.0.iter().skip_while(|event| event["action"] != "restart").collect();
    let saved = story.iter().find(|event| event["event"] == "checkpoint_completed").unwrap();
    assert_eq!(
        (&saved["attempt"], &saved["path"]),
        (&1.into(), &events.named("attempt_started")[1]["checkpoint"])
    );
}

fn stopped_rank(wiring: Wiring) {
    let mut melt = Melt::start(wiring, JOB);
    melt.scene.event("checkpoint_completed", 3);
    let stopped = melt.ranks(1)[1];
    signal(stopped, Signal::STOP);
    let events = melt.finish();
    let hangs = events.findings("hang");
    assert_eq!(hangs.iter().map(|hang| &hang["culprit"]["pid"]).collect::<Vec<_>>(), [stopped]);
    assert_eq!(events.restarts(), ["hang"]);
}

fn healthy_control(wiring: Wiring) {
    let events = Melt::start(wiring, JOB).finish();
    events.assert_untroubled();
    assert_eq!((events.named("attempt_started").len(), events.named("checkpoint_completed").len()), (1, 10));
}

macro_rules! both_ways {
    ($($scenario:ident),+) => {$(
        mod $scenario {
            #[test]
            #[ignore = "needs LAMMPS: run tests/services/run.sh"]
            fn embedded() {
                super::$scenario(super::Wiring::Embedded);
            }

            #[test]
            #[ignore = "needs LAMMPS and Kafka: run tests/services/run.sh"]
            fn over_kafka() {
                super::$scenario(super::Wiring::Kafka);
            }
        }
    )+};
}

both_ways!(torn_checkpoint, cpu_hog, leak, stopped_rank, healthy_control);
