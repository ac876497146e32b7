//! A LAMMPS sweep and its analysis over three hosts, one of which loses its power, while the controller is killed.

use std::collections::HashSet;
use std::sync::OnceLock;

use crate::cluster::*;
use crate::harness::*;

pub const TEMPERATURES: [&str; 4] = ["0.8", "1.0", "1.2", "1.4"];

/// `energies.txt` of the example's sweep without relume.
pub fn undisturbed(scene: &Scene) -> &'static str {
    static ENERGIES: OnceLock<String> = OnceLock::new();
    ENERGIES.get_or_init(|| {
        scene.example("sweep", "plain");
        scene.shell("cd plain; tail -n +2 temperatures.csv | xargs -P 2 -I @ lmp -in in.melt -var T @ -log none -screen none; sh analyse.sh");
        assert_eq!(scene.read("plain/energies.txt").lines().count(), TEMPERATURES.len());
        scene.read("plain/energies.txt")
    })
}

/// Three hosts of one slot, which share the scenario's folder, and two collectors.
pub struct Hosts<'a> {
    inits: Vec<Killed>,
    pub site: Site<'a>,
}

impl<'a> Hosts<'a> {
    pub fn start(scene: &'a Scene) -> Self {
        let site = Site::start(scene, &shared_kafka(), "--store store --allow-root-jobs", "", 2);
        let host = |name: &str| {
            Killed(scene.start(
                name,
                &script("host.sh"),
                &format!("{} - - {AGENT} {}", host_number(), Site::agent_args(name)),
            ))
        };
        let inits = ["n1", "n2", "n3"].map(host).into();
        site.await_nodes(3);
        Self { inits, site }
    }

    pub fn cut_power(&mut self, node: &str) {
        self.inits[node[1..].parse::<usize>().unwrap() - 1].0.kill();
    }

    /// Cuts the power of the host of the first run of LAMMPS once that has saved three times, and kills the controller.
    pub fn disturb(&mut self) {
        let scene = self.site.scene;
        let node = self.site.api().event("attempt_started", 1)["node"].as_str().unwrap().to_owned();
        wait_for(|| (scene.shell("ls ck/*/melt.1500.rst 2> /dev/null | wc -l") == "3").then_some(()));
        self.cut_power(&node);
        let controller = self.site.controller();
        self.site.collectors[controller].kill();
    }

    /// Holds if all results are right, and if the one run that was cut off went on from a save.
    #[track_caller]
    pub fn assert_survived(&self) {
        let (scene, events) = (self.site.scene, self.site.api().events());
        assert_eq!(scene.read("energies.txt"), undisturbed(scene));
        assert_eq!(events.disturbances(), ["restart:node_lost"]);
        let finished = events.field("job_finished", "job_id");
        assert_eq!(HashSet::<_>::from_iter(&finished).len(), finished.len());
        assert!(events.field("job_finished", "outcome").iter().all(|outcome| outcome == "succeeded"));
        let count = |line: &str| {
            scene.shell(&format!("find . -path '*relume-u*' -name '*.out' | xargs cat | grep -c '^{line}'"))
        };
        assert_eq!(
            [count("Created .* atoms"), count("Reading restart file"), count("Total wall time")],
            ["4", "1", "4"]
        );
    }
}

#[test]
#[ignore = "needs LAMMPS, Kafka and root: run tests/services/run.sh"]
fn a_sweep_and_its_analysis_outlive_a_host_and_the_controller() {
    let scene = Scene::alone();
    undisturbed(&scene);
    scene.example("sweep", ".");
    let mut hosts = Hosts::start(&scene);
    let sweep = hosts.site.command("submit melt.toml --each temperatures.csv");
    let analysis = scene.shell(&format!("relume submit {CONFIG} --after {sweep} -- sh analyse.sh"));
    let mut waiter = scene.start("wait", RELUME, &format!("wait {sweep} {analysis} {CONFIG}"));
    let row = || {
        hosts.site.api().json("/api/v1/status")["jobs"]
            .as_array()?
            .iter()
            .find(|job| job["job_id"] == *sweep)
            .cloned()
    };
    wait_for(|| row().filter(|row| row["expected_end"].is_string() && row["sweep"]["running"] == 3));
    hosts.disturb();
    assert_eq!(waiter.status(), Some(0));
    hosts.assert_survived();
    assert_eq!(hosts.site.api().events().field("resume_checked", "verdict"), ["resumed"]);
}
