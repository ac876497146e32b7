//! Unedited CP2K inputs under `--format auto`.

use rustix::process::Signal;

use crate::harness::*;

const ARGON: &str = "&FORCE_EVAL;METHOD FIST;STRESS_TENSOR ANALYTICAL;&MM;&FORCEFIELD;&CHARGE;ATOM Ar;CHARGE 0;&END;\
    &NONBONDED;&LENNARD-JONES;ATOMS Ar Ar;EPSILON 119.8;SIGMA 3.405;RCUT 8;&END;&END;&END;\
    &POISSON;&EWALD;EWALD_TYPE NONE;&END;&END;&END;\
    &SUBSYS;&CELL;ABC 15.6 15.6 15.6;&END;&COORD;@INCLUDE atoms.inc;&END;&END;&END FORCE_EVAL";
const HYDROGEN: &str = "&FORCE_EVAL;&DFT;BASIS_SET_FILE_NAME BASIS_SET;POTENTIAL_FILE_NAME POTENTIAL;\
    &MGRID;CUTOFF 300;&END;&XC;&XC_FUNCTIONAL PADE;&END;&END;&END;\
    &SUBSYS;&CELL;ABC 5 5 5;&END;&COORD;H 0 0 0;H 1.3 0.1 0;&END;\
    &KIND H;BASIS_SET DZVP-GTH-PADE;POTENTIAL GTH-PADE-q1;&END;&END;&END FORCE_EVAL";
const STEPS: u64 = 600;

/// A folder with `job.inp`, whose lines are given with semicolons between them.
fn input(global: &str, motion: &str, system: &str) -> Scene {
    let scene = Scene::alone();
    let text = format!(
        "@SET name job;&GLOBAL;PROJECT ${{name}};PRINT_LEVEL LOW;{global};&END;&MOTION;{motion};&END;{system};"
    );
    scene.write("job.inp", &text.replace(';', "\n"));
    let coordinate = |atom: u32, axis: u32| {
        f64::from(atom / 4_u32.pow(axis) % 4) * 3.9 + f64::from(atom * (axis + 3) % 7) * 0.04
    };
    let atom = |at| format!("Ar {} {} {}\n", coordinate(at, 0), coordinate(at, 1), coordinate(at, 2));
    scene.write("atoms.inc", &(0..64).map(atom).collect::<String>());
    scene
}

fn dynamics(global: &str) -> Scene {
    let print = "&VELOCITIES;FORMAT DCD;&EACH;MD 4;&END;&END;&CELL;&END;&RESTART;&EACH;MD 50;&END;&END";
    let motion = format!("&MD;STEPS {STEPS};TIMESTEP 2;TEMPERATURE 40;&END;&PRINT;{print};&END");
    input(&format!("RUN_TYPE MD;{global}"), &motion, ARGON)
}

/// One column of a table.
fn column(scene: &Scene, name: &str, at: usize) -> Vec<f64> {
    let table = scene.read(name);
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    rows.map(|row| row.split_whitespace().nth(at).unwrap().parse().unwrap()).collect()
}

/// The step and the energy of each frame.
fn frames(scene: &Scene, name: &str) -> Vec<(u64, f64)> {
    let trajectory = scene.read(name);
    let frame = |line: &str| {
        let (step, rest) = line.strip_prefix(" i =")?.split_once(',')?;
        Some((step.trim().parse().ok()?, rest.rsplit('=').next()?.trim().parse().ok()?))
    };
    trajectory.lines().filter_map(frame).collect()
}

fn run_plain(scene: &Scene) {
    scene.shell("mkdir plain; cp job.inp atoms.inc plain; cd plain; sed -i /WALLTIME/d job.inp; cp2k.popt job.inp > out");
}

#[track_caller]
fn assert_same_dynamics(scene: &Scene) {
    run_plain(scene);
    for table in ["job-1.ener", "job-1.cell"] {
        assert_eq!(column(scene, table, 0), column(scene, &format!("plain/{table}"), 0));
    }
    let (own, plain) = (frames(scene, "job-pos-1.xyz"), frames(scene, "plain/job-pos-1.xyz"));
    assert_eq!(own.iter().map(|frame| frame.0).collect::<Vec<_>>(), (0..=STEPS).collect::<Vec<_>>());
    assert!(own.iter().zip(plain).all(|(own, plain)| (own.1 - plain.1).abs() < 1e-8));
    assert_eq!(scene.shell("wc -c < job-vel-1.dcd"), scene.shell("wc -c < plain/job-vel-1.dcd"));
}

#[track_caller]
fn assert_same_optimum(scene: &Scene, tolerance: f64) {
    run_plain(scene);
    let (own, plain) = (frames(scene, "job-pos-1.xyz"), frames(scene, "plain/job-pos-1.xyz"));
    assert!(own.iter().map(|frame| frame.0).eq(1..=own.len() as u64), "{own:?}");
    assert!((own.last().unwrap().1 - plain.last().unwrap().1).abs() < tolerance, "{own:?} {plain:?}");
}

