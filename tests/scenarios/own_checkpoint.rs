//! Which checkpoint a job resumes from: its own, its newest, and no mix of two.

use rustix::process::Signal;

use crate::harness::*;

/// The start of a script. A later attempt notes its checkpoint and ends. `seen N` waits until relume has seen N saves.
const PRELUDE: &str = r#"
[ $RELUME_ATTEMPT = 1 ] || { echo "${RELUME_CHECKPOINT#$PWD/}" > resumed; cp -r "$RELUME_CHECKPOINT" loaded; exit; }
seen() { until [ $(grep -c "${2:-checkpoint_completed}" events) -ge $1 ]; do sleep 0.05; done; }
"#;

/// Runs a script that saves and is then killed, and gives the checkpoint of its second attempt.
#[track_caller]
fn resumed_after(scene: &Scene, saves: &str, checkpoint: &str) -> String {
    scene.job(&format!("{PRELUDE}{saves}\nkill -9 $$"), &format!("[checkpoint]\n{checkpoint}"));
    assert_eq!(scene.run("").status(), Some(0));
    assert_eq!(scene.events().named("attempt_started").len(), 2);
    scene.line_of("resumed")
}

/// `sh train.sh NAME` saves into the folder NAME, waits for the file `NAME.go`, and writes where it began.
fn scene_with_two_jobs() -> Scene {
    let scene = Scene::new();
    std::fs::write(
        scene.path("sample"),
        include_bytes!("../../runner/src/checkpoint/samples/torch/ckpt_7.pt"),
    )
    .unwrap();
    scene.write(
        "train.sh",
        r#"echo "${RELUME_CHECKPOINT#$PWD/}" >> $1.began
        [ $RELUME_ATTEMPT = 1 ] || exit 0
        until [ -e $1.save ]; do sleep 0.05; done
        mkdir $1; cp sample $1/ckpt_$2.pt; exec sleep 600"#,
    );
    scene
}

fn start_job(scene: &Scene, name: &str, step: u32) -> Running {
    let flags = format!("--no-agent --format torch --name {name} --events {name}.events");
    let run = scene.start(name, RELUME, &format!("run {flags} -- sh train.sh {name} {step}"));
    scene.line_of(&format!("{name}.began"));
    run
}

fn events_of(scene: &Scene, name: &str) -> Events {
    Events::parse(&scene.read(&format!("{name}.events")))
}

fn save(scene: &Scene, name: &str) {
    scene.write(&format!("{name}.save"), "");
    wait_for(|| events_of(scene, name).named("checkpoint_completed").first().cloned().cloned());
}

fn kill_first_attempt(scene: &Scene, name: &str) {
    signal(wait_for(|| events_of(scene, name).field("attempt_started", "pid").pop()), Signal::KILL);
}

#[test]
fn a_job_does_not_resume_from_one_that_ran_in_its_folder_before() {
    let scene = scene_with_two_jobs();
    let first = start_job(&scene, "T1", 900);
    save(&scene, "T1");
    drop(first);

    let mut second = start_job(&scene, "T5", 100);
    save(&scene, "T5");
    kill_first_attempt(&scene, "T5");
    assert_eq!(second.status(), Some(0));
    assert_eq!(scene.read("T5.began"), "\nT5/ckpt_100.pt\n");
}

#[test]
fn jobs_that_run_at_once_in_one_folder_resume_from_their_own_saves_or_from_none() {
    for has_saved in [true, false] {
        let scene = scene_with_two_jobs();
        let (mut first, mut second) = (start_job(&scene, "T1", 100), start_job(&scene, "T5", 900));
        if has_saved {
            save(&scene, "T1");
        }
        save(&scene, "T5");
        for name in ["T1", "T5"] {
            kill_first_attempt(&scene, name);
        }
        assert_eq!((first.status(), second.status()), (Some(0), Some(0)));
        assert_eq!(scene.read("T1.began"), if has_saved { "\nT1/ckpt_100.pt\n" } else { "\n\n" });
        assert_eq!(scene.read("T5.began"), "\nT5/ckpt_900.pt\n");
    }
}

#[test]
fn jobs_without_names_that_differ_only_in_a_number_are_two_jobs() {
    let scene = scene_with_two_jobs();
    scene.write("seeded.sh", "exec sh train.sh seed$2 100");
    let start = |seed| {
        let flags = format!("--no-agent --format torch --events seed{seed}.events");
        scene.start("run", RELUME, &format!("run {flags} -- sh seeded.sh --seed {seed}"))
    };
    let first = start(1);
    save(&scene, "seed1");
    drop(first);
    let _second = start(2);
    wait_for(|| scene.read("seed2.began").ends_with('\n').then_some(()));
    assert_eq!(scene.read("seed2.began"), "\n");
}

