//! What the first release stored, in `tests/formats`, opens whole; and a newer version is refused and left as it is.

use polars_core::prelude::Column;
use polars_io::prelude::{ParquetReader, ParquetWriter, SerReader};
use relume_agent::spool::Spool;
use relume_analytics::features::View;
use relume_analytics::model::Model;
use relume_protocol::frame::{Decoder, Part};
use relume_runner::journal;
use relume_store::fence::Fence;
use relume_store::{Access, Store};

use crate::harness::*;

const UP: &str = "up --state-dir up --socket socket --listen 127.0.0.1:0 --slots 0";

fn samples() -> Scene {
    let scene = Scene::new();
    scene.shell(&format!("cp -r '{}'/tests/formats/* .; gunzip model-2.json.gz", env!("CARGO_MANIFEST_DIR")));
    scene
}

fn store(scene: &Scene) -> Store {
    Store::of_job(&Access::folder(&scene.path("up/store")), &scene.shell("ls up/store").parse().unwrap())
        .unwrap()
}

#[test]
fn each_sample_opens_whole() {
    let scene = samples();
    let records = Spool::open(&scene.path("spool"), u64::MAX).unwrap().read(1).unwrap();
    let mut decoder = Decoder::default();
    let frames: Vec<_> = records
        .iter()
        .map(|it| decoder.push(Part::parse(it.as_ref().unwrap()).unwrap()).unwrap().unwrap())
        .collect();
    assert!(frames.len() > 1 && frames.iter().all(|sample| sample.processes[0].identity.name == "bash"));

    let lines = scene.read("journal.jsonl").matches("{\"entry\":").count();
    assert!(lines > 2 && journal::inspect(&scene.path("")).unwrap().0.len() == lines);
    assert!(scene.stdout("diagnose up/history").ends_with("Nodes: 1.\n"));
    assert!(Model::load(&scene.path("model-1.json")).unwrap().has(View::Memory));
    assert!(Model::load(&scene.path("model-2.json")).unwrap().has(View::JobCpu));

    let store = store(&scene);
    let set = Fence::open(store.log(), None, 1).unwrap().state().sets[0].clone();
    store.restore(&set, &scene.path("restored"), |error| panic!("{error}")).unwrap();
    assert_eq!(scene.read("restored/state.1"), "saved\n");

    let up = scene.start("up", RELUME, UP);
    let api = up.api();
    let job = &api.json("/api/v1/status")["jobs"][0];
    assert!(job["checkpoint"] == "/srv/state.1" && job["deadline"].is_string(), "{job}");
}

#[test]
fn a_trimmed_journal_opens_with_the_state_in_its_snapshot() {
    let scene = samples();
    scene.shell("rm -r up/*; gunzip < trimmed.sqlite.gz > up/journal.sqlite");
    let up = scene.start("up", RELUME, UP);
    let api = up.api();
    let status = api.json("/api/v1/status");
    let job = |name: &str| status["jobs"].as_array().unwrap().iter().find(|job| job["job"] == name).unwrap();
    assert_eq!(
        [&job("finished")["state"], &job("queued")["state"], &job("running")["checkpoint"]],
        ["succeeded", "queued", "/srv/state.1"]
    );
    assert!(
        job("running")["attempt"] == 2 && status["nodes"].to_string().contains(r#""drained":true"#),
        "{status}"
    );
    assert_eq!(api.metric(&["relume_jobs_finished_total", "succeeded"]), Some(1.0));
    assert!(api.events().named("job_submitted").is_empty());
    assert!(scene.stdout(&format!("explain finished --url {}", api.0)).contains("succeeded"));
}

#[test]
#[ignore = "needs root: run tests/services/run.sh"]
fn the_jobs_that_a_power_cut_left_unfinished_go_on_from_their_saves() {
    let scene = samples();
    // A submitted job's folder is sealed into its submission.
    scene.write(
        "resume.sh",
        "hostname n1; ip link set lo up; mount -t tmpfs none /srv; tar -xzf unfinished.tar.gz -C /srv; out=$PWD; cd /srv
        relume run --no-agent local/job.toml
        relume up --state-dir up --socket socket --allow-root-jobs &
        until relume events --json --url 127.0.0.1:9470 | grep job_finished > finished; do sleep 0.1; done
        cat local/result submitted/result finished > $out/results",
    );
    let mut host =
        scene.start("host", "unshare", "--pid --fork --kill-child --net --uts --mount-proc sh -e resume.sh");
    assert_eq!(host.status(), Some(0), "{}", host.log());
    let results = scene.read("results");
    assert!(
        results.starts_with("saved\nsaved\n") && results.contains(r#""outcome":"succeeded""#),
        "{results}"
    );
}

#[test]
fn a_newer_version_of_each_is_refused_and_left_untouched() {
    type Step = fn(&Scene, &str) -> String;
    let in_json: Step =
        |scene, file| scene.shell(&format!("sed -i 's/\"version\": *[0-9]/\"version\":9/' {file}"));
    let cases: [(&str, Step, Step); 7] = [
        (
            "spool/0*",
            |scene, file| scene.shell(&format!("printf 9 | dd of={file} bs=1 seek=13 conv=notrunc")),
            |scene, _| Spool::open(&scene.path("spool"), 0).err().unwrap().to_string(),
        ),
        ("journal.jsonl", in_json, |scene, _| scene.complaint("run --no-agent --state-dir . -- true", 1)),
        (
            "up/journal.sqlite",
            |scene, file| scene.shell(&format!("printf '\\11' | dd of={file} bs=1 seek=63 conv=notrunc")),
            |scene, _| scene.complaint(UP, 1),
        ),
        ("up/jobs/*", in_json, |scene, _| scene.complaint(UP, 1)),
        ("up/history/nodes/*/*", in_parquet, |scene, _| scene.complaint("diagnose up/history", 2)),
        ("up/store/*/log/*", in_json, |scene, _| {
            Fence::open(store(scene).log(), None, 1).err().unwrap().to_string()
        }),
        ("model-2.json", in_json, |scene, file| {
            scene.complaint(&format!("diagnose up/history --model {file}"), 2)
        }),
    ];
    for (glob, make_newer, open) in cases {
        let scene = samples();
        let file = scene.shell(&format!("ls {glob} | tail -n 1"));
        make_newer(&scene, &file);
        let before = std::fs::read(scene.path(&file)).unwrap();
        let said = open(&scene, &file);
        assert!(said.contains("newer") || said.contains("it has format 9"), "{file}: {said}");
        assert!(std::fs::read(scene.path(&file)).unwrap() == before, "{file}");
    }
}

fn in_parquet(scene: &Scene, file: &str) -> String {
    let mut table = ParquetReader::new(std::fs::File::open(scene.path(file)).unwrap()).finish().unwrap();
    table.with_column(Column::new("version".into(), vec![9u64; table.height()])).unwrap();
    ParquetWriter::new(std::fs::File::create(scene.path(file)).unwrap())
        .finish(&mut table)
        .unwrap()
        .to_string()
}
