//! What relume must not take from a job: its input, its disk, or being the only one that runs.

use rustix::process::Signal;

use crate::harness::*;

const SAVES: &str = "[checkpoint]\npath = 'state'\n";

#[test]
fn each_attempt_gets_the_standard_input() {
    for line in ["RUN < input", "cat input | RUN", "RUN --detach < input"] {
        let scene = Scene::new();
        scene.shell("seq 30000 > input");
        let script = "[ $RELUME_ATTEMPT != 1 ] || { head -c 100000 > /dev/null; kill -9 $$; }; cat > read";
        scene.job(script, SAVES);
        scene.shell(&line.replace("RUN", "relume run job.toml --no-agent --events events"));
        assert_eq!(scene.event("job_finished", 1)["attempts"], 2);
        assert!(scene.read("read") == scene.read("input"), "{line}");
    }
}

#[test]
fn a_job_takes_no_more_of_a_pipe_than_it_reads() {
    let scene = Scene::new();
    scene.job("true", SAVES);
    let each = "while read n; do relume run job.toml --no-agent; echo $n; done";
    assert_eq!(scene.shell(&format!("seq 3 | {each}")), "1\n2\n3");
}

#[test]
fn a_job_without_an_environment_is_ended_before_the_next_run_begins() {
    let scene = Scene::new();
    scene.write("job.sh", "echo $$ >> pids; exec /bin/sleep 600");
    scene.write("job.toml", &format!("command = ['env', '-i', '/bin/sh', 'job.sh']\n{SAVES}"));
    let mut first = scene.run("");
    let orphan = scene.line_of("pids");
    first.kill();
    let _second = scene.run("");
    wait_for(|| (scene.read("pids").lines().count() == 2).then_some(()));
    assert!(!is_alive(orphan));
}

#[test]
fn a_warning_that_repeats_does_not_hide_a_hang() {
    let scene = Scene::new();
    let script = "[ $RELUME_ATTEMPT = 1 ] || exit 0
        for step in 1 2 3 4 5; do echo step $step; sleep 0.1; done
        while echo 'UserWarning: the loader is slow'; do sleep 0.1; done";
    scene.job(script, "checkpoint.format = 'torch'\nprogress.stall_after = '1s'");
    assert_eq!(scene.run("").status(), Some(0));
    assert_eq!(scene.events().restarts(), ["hang"]);
}

#[test]
fn copies_do_not_pile_up_and_go_when_the_job_has_succeeded() {
    let scene = Scene::new();
    let script = "for save in 1 2 3; do
            echo $save > state
            until [ $(grep -c checkpoint_stored events) = $save ]; do sleep 0.05; done
        done
        find .relume -name state > copies";
    scene.job(script, SAVES);
    assert_eq!(scene.run("").status(), Some(0));
    assert_eq!(scene.read("copies").lines().count(), 1);
    assert_eq!(scene.shell("find .relume -name state"), "");
}

#[test]
#[ignore = "needs root, to mount a small disk: run tests/services/run.sh"]
fn a_copy_yields_its_space_to_the_job() {
    // On the first disk there is no room for a copy. On the second there is, until the result grows.
    for (checkpoint_mib, result_mib) in [(100, 100), (30, 210)] {
        let scene = Scene::new();
        let script = format!(
            "set -e; head -c {checkpoint_mib}M /dev/zero > state
            until grep -q -e checkpoint_stored -e 'too full' ../events ../run.log; do sleep 0.05; done
            for part in $(seq {result_mib}); do head -c 1M /dev/zero >> result; sleep 0.01; done"
        );
        scene.job(&script, SAVES);
        scene.write(
            "on-disk.sh",
            "mkdir disk; mount -t tmpfs -o size=250M disk disk; cp job.* disk; cd disk
            exec relume run job.toml --no-agent --events ../events",
        );
        assert_eq!(scene.start("run", "unshare", "--mount sh -e on-disk.sh").status(), Some(0));
        assert_eq!(scene.events().named("attempt_started").len(), 1);
    }
}

#[test]
#[ignore = "needs LAMMPS: run tests/services/run.sh"]
fn lammps_with_thermo_style_multi_is_not_taken_for_hung() {
    let scene = Scene::alone();
    scene.write(
        "in.multi",
        "lattice fcc 0.8\nregion box block 0 6 0 6 0 6\ncreate_box 1 box\ncreate_atoms 1 box\nmass 1 1\n\
         velocity all create 1.5 1\npair_style lj/cut 2.5\npair_coeff * * 1 1\nfix 1 all nve\n\
         variable from index none\nprint ${from}\n\
         thermo_style multi\nthermo 10\nthermo_modify flush yes\nrun 100000000\n",
    );
    scene.write(
        "job.toml",
        "command = ['lmp', '-in', 'in.multi']\ncheckpoint.format = 'lammps'\n\
         progress = { stall_after = '2s', start_within = '5s', log = 'log.lammps' }",
    );
    let mut run = scene.run(&format!("--listen {ANY_PORT}"));
    let api = run.api();
    api.pass_samples(100);
    assert!(api.metric(&["relume_job_step"]).is_some_and(|step| step > 0.0));
    run.signal(Signal::TERM);
    run.status();
    assert_eq!(scene.events().disturbances(), [""; 0]);
}
