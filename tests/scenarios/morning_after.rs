//! Why a job has failed, who is told, and what it has used.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::cluster::*;
use crate::harness::*;
use crate::site::up_with;

pub fn json_of(scene: &Scene, args: &str) -> Value {
    serde_json::from_str(&scene.stdout(args)).unwrap()
}

#[test]
#[ignore = "needs Python, Kafka and root: run tests/services/run.sh"]
fn a_failing_python_jobs_hook_fires_once_and_only_its_owner_and_operators_see_its_exception() {
    let scene = Scene::new();
    let site = Site::start(&scene, &shared_kafka(), "--store store", "", 1);
    let _agent = site.start_agent("n1");
    scene.write(
        "work/fit.py",
        "import sys\nprint('reading')\nraise ValueError('the <secret> matrix is singular')\n",
    );
    scene.write("work/fit.toml", "command = ['/usr/bin/python3', 'fit.py', 'a b']\nmax_restarts = 1\n[notify]\ncommand = ['sh', '-c', 'id -un >> told; cat >> told']");
    scene.shell("chmod 755 .; chmod 777 work");
    let id = site.command("submit work/fit.toml --user nobody");
    scene.complaint(&format!("wait {id} {CONFIG}"), 1);
    wait_for(|| {
        (scene.shell("ls n1/nodes/n1/jobs").is_empty() && scene.read("work/told").ends_with("}\n"))
            .then_some(())
    });
    let told = scene.read("work/told");
    let ["nobody", event] = told.lines().collect::<Vec<_>>()[..] else { panic!("{told}") };
    assert_eq!(serde_json::from_str::<Value>(event).unwrap()["outcome"], "failed");

    for (user, may_see) in [("nobody", true), ("daemon", false)] {
        scene.write("token", &site.command(&format!("token --user {user}")));
        let report = site.command(&format!("report {id} --token-file token"));
        assert_eq!(report.matches("the program raised an exception").count(), 4, "{report}");
        let output = scene.path(&format!("work/relume-{id}.out")).display().to_string();
        for private in ["| ValueError: the <secret> matrix is singular", "python3 fit.py 'a b'", &output] {
            assert_eq!(report.matches(private).count(), if may_see { 2 } else { 0 }, "{private} in {report}");
        }
    }
    for path in [format!("/explain/{id}"), format!("/api/v1/timeline/{id}"), "/api/v1/events".into()] {
        let text = site.api().get(&path).unwrap();
        assert!(text.contains("exception") && !text.contains("secret") && !text.contains("sealed"), "{text}");
    }
    assert_eq!(scene.shell("cat c0/journal.sqlite* c0.log | grep -ac singular || true"), "0");
    site.command(&format!("report {id} --html report.html"));
    assert!(scene.read("report.html").contains("the &#60;secret&#62; matrix"));
    let digest = site.command("report --since 1h");
    assert!(
        digest.contains(&format!("fit ({id}) at ")) && digest.contains("; the likely cause: "),
        "{digest}"
    );
}

#[test]
fn a_webhook_gets_each_event_once_and_a_hook_that_hangs_holds_nothing_up() {
    let scene = Scene::new();
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let hook = "'sh', '-c', 'echo $$ >> hooks; until [ -e go ]; do sleep 0.1; done; exit 1'";
    let notify = format!(
        "[notify]\nurl = 'http://{}/x'\ncommand = [{hook}]\non = ['finished', 'restarted']",
        listener.local_addr().unwrap()
    );
    scene.job(
        "[ $RELUME_ATTEMPT = 3 ] || cat missing",
        &format!("name = '<!channel>'\nmax_restarts = 3\n{notify}"),
    );
    let mut run = scene.start("run", "env", "no_proxy=* relume run job.toml --events events --no-agent");
    let mut bodies = Vec::from_iter(listener.incoming().take(3).map(|stream| {
        let mut stream = stream.unwrap();
        let body =
            BufReader::new(&stream).lines().map(Result::unwrap).find(|line| line.starts_with('{')).unwrap();
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
        serde_json::from_str::<Value>(&body).unwrap()
    }));
    bodies.sort_by_key(|body| (body["attempt"].as_u64(), body["event"].to_string()));
    assert_eq!(
        Vec::from_iter(bodies.iter().map(|body| &body["event"])),
        ["attempt_started", "attempt_started", "job_finished"]
    );
    assert!(bodies[2]["text"].as_str().unwrap().starts_with("&lt;!channel&gt;: "), "{}", bodies[2]);
    wait_for(|| (scene.read("hooks").lines().filter(|pid| is_alive(pid)).count() == 3).then_some(()));
    scene.write("go", "");
    assert_eq!(run.status(), Some(0));
    assert_eq!(scene.events().field("failure_noted", "cause"), ["missing_file"; 2]);
    assert!(scene.stdout("report <!channel>").contains("| cat: missing: No such file or directory"));

    scene.job("true", "name = 'deaf'\n[notify]\nurl = 'http://127.0.0.1:1/secret'\ncommand = ['./none']");
    let said = scene.complaint("run job.toml --no-agent", 0);
    assert!(
        said.contains("cannot start \"./none\"")
            && said.contains("cannot be called")
            && !said.contains("secret"),
        "{said}"
    );
    scene.job("true", "[notify]\non = ['finished']");
    assert!(scene.complaint("run job.toml --check", 2).contains("needs a `command` or a `url`"));
}

