//! The processes of the current attempt.
//!
//! The runner is their subreaper, so none can leave by forking twice: they are exactly its descendants, less those
//! that it had before it started the job, such as the `tee` of a shell's process substitution. Under Slurm,
//! the tasks that it has adopted count as its children.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use relume_protocol::job_file::Target;
use relume_protocol::sample::ProcessKey;
use rustix::process::{WaitId, WaitIdOptions};

use crate::process::{Member, descendants, everyone, marked};
use crate::procfs::{Proc, Stat};
use crate::roles::Roles;

/// Device and inode.
pub type FileId = (u64, u64);

/// What the job's processes are writing.
#[derive(Clone, Debug, Default)]
pub struct Writes {
    pub open: HashSet<FileId>,
    /// Since the attempt began. `None` if that cannot be read, or some of its processes are elsewhere.
    pub bytes: Option<u64>,
    /// Some node of the job has not said which files it has open.
    pub is_partial: bool,
    /// On all its nodes, if it has several.
    pub ranks: Option<usize>,
}

#[derive(Clone, Default)]
pub struct ProcessTree(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    strangers: HashSet<ProcessKey>,
    /// Pids with their inodes in /proc. No process becomes our descendant later, so these are not read again.
    outsiders: HashSet<(u32, u64)>,
    tasks: HashSet<ProcessKey>,
}

/// It takes one system call, where a look through /proc takes three for each process on the node.
fn has_no_child() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    matches!(rustix::process::waitid(WaitId::All, options), Err(rustix::io::Errno::CHILD))
}

