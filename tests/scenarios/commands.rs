//! Wrong input, and the commands that work on recordings.

use std::fmt::Write;

use serde_json::Value;

use crate::harness::*;

#[test]
fn wrong_input_is_named_exits_two_and_starts_nothing() {
    let scene = Scene::new();
    scene.job("touch started", "\n[checkpoint]\nformat = 'lamps'");
    scene.write("site.toml", "mode = 'observe'\nlisten = 9470");
    scene.write("model.json", "{\"version\": 1");
    let cases = [
        (
            "run job.toml",
            "job.toml, line 4, key `checkpoint.format`: \"lamps\" is not one of files, lammps, gromacs, torch, torch-dcp, huggingface, orbax, criu, lightning, openmm, openfoam, cp2k, auto\n  Write it like",
        ),
        ("run absent.toml", "absent.toml"),
        ("run --memory-limit 12 -- touch started", "`memory_limit`: \"12\" is not a size"),
        ("run --interval 1 -- touch started", "is not a duration"),
        ("run --no-agent --events no/folder -- touch started", "--events"),
        ("run --no-agent --model model.json -- touch started", "cannot be used as a model"),
        ("collector --config site.toml", "site.toml, line 2, key `listen`"),
        ("agent --config site.toml", "Write it like this: listen = "),
        ("diagnose .", "neither relume's history nor LDMS files"),
    ];
    for (args, message) in cases {
        let output = scene.output(args);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains(message) && output.stdout.is_empty(), "{args}: {said}");
        assert_eq!(output.status.code(), Some(2), "{args}");
    }
    assert!(!scene.path("started").exists() && !scene.path(".relume").exists());
}

#[test]
fn help_lists_every_command_and_each_has_an_example() {
    let scene = Scene::new();
    let help = scene.stdout("--help");
    let names = help
        .lines()
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next().filter(|n| !n.starts_with('-')));
    assert_eq!(
        names.filter(|name| scene.stdout(&format!("{name} --help")).contains("\n  relume ")).count(),
        46
    );
}

#[test]
fn the_example_job_files_are_right() {
    let scene = Scene::new();
    for (example, told) in
        [("lammps/melt.toml", "adds -var from {checkpoint}"), ("shell/sum.toml", "USR1 to the command")]
    {
        let path = format!("{}/examples/{example}", env!("CARGO_MANIFEST_DIR"));
        let output = scene.command(RELUME, &["run", "--check", &path]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(told), "{output:?}");
    }
}

/// An LDMS file of a node whose memory comes and goes, and which leaks for two minutes from `leak_at`.
fn meminfo(leak_at: u64) -> String {
    let mut text = String::from("#Time,ProducerName,MemAvailable,AnonPages\n");
    for second in 0..900u64 {
        let leaked = second.checked_sub(leak_at).filter(|&since| since < 120).unwrap_or(0) * 40_000;
        let used = 1_000_000 + leaked + second / 25 % 2 * 9000;
        writeln!(text, "{},n7,{},{used}", 1_700_000_000 + second, 16_000_000 - used).unwrap();
    }
    text
}

#[test]
fn a_model_that_is_trained_on_some_runs_finds_the_fault_in_another() {
    let scene = Scene::new();
    for (set, run, leak_at) in [("seen", 1, 100), ("seen", 2, 400), ("unseen", 1, 600)] {
        scene.write(&format!("{set}/runs/{run}/meminfo.csv"), &meminfo(leak_at));
        scene.write(
            &format!("{set}/runs/{run}/labels.csv"),
            &format!("kind,start_s,end_s\nmemory_leak,{leak_at},{}", leak_at + 120),
        );
    }
    scene.stdout("train seen --out model.json --table table.csv");
    scene.stdout("train table.csv --out again.json");
    assert_eq!(scene.read("again.json"), scene.read("model.json"));
    let scored: Value =
        serde_json::from_str(&scene.stdout("evaluate unseen --model model.json --json")).unwrap();
    let leaks = &scored["score"]["kinds"]["memory_leak"];
    assert_eq!((&leaks["found"], leaks["false_findings_in"].as_array().unwrap().len()), (&1.into(), 0));

    scene.write("unseen/runs/1/application", "other\n");
    let printed = scene.stdout("evaluate seen unseen --by-application");
    let rows: Vec<Vec<_>> = printed.lines().map(|line| line.split_whitespace().take(4).collect()).collect();
    assert!(
        rows.contains(&vec!["other", "1", "of", "1"]) && rows.contains(&vec!["1", "memory_leak", "1", "."]),
        "{printed}"
    );

    let findings = Events::parse(&scene.stdout("diagnose unseen/runs/1 --json"));
    assert_eq!(
        (findings.field("finding_opened", "kind"), findings.field("finding_closed", "node")),
        (vec!["memory_leak".into()], vec!["n7".into()])
    );
    assert!(findings.field("finding_opened", "time")[0].starts_with("2023-11-14T22:23:4"));
}