#[test]
#[ignore = "needs GNU time and Python: run tests/services/run.sh"]
fn the_totals_over_all_attempts_are_those_of_gnu_time() {
    let scene = Scene::new();
    let work = "import os, time\nheld = b'x' * (200 << 20)\nwhile time.process_time() < 3: pass\nopen('data', 'wb').write(held[:50 << 20])\n";
    scene.write("work.py", work);
    scene.job("exec /usr/bin/time -a -o times -f '%e %U %S %M %I %O' sh -c 'python3 work.py; [ $RELUME_ATTEMPT = 2 ]'", "max_restarts = 1");
    assert_eq!(scene.run("").status(), Some(0));
    let attempts = scene.read("times");
    let attempts = Vec::from_iter(
        attempts
            .lines()
            .filter_map(|line| line.split(' ').map(|it| it.parse().ok()).collect::<Option<Vec<f64>>>()),
    );
    let sum = |column: usize| attempts.iter().map(|it| it[column]).sum::<f64>();
    let usage = &json_of(&scene, "report job --json")["usage"];
    assert_eq!(usage["attempts"], 2);
    let peak = 1024.0 * attempts[0][3].max(attempts[1][3]);
    for (field, expected) in [
        ("elapsed_seconds", sum(0)),
        ("cpu_seconds", sum(1) + sum(2)),
        ("peak_memory_bytes", peak),
        ("io_bytes", 512.0 * (sum(4) + sum(5))),
    ] {
        let got = usage[field].as_f64().unwrap();
        println!("{field}: {got} against {expected}");
        assert!((got - expected).abs() <= 0.02 * expected, "{field}: {got} against {expected}");
    }
    assert!(usage["advice"]["memory_mib"].as_u64() > Some(200) && usage["advice"]["cpus"] == 1, "{usage}");
}

#[test]
fn usage_names_who_leaves_cores_and_memory_idle_and_keeps_a_name_from_being_a_formula() {
    let scene = Scene::new();
    let (site, api) = up_with(&scene, "", "--slots 4");
    scene.write(
        "job.toml",
        "name = '=1+1;\"<b>'\nmax_restarts = 1\ncommand = ['sh', '-c', 'sleep 2; [ $RELUME_ATTEMPT = 2 ]']",
    );
    let id = scene.shell("relume submit job.toml --cpus 3 --memory 1GiB");
    scene.stdout(&format!("wait {id}"));
    assert!(api.get("/usage?by=job").unwrap().contains("=1+1;&#34;&#60;b&#62;"));
    drop(site);
    scene.shell("rm -r up/history/nodes up/history/processes up/history/jobs");
    let _site = up_with(&scene, "", "");

    let job = &json_of(&scene, "usage --by job --json")["rows"][0];
    let get = |field: &str| job[field].as_f64().unwrap();
    let sampled_s = get("asked_byte_seconds") / f64::from(1 << 30);
    assert!(job["job_id"] == json!(id) && job["energy_joules"].is_null(), "{job}");
    assert!(
        get("idle_core_seconds") > 2.8 * sampled_s
            && get("unused_byte_seconds") > 0.9 * get("asked_byte_seconds"),
        "{job}"
    );
    assert!(get("lost_seconds") >= 2.0, "{job}");
    assert_eq!(json_of(&scene, "usage --json")["rows"][0]["idle_core_seconds"], job["idle_core_seconds"]);
    assert!(scene.stdout("usage --by job --csv").contains("\n\"'=1+1;\"\"<b>\","));
    assert!(scene.stdout("usage --by node").contains("IDLE CORE HOURS"));
    assert_eq!(json_of(&scene, "usage --since 2100-01-01 --json")["count"], 0);
}
