//! GPU nodes, against the fake NVML of `examples/gpu`.

use crate::cluster::*;
use crate::harness::*;

/// Builds the fake, with two cards in each of these folders. Returns the variables that lead to each.
pub fn cards<const N: usize>(scene: &Scene, folders: [&str; N]) -> [String; N] {
    scene.example("gpu", "gpu");
    scene.shell("cc -shared -fPIC -o gpu/libnvidia-ml.so.1 gpu/fake-nvml.c");
    folders.map(|folder| {
        scene.shell(&format!("mkdir -p {folder}/0 {folder}/1"));
        format!("LD_LIBRARY_PATH={} FAKE_NVML={}", scene.path("gpu").display(), scene.path(folder).display())
    })
}

#[test]
fn cards_are_sampled_past_a_stuck_one_and_only_a_fault_of_the_jobs_own_card_has_it_saved() {
    let scene = Scene::alone();
    let [variables] = cards(&scene, ["cards"]);
    scene.job(&format!("echo $$ 4096 90 > cards/1/users; {LOAD} --steps 1000000"), PROTECTED);
    let run = scene.start(
        "run",
        "env",
        &format!("{variables} relume run job.toml --events events --interval 100ms --listen {ANY_PORT}"),
    );
    let api = run.api();
    let shows = |parts: &[&str], value| wait_for(|| (api.metric(parts) == value).then_some(()));
    shows(&["relume_job_gpu_memory_bytes"], Some(4096.0));
    shows(&["relume_job_gpus_busy"], Some(0.9));
    shows(&["relume_gpu_power_watts", "GPU-fake-0"], Some(250.0));

    scene.shell("touch cards/0/stuck; echo 48 >> cards/0/xids; echo 13 31 >> cards/1/xids");
    shows(&["relume_gpu_temperature_celsius", "GPU-fake-0"], None);
    shows(&["relume_gpu_errors_total", "GPU-fake-0", "hardware_xid"], Some(1.0));
    scene.write("cards/1/temperature", "71");
    shows(&["relume_gpu_temperature_celsius", "GPU-fake-1"], Some(71.0));
    shows(&["relume_gpu_errors_total", "GPU-fake-1", "application_xid"], Some(2.0));
    shows(&["relume_findings_open", "gpu_fault"], Some(1.0));
    scene.events().assert_untroubled();

    scene.shell("echo 79 45 >> cards/1/xids; touch cards/1/lost");
    assert!(scene.finding("gpu_fault")["evidence"].as_str().unwrap().contains("GPU-fake-1"));
    let saved = scene.event("action_finished", 1);
    assert_eq!(
        [&saved["action"], &saved["reason"], &saved["outcome"]],
        ["checkpoint", "gpu_fault", "succeeded"]
    );
    drop(run);
    let replayed = Events::parse(&scene.stdout("diagnose .relume/job/history --json"));
    assert!(
        replayed.field("finding_opened", "id").contains(&scene.events().field("finding_opened", "id")[0])
    );
}

#[test]
fn the_example_shows_a_fault_and_a_save() {
    let scene = Scene::new();
    scene.example("gpu", ".");
    let said = scene.shell("sh fault.sh 2>&1");
    assert!(said.contains("has raised Xid 79") && said.contains("the checkpoint succeeded"), "{said}");
}

#[test]
#[ignore = "needs Kafka: run tests/services/run.sh"]
fn a_fault_leads_to_a_checkpoint_and_a_migration() {
    let scene = Scene::alone();
    let variables = cards(&scene, ["cards-n1", "cards-n2"]);
    let site = Site::start(&scene, &shared_kafka(), "--store store --allow-root-jobs", "", 1);
    let agent = |(node, variables)| site.start_agent_with(node, &format!("{variables} "));
    let _agents: Vec<_> = ["n1", "n2"].into_iter().zip(&variables).map(agent).collect();
    site.await_nodes(2);
    scene.job(&format!("{LOAD} --steps 200 --step-time 50ms"), PROTECTED);
    site.command("submit job.toml");
    let first = site.api().event("attempt_started", 1);
    let card = format!("cards-{}/0", first["node"].as_str().unwrap());
    scene.write(&format!("{card}/users"), &format!("{} 4096 90", first["pid"]));
    wait_for(|| site.api().metric(&["relume_job_gpu_memory_bytes"]));
    site.api().event("checkpoint_stored", 1);
    scene.write(&format!("{card}/uncorrected"), "1");

    assert_eq!(site.api().event("job_finished", 1)["outcome"], "succeeded");
    scene.assert_right_result(200);
    let events = site.api().events();
    assert_eq!(events.field("action_started", "action"), ["checkpoint", "migrate"]);
    assert_eq!(events.disturbances(), ["migrate:gpu_fault"]);
    assert_ne!(events.named("attempt_started")[1]["node"], first["node"]);
}