#[test]
fn the_injector_labels_what_it_did() {
    let scene = Scene::new();
    let kinds = ["cpu_contention", "memory_leak", "io_contention", "network_contention"];
    for kind in kinds {
        scene.stdout(&format!("inject {kind} --for 50ms --labels labels.csv"));
    }
    let labels = scene.read("labels.csv");
    assert_eq!(labels.lines().skip(1).map(|row| row.split(',').next().unwrap()).collect::<Vec<_>>(), kinds);
    assert_eq!(scene.path("").read_dir().unwrap().count(), 1);

    scene.write("first.csv", "kind,start,end\n");
    scene.stdout("inject cpu_contention --for 10ms --labels first.csv");
    assert!(scene.read("first.csv").lines().all(|row| row.split(',').count() == 3));
}

#[test]
fn a_stopped_process_continues_when_its_injector_is_killed() {
    let scene = Scene::new();
    let sleeper = scene.start("sleeper", "sleep", "600");
    let pid = sleeper.child.id();
    let is_stopped = || relume_host::procfs::Proc::host().stat(pid).unwrap().state == b'T';
    let mut injector = scene.start("fault", RELUME, &format!("inject hang --pid {pid} --for 5m"));
    wait_for(|| is_stopped().then_some(()));
    injector.kill();
    wait_for(|| (!is_stopped()).then_some(()));
}

#[test]
fn the_load_follows_its_phases_and_ends_with_the_same_result() {
    let scene = Scene::new();
    let phases = "--phase steps=20,memory=60MiB --phase steps=9999999,memory=1MiB,network=1MiB,disk=1MiB";
    let _load =
        scene.start("run", RELUME, &format!("load --steps 100000 --step-time 100ms --jitter 0.5 {phases}"));
    let number = |file: &str, key| {
        let text = std::fs::read(format!("/proc/{}/{file}", scene.rank_one(1))).unwrap();
        relume_host::procfs::numbers(&text, [key])[0].unwrap()
    };
    wait_for(|| (number("status", "RssAnon:") > 60 << 10).then_some(()));
    wait_for(|| (number("status", "RssAnon:") < 20 << 10 && number("io", "wchar:") > 1 << 20).then_some(()));
    scene.stdout(&format!("load --steps 30 --step-time 1ms --jitter 0.5 {phases} --result result"));
    scene.assert_right_result(30);
}

#[test]
fn novelty_scores_each_row_alike_however_the_table_was_saved() {
    let scene = Scene::new();
    let rows = |count: usize, spike: usize| {
        (0..count).map(move |at| {
            (
                at,
                (at * 7919 % 13) as f64 / 4.0 - 1.0 + if at == spike { 40.0 } else { 0.0 },
                at * 31 % 17,
                u8::from(at == spike),
            )
        })
    };
    let clean = |count, spike| {
        rows(count, spike).fold("time,host,load,users,label\n".to_owned(), |text, (at, a, b, label)| {
            text + &format!("{at},n1,{a},{b},{label}\n")
        })
    };
    let saved = rows(50, 49).fold(
        "\u{feff}Monday;;\r\n\r\nUsers; LOAD ;Label\r\n-;-;\r\n".to_owned(),
        |text, (_, a, b, label)| text + &format!("{b};{};{label}\r\n;;\r\n", a.to_string().replace('.', ",")),
    );
    scene.write("a.csv", &clean(300, 999));
    scene.write("clean.csv", &clean(50, 49));
    scene.write("saved.csv", &(saved + "Total;9;9\r\nExported on Monday\r\n"));
    for name in ["clean", "saved"] {
        let summary: Value = serde_json::from_str(
            &scene.stdout(&format!("novelty --baseline a.csv {name}.csv --out {name}.out --json")),
        )
        .unwrap();
        assert_eq!(
            (&summary["metrics"], &summary["peak"]["row"], &summary["peak"]["metric"], &summary["auc_pr"]),
            (&2.into(), &50.into(), &"load".into(), &1.0.into())
        );
    }
    let scores = scene.read("clean.out");
    assert!(
        scores.starts_with("score\n") && scores.lines().count() == 51 && scores == scene.read("saved.out")
    );

    scene.write("lacking.csv", "load,other\n1,2\n");
    scene.write("grouped.csv", "load;users\n0,5;2\n1;1.200\n");
    scene.write("typo.csv", "load,users\n1,2\n1,2o\n");
    for (files, said) in [
        ("lacking.csv --out clean.out", "\"users\""),
        ("typo.csv --out clean.out", "line 3"),
        ("grouped.csv --out clean.out", "points and commas"),
        ("clean.csv --out a.csv", "would replace"),
    ] {
        assert!(scene.complaint(&format!("novelty --baseline a.csv {files}"), 2).contains(said), "{files}");
    }
    assert_eq!(scene.read("clean.out"), scores);
}