#[test]
fn a_job_whose_arguments_have_changed_resumes_and_is_told_what_changed() {
    let scene = Scene::new();
    scene.write("job.sh", &format!("{PRELUDE}echo saved > s.1; exec sleep 600"));
    let arguments = "run --no-agent --events events --checkpoint s.* -- sh job.sh --lr";
    let first = scene.start("first", RELUME, &format!("{arguments} 0.1"));
    scene.event("checkpoint_completed", 1);
    drop(first);
    let mut second = scene.start("second", RELUME, &format!("{arguments} 0.2"));
    assert_eq!((second.status(), scene.read("resumed").as_str()), (Some(0), "s.1\n"));
    assert!(second.log().contains("`--lr 0.1` is now `--lr 0.2`"));
}

#[test]
fn a_reused_folder_that_holds_parts_of_two_saves_is_passed_over() {
    let saves = "
        for save in 1 2 3 4 5; do
            folder=restart/0$(( (save - 1) % 3 + 1 )); mkdir -p $folder
            echo $save > $folder/positions; echo $save > $folder/velocities; seen $save
        done
        echo 6 > restart/03/positions";
    assert_eq!(resumed_after(&Scene::new(), saves, "path = 'restart/*'"), "restart/02");
}

#[test]
fn the_save_that_came_last_is_the_newest_whatever_its_step() {
    let saves = "echo a > equil.1000.rst; seen 1; echo b > prod.300.rst; seen 2";
    assert_eq!(resumed_after(&Scene::new(), saves, "path = '*.rst'"), "prod.300.rst");
}

#[test]
fn a_step_that_lacks_some_of_its_shards_is_passed_over() {
    for (name, path) in
        [("ck/step-$step.data-0000$k-of-00008", "ck/*"), ("$step/data-0000$k-of-00008", "[0-9]*")]
    {
        let saves = format!(
            "save() {{ step=$1; shift; mkdir -p ck $step; for k; do echo $k > {name}; done; }}
            save 200 0 1 2 3 4 5 6 7; seen 1; save 300 0 1 2 3 4 5"
        );
        let resumed = resumed_after(&Scene::new(), &saves, &format!("path = '{path}'"));
        assert!(resumed.contains("200"), "{resumed}");
    }
}

#[test]
fn a_link_to_itself_is_skipped() {
    let saves = "echo saved > epoch1.ckpt; seen 1; ln -s last.ckpt last.ckpt";
    assert_eq!(resumed_after(&Scene::new(), saves, "path = '*.ckpt'"), "epoch1.ckpt");
}

#[test]
fn a_pickle_that_a_full_disk_has_cut_does_not_replace_the_good_copy() {
    // A pickle of 1,000 bytes. Its second save stops 50 short of them, and the job takes a while to die of that.
    let saves = r"
        save() { printf '\200\004B\350\003\000\000'; head -c $1 /dev/zero | tr '\0' $2; }
        { save 1000 a; printf .; } > good; cp good state.pkl; seen 1 checkpoint_stored
        save 950 b > state.pkl; sleep 2; exit 1";
    let scene = Scene::new();
    assert!(resumed_after(&scene, saves, "path = 'state.pkl'").contains("/kept/"));
    assert_eq!(scene.read("loaded"), scene.read("good"));
}

#[test]
#[ignore = "needs PyTorch: run tests/services/run.sh"]
fn weights_that_are_written_after_a_checkpoint_are_not_resumed_from() {
    let scene = Scene::new();
    scene.write(
        "save.py",
        "import torch\n\
         model = torch.nn.Linear(64, 64); adam = torch.optim.Adam(model.parameters())\n\
         model(torch.ones(64)).sum().backward(); adam.step()\n\
         torch.save({'model': model.state_dict(), 'optimizer': adam.state_dict()}, 'full')\n\
         torch.save(model.state_dict(), 'weights')\n",
    );
    scene.shell("python-for-training save.py");
    let saves = "cp full last.ckpt; seen 1; cp weights checkpoint_best.pth; sleep 2";
    assert_eq!(resumed_after(&scene, saves, "format = 'torch'"), "last.ckpt");
}
