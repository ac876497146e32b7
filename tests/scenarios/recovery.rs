//! The runner by itself: crashes, signals, leftovers, and second runs.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};

use crate::harness::*;

const FILES: &str = "[checkpoint]\npath = 'ck/s.*'\n";

#[test]
fn output_and_exit_status_pass_through() {
    let scene = Scene::new();
    for (ending, status) in [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)] {
        scene.job(
            &format!(r"printf 'a\r\377\nno newline'; echo warning >&2; {ending}"),
            "progress.stall_after = '1h'",
        );
        let output = scene.output("run job.toml --no-agent");
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(status), &b"a\r\xff\nno newline"[..]));
        assert!(String::from_utf8_lossy(&output.stderr).contains("\nwarning\n"));
    }
    assert_eq!(scene.output("run --no-agent -- ./no-such-program").status.code(), Some(127));
}

#[test]
fn a_killed_job_resumes_from_its_newest_checkpoint_and_ends_right() {
    let scene = Scene::new();
    let note = "echo $RELUME_JOB $RELUME_ATTEMPT $RELUME_CHECKPOINT >> seen";
    scene.job(&format!("{note}; {LOAD} --steps 200"), PROTECTED);
    let mut run = scene.run("");
    scene.event("checkpoint_completed", 2);
    signal(&scene.event("attempt_started", 1)["pid"], Signal::KILL);
    assert_eq!(run.status(), Some(0));

    let events = scene.events();
    let before =
        events.named("checkpoint_completed").into_iter().rfind(|event| event["attempt"] == 1).unwrap();
    let resumed = before["path"].as_str().unwrap();
    assert_eq!(events.field("attempt_started", "checkpoint"), ["null", resumed]);
    assert_eq!(scene.read("seen"), format!("job 1\njob 2 {resumed}\n"));
    assert_eq!(
        (events.field("attempt_ended", "signal")[0].as_str(), events.restarts()),
        ("KILL", vec!["crash"])
    );
    assert_eq!(
        (events.field("job_finished", "outcome"), events.field("job_finished", "attempts")),
        (vec!["succeeded".into()], vec!["2".into()])
    );
    scene.assert_right_result(200);
}

#[test]
fn a_file_that_was_being_written_at_the_kill_is_not_resumed_from() {
    let scene = Scene::new();
    let script = r#"[ $RELUME_ATTEMPT = 1 ] || exec cp "$RELUME_CHECKPOINT" resumed
        mkdir ck; echo whole > ck/s.1
        until [ -e go ]; do sleep 0.05; done
        exec 3> ck/s.2; echo 'torn, though longer' >&3; sleep 600"#;
    scene.job(script, FILES);
    let mut run = scene.run(&format!("--listen {ANY_PORT}"));
    let api = run.api();
    scene.event("checkpoint_completed", 1);
    scene.write("go", "");
    scene.line_of("ck/s.2");
    api.pass_samples(25);
    signal(&scene.event("attempt_started", 1)["pid"], Signal::KILL);
    assert_eq!((run.status(), scene.read("resumed").as_str()), (Some(0), "whole\n"));
    assert_eq!(scene.events().field("checkpoint_rejected", "path"), [scene.path("ck/s.2").to_str().unwrap()]);
    assert_eq!(scene.read("ck/s.2"), "torn, though longer\n");
}

