//! GROMACS and PyTorch, each with `format` as its one setting.

use rustix::process::Signal;

use crate::harness::*;

const MDRUN: &str = "gmx mdrun -deffnm water -nt 1 -reprod";

fn water() -> Scene {
    let scene = Scene::alone();
    scene.example("gromacs", ".");
    scene.write("job.toml", &scene.read("water.toml"));
    scene.shell(&format!("sh prepare.sh; mkdir plain; cp water.tpr plain; cd plain; {MDRUN}"));
    scene
}

/// Positions and velocities in full precision, and the energies.
#[track_caller]
fn assert_same_bits(scene: &Scene) {
    scene.shell("for file in water.gro water.trr water.edr; do test -s $file; cmp $file plain/$file; done");
}

#[test]
#[ignore = "needs GROMACS: run tests/services/run.sh"]
fn gromacs_is_killed_and_ends_bit_for_bit_the_same() {
    let scene = water();
    let mut run = scene.run("");
    let saved = scene.event("checkpoint_completed", 2);
    signal(&scene.event("attempt_started", 1)["pid"], Signal::KILL);
    assert_eq!(run.status(), Some(0));
    assert_same_bits(&scene);
    assert_eq!(scene.events().restarts(), ["crash"]);
    assert!(
        scene.event("progress_resumed", 1)["step"].as_u64() >= saved["step"].as_u64().map(|step| step - 100)
    );
}

#[test]
#[ignore = "needs GROMACS: run tests/services/run.sh"]
fn gromacs_is_stopped_on_request_and_ends_bit_for_bit_the_same() {
    let scene = water();
    // It saves only when it is asked.
    scene.write("job.toml", &scene.read("job.toml").replace(r#", "-cpt", "0.005""#, ""));
    let mut run = scene.run("");
    wait_for(|| scene.read("water.log").contains("            500 ").then_some(()));
    scene.stdout("restart job --wait");
    let resumed_at = scene.event("checkpoint_completed", 1)["step"].as_u64().unwrap();
    wait_for(|| {
        scene.read("water.log").contains(&format!("{:15} ", resumed_at / 100 * 100 + 500)).then_some(())
    });
    scene.stdout("cancel job");
    run.status();
    let check = scene.stdout("run job.toml --check");
    assert!(
        check.contains("water_prev.cpt (") && check.ends_with("it would start from water.cpt\n"),
        "{check}"
    );

    assert_eq!(scene.run("").status(), Some(0));
    assert_same_bits(&scene);
    let events = scene.events();
    assert_eq!(events.field("attempt_ended", "exit_code"), ["1", "1", "0"]);
    assert_eq!(events.restarts(), ["requested"]);
}

#[test]
#[ignore = "needs PyTorch: run tests/services/run.sh"]
fn torchrun_loses_a_rank_and_ends_with_the_same_weights() {
    let scene = Scene::alone();
    scene.example("pytorch", ".");
    scene.example("pytorch", "plain");
    scene.write("job.toml", &scene.read("train.toml"));
    scene.shell("cd plain; torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 train.py");
    let mut run = scene.run("");
    scene.event("checkpoint_completed", 2);
    signal(scene.rank_one(1), Signal::KILL);
    assert_eq!(run.status(), Some(0));
    assert_eq!(scene.line_of("weights.sha256"), scene.line_of("plain/weights.sha256"));
    assert_eq!(scene.events().restarts(), ["crash"]);
    assert_eq!(scene.read("run.out").matches("step 1 ").count(), 1);
}
