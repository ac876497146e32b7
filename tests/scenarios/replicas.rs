//! Jobs that run as several copies.

use crate::cluster::*;
use crate::harness::*;
use crate::site::up;
use crate::sweeps_on_hosts::{Hosts, TEMPERATURES, undisturbed};

#[test]
fn the_result_reaches_the_jobs_folder_and_a_path_that_leaves_it_is_refused() {
    let scene = Scene::new();
    let _site = up(&scene, "auto");
    scene.write("job/input", "data\n");
    scene.write("job/job.toml", "replicas = 'auto'\ncommand = ['sh', '-c', 'echo working; cp input result']");
    let id = scene.shell("relume submit job/job.toml");
    assert_eq!(scene.stdout(&format!("logs -f {id}")).matches("working").count(), 1);
    scene.stdout("wait job");
    assert_eq!(
        scene.shell("cd job; ls; cat result"),
        format!("input\njob.toml\nrelume-{id}.out\nresult\ndata")
    );
    assert!(scene.complaint("submit --replicas 2 -- cat ../input", 2).contains("leads out of that"));
}

#[test]
#[ignore = "needs LAMMPS, Kafka and root: run tests/services/run.sh"]
fn a_replicated_job_outlives_its_node_without_a_restart_and_a_replica_gives_way() {
    let scene = Scene::alone();
    undisturbed(&scene);
    scene.example("sweep", "job");
    let temperature = TEMPERATURES[0];
    // It stays until the loss of a node has been noticed, however fast this machine is.
    let stay = "until [ -e $GO ]; do sleep 0.1; done";
    let mut hosts = Hosts::start(&scene);
    let submit = |args: &str| {
        scene.shell(&format!(
            "cd job; GO={} relume submit --config ../site/relume.toml {args}",
            scene.path("go").display()
        ))
    };
    let id = submit(&format!(
        "--replicas auto -- sh -c 'lmp -in in.melt -var T {temperature}; hostname > made-on-$(hostname); {stay}'"
    ));
    let node = |count| hosts.site.api().event("attempt_started", count)["node"].as_str().unwrap().to_owned();
    let (first, second) = (node(1), node(2));
    assert_ne!(first, second);
    hosts.cut_power(&first);
    assert!(
        hosts.site.api().event("job_finished", 1)["detail"]
            .as_str()
            .unwrap()
            .ends_with(&format!("the copy on {second} carries on"))
    );
    scene.write("go", "");
    hosts.site.command(&format!("wait {id}"));
    let dump = format!("final.{temperature}.dump");
    assert_eq!(
        scene.shell(&format!(
            "cd job; sh analyse.sh; cat energies.txt; find . -name '{dump}' -o -name 'made-on-*' | wc -l"
        )),
        format!("{}\n2", undisturbed(&scene).lines().next().unwrap())
    );
    let events = hosts.site.api().events();
    assert!(events.disturbances().is_empty() && events.named("attempt_started").len() == 2, "{events:#?}");

    scene.shell("rm go");
    let id = submit(&format!("--replicas auto -- sh -c 'echo $$ > pid; {stay}'"));
    hosts.site.api().event("attempt_started", 4);
    hosts.site.command(&format!("wait {}", submit("-- true")));
    let replica = hosts.site.command(&format!("report {id}_2"));
    assert!(replica.contains("this replica gives way"), "{replica}");
    scene.write("go", "");
    scene.shell(&format!("relume wait {id} {CONFIG}"));
}