#[test]
fn a_checkpoint_that_the_job_cannot_read_yields_to_the_one_before() {
    let scene = Scene::new();
    scene.write("ck/s.1", "good\n");
    scene.write("ck/s.2", "junk\n");
    scene.job(r#"grep good "$RELUME_CHECKPOINT""#, FILES);
    assert_eq!(scene.run("").status(), Some(0));
    assert!(scene.events().field("attempt_started", "checkpoint").last().unwrap().ends_with("ck/s.1"));
}

#[test]
fn a_job_that_fails_the_same_way_is_given_up_on() {
    let scene = Scene::new();
    scene.job("mkdir -p ck; echo same > ck/s.5; exit 3", &format!("max_restarts = 2\n{FILES}"));
    let mut run = scene.run("");
    assert_eq!(run.status(), Some(3));
    assert_eq!(scene.events().field("attempt_ended", "exit_code"), ["3"; 3]);
    assert!(run.log().contains("2 restarts in a row have made no progress"));
}

#[test]
fn no_process_of_an_ended_attempt_stays_behind_and_no_other_is_touched() {
    let scene = Scene::new();
    let script = r#"(setsid sh -c 'trap "" TERM; echo $$ > stray.$RELUME_ATTEMPT; exec sleep 600' &)
        until [ -s stray.$RELUME_ATTEMPT ]; do sleep 0.05; done
        [ $RELUME_ATTEMPT = 2 ] && ! kill -0 $(cat stray.1)"#;
    scene.job(script, "max_restarts = 1");
    scene.write("start.sh", "sleep 600 & echo $! > stranger; exec relume run job.toml --no-agent");
    assert_eq!(scene.start("run", "sh", "start.sh").status(), Some(0));
    assert!(!is_alive(scene.line_of("stray.2")));
    assert!(is_alive(scene.line_of("stranger")));
    signal(scene.line_of("stranger"), Signal::KILL);
}

#[test]
fn a_signal_from_outside_ends_the_job_and_a_second_run_resumes_it() {
    for (sent, status, name) in [(Signal::TERM, 143, "TERM"), (Signal::INT, 130, "INT")] {
        let scene = Scene::new();
        scene.job(&format!("{LOAD} --steps 150"), PROTECTED);
        let mut run = scene.run("");
        scene.event("checkpoint_completed", 1);
        assert!(
            String::from_utf8_lossy(&scene.output("run job.toml --no-agent").stderr)
                .contains("already running")
        );
        run.signal(sent);
        assert_eq!(run.status(), Some(status));
        assert_eq!(scene.events().field("attempt_ended", "signal"), [name]);
        assert_eq!(scene.events().field("job_finished", "outcome"), ["cancelled"]);

        assert_eq!(scene.run("").status(), Some(0));
        let [first, second] = [1, 2].map(|count| scene.event("attempt_started", count));
        assert_eq!((&second["job_id"], &second["attempt"]), (&first["job_id"], &2.into()));
        assert!(second["checkpoint"].is_string() && scene.events().restarts().is_empty());
        scene.assert_right_result(150);
    }
}

#[test]
fn ctrl_c_reaches_a_job_that_reads_the_terminal_exactly_once() {
    let scene = Scene::new();
    let script = "trap 'echo INT >> signals' INT; read line; echo $line > typed; until [ -e go ]; do sleep 0.05; done; exit 1";
    scene.job(script, "max_restarts = 3");
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(&keyboard).unwrap();
    let mut command =
        scene.command("setsid", &["-c", RELUME, "run", "job.toml", "--no-agent", "--events", "events"]);
    let mut run = command
        .stdin(pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    keyboard.write_all(b"hello\n").unwrap();
    assert_eq!(scene.line_of("typed"), "hello");
    keyboard.write_all(b"\x03").unwrap();
    scene.line_of("signals");
    scene.write("go", "");
    assert_eq!((run.wait().unwrap().code(), scene.read("signals").as_str()), (Some(1), "INT\n"));
    assert_eq!(scene.events().field("job_finished", "outcome"), ["cancelled"]);
}

#[test]
fn a_killed_runners_job_is_ended_before_it_is_resumed_but_not_by_a_copy_of_its_folder() {
    let scene = Scene::new();
    scene.job("[ -n \"$RELUME_CHECKPOINT\" ] || { mkdir ck; echo x > ck/s.1; exec sleep 600; }", FILES);
    let mut run = scene.run("");
    let orphan = scene.event("attempt_started", 1)["pid"].clone();
    scene.event("checkpoint_completed", 1);
    run.signal(Signal::KILL);
    run.status();

    let copy = "mkdir copy && cp -a .relume ck job.sh job.toml copy && relume run copy/job.toml --no-agent";
    assert!(scene.command("sh", &["-c", copy]).output().unwrap().status.success());
    assert!(is_alive(&orphan));
    assert_eq!(scene.run("").status(), Some(0));
    assert!(!is_alive(&orphan));
}

#[test]
fn fresh_from_and_a_finished_job_choose_where_to_begin_and_delete_nothing() {
    let scene = Scene::new();
    scene.write("ck/s.1", "one");
    scene.write("ck/s.2", "two");
    scene.job(
        "echo ${RELUME_CHECKPOINT##*/} >> began; [ -e may-finish ]",
        &format!("max_restarts = 0\n{FILES}"),
    );
    for flags in ["", "--fresh", "", "--from ck/s.1", ""] {
        assert_eq!(scene.run(flags).status(), Some(1));
    }
    assert_eq!(scene.run("--from ck/s.3").status(), Some(2));
    scene.write("may-finish", "");
    assert_eq!([(); 2].map(|()| scene.run("").status()), [Some(0); 2]);
    assert_eq!(scene.read("began"), "s.2\n\n\ns.1\ns.1\ns.1\n\n");
    assert_eq!(scene.read("ck/s.1") + &scene.read("ck/s.2"), "onetwo");
}

#[test]
fn a_job_whose_checkpoints_are_all_torn_is_not_started_over_unasked() {
    let scene = Scene::new();
    scene.write("a.rst", "LammpS RestartT\0 and no more");
    scene.job("touch started", "[checkpoint]\nformat = 'lammps'");
    let mut run = scene.run("");
    assert_eq!(run.status(), Some(1));
    assert!(run.log().contains("--fresh") && !scene.path("started").exists());
}

#[test]
fn a_job_runs_on_when_nobody_reads_its_output_or_its_events_cannot_be_written() {
    let scene = Scene::new();
    scene.job("seq 200000 && seq 200000 >&2 && touch finished", "");
    let mut command = scene.command(RELUME, &["run", "job.toml", "--no-agent", "--events", "/dev/full"]);
    let mut run = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    (run.stdout, run.stderr) = (None, None);
    assert!(run.wait().unwrap().success() && scene.path("finished").exists());
}

#[test]
fn a_term_ends_the_run_even_if_its_output_is_not_being_read() {
    let scene = Scene::new();
    scene.job("head -c 100000 /dev/zero; echo $$ > pid; exit 1", "max_restarts = 3");
    let mut command = scene.command(RELUME, &["run", "job.toml", "--no-agent", "--events", "events"]);
    let mut run = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let job = scene.line_of("pid");
    wait_for(|| (!is_alive(&job)).then_some(()));
    signal(run.id(), Signal::TERM);
    assert_eq!(run.wait().unwrap().code(), Some(1));
    assert_eq!(scene.events().named("attempt_started").len(), 1);
}
