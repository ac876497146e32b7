//! GROMACS in its common ways of running, under `--format auto`.

use rustix::process::Signal;

use crate::harness::*;

const MDRUN: &str = "gmx mdrun -nt 1 -reprod";
/// A save about every 0.1 s.
const OFTEN: &str = "-cpt 0.002";
const STEPS: u64 = 3000;

/// A folder with `water.tpr`.
fn water() -> Scene {
    let scene = Scene::new();
    scene.example("gromacs", ".");
    scene.write("water.mdp", &scene.read("water.mdp").replace("8000", &STEPS.to_string()));
    scene.shell("sh prepare.sh");
    scene
}

/// The steps that a log shows, in its order.
fn logged_steps(scene: &Scene, log: &str) -> Vec<u64> {
    let text = scene.read(log);
    text.split("Step           Time\n")
        .skip(1)
        .map(|rest| rest.split_whitespace().next().unwrap().parse().unwrap())
        .collect()
}

#[track_caller]
fn assert_each_step_once(scene: &Scene, log: &str, last: u64) {
    let mut steps = logged_steps(scene, log);
    // A run that is stopped logs that step too, and the next one logs the step at which it starts.
    steps.retain(|step| step % 100 == 0);
    steps.dedup();
    assert_eq!(steps, (0..=last).step_by(100).collect::<Vec<_>>());
    assert!(scene.read(log).contains("Restarting from checkpoint"));
}

#[track_caller]
fn kill_after_save(scene: &Scene, command: &str, save: &str) {
    let mut run = scene.run_auto(command);
    scene.save_of(save);
    scene.signal_attempt(1, Signal::KILL);
    assert_eq!(run.status(), Some(0));
    assert_eq!(scene.events().restarts(), ["crash"]);
}

#[test]
#[ignore = "needs GROMACS: run tests/services/run.sh"]
fn a_killed_mdrun_goes_on_from_its_own_save_and_not_from_a_finished_runs() {
    let scene = water();
    scene.shell(&format!("{MDRUN} -s water.tpr; mkdir plain; mv confout.gro traj.trr ener.edr plain"));
    kill_after_save(&scene, &format!("nice {MDRUN} -s water.tpr {OFTEN}"), "state.cpt");
    scene.shell("for file in confout.gro traj.trr ener.edr; do cmp $file plain/$file; done");
    assert_each_step_once(&scene, "md.log", STEPS);
    assert_eq!(scene.events().field("resume_checked", "verdict"), ["resumed"]);
}

#[test]
#[ignore = "needs GROMACS: run tests/services/run.sh"]
fn maxh_goes_on_to_the_last_step_unless_there_is_none() {
    let scene = water();
    let limited = format!("{MDRUN} -deffnm water -maxh 0.0001");
    assert_eq!(scene.run_auto(&format!("{limited} -nsteps -1")).status(), Some(0));
    assert!(scene.events().restarts().is_empty());

    assert_eq!(scene.run_auto(&format!("{limited} -nsteps 1600")).status(), Some(0));
    assert_each_step_once(&scene, "water.log", 1600);
    assert!(scene.read("water.gro").contains("SOL"));
    assert_eq!(scene.events().restarts()[0], "stopped_to_save");
}

#[test]
#[ignore = "needs GROMACS: run tests/services/run.sh"]
fn a_stage_that_starts_from_another_s_checkpoint_counts_its_steps_from_there() {
    let scene = water();
    scene.shell(&format!("{MDRUN} -s water.tpr -deffnm first -nsteps 200"));
    let second =
        format!("{MDRUN} -s water.tpr -deffnm second -cpi first.cpt -noappend -cpnum -nsteps 2000 {OFTEN}");
    kill_after_save(&scene, &second, "second_step");
    let steps = logged_steps(&scene, "second.part0003.log");
    assert!(steps[0] > 200 && steps.last() == Some(&2200), "{steps:?}");
    assert_eq!(scene.events().field("attempt_ended", "step")[1], "2200");
}

#[test]
#[ignore = "needs GROMACS: run tests/services/run.sh"]
fn only_an_unfinished_run_of_the_same_input_is_taken_over() {
    let scene = water();
    scene.shell(&format!("{MDRUN} -s water.tpr -nsteps 200; cp -p water.tpr other.tpr"));
    for (arguments, resumes) in [
        ("auto -- gmx mdrun -s water.tpr", true),
        ("auto -- gmx mdrun -s other.tpr", false),
        ("gromacs -- gmx mdrun -s other.tpr", true),
        ("gromacs -- gmx mdrun -s water.tpr -nsteps 200", false),
    ] {
        let check = scene.stdout(&format!("run --check --format {arguments}"));
        assert_eq!(check.ends_with("it would start from state.cpt\n"), resumes, "{arguments}: {check}");
    }
}

