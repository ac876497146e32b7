//! A cgroup that holds a job to its CPUs and its memory, where this process may make one.
//!
//! Under cgroup v1 it is made below the process's own. Under v2 a cgroup with processes can have no children with limits.
//! So a process that is alone in its own, as a launcher leaves it, gets its limits there, and any other gets a new cgroup
//! beside its own.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::sampler::cgroup::{Group, MOUNT};

const PERIOD_MICROS: u64 = 100_000;

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Cpus(u32),
    MemoryBytes(u64),
}

#[derive(Debug, thiserror::Error)]
pub enum ConfinementError {
    #[error("this node has no cgroups for that")]
    NoCgroups,
    #[error("cannot write {path:?}: {cause}")]
    Refused { path: PathBuf, cause: io::Error },
}

impl Limit {
    fn controller(self) -> &'static str {
        match self {
            Self::Cpus(_) => "cpu",
            Self::MemoryBytes(_) => "memory",
        }
    }

    /// Each file, and what goes into it.
    fn settings(self, is_v2: bool) -> Vec<(&'static str, String)> {
        let quota = |cpus| u64::from(cpus) * PERIOD_MICROS;
        match (self, is_v2) {
            (Self::Cpus(cpus), true) => vec![("cpu.max", format!("{} {PERIOD_MICROS}", quota(cpus)))],
            (Self::Cpus(cpus), false) => vec![
                ("cpu.cfs_period_us", PERIOD_MICROS.to_string()),
                ("cpu.cfs_quota_us", quota(cpus).to_string()),
            ],
            (Self::MemoryBytes(bytes), true) => vec![("memory.max", bytes.to_string())],
            (Self::MemoryBytes(bytes), false) => vec![("memory.limit_in_bytes", bytes.to_string())],
        }
    }
}

/// A process and its cgroups, as they were before it had limits.
pub struct Confinement {
    pid: u32,
    memberships: Vec<u8>,
    mount: PathBuf,
    name: String,
}

fn refused(path: &Path) -> impl FnOnce(io::Error) -> ConfinementError {
    move |cause| ConfinementError::Refused { path: path.to_owned(), cause }
}

fn write(path: &Path, text: &str) -> Result<(), ConfinementError> {
    fs::write(path, text).map_err(refused(path))
}

impl Confinement {
    /// Of this process. `mark` tells the job from all others.
    pub fn own(mark: &str) -> Self {
        let memberships = fs::read("/proc/self/cgroup").unwrap_or_default();
        Self { pid: std::process::id(), memberships, mount: MOUNT.into(), name: format!("relume-{mark}") }
    }

    /// The process's own cgroup, and the one in which a new one is made.
    fn groups(&self, controller: &str) -> Option<(Group, Group)> {
        let lineage = Group::lineage(&self.memberships, &self.mount, controller);
        let own = lineage.first()?.clone();
        let parent = if own.is_v2 { lineage.get(1).unwrap_or(&own) } else { &own }.clone();
        parent.folder.join("cgroup.procs").exists().then_some((own, parent))
    }

    /// Puts the limit on the process, and on all that it starts from now on.
    pub fn impose(&self, limit: Limit) -> Result<(), ConfinementError> {
        let (own, parent) = self.groups(limit.controller()).ok_or(ConfinementError::NoCgroups)?;
        let members = fs::read_to_string(own.folder.join("cgroup.procs")).unwrap_or_default();
        let is_alone = own.is_v2 && members.trim() == self.pid.to_string();
        let folder = if is_alone { own.folder } else { parent.folder.join(&self.name) };
        if own.is_v2 {
            write(&parent.folder.join("cgroup.subtree_control"), &format!("+{}", limit.controller()))?;
        }
        fs::create_dir_all(&folder).map_err(refused(&folder))?;
        limit
            .settings(own.is_v2)
            .into_iter()
            .try_for_each(|(file, text)| write(&folder.join(file), &text))?;
        write(&folder.join("cgroup.procs"), &self.pid.to_string())
    }

    /// Removes the cgroups that a child of this process has made under the same mark, unless they still have processes.
    pub fn clear(&self) {
        for (_, parent) in ["cpu", "memory"].into_iter().filter_map(|controller| self.groups(controller)) {
            let _ = fs::remove_dir(parent.folder.join(&self.name));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives the tree after both limits, and whether they were taken.
    fn confined(memberships: &str, files: &[(&str, &str)]) -> (tempfile::TempDir, bool) {
        let tree = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(tree.path().join(name).parent().unwrap()).unwrap();
            fs::write(tree.path().join(name), text).unwrap();
        }
        let confinement = Confinement {
            pid: 7,
            memberships: memberships.into(),
            mount: tree.path().into(),
            name: "job".into(),
        };
        let are_taken =
            [Limit::Cpus(2), Limit::MemoryBytes(4096)].into_iter().all(|it| confinement.impose(it).is_ok());
        (tree, are_taken)
    }

    fn read(tree: &tempfile::TempDir, name: &str) -> String {
        fs::read_to_string(tree.path().join(name)).unwrap_or_default()
    }

    #[test]
    fn under_v2_a_job_gets_a_cgroup_beside_its_agents_and_the_agent_gets_no_limit() {
        let (tree, _) = confined(
            "0::/system.slice/agent.service\n",
            &[("system.slice/cgroup.procs", ""), ("system.slice/agent.service/cgroup.procs", "5\n7\n")],
        );
        let found = ["job/cpu.max", "job/memory.max", "job/cgroup.procs", "agent.service/memory.max"];
        assert_eq!(
            found.map(|name| read(&tree, &format!("system.slice/{name}"))),
            ["200000 100000", "4096", "7", ""]
        );
    }

    #[test]
    fn under_v2_a_job_stays_in_the_scope_that_a_launcher_made_for_it() {
        let (tree, _) =
            confined("0::/run.scope\n", &[("cgroup.procs", ""), ("run.scope/cgroup.procs", "7\n")]);
        assert_eq!(read(&tree, "run.scope/memory.max"), "4096");
        assert!(!tree.path().join("job").exists());
    }

    #[test]
    fn under_v1_the_limits_of_the_agents_cgroup_still_hold() {
        let (tree, _) = confined(
            "4:memory:/a\n1:cpu,cpuacct:/\n",
            &[("memory/a/cgroup.procs", "7\n"), ("cpu/cgroup.procs", "")],
        );
        assert_eq!(
            ["memory/a/job/memory.limit_in_bytes", "cpu/job/cpu.cfs_quota_us"].map(|it| read(&tree, it)),
            ["4096", "200000"]
        );
    }

    #[test]
    fn without_cgroups_nothing_is_made() {
        let (tree, are_taken) = confined("0::/\n", &[]);
        assert!(!are_taken && tree.path().read_dir().unwrap().count() == 0);
    }
}
