//! Two-rank LAMMPS on hosts that have their own pids, network and disk, while one part of the cluster fails.

use serde_json::Value;

use crate::cluster::*;
use crate::harness::*;
use crate::lammps::{INPUT, JOB, MPIRUN, undisturbed};

const FOLDERS: &str = "--store store --replica replica";
const S3: &str = "--store s3://saves/relume";

fn step_in(path: &Value) -> u64 {
    path.as_str().unwrap().rsplit('.').nth(1).unwrap().parse().unwrap()
}

struct Host {
    name: String,
    link: String,
    init: Killed,
}

struct Melt<'a> {
    hosts: Vec<Host>,
    site: Site<'a>,
    job_id: String,
    has_own_disks: bool,
}

impl<'a> Melt<'a> {
    /// Returns once three checkpoints are in the store.
    fn start(scene: &'a Scene, store: &str, tables: &str, job: &str, has_own_disks: bool) -> Self {
        undisturbed(scene);
        for folder in ["work", "disk-n1", "disk-n2", "disk-n3"] {
            scene.write(&format!("{folder}/in.melt"), INPUT);
        }
        scene.write("work/job.toml", job);
        let site = Site::start(scene, &shared_kafka(), &format!("{store} --allow-root-jobs"), tables, 2);
        let host = |name: &str| {
            let number = host_number();
            let disk = if has_own_disks { format!("disk-{name}") } else { "-".into() };
            let init = scene.start(
                name,
                &script("host.sh"),
                &format!("{number} {disk} work {AGENT} {}", Site::agent_args(name)),
            );
            Host { name: name.into(), link: format!("host{number}"), init: Killed(init) }
        };
        let hosts = ["n1", "n2", "n3"].map(host).into();
        site.await_nodes(3);
        let job_id = site.command("submit work/job.toml");
        site.api().event("checkpoint_stored", 3);
        Self { hosts, site, job_id, has_own_disks }
    }

    fn first_host(&mut self) -> &mut Host {
        let node = self.site.api().event("attempt_started", 1)["node"].clone();
        self.hosts.iter_mut().find(|host| node == *host.name).unwrap()
    }

    fn ip_link(&mut self, words: &str) {
        let args = format!("link set {} {words}", self.first_host().link);
        assert!(
            self.site.scene.command("ip", &args.split(' ').collect::<Vec<_>>()).status().unwrap().success()
        );
    }

    /// The newest set in the job's log: the path of its file below a store, and its step.
    fn newest_set(&self) -> (String, u64) {
        let log = self.site.scene.path(&format!("store/{}/log", self.job_id)).read_dir().unwrap();
        let last = log
            .map(|entry| entry.unwrap().path())
            .filter(|path| !path.to_str().unwrap().contains('#'))
            .max()
            .unwrap();
        let state: Value = serde_json::from_slice(&std::fs::read(last).unwrap()).unwrap();
        let set = state["sets"].as_array().unwrap().last().unwrap();
        (
            format!("{}/sets/{}/files", self.job_id, set["name"].as_str().unwrap()),
            set["step"].as_u64().unwrap(),
        )
    }

    fn resumed_step(&self) -> u64 {
        step_in(&self.site.api().event("attempt_started", 2)["checkpoint"])
    }

    /// Checks the result, and that this one action moved the job to another node.
    #[track_caller]
    fn finish(&self, action: &str) -> Events {
        let scene = self.site.scene;
        assert_eq!(self.site.api().event("job_finished", 1)["outcome"], "succeeded");
        let events = self.site.api().events();
        let nodes = events.field("attempt_started", "node");
        assert!(nodes.len() == 2 && nodes[0] != nodes[1], "{events:#?}");
        let folder = if self.has_own_disks { format!("disk-{}", nodes[1]) } else { "work".into() };
        assert!(scene.read(&format!("{folder}/final.dump")) == undisturbed(scene), "final.dump differs");
        assert_eq!(events.disturbances(), [action]);
        let moves = events.named("action_finished").into_iter().filter(|it| it["to"].is_string());
        assert_eq!(moves.map(|it| &it["outcome"]).collect::<Vec<_>>(), ["succeeded"]);
        events
    }

    /// Returns the step that the job was at when it was asked.
    fn migrate(&self) -> u64 {
        let step = wait_for(|| self.site.api().json("/api/v1/status")["jobs"][0]["step"].as_u64());
        self.site.command("migrate melt");
        step
    }
}

#[test]
#[ignore = "needs LAMMPS, Kafka and root: run tests/services/run.sh"]
fn after_a_power_cut_the_job_resumes_elsewhere_from_the_store() {
    let scene = Scene::alone();
    let mut melt = Melt::start(&scene, FOLDERS, "", JOB, true);
    melt.first_host().init.0.kill();
    melt.site.api().event("node_lost", 1);
    let events = melt.site.api().events();
    let stored = events.named("checkpoint_stored").into_iter().filter(|it| it["attempt"] == 1);
    let newest = stored.map(|it| step_in(&it["path"])).max().unwrap();
    assert!(melt.resumed_step() >= newest);
    let events = melt.finish("restart:node_lost");
    assert_eq!(events.field("node_lost", "node"), [melt.first_host().name.clone()]);
}

