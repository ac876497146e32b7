//! `relume submit`, on the one node of `relume up`.

use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;
use crate::site::up;

fn flags(api: &Api) -> String {
    format!("--url {} --token-file up/operator.token", api.0)
}

fn runner_of(attempt: &Value) -> u32 {
    let pid = attempt["pid"].as_u64().unwrap() as u32;
    relume_host::procfs::Proc::host().stat(pid).unwrap().parent
}

/// The runners of a scenario outlive its site, so they are told to end.
struct Runners(Vec<u32>);

impl Drop for Runners {
    fn drop(&mut self) {
        self.0.iter().filter(|runner| is_alive(runner)).for_each(|runner| signal(runner, Signal::TERM));
    }
}

#[test]
fn jobs_take_their_turn_with_their_submitters_environment_and_the_store_keeps_three_sets() {
    let scene = Scene::new();
    let (_site, api) = up(&scene, "observe");
    scene.job(&format!("echo $SECRET; until [ -e go ]; do sleep 0.1; done; {LOAD} --steps 200"), PROTECTED);
    scene.write("second.toml", "command = ['sh', '-c', 'cp result seen']");
    let submit = |file: &str| {
        let args = format!("submit {file} {}", flags(&api));
        let output = scene
            .command(RELUME, &args.split(' ').collect::<Vec<_>>())
            .env("SECRET", "sesame")
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    };
    let id = submit("job.toml");
    submit("second.toml");
    wait_for(|| scene.read(&format!("relume-{id}.out")).contains("sesame").then_some(()));
    assert!(scene.complaint(&format!("submit job.toml {}", flags(&api)), 1).contains(&id));
    assert_eq!(api.metric(&["relume_jobs", "queued"]), Some(1.0));
    scene.write("go", "");

    api.event("job_finished", 2);
    assert_eq!(api.events().field("job_finished", "outcome"), ["succeeded"; 2]);
    scene.assert_right_result(200);
    assert_eq!(scene.read("seen"), scene.read("result"));
    let stored: Vec<PathBuf> =
        api.events().field("checkpoint_stored", "stored").into_iter().map(Into::into).collect();
    assert!(stored.len() > 3 && stored[stored.len() - 1].exists());
    assert_eq!(scene.path(&format!("up/store/{id}/sets")).read_dir().unwrap().count(), 3);
    assert!(
        !scene.read("up/journal.sqlite-wal").contains("sesame")
            && scene.read("up/journal.sqlite-wal").contains("job_submitted")
    );
}

#[test]
fn a_restarted_agent_adopts_its_job_and_knows_when_the_runner_dies() {
    let scene = Scene::new();
    let (mut site, api) = up(&scene, "auto");
    scene.job(&format!("{LOAD} --steps 100000"), PROTECTED);
    scene.stdout(&format!("submit job.toml {}", flags(&api)));
    let first = api.event("attempt_started", 1);
    let mut runners = Runners(vec![runner_of(&first)]);
    api.event("checkpoint_stored", 1);
    site.kill();

    let (_site, api) = up(&scene, "auto");
    wait_for(|| api.metric(&["relume_jobs", "running"]));
    scene.stdout(&format!("checkpoint job --wait {}", flags(&api)));
    assert!(is_alive(&first["pid"]) && api.events().disturbances().is_empty());

    signal(runners.0[0], Signal::KILL);
    let second = api.event("attempt_started", 2);
    runners.0.push(runner_of(&second));
    assert!(!is_alive(&first["pid"]) && second["checkpoint"].is_string());
    assert_eq!(api.events().disturbances(), ["restart:runner_lost"]);
    assert!(
        scene.stdout(&format!("cancel job --wait {}", flags(&api))).contains("cancelled after 2 attempts")
    );
    assert!(!is_alive(&second["pid"]));
}

