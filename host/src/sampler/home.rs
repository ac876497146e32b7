//! The Slurm job, the container, the pod and the systemd unit that a process's cgroups name.

use crate::procfs::number;

/// What one `/proc/PID/cgroup` says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Home {
    pub slurm: Option<SlurmGroup>,
    pub container: Option<String>,
    pub pod: Option<String>,
    /// The innermost. A service's name is without its ending.
    pub unit: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SlurmGroup {
    Job {
        name: JobName,
        is_extern: bool,
    },
    /// Of Slurm's own processes.
    Daemons,
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobName {
    Number(u32),
    /// From Slurm 26.05 on. Only the step daemon's title has the number.
    Opaque(String),
}

const SHOWN_DIGITS: usize = 12;

impl Home {
    pub fn of(memberships: &[u8]) -> Self {
        let memberships = String::from_utf8_lossy(memberships);
        let mut home = Self::default();
        for path in memberships.lines().filter_map(|line| line.splitn(3, ':').nth(2)) {
            let parts: Vec<&str> = path.split('/').collect();
            home.slurm = home.slurm.or_else(|| slurm_group(&parts));
            home.container = home.container.or_else(|| parts.iter().rev().find_map(|part| container(part)));
            home.pod = home.pod.or_else(|| parts.iter().find_map(|part| pod(part)));
            let unit = |part: &&str| {
                part.strip_suffix(".service").or(part.ends_with(".scope").then_some(*part)).map(String::from)
            };
            home.unit = home.unit.or_else(|| parts.iter().rev().find_map(unit));
        }
        home
    }
}

fn slurm_group(parts: &[&str]) -> Option<SlurmGroup> {
    let is_v1 = |part: &str| part == "slurm" || part.starts_with("slurm_");
    let top = parts.iter().position(|part| is_v1(part) || part.ends_with("slurmstepd.scope"))?;
    let mut below = parts[top + 1..].iter().copied().skip_while(|part| part.starts_with("uid_"));
    let (job, step, side) = (below.next()?, below.next().unwrap_or_default(), below.next());
    let name = match job.strip_prefix("job_") {
        _ if job == "system" || side == Some("slurm") => return Some(SlurmGroup::Daemons),
        Some(digits) => JobName::Number(digits.parse().ok()?),
        None if step.starts_with("step_") => JobName::Opaque(job.to_owned()),
        None => return None,
    };
    Some(SlurmGroup::Job { name, is_extern: step == "step_extern" })
}

/// `ID`, `docker-ID.scope`, `cri-containerd-ID.scope`, `crio-ID`, `libpod-ID.scope`, or `SLICE:cri-containerd:ID`.
fn container(part: &str) -> Option<String> {
    let id = part.trim_end_matches(".scope").rsplit(['-', ':']).next()?;
    // A container's monitor runs beside it.
    let is_id = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) && !part.contains("conmon");
    is_id.then(|| id[..SHOWN_DIGITS].to_owned())
}

/// `podUID`, or `kubepods-burstable-podUID.slice` with `_` for `-`. A static pod's uid has no dashes.
fn pod(part: &str) -> Option<String> {
    let uid = part.rsplit_once("pod")?.1.split('.').next()?.replace('_', "-");
    ([32, 36].contains(&uid.len()) && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'))
        .then_some(uid)
}

/// The job in a step daemon's title, `slurmstepd: [7.0]`, and whether the step is the extern one.
pub fn titled(cmdline: &[u8]) -> Option<(u32, bool)> {
    let rest = cmdline.strip_prefix(b"slurmstepd: [")?;
    let (digits, step) = rest.split_at(rest.iter().position(|&byte| byte == b'.')?);
    Some((number(digits)?.try_into().ok()?, step.starts_with(b".extern")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtimes_layout_gives_its_container_and_its_pod() {
        let id = "0123456789ab".to_owned() + &"f".repeat(52);
        let uid = "5f1c0a52-7d3e-4b8a-9c11-0e6d2f4a8b37";
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for (path, has_container, has_pod) in [
            (format!("/docker/{id}"), true, false),
            (format!("/system.slice/docker-{id}.scope"), true, false),
            (format!("/machine.slice/libpod-{id}.scope/container"), true, false),
            (format!("/machine.slice/libpod-conmon-{id}.scope"), false, false),
            (format!("/kubepods/besteffort/pod{uid}/{id}"), true, true),
            (
                format!("/kubepods.slice/kubepods-burstable.slice/{slice}/cri-containerd-{id}.scope"),
                true,
                true,
            ),
            (format!("/system.slice/containerd.service/{slice}:cri-containerd:{id}"), true, true),
            (format!("/kubepods.slice/{slice}/crio-conmon-{id}.scope"), false, true),
            ("/user.slice/user-1000.slice/podcast.scope".into(), false, false),
        ] {
            let home = Home::of(format!("3:cpuset:/\n0::{path}\n").as_bytes());
            assert_eq!(home.container.as_deref(), has_container.then_some("0123456789ab"), "{path}");
            assert_eq!((home.pod.as_deref(), home.slurm), (has_pod.then_some(uid), None), "{path}");
        }
    }
}
