//! Slurm takes a job's nodes away, for good or for a while.

use super::cluster::*;
use super::listener::*;
use crate::harness::*;

const FROM_RELUME: &str = "TERM from relume";
const FROM_SLURM: &str = "TERM from slurmstepd";
const ASKED_FIRST: [&str; 2] = ["USR1 from relume", FROM_RELUME];

/// Preempts jobs of each kind at once and with no grace time, and returns the signals that each got.
fn signals_of_a_preemption(proctrack: &str) -> [Vec<String>; 7] {
    let scene = Scene::new();
    let _slurm = Slurm::start_with(&scene, proctrack, |_| String::new());
    let run = RUN_LISTENER.replace("exec ", "");
    let trapping = format!("trap : TERM\n{run}");
    let forwarding = format!("{run} &\ntrap 'kill $!; wait' TERM\nwait");
    let plain = Variant::default();
    let jobs = [
        ("plain", "normal", plain),
        ("cancelled", "scavenge", plain),
        ("askable", "normal", Variant { request: ASKABLE, ..plain }),
        ("trapping", "scavenge", Variant { script: Some(&trapping), ..plain }),
        ("forwarding", "normal", Variant { script: Some(&forwarding), ..plain }),
        ("srun", "normal", Variant { launcher: "srun", request: ASKABLE, ..plain }),
        ("mpirun", "normal", Variant { launcher: "mpirun -np 1", ..plain }),
    ]
    .map(|(folder, partition, variant)| {
        Listener::submit(&scene, folder, &format!("-w n1 -p {partition} --time=60"), variant)
    });
    let unprepared = Listener::submit(&scene, "unprepared", "-w n1", Variant { script: Some(&run), ..plain });
    preempt(&scene, "n1");
    let signals = jobs.each_ref().map(Listener::signals_before_resuming);
    let advice = "write `exec` before `relume run`";
    assert!(unprepared.read("run.out").contains(advice));
    assert!(jobs.iter().all(|job| !job.read("run.out").contains(advice)));
    signals
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_term_that_reaches_only_the_batch_script_is_passed_on_once_after_a_save() {
    let [plain, cancelled, askable, trapping, forwarding, srun, mpirun] = signals_of_a_preemption("cgroup");
    for signals in [plain, cancelled, trapping, forwarding] {
        assert_eq!(signals, [FROM_RELUME]);
    }
    assert_eq!(askable, ASKED_FIRST);
    // Slurm itself signals a preempted job's steps twice.
    assert!(srun.iter().all(|signal| signal == FROM_SLURM), "{srun:?}");
    assert_eq!(mpirun, ["TERM from mpirun"]);
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_term_that_reaches_every_process_is_not_repeated() {
    let [plain, cancelled, askable, trapping, forwarding, srun, mpirun] =
        signals_of_a_preemption("linuxproc");
    for signals in [plain, cancelled, askable, trapping, forwarding] {
        assert_eq!(signals, [FROM_SLURM]);
    }
    assert!(srun.iter().chain(&mpirun).all(|signal| !signal.ends_with("relume")), "{srun:?} {mpirun:?}");
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_grace_time_is_used_and_one_that_runs_out_is_told_from_a_cancel_within_it() {
    let scene = Scene::new();
    let _slurm = Slurm::start(&scene);
    let askable = Variant { request: ASKABLE, ..Variant::default() };
    // Its runner has been told that there is no grace time, and so does not look out for one.
    let unaware = Listener::submit(&scene, "unaware", "-w n2 -p scavenge --time=60", askable);
    let asked = Listener::submit(&scene, "asked", "-w n1 -p grace", askable);
    let stepped = Listener::submit(
        &scene,
        "stepped",
        "-w n1 -p grace",
        Variant { launcher: "srun", ..Variant::default() },
    );
    let [cancelled_at_once, cancelled_later] = ["at-once", "later"]
        .map(|folder| Listener::submit(&scene, folder, "-w n1 -p grace --time=60", Variant::default()));
    scene.shell("scontrol update PartitionName=scavenge GraceTime=3");
    preempt(&scene, "n2");
    preempt(&scene, "n1");

    wait_for(|| (field(&scene, &cancelled_at_once.job, "PreemptTime") != "None").then_some(()));
    scene.shell(&format!("scancel {}", cancelled_at_once.job));
    wait_for(|| (cancelled_later.events().disturbances() == ["restart:preempted"]).then_some(()));
    scene.shell(&format!("scancel {}", cancelled_later.job));
    for cancelled in [cancelled_at_once, cancelled_later] {
        assert_eq!(ending(&scene, &cancelled.job), ["CANCELLED", "0"]);
        assert_eq!(cancelled.events().field("job_finished", "outcome"), ["cancelled"]);
        assert_eq!(cancelled.read("signals").trim(), FROM_RELUME);
    }

    let has_run_out = |job: &Listener| job.read("run.out").contains("DUE TO PREEMPTION");
    assert_eq!(asked.signals_before_resuming(), ASKED_FIRST);
    assert_eq!(stepped.signals_before_resuming(), [FROM_SLURM]);
    assert_eq!(unaware.signals_before_resuming(), ASKED_FIRST);
    assert_eq!([&asked, &stepped, &unaware].map(has_run_out), [false, false, true]);
}

#[test]
#[ignore = "needs Slurm and root: run tests/services/run.sh"]
fn a_job_that_was_suspended_past_its_old_end_runs_on_and_still_knows_a_preemption() {
    let scene = Scene::new();
    let _slurm = Slurm::start(&scene);
    let listener = Listener::submit(
        &scene,
        ".",
        "-w n1 -p grace --time=1",
        Variant { request: ASKABLE, ..Variant::default() },
    );
    let job = &listener.job;
    let old_end: i64 = field(&scene, job, "EndTime").parse().unwrap();
    scene.shell(&format!("scontrol suspend {job}"));
    wait_for(|| (jiff::Timestamp::now().as_second() > old_end).then_some(()));
    let steps = || listener.read("run.out").matches("step ").count();
    let steps_before = steps();
    scene.shell(&format!("scontrol resume {job}"));
    wait_for(|| (steps() > steps_before + 6 || field(&scene, job, "Restarts") != "0").then_some(()));
    assert_eq!(field(&scene, job, "Restarts"), "0");
    listener.events().assert_untroubled();

    preempt(&scene, "n1");
    assert_eq!(listener.signals_before_resuming(), ASKED_FIRST);
    assert_eq!(listener.events().disturbances(), ["restart:preempted"]);
    assert!(!listener.read("run.out").contains("DUE TO PREEMPTION"));
}
