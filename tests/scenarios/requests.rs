//! How relume and a job talk: requests for a checkpoint, and the notify socket.

use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;

use crate::harness::*;

const SAVE: &str = "save() { n=$((n + 1)); echo data > s.$1$n; }";
const IDLE: &str = "until [ -e go ]; do sleep 0.05; done";

fn asked_by(request: &str) -> String {
    format!("[checkpoint]\npath = 's.*'\ninterval = '300ms'\nrequest = {request}")
}

#[test]
fn a_job_is_asked_by_signal_by_file_or_by_command() {
    let jobs = [
        ("{ signal = 'USR1' }", format!("{SAVE}; trap save USR1; {IDLE}")),
        (
            "{ file = 'SAVE' }",
            format!("{SAVE}; until [ -e go ]; do rm SAVE 2> /dev/null && save; sleep 0.05; done"),
        ),
        ("{ command = ['sh', '-c', 'echo data > s.$RELUME_REQUEST'] }", IDLE.to_owned()),
    ];
    for (request, script) in jobs {
        let scene = Scene::new();
        scene.job(&script, &asked_by(request));
        let mut run = scene.run("");
        scene.event("checkpoint_completed", 3);
        scene.write("go", "");
        assert_eq!(run.status(), Some(0), "{request}");
        assert!(scene.events().restarts().is_empty() && !scene.path("SAVE").exists());
    }
}

#[test]
fn a_request_to_stop_stands_when_the_job_first_makes_a_save_of_its_own() {
    let scene = Scene::new();
    let script = format!(
        "{SAVE}; [ $RELUME_ATTEMPT = 1 ] || exit 0
        until [ -e STOP ]; do sleep 0.05; done; save; {IDLE}; ls STOP > found"
    );
    scene.job(&script, &asked_by("{ file = 'STOP', stops = true }"));
    let mut run = scene.run("");
    scene.event("checkpoint_completed", 1);
    scene.write("go", "");
    assert_eq!((run.status(), scene.read("found").as_str()), (Some(0), "STOP\n"));
}

#[test]
fn a_signal_for_the_ranks_spares_their_launcher_and_their_children() {
    let scene = Scene::new();
    scene.write("rank.sh", &format!("{SAVE}; trap 'save $RANK' USR1; sleep 600 & {IDLE}; kill $!"));
    scene.job(
        "RANK=0 sh rank.sh & RANK=1 sh rank.sh && wait $!",
        &asked_by("{ signal = 'USR1', to = 'ranks' }"),
    );
    // As in a batch script, where the launcher too has a rank's variable.
    let mut run = scene.start("run", "env", "SLURM_PROCID=0 relume run job.toml --no-agent --events events");
    assert_eq!([scene.line_of("s.01"), scene.line_of("s.11")], ["data"; 2]);
    scene.write("go", "");
    assert_eq!(run.status(), Some(0));
    assert!(scene.events().restarts().is_empty());
}

#[test]
fn a_process_without_a_handler_is_not_signalled() {
    let scene = Scene::new();
    scene.job("exec sleep 600", &asked_by("{ signal = 'USR1' }"));
    let run = scene.run("");
    wait_for(|| run.log().contains("has no handler for USR1").then_some(()));
    assert!(is_alive(&scene.event("attempt_started", 1)["pid"]));
    assert!(scene.events().named("checkpoint_requested").is_empty());
}

#[test]
fn a_job_that_stops_after_a_save_is_resumed_though_it_exits_zero() {
    let scene = Scene::new();
    let script =
        format!("[ $RELUME_ATTEMPT = 3 ] && exit; trap 'echo data > s.$RELUME_ATTEMPT; exit 0' TERM; {IDLE}");
    scene.job(&script, &format!("max_restarts = 0\n{}", asked_by("{ signal = 'TERM', stops = true }")));
    assert_eq!(scene.run("").status(), Some(0));
    assert_eq!(scene.events().restarts(), ["stopped_to_save"; 2]);
    assert_eq!(scene.event("attempt_started", 3)["checkpoint"], scene.path("s.2").to_str().unwrap());
}

#[test]
fn a_job_reports_progress_and_checkpoints_on_the_notify_socket() {
    let scene = Scene::new();
    scene.job("[ $RELUME_ATTEMPT = 2 ] || { echo $NOTIFY_SOCKET > socket; exec sleep 600; }", "[checkpoint]");
    let mut run = scene.run(&format!("--listen {ANY_PORT}"));
    let api = run.api();
    scene.write("anywhere/state", "data");
    let message = b"STEP=41\nnonsense\nTOTAL=50\nCHECKPOINT=anywhere/state\n";
    UnixDatagram::unbound().unwrap().send_to(message, scene.line_of("socket")).unwrap();
    wait_for(|| api.metric(&["relume_job_step"]).filter(|&step| step == 41.0));
    let announced = scene.event("checkpoint_completed", 1);
    signal(&scene.event("attempt_started", 1)["pid"], Signal::KILL);
    assert_eq!(run.status(), Some(0));
    assert_eq!(scene.event("attempt_started", 2)["checkpoint"], announced["path"]);
}