#[test]
fn a_restart_takes_the_stores_copy_of_what_is_gone_and_replaces_nothing_that_is_there() {
    let scene = Scene::new();
    let (_site, api) = up(&scene, "observe");
    let script = r#"case $RELUME_ATTEMPT in
        1) mkdir ck; for n in 1 2; do echo "data $n" > ck/s.tmp; mv ck/s.tmp ck/s.$n; until [ -e go$n ]; do sleep 0.1; done; done
           rm -r ck; kill -9 $$;;
        2) cat $RELUME_CHECKPOINT > second; : > ck/s.2; kill -9 $$;;
        3) cat $RELUME_CHECKPOINT > third;;
    esac"#;
    scene.job(script, "checkpoint.path = 'ck/s.*'");
    scene.stdout(&format!("submit job.toml {}", flags(&api)));
    for count in [1, 2] {
        api.event("checkpoint_stored", count);
        scene.write(&format!("go{count}"), "");
    }
    assert_eq!(api.event("job_finished", 1)["outcome"], "succeeded");
    assert_eq!(api.event("attempt_started", 2)["checkpoint"], scene.path("ck/s.2").to_str().unwrap());
    assert_eq!(["second", "third", "ck/s.2"].map(|name| scene.read(name)), ["data 2\n", "data 2\n", ""]);
}

#[test]
fn a_job_that_no_node_can_start_fails_with_the_cause() {
    let scene = Scene::new();
    let (_site, api) = up(&scene, "auto");
    scene.job("true", "");
    scene.write(".relume", "not a folder");
    scene.stdout(&format!("submit job.toml {}", flags(&api)));
    let finished = api.event("job_finished", 1);
    assert!(
        finished["outcome"] == "failed" && finished["detail"].as_str().unwrap().contains(".relume"),
        "{finished}"
    );
}

#[test]
fn a_set_that_spans_folders_comes_back_whole_and_one_that_the_job_chokes_on_is_passed_over() {
    let scene = Scene::new();
    let (_site, api) = up(&scene, "observe");
    let script = r#"if [ $RELUME_ATTEMPT = 1 ]; then
        mkdir -p ck/rank0 ck/rank1
        for n in 1 2; do
            for r in 0 1; do echo "$n $r" > ck/rank$r/s.tmp; done
            for r in 0 1; do mv ck/rank$r/s.tmp ck/rank$r/s.$n; done; until [ -e go$n ]; do sleep 0.1; done
        done
        rm -r ck; kill -9 $$
    fi
    case $RELUME_CHECKPOINT in *.2) exit 3;; esac
    cat ck/rank*/s.1 > result"#;
    scene.job(script, "max_restarts = 5\ncheckpoint.path = 'ck/rank*/s.*'");
    scene.stdout(&format!("submit job.toml {}", flags(&api)));
    for count in [1, 2] {
        let has_both = |stored: &String| {
            PathBuf::from(stored.replace("rank0", "rank1")).exists()
                && stored.ends_with(&format!("s.{count}"))
        };
        wait_for(|| api.events().field("checkpoint_stored", "stored").into_iter().find(has_both));
        scene.write(&format!("go{count}"), "");
    }
    assert_eq!(api.event("job_finished", 1)["outcome"], "succeeded");
    assert_eq!(scene.read("result"), "1 0\n1 1\n");
}

#[test]
fn a_job_that_ends_while_its_agent_is_away_is_reported_and_its_runner_then_exits() {
    let scene = Scene::new();
    let (mut site, api) = up(&scene, "auto");
    scene.job("until [ -e go ]; do sleep 0.1; done", "");
    let id = scene.stdout(&format!("submit job.toml {}", flags(&api)));
    let runners = Runners(vec![runner_of(&api.event("attempt_started", 1))]);
    site.signal(Signal::STOP);
    scene.write("go", "");
    wait_for(|| scene.read(&format!("relume-{}.out", id.trim())).contains("succeeded").then_some(()));
    site.kill();

    let (_site, api) = up(&scene, "auto");
    assert_eq!(api.event("job_finished", 1)["outcome"], "succeeded");
    wait_for(|| (!is_alive(runners.0[0])).then_some(()));
}