#[test]
#[ignore = "needs LAMMPS, Kafka and root: run tests/services/run.sh"]
fn a_corrupt_copy_is_passed_over_for_its_replica() {
    let scene = Scene::alone();
    let mut melt = Melt::start(&scene, FOLDERS, "", JOB, true);
    melt.first_host().init.0.kill();
    let controller = &melt.site.apis[melt.site.controller()];
    wait_for(|| controller.metric(&["relume_findings_open", "node_lagging"]).filter(|&open| open > 0.0));
    let (folder, step) = melt.newest_set();
    let path = scene.path(&format!("store/{folder}/melt.{step}.rst"));
    let mut bytes = std::fs::read(&path).unwrap();
    // In the atoms, where LAMMPS itself would notice nothing.
    bytes[200_000..200_100].iter_mut().for_each(|byte| *byte ^= 1);
    std::fs::write(&path, bytes).unwrap();

    assert_eq!(melt.resumed_step(), step);
    let reasons = melt.finish("restart:node_lost").field("checkpoint_rejected", "reason");
    assert!(reasons.len() == 1 && reasons[0].contains(path.to_str().unwrap()), "{reasons:?}");
}

#[test]
#[ignore = "needs LAMMPS, Kafka, SeaweedFS and root: run tests/services/run.sh"]
fn when_a_partition_heals_the_old_copy_ends_and_has_committed_nothing() {
    let scene = Scene::alone();
    let (_s3, tables) = start_s3(&scene);
    // The first attempt stays, so that there is an old copy to end however fast this machine is.
    let lingering = r#"["sh", "-c", '"$@" && { [ $RELUME_ATTEMPT != 1 ] || sleep 600; }', "-", "mpirun", "--mca", "mpi_yield_when_idle", "1", "#;
    let mut melt = Melt::start(&scene, S3, &tables, &JOB.replace(MPIRUN, lingering), true);
    melt.ip_link("nomaster");
    let resumed = melt.resumed_step();
    melt.ip_link("master hosts");

    assert_eq!(melt.site.api().event("placement_ended", 1)["reason"], "fenced");
    let events = melt.finish("restart:node_lost");
    let of_old_copy =
        |name| events.named(name).into_iter().filter(|event| event["attempt"] == 1).collect::<Vec<_>>();
    assert_eq!(of_old_copy("attempt_ended")[0]["signal"], "KILL");
    let step = |event: &&Value| step_in(&event["path"]);
    assert!(of_old_copy("checkpoint_completed").iter().map(step).any(|step| step > resumed));
    assert!(of_old_copy("checkpoint_stored").iter().map(step).all(|step| step <= resumed));
    assert_eq!(events.named("job_finished").len(), 1);
}

#[test]
#[ignore = "needs LAMMPS, Kafka and root: run tests/services/run.sh"]
fn a_migration_outlasts_its_controller() {
    let scene = Scene::alone();
    // The request waits for the word, so that the controller dies after its order and before the job has left.
    let job = JOB.replace("\"echo variable", "\"until [ -e killed ]; do sleep 0.05; done; echo variable");
    let job = job.replace("ck/melt.*.rst\"", "ck/melt.*.rst\"\ninterval = 'never'");
    let mut melt = Melt::start(&scene, FOLDERS, "", &job, false);
    let controller = melt.site.controller();
    melt.migrate();
    wait_for(|| {
        scene
            .read(&format!("work/.relume/{}/1/journal.jsonl", melt.job_id))
            .contains("\"migrate\"")
            .then_some(())
    });
    melt.site.collectors[controller].kill();
    scene.write("work/killed", "");

    let events = melt.finish("migrate:requested");
    let story = events
        .0
        .iter()
        .filter_map(|event| event["event"].as_str())
        .filter(|name| ["controller_elected", "job_placed"].contains(name));
    assert!(story.collect::<Vec<_>>().ends_with(&["job_placed", "controller_elected", "job_placed"]));
}

#[test]
#[ignore = "needs LAMMPS, Kafka, SeaweedFS and root: run tests/services/run.sh"]
fn a_migration_through_s3_loses_no_work() {
    let scene = Scene::alone();
    let (_s3, tables) = start_s3(&scene);
    let melt = Melt::start(&scene, S3, &tables, JOB, true);
    let asked_at = melt.migrate();
    assert!(melt.resumed_step() >= asked_at);
    let events = melt.finish("migrate:requested");
    assert!(
        events
            .field("checkpoint_stored", "stored")
            .iter()
            .all(|place| place.starts_with("s3://saves/relume/"))
    );
    assert!(melt.site.command("doctor").lines().any(|line| line.starts_with("store")
        && line.ends_with("s3://saves/relume")
        && line.contains(" ok ")));
}
