//! relume where a site puts it: in a package, and outside its jobs' containers.

use crate::harness::*;

#[test]
#[ignore = "needs dpkg-dev: run tests/services/run.sh"]
fn the_package_has_what_its_units_start() {
    let scene = Scene::new();
    let build = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/debian/build.sh");
    scene.shell(&format!("RELUME_BINARIES=$(dirname '{RELUME}') '{build}' && dpkg-deb -x relume_*.deb root"));
    let programs = scene.shell(r"sed -n 's/^ExecStart=\([^ ]*\).*/\1/p' root/lib/systemd/system/*");
    assert_eq!(programs.lines().count(), 3);
    for program in programs.lines() {
        assert!(scene.shell(&format!("root{program} --version")).ends_with(env!("CARGO_PKG_VERSION")));
    }
}

#[test]
#[ignore = "needs root: run tests/services/run.sh"]
fn a_job_in_a_pid_namespace_of_its_own_attaches_to_the_hosts_agent() {
    let scene = Scene::new();
    scene.write(
        "host.sh",
        "ip link set lo up
        relume up --interval 100ms --state-dir up 2> up.log &
        until relume status --url 127.0.0.1:9470 > status 2>&1; do sleep 0.1; done
        unshare --pid --fork --mount-proc relume run --name inside -- true 2> run.log
        relume events --json --url 127.0.0.1:9470 > events
        kill $!; wait",
    );
    scene.shell("unshare --net sh host.sh");
    assert_eq!(scene.events().field("attempt_started", "job"), ["inside"], "{}", scene.read("run.log"));
}
