//! The check of each resume, and what relume does and says after it.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

const SETTINGS: &str = "progress.pattern = '^step (\\d+)'\n[checkpoint]\npath = 'state'\n";

/// Counts to 60 and saves at each tenth step. Its first attempt stops after step 35. `shown` is the step that it prints.
fn script(load: &str, shown: &str) -> String {
    format!(
        r#"step=0; {load}
        while [ $step -lt 60 ]; do
            step=$((step + 1)); echo step $(({shown})); sleep 0.05
            [ $((step % 10)) != 0 ] || {{ echo $step > state.tmp; mv state.tmp state; }}
            [ $RELUME_ATTEMPT$step != 135 ] || {{ echo > waiting; exec sleep 600; }}
        done"#
    )
}

const LOADS: &str = r#"[ -z "$RELUME_CHECKPOINT" ] || step=$(cat "$RELUME_CHECKPOINT")"#;

fn run_and_kill(scene: &Scene) -> (Option<i32>, Running) {
    let mut run = scene.run("");
    scene.line_of("waiting");
    scene.event("checkpoint_completed", 1);
    signal(&scene.event("attempt_started", 1)["pid"], Signal::KILL);
    (run.status(), run)
}

fn verdicts_and_outcomes(scene: &Scene) -> [Vec<String>; 2] {
    [scene.events().field("resume_checked", "verdict"), scene.events().field("action_finished", "outcome")]
}

fn report(scene: &Scene) -> Value {
    serde_json::from_str(&scene.stdout("report job --json")).unwrap()
}

#[test]
fn a_resume_that_was_seen_succeeds_and_counts_as_saved_work() {
    let scene = Scene::new();
    scene.job(&script(LOADS, "step"), SETTINGS);
    assert_eq!(run_and_kill(&scene).0, Some(0));
    assert_eq!(verdicts_and_outcomes(&scene), [["resumed"], ["succeeded"]]);
    assert!(report(&scene)["story"]["job"]["saved_seconds"].as_f64().unwrap() > 0.0);
}

#[test]
fn a_script_that_ignores_its_checkpoint_is_stopped_before_it_overwrites_it() {
    let scene = Scene::new();
    // It would take its time over the steps before its first save.
    let script =
        script("", "step").replace("sleep 0.05", "sleep 0.05; [ $RELUME_ATTEMPT$step != 29 ] || sleep 600");
    scene.job(&script, SETTINGS);
    let (status, run) = run_and_kill(&scene);
    assert_eq!((status, scene.read("state").as_str()), (Some(1), "30\n"));
    assert_eq!(verdicts_and_outcomes(&scene), [["ignored"], ["failed"]]);
    assert!(run.log().contains("RELUME_CHECKPOINT"));
    assert_eq!(report(&scene)["story"]["job"]["saved_seconds"], 0.0);
}

#[test]
fn a_job_may_be_allowed_to_begin_again() {
    let scene = Scene::new();
    scene.job(&script("", "step"), &format!("{SETTINGS}if_ignored = 'continue'"));
    assert_eq!((run_and_kill(&scene).0, scene.read("state").as_str()), (Some(0), "60\n"));
    assert_eq!(verdicts_and_outcomes(&scene), [["ignored"], ["failed"]]);
}

#[test]
fn a_count_that_restarts_in_each_epoch_stops_no_job() {
    // The second script loads a file of its own, so relume sees no checkpoint opened.
    for load in [LOADS, "[ $RELUME_ATTEMPT = 1 ] || step=30"] {
        let scene = Scene::new();
        scene.job(&script(load, "(step - 1) % 10 + 1"), SETTINGS);
        assert_eq!((run_and_kill(&scene).0, scene.read("state").as_str()), (Some(0), "60\n"));
        let expected = if load == LOADS { "resumed" } else { "unknown" };
        assert_eq!(scene.events().field("resume_checked", "verdict"), [expected]);
    }
}
