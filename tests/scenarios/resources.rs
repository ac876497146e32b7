//! A submitted job's GPUs, against the fake NVML, and its limits.

use crate::gpus::cards;
use crate::harness::*;
use crate::site::up_with;
use crate::sweeps::status;

#[test]
fn each_job_gets_its_own_cards_also_after_its_agents_restart_and_never_a_faulty_one() {
    let scene = Scene::new();
    let [variables] = cards(&scene, ["cards"]);
    scene.shell("mkdir cards/2; echo 79 > cards/0/xids");
    let up = || {
        let site = up_with(&scene, &format!("{variables} "), "--slots 8");
        wait_for(|| (status(&scene, "")["nodes"][0]["sound_gpus"] == 2).then_some(()));
        site
    };
    let submit = |name: &str, gpus: u32| {
        scene.shell(&format!("relume submit --name {name} --gpus {gpus} -- sh -c 'echo \"<$CUDA_VISIBLE_DEVICES>\" > {name}; until [ -e stop ]; do sleep 0.1; done'"))
    };
    let (mut site, _) = up();
    submit("a", 1);
    assert_eq!(scene.line_of("a"), "<GPU-fake-1>");
    site.kill();
    scene.shell("echo 79 >> cards/0/xids");
    let _site = up();
    for (name, gpus) in [("b", 1), ("c", 2), ("d", 0)] {
        submit(name, gpus);
    }
    assert_eq!([scene.line_of("b"), scene.line_of("d")], ["<GPU-fake-2>", "<>"]);
    assert_eq!(status(&scene, "c")["job"]["state"], "queued");
    scene.write("stop", "");
    scene.stdout("wait a b c d");
    assert_eq!(scene.line_of("c"), "<GPU-fake-1,GPU-fake-2>");
}

#[test]
#[ignore = "needs root: run tests/services/run.sh"]
fn a_job_is_held_to_its_memory_and_its_cpus_and_leaves_no_cgroup() {
    let scene = Scene::alone();
    let _site = up_with(&scene, "", "--slots 2");
    let greedy = "sh -c 'cat /proc/self/cgroup > groups; head -c 200M /dev/zero | tail -n 1 > /dev/null'";
    scene.shell(&format!("relume wait $(relume submit --memory 400MiB -- {greedy})"));
    scene
        .complaint(&format!("wait {}", scene.shell(&format!("relume submit --memory 50MiB -- {greedy}"))), 1);
    let memory = scene.shell("echo /sys/fs/cgroup/memory$(grep :memory: groups | cut -d: -f3)");
    assert!(memory.contains("/relume-u0-"), "{memory}");
    wait_for(|| (!std::path::Path::new(&memory).exists()).then_some(()));

    scene.write(
        "spin.sh",
        r#"own=/sys/fs/cgroup/cpu$(grep -E ':cpu[:,]' /proc/self/cgroup | cut -d: -f3)
yes > /dev/null & yes > /dev/null &
until grep -q 'nr_throttled [1-9]' $own/cpu.stat; do sleep 0.1; done
echo $OMP_NUM_THREADS $(cat $own/cpu.cfs_quota_us $own/cpu.cfs_period_us) > limit"#,
    );
    scene.shell("unset OMP_NUM_THREADS; relume submit --cpus 1 -- sh spin.sh");
    assert_eq!(scene.line_of("limit"), "1 100000 100000");
    scene.stdout(&format!("wait {}", status(&scene, "")["jobs"][2]["job_id"].as_str().unwrap()));
}