#[test]
#[ignore = "needs CP2K: run tests/services/slow.sh"]
fn killed_dynamics_end_at_the_last_step_with_each_frame_once() {
    let scene = dynamics("");
    let mut run = scene.run_auto("cp2k.psmp -i job.inp -o job.out");
    scene.event("checkpoint_completed", 2);
    scene.signal_attempt(1, Signal::KILL);
    // What a resumed run saves has one more section.
    scene.event("resume_checked", 1);
    scene.event("checkpoint_completed", scene.events().named("checkpoint_completed").len() + 1);
    scene.signal_attempt(2, Signal::KILL);
    assert_eq!(run.status(), Some(0));
    assert_eq!(scene.events().field("resume_checked", "verdict"), ["resumed"; 2]);
    assert_same_dynamics(&scene);
}

#[test]
#[ignore = "needs CP2K: run tests/services/slow.sh"]
fn a_torn_restart_file_gives_way_to_its_backup() {
    let scene = dynamics("");
    let command = "mpirun -np 2 cp2k.popt job.inp";
    let mut run = scene.run_auto(command);
    scene.event("checkpoint_completed", 2);
    scene.stdout("cancel job");
    run.status();
    scene.shell("test -e job-1.restart.bak-1; truncate -s -20 job-1.restart");
    assert_eq!(scene.run_auto(command).status(), Some(0));
    assert_eq!(scene.events().field("resume_checked", "verdict"), ["resumed"]);
    assert_same_dynamics(&scene);
}

/// CP2K looks for a request only every 20 s, so this run has no end of its own.
#[test]
#[ignore = "needs CP2K: run tests/services/slow.sh"]
fn a_request_makes_it_save_and_stop() {
    let motion =
        "&MD;STEPS 100000000;TIMESTEP 2;TEMPERATURE 40;&END;&PRINT;&RESTART;&EACH;MD 500;&END;&END;&END";
    let scene = input("RUN_TYPE MD", motion, ARGON);
    let mut run = scene.run_auto("mpirun -np 2 cp2k.popt job.inp");
    scene.event("checkpoint_completed", 1);
    scene.stdout("restart job --wait");
    let stopped = scene.event("attempt_ended", 1);
    assert_eq!(stopped["exit_code"], 0);
    assert_eq!(scene.event("resume_checked", 1)["verdict"], "resumed");
    let next = stopped["step"].as_u64().unwrap() + 10;
    let steps = || frames(&scene, "job-pos-1.xyz").into_iter().map(|frame| frame.0);
    wait_for(|| steps().find(|&step| step == next));
    scene.stdout("cancel job");
    run.status();
    assert!(steps().take_while(|&step| step < next).eq(0..next));
}

#[test]
#[ignore = "needs CP2K: run tests/services/slow.sh"]
fn dynamics_go_on_after_their_walltime() {
    let scene = dynamics("WALLTIME 1");
    assert_eq!(scene.run_auto("cp2k job.inp").status(), Some(0));
    assert_eq!(scene.events().restarts()[0], "stopped_to_save");
    assert_same_dynamics(&scene);
}

#[test]
#[ignore = "needs CP2K: run tests/services/slow.sh"]
fn a_killed_optimisation_goes_on_from_its_geometry_and_its_wavefunction() {
    let scene = input("RUN_TYPE GEO_OPT", "&GEO_OPT;&BFGS;TRUST_RADIUS 0.05;&END;&END", HYDROGEN);
    let mut run = scene.run_auto("cp2k.popt job.inp");
    scene.event("checkpoint_completed", 2);
    scene.signal_attempt(1, Signal::KILL);
    assert_eq!(run.status(), Some(0));
    assert!(scene.read("job-1.restart").contains("SCF_GUESS  RESTART"));
    assert!(!scene.read("run.out").contains("This file does not exist"));
    assert_same_optimum(&scene, 1e-4);
}

#[test]
#[ignore = "needs CP2K: run tests/services/slow.sh"]
fn a_cell_optimisation_goes_on_after_its_walltime_and_keeps_its_count() {
    for output in ["", "-o job.out"] {
        let never_converges = "&CELL_OPT;MAX_ITER 150;MAX_FORCE 1e-14;&END";
        let scene = input("RUN_TYPE CELL_OPT;WALLTIME 1", never_converges, ARGON);
        assert_eq!(scene.run_auto(&format!("cp2k.popt -i job.inp {output}")).status(), Some(0));
        assert_eq!(scene.events().restarts()[0], "stopped_to_save");
        let steps: Vec<u64> = frames(&scene, "job-pos-1.xyz").iter().map(|frame| frame.0).collect();
        assert_eq!(steps, (1..=150).collect::<Vec<_>>());
    }
}
