//! What a user tries before a long run: `run --check`, `rehearse` and `run --detach`.

use serde_json::Value;

use crate::harness::*;

fn rehearse(scene: &Scene) -> (Option<i32>, Value) {
    let output = scene.output("rehearse job.toml --json");
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}")))
}

#[test]
fn a_rehearsal_tells_a_job_that_carries_on_from_one_that_begins_again() {
    let scene = Scene::new();
    let load = format!("{LOAD} --steps 100000 --step-time 20ms");
    for (script, settings, expected) in [
        (load.clone(), PROTECTED.to_owned(), Some(true)),
        (load.clone(), PROTECTED.replace("request = { signal = 'USR1' }", ""), Some(true)),
        (format!("unset RELUME_CHECKPOINT; {load}"), PROTECTED.to_owned(), Some(false)),
        (
            format!("echo step 0; {load} | cat > held"),
            PROTECTED.replace("request = { signal = 'USR1' }", ""),
            Some(true),
        ),
        (format!("{LOAD} --steps 3"), PROTECTED.to_owned(), None),
    ] {
        scene.shell("rm -rf ck .relume");
        scene.job(&script, &settings);
        let (status, verdict) = rehearse(&scene);
        assert_eq!(
            (verdict["carried_on"].as_bool(), status),
            (expected, Some((expected != Some(true)).into())),
            "{verdict}"
        );
    }
    scene.job(LOAD, "");
    assert!(scene.complaint("rehearse job.toml", 2).contains("no checkpoints"));
}

#[test]
fn a_check_shows_what_matched_and_changes_nothing() {
    let scene = Scene::new();
    let whole = include_bytes!("../../runner/src/checkpoint/samples/torch/ckpt_7.pt");
    scene.job("touch started", "[checkpoint]\nformat = 'torch'\n");
    assert!(scene.stdout("run job.toml --check").contains("matched: nothing yet"));
    scene.shell("mkdir checkpoints other");
    std::fs::write(scene.path("checkpoints/ckpt_900.pt"), whole).unwrap();
    std::fs::write(scene.path("checkpoints/ckpt_1000.pt"), &whole[..1500]).unwrap();
    let said = scene.stdout("run job.toml --check");
    assert!(
        said.contains("ckpt_1000.pt is cut short") && said.ends_with("start from checkpoints/ckpt_900.pt\n"),
        "{said}"
    );

    std::fs::write(scene.path("other/ckpt_5.pt"), whole).unwrap();
    assert!(scene.complaint("run job.toml", 2).contains("give checkpoint.path"));
    assert!(
        scene.stdout("run job.toml --check --from other/ckpt_5.pt").ends_with("start from other/ckpt_5.pt\n")
    );
    assert!(scene.stdout("run job.toml --check --fresh").ends_with("start from the beginning\n"));
    assert!(!scene.path(".relume").exists() && !scene.path("started").exists());
}

#[test]
fn a_detached_job_outlives_its_session_and_is_found() {
    let scene = Scene::new();
    scene.job(&format!("echo $PPID > runner; {LOAD} --steps 1000000"), PROTECTED);
    // The session's whole process group gets a HUP, as at a logout.
    let id = scene
        .shell("setsid --wait sh -c 'trap : HUP; relume run job.toml --no-agent --detach && kill -HUP 0'");
    let steps = || scene.read(".relume/job/output.log").matches("step ").count();
    let before = steps();
    wait_for(|| (steps() > before + 5).then_some(()));
    assert!(scene.stdout("status").lines().any(|line| line.contains(&id) && line.contains("running")));
    assert!(scene.complaint("run job.toml --no-agent --detach", 1).contains("already running"));
    assert!(scene.stdout("report job").contains("running"));
    assert!(scene.stdout("cancel job").contains("cancelled"));
    wait_for(|| (!is_alive(scene.line_of("runner"))).then_some(()));
    assert!(scene.complaint("run --no-agent --detach -- ./missing", 127).contains("cannot start"));
}