impl ProcessTree {
    pub fn found() -> io::Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let processes = Self::default();
        let strangers = processes.members().iter().map(Member::key).collect();
        crate::lock(&processes.0).strangers = strangers;
        Ok(processes)
    }

    /// Starts a child that is no part of the job.
    pub fn spawn_stranger(&self, command: &mut Command) -> io::Result<Child> {
        let (mut known, mut proc) = (crate::lock(&self.0), Proc::host());
        let child = command.spawn()?;
        known.strangers.retain(|&(pid, start)| proc.stat(pid).is_some_and(|stat| stat.start_ticks == start));
        known.strangers.extend(proc.stat(child.id()).map(|stat| (child.id(), stat.start_ticks)));
        Ok(child)
    }

    /// Takes in this user's children of `slurmstepd` that have this variable. Returns their pids, if they have changed.
    pub fn adopt_tasks(&self, name: &'static str, value: &str) -> Option<Vec<u32>> {
        let mut members = everyone();
        let daemons: HashSet<u32> =
            members.iter().filter(|it| it.stat.name == "slurmstepd").map(|it| it.pid).collect();
        members.retain(|member| daemons.contains(&member.stat.parent));
        let tasks = marked(members, rustix::process::geteuid().as_raw(), &[(name.into(), value.into())]);
        let keys: HashSet<_> = tasks.iter().map(Member::key).collect();
        let mut known = crate::lock(&self.0);
        if keys.is_subset(&known.tasks) {
            return None;
        }
        known.tasks = keys;
        known.outsiders = HashSet::new();
        Some(tasks.iter().map(|task| task.pid).collect())
    }

    /// Takes in any of this user's processes that have all these variables, whoever their parents are. Returns the pids of
    /// all that it has taken in, if there are new ones.
    pub fn adopt_marked(&self, marks: &[(String, String)]) -> Option<Vec<u32>> {
        let own: HashSet<_> = self.members().iter().map(Member::key).collect();
        let mut found = everyone();
        let strangers = crate::lock(&self.0).strangers.clone();
        found.retain(|member| !own.contains(&member.key()) && !strangers.contains(&member.key()));
        let mut found = marked(found, rustix::process::geteuid().as_raw(), marks);
        let pids: HashSet<_> = found.iter().map(|member| member.pid).collect();
        found.retain(|member| !pids.contains(&member.stat.parent));
        if found.is_empty() {
            return None;
        }
        let mut known = crate::lock(&self.0);
        known.tasks.retain(|task| own.contains(task));
        known.tasks.extend(found.iter().map(Member::key));
        known.outsiders = HashSet::new();
        Some(known.tasks.iter().map(|(pid, _)| *pid).collect())
    }

    /// The adopted tasks, and their descendants.
    pub fn in_steps(&self) -> Vec<Member> {
        let mut members = self.members();
        let (known, mut pids) = (crate::lock(&self.0), HashSet::new());
        members.retain(|it| {
            (known.tasks.contains(&it.key()) || pids.contains(&it.stat.parent)) && pids.insert(it.pid)
        });
        members
    }

    /// Parents come before their children. Zombies are among them until they are reaped.
    pub fn members(&self) -> Vec<Member> {
        let mut proc = Proc::host();
        let Known { strangers, outsiders, tasks } = &mut *crate::lock(&self.0);
        if tasks.is_empty() && has_no_child() {
            return Vec::new();
        }
        let (known, unknown): (Vec<_>, Vec<_>) =
            proc.numbered_inodes("").partition(|it| outsiders.contains(it));
        let mut inodes: HashMap<u32, u64> = unknown.into_iter().collect();
        let mut children: HashMap<u32, Vec<Member>> = HashMap::new();
        for member in inodes.keys().filter_map(|&pid| Some(Member { pid, stat: proc.stat(pid)? })) {
            if !strangers.contains(&member.key()) {
                let parent =
                    if tasks.contains(&member.key()) { std::process::id() } else { member.stat.parent };
                children.entry(parent).or_default().push(member);
            }
        }
        let members = descendants(&mut children, vec![std::process::id()]);
        // One whose parent has just gone may be on its way to us, so only those below an outsider are known to be.
        let others = descendants(&mut children, known.iter().map(|&(pid, _)| pid).chain([0]).collect());
        if outsiders.len() > 2 * known.len() {
            *outsiders = known.into_iter().collect();
        }
        outsiders.extend(others.iter().filter_map(|other| inodes.remove_entry(&other.pid)));
        members
    }

    /// Whether every process is stopped, as after Ctrl-Z or `scontrol suspend`.
    pub fn is_suspended(&self, root: u32) -> bool {
        let is_stopped = |stat: &Stat| matches!(stat.state, b'T' | b't');
        Proc::host().stat(root).is_some_and(|stat| is_stopped(&stat))
            && self.members().iter().all(|member| is_stopped(&member.stat) || member.stat.state == b'Z')
    }

    pub fn writes(&self) -> Writes {
        let members = self.members();
        let files = open_for_writing(&members).filter_map(|link| std::fs::metadata(link).ok());
        let open = files.map(|file| (file.dev(), file.ino())).collect();
        Writes { open, bytes: bytes_written(&members), ..Writes::default() }
    }

    /// Another host knows a shared file under another device number, so it is told of paths.
    pub fn written_paths(&self) -> Vec<PathBuf> {
        let members = self.members();
        let files = open_for_writing(&members).filter(|link| link.is_file());
        let paths: HashSet<_> = files.filter_map(|link| link.read_link().ok()).collect();
        paths.into_iter().collect()
    }

    /// The processes that a request for a checkpoint goes to.
    pub fn addressees(&self, root: u32, to: Target) -> Vec<Member> {
        let mut members = self.members();
        members.retain(|member| member.stat.state != b'Z');
        // `srun` would pass the signal on to its tasks, whether or not they are ranks and have a handler.
        if to == Target::Command && !members.iter().any(|member| member.pid == root && member.is_srun()) {
            members.retain(|member| member.pid == root);
            return members;
        }
        let roles = Roles::of(&members);
        if to == Target::Command {
            roles.tasks
        } else {
            roles.ranks.into_iter().map(|(_, rank)| rank).collect()
        }
    }
}

/// The links in /proc of their descriptors.
fn open_for_writing(members: &[Member]) -> impl Iterator<Item = PathBuf> {
    let links = |member: &Member| {
        std::fs::read_dir(format!("/proc/{}/fd", member.pid)).into_iter().flatten().flatten()
    };
    // The link's own mode tells how the file was opened.
    let is_written =
        |link: &std::fs::DirEntry| link.metadata().is_ok_and(|it| it.permissions().mode() & 0o200 != 0);
    members.iter().flat_map(links).filter(is_written).map(|link| link.path())
}

/// A process that is reaped adds its counters to its parent's, so the sum holds only if none went while it was taken.
fn bytes_written(members: &[Member]) -> Option<u64> {
    let mut proc = Proc::host();
    let mut sum = 0;
    for member in members {
        // `wchar` misses what is written through a mapping, and `write_bytes` what goes to a tmpfs.
        let io: procfs_core::process::Io = proc.parse(&format!("{}/io", member.pid))?;
        sum += io.wchar.max(io.write_bytes);
    }
    let writes_elsewhere = |member: &Member| member.is_srun() || member.stat.name == "ssh";
    let are_all_here =
        members.iter().all(|member| !writes_elsewhere(member) && proc.stat(member.pid).is_some());
    (are_all_here && !members.is_empty()).then_some(sum)
}