#[test]
#[ignore = "needs GROMACS: run tests/services/run.sh"]
fn each_folder_of_multidir_goes_on_from_its_own_save() {
    let scene = water();
    scene.shell("for folder in a b; do mkdir $folder; cp water.tpr $folder; done");
    let mut run = scene.run_auto(&format!("mpirun -np 2 gmx_mpi mdrun -multidir a b -deffnm water {OFTEN}"));
    for save in ["a/water.cpt", "b/water.cpt"] {
        scene.save_of(save);
    }
    let log = scene.read("b/water.log");
    signal(log.split("Process ID:").nth(1).unwrap().split_whitespace().next().unwrap(), Signal::KILL);
    assert_eq!(run.status(), Some(0));
    assert_each_step_once(&scene, "a/water.log", STEPS);
    assert_each_step_once(&scene, "b/water.log", STEPS);
}

#[test]
#[ignore = "needs GROMACS: run tests/services/run.sh"]
fn a_script_passes_over_the_stages_that_it_has_finished() {
    let scene = water();
    let script = format!(
        "#!/bin/sh\nset -e\nmkdir 'the run' && cd 'the run'\nflags='-nt 1 -reprod'\n\
         cat >> begun << END\nonce; only\nEND\n\
         gmx mdrun $flags -s ../water.tpr -deffnm first -nsteps 200\n\
         gmx grompp -f ../water.mdp -c first.gro -p ../water.top -o \"$1\"\n\
         gmx mdrun $flags -deffnm \"$1\" \\\n  {OFTEN} 2> errors\n\
         echo Potential | gmx energy -f \"$1\" -o potential\n"
    );
    scene.write("stages.sh", &script);
    scene.shell("chmod +x stages.sh");
    kill_after_save(&scene, "./stages.sh second", "second.cpt");
    assert_each_step_once(&scene, "the run/second.log", STEPS);
    assert_eq!(scene.read("the run/begun"), "once; only\n");
    assert_eq!(scene.read("the run/potential.xvg").lines().filter(|line| line.starts_with(' ')).count(), 31);
    // GROMACS backs up each file that it writes a second time.
    assert_eq!(scene.shell("find 'the run' -name '#first*' -o -name '#second*'"), "");
}

#[test]
#[ignore = "needs GROMACS: run tests/services/run.sh"]
fn a_minimisation_is_said_to_begin_again() {
    let scene = water();
    scene.write(
        "em.mdp",
        "integrator = steep\nnsteps = 5\nrcoulomb = 0.8\nrvdw = 0.8\ncoulombtype = reaction-field\n",
    );
    scene.shell("gmx grompp -f em.mdp -c start.gro -p water.top -o em.tpr");
    let mut run = scene.run_auto("gmx mdrun -nt 1 -deffnm em");
    assert_eq!(run.status(), Some(0));
    assert!(run.log().contains("each attempt begins again") && scene.read("em.gro").contains("SOL"));
}

#[test]
fn a_script_that_might_not_resume_is_refused_before_it_starts() {
    let scene = Scene::new();
    for (script, problem) in [
        ("for t in 1 2; do gmx mdrun -deffnm $t; done", "line 2 of the script has a loop"),
        ("gmx mdrun -deffnm $(cat name)", "only the shell can work out"),
        ("gmx mdrun | tee out", "a pipe"),
        ("gmx mdrun -s a\ngmx mdrun -s b", "line 3 of the script has an mdrun that overwrites"),
        ("gmx mdrun -maxh 1\ngmx energy", "-maxh"),
    ] {
        scene.write("job.sh", &format!("touch started\n{script}\n"));
        let output = scene.output("run --no-agent --format auto -- sh job.sh");
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains(problem) && said.contains("before each `gmx mdrun`"), "{script}: {said}");
        assert!(!output.status.success() && !scene.path("started").exists());
    }
    // A script that passes its arguments on gets `-cpi` there, as the format always gave it.
    scene.write("job.sh", "exec gmx mdrun \"$@\"\n");
    assert!(scene.stdout("run --check --format gromacs -- sh job.sh").contains("adds -cpi"));
}
