//! Files as other programs write them.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn novelty_scores_a_row_for_each_gpu_like_a_column_for_each_and_names_what_it_leaves_out() {
    let scene = Scene::new();
    let watts = |at: usize, gpu: usize, spike: usize| {
        100 * gpu + at * 7919 % 13 + 90 * usize::from((at, gpu) == (spike, 1))
    };
    for (name, count, spike) in [("a", 50, 99), ("b", 20, 19)] {
        let mut long = String::from("timestamp, index, name, power.draw [W]\n");
        let mut wide = String::from("first,second\n");
        for at in 0..count {
            let [first, second] = [0, 1].map(|gpu| watts(at, gpu, spike));
            long += &format!("2026/01/01 00:{at:02}:00.001, 0, H100, {first}.00 W\n");
            long += &format!("2026/01/01 00:{at:02}:00.004, 1, H100, {second}.00 W\n");
            wide += &format!("{first},{second}\n");
        }
        scene.write(&format!("{name}.long"), &long);
        scene.write(&format!("{name}.wide"), &wide);
    }
    let novelty = |kind: &str| format!("novelty --baseline a.{kind} b.{kind} --out {kind}.out");
    scene.stdout(&novelty("wide"));
    let said = scene.stdout(&novelty("long"));
    assert!(
        said.contains("Left out as a time: `timestamp`.") && said.contains("Left out as text: `name`."),
        "{said}"
    );
    let (wide, long) = (scene.read("wide.out"), scene.read("long.out"));
    let twice: Vec<&str> = wide.lines().skip(1).flat_map(|score| [score; 2]).collect();
    assert_eq!(long.lines().skip(1).collect::<Vec<_>>(), twice);

    let summary: Value = serde_json::from_str(&scene.stdout(&(novelty("long") + " --json"))).unwrap();
    assert_eq!((&summary["rows"], &summary["moments"]), (&json!(40), &json!(20)));
    assert_eq!(
        (&summary["peak"]["row"], &summary["peak"]["metric"]),
        (&json!(39), &json!("power.draw [W][index=1]"))
    );
    assert_eq!(summary["dropped"][1], json!({"column": "index", "reason": "device"}));
}

#[test]
fn forecast_reads_a_name_with_a_line_break_and_names_the_line_that_it_cannot_read() {
    let scene = Scene::new();
    let times = "2026-01-01T00:00:00|2026-01-01T00:00:10|2026-01-01T01:00:10";
    scene.write(
        "jobs",
        &format!(
            "JobID|User|JobName|Submit|Start|End\n7|ada|a\nb|{times}\n8|ada|c|soon||\n9|ada|d|{times}\n"
        ),
    );
    let output = scene.output("forecast jobs --out out.csv --json");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && said.contains("1 line") && said.contains("line 4: cannot read \"soon\""),
        "{said}"
    );
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&summary["jobs"], &summary["skipped"][0]["line"]), (&json!(2), &json!(4)));
    assert_eq!(scene.shell("cut -d, -f1 out.csv"), "job\n7\n9");
}
