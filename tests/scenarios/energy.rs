//! Energy from a made-up sysfs tree and the fake NVML, and a power budget.

use rustix::process::Signal;

use crate::cluster::*;
use crate::harness::*;
use crate::morning_after::json_of;
use crate::site::up_with;

/// A reader never finds it half written.
fn set(scene: &Scene, path: &str, value: u64) {
    scene.write("draft", &value.to_string());
    std::fs::rename(scene.path("draft"), scene.path(path)).unwrap();
}

#[test]
fn two_jobs_and_the_idle_share_add_up_to_the_nodes_energy_through_counters_that_wrap() {
    const WRAP_JOULES: u64 = 1000;
    let scene = Scene::new();
    let zones = [("intel-rapl:0", "package-0"), ("intel-rapl:1", "psys"), ("intel-rapl-mmio:0", "package-0")];
    let count = |joules: u64| {
        for (zone, name) in zones {
            scene.write(&format!("sys/class/powercap/{zone}/name"), name);
            set(&scene, &format!("sys/class/powercap/{zone}/max_energy_range_uj"), WRAP_JOULES * 1_000_000);
            set(
                &scene,
                &format!("sys/class/powercap/{zone}/energy_uj"),
                (joules + 990) % WRAP_JOULES * 1_000_000,
            );
        }
        set(&scene, "cards/0/energy", 500 * joules);
    };
    let [variables] = crate::gpus::cards(&scene, ["cards"]);
    scene.write("cards/0/users", "");
    // Without a counter, the unused card would add its power for as long as the test takes.
    scene.write("cards/1/energy", "7");
    count(0);
    let variables = format!("{variables} RELUME_SYSFS={} ", scene.path("sys").display());
    let (_site, api) = up_with(&scene, &variables, "--slots 2 --idle-watts 20");
    wait_for(|| api.metric(&["relume_gpu_power_watts"]));
    api.pass_samples(3);
    let on_card = "echo $$ 1000 50 > cards/0/users; ";
    let jobs = ["", on_card]
        .map(|first| scene.shell(&format!("relume submit -- sh -c '{first}until [ -e go ]; do :; done'")));
    api.event("attempt_started", 2);
    wait_for(|| api.metric(&["relume_job_gpus_busy"]));

    for joules in (1..=30).map(|step| 100 * step) {
        count(joules);
        api.pass_samples(1);
    }
    api.pass_samples(10);
    scene.write("go", "");
    scene.stdout(&format!("wait {}", jobs.join(" ")));

    let node = &json_of(&scene, "usage --by node --json")["rows"][0];
    let usages = jobs.map(|job| json_of(&scene, &format!("report {job} --json"))["usage"].clone());
    let joules = |value: &serde_json::Value| value.as_f64().unwrap();
    let shares = [
        &usages[0]["energy_joules"],
        &usages[1]["energy_joules"],
        &node["idle_energy_joules"],
        &node["other_energy_joules"],
    ]
    .map(joules);
    assert!(
        (joules(&node["energy_joules"]) - 4500.0).abs() < 0.01
            && (shares.iter().sum::<f64>() - 4500.0).abs() < 0.01,
        "{node} {shares:?}"
    );
    assert!(
        shares[..3].iter().all(|&share| share > 0.0) && node["is_energy_estimate"] == false,
        "{shares:?}"
    );
    assert!(
        usages[0]["energy_by_source"]["gpu"].is_null()
            && (joules(&usages[1]["energy_by_source"]["gpu"]) - 1500.0).abs() < 0.01,
        "{usages:?}"
    );
    let phases: f64 = usages[1]["energy_by_phase"].as_object().unwrap().values().map(joules).sum();
    assert!((phases - shares[1]).abs() < 0.01);
}

#[test]
#[ignore = "needs LAMMPS, Kafka and root: run tests/services/run.sh"]
fn when_the_budget_falls_lammps_saves_and_waits_and_later_ends_with_the_undisturbed_result() {
    let scene = Scene::alone();
    let undisturbed = crate::lammps::undisturbed(&scene);
    let site = Site::start(
        &scene,
        &shared_kafka(),
        "--store store --allow-root-jobs",
        "[power]\nbudget = '1kW'\n",
        1,
    );
    let _agent = scene.start(
        "n1",
        AGENT,
        &format!("{} --peer-listen {ANY_PORT} --idle-watts 100 --full-watts 300", Site::agent_args("n1")),
    );
    let change = |from, to| {
        scene.write("site/relume.toml", &scene.read("site/relume.toml").replace(from, to));
        site.collectors[0].signal(Signal::HUP);
    };
    scene.example("lammps", "job");
    let id = site.command("submit job/melt.toml --preemptible");
    site.api().event("checkpoint_stored", 1);
    change("'1kW'", "'150W'");
    site.api().event("placement_ended", 1);
    wait_for(|| site.command("status").contains("it waits for power").then_some(()));
    site.api().pass_samples(20);
    assert_eq!(site.api().events().named("attempt_started").len(), 1);

    change("'150W'", "'1kW'");
    site.command(&format!("wait {id}"));
    assert_eq!(scene.read("job/final.dump"), undisturbed);
    let events = site.api().events();
    assert_eq!(events.disturbances(), ["migrate:giving_way"]);
    assert_eq!(events.field("resume_checked", "verdict"), ["resumed"]);
    assert!(site.command(&format!("report {id}")).contains("estimated from the operator's figures"));
}
