//! The processes of the current attempt.
//!
//! The runner is their subreaper, so none can leave by forking twice: they are exactly its descendants, less those
//! that it had before it started the job, such as the `tee` of a shell's process substitution. Under Slurm,
//! the tasks that it has adopted count as its children.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use relume_protocol::job_file::Target;
use relume_protocol::sample::ProcessKey;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal};

use super::steps::is_srun;
use crate::checkpoint::FileId;
use crate::sampler::environ::{self, Environs};
use crate::sampler::procfs::{Proc, Stat, fields};

/// How long a read of environments may take.
const PATIENCE: Duration = Duration::from_secs(2);

/// How long the processes of a killed runner's attempt may take to die.
const ORPHANS_WITHIN: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Member {
    pub pid: u32,
    pub stat: Stat,
}

#[derive(Clone, Default)]
pub struct Family(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    strangers: HashSet<ProcessKey>,
    /// Pids with their inodes in /proc. No process becomes our descendant later, so these are not read again.
    outsiders: HashSet<(u32, u64)>,
    tasks: HashSet<ProcessKey>,
}

fn everyone() -> Vec<Member> {
    let mut proc = Proc::host();
    proc.numbered("").into_iter().filter_map(|pid| Some(Member { pid, stat: proc.stat(pid)? })).collect()
}

/// Takes the descendants of `parents` out of `children`, parents first.
fn descendants(children: &mut HashMap<u32, Vec<Member>>, mut parents: Vec<u32>) -> Vec<Member> {
    let mut found = Vec::new();
    while let Some(parent) = parents.pop() {
        let below = children.remove(&parent).unwrap_or_default();
        parents.extend(below.iter().map(|member| member.pid));
        found.extend(below);
    }
    found
}

/// These processes and all that descend from them, parents first.
pub fn with_descendants(mut members: Vec<Member>) -> Vec<Member> {
    let mut children: HashMap<u32, Vec<Member>> = HashMap::new();
    let roots: Vec<u32> = members.iter().map(|member| member.pid).collect();
    for member in everyone().into_iter().filter(|member| !roots.contains(&member.pid)) {
        children.entry(member.stat.parent).or_default().push(member);
    }
    members.extend(descendants(&mut children, roots));
    members
}

impl Family {
    pub fn found() -> io::Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let family = Self::default();
        let strangers = family.members().iter().map(Member::key).collect();
        crate::lock(&family.0).strangers = strangers;
        Ok(family)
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
        let tasks = marked(members, rustix::process::geteuid().as_raw(), name, value);
        let keys: HashSet<_> = tasks.iter().map(Member::key).collect();
        let mut known = crate::lock(&self.0);
        if keys.is_subset(&known.tasks) {
            return None;
        }
        (known.tasks, known.outsiders) = (keys, HashSet::new());
        Some(tasks.iter().map(|task| task.pid).collect())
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

    pub fn files_being_written(&self) -> HashSet<FileId> {
        let mut files = HashSet::new();
        for member in self.members() {
            for link in std::fs::read_dir(format!("/proc/{}/fd", member.pid)).into_iter().flatten().flatten()
            {
                // The link's own mode tells how the file was opened.
                let is_written = link.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0);
                if is_written && let Ok(file) = std::fs::metadata(link.path()) {
                    files.insert((file.dev(), file.ino()));
                }
            }
        }
        files
    }

    /// The processes that a request for a checkpoint goes to. Children inherit a rank; the topmost holder is it.
    pub fn addressees(&self, root: u32, to: Target) -> Vec<Member> {
        let mut members = self.members();
        members.retain(|member| member.stat.state != b'Z');
        if to == Target::Command {
            // `srun` would pass the signal on to its tasks, whether or not they have a handler.
            let stands_for_tasks = members.iter().any(|member| member.pid == root && is_srun(member));
            let known = crate::lock(&self.0);
            members
                .retain(|it| if stands_for_tasks { known.tasks.contains(&it.key()) } else { it.pid == root });
            return members;
        }
        let pids = members.iter().map(|member| member.pid);
        let ranks: HashMap<u32, Option<u32>> =
            Environs::new(Proc::host().root()).ask_all(pids, PATIENCE, environ::rank).into_iter().collect();
        let rank = |pid| ranks.get(&pid).copied().flatten();
        members.retain(|member| rank(member.pid).is_some() && rank(member.pid) != rank(member.stat.parent));
        members
    }
}

/// Kills what a runner left behind when it was killed: the user's processes that have this variable. Fails with the
/// pid of one that does not end.
pub fn end_orphans(uid: u32, name: &'static str, value: &str) -> Result<(), u32> {
    let deadline = Instant::now() + ORPHANS_WITHIN;
    let mut orphans = orphans(uid, name, value);
    if !orphans.is_empty() {
        tracing::warn!("ending {} processes that a killed run of this job left behind", orphans.len());
    }
    while let Some(first) = orphans.first() {
        if Instant::now() > deadline {
            return Err(first.pid);
        }
        orphans.iter().for_each(|orphan| orphan.signal(libc::SIGKILL));
        std::thread::sleep(Duration::from_millis(20));
        orphans = self::orphans(uid, name, value);
    }
    Ok(())
}

fn orphans(uid: u32, name: &'static str, value: &str) -> Vec<Member> {
    // A process that CRIU restored has the variables of its first attempt, and its cradle those of this one.
    let mut members = with_descendants(marked(everyone(), uid, name, value));
    members.retain(|member| member.is_of(uid) && member.stat.state != b'Z');
    members
}

fn marked(mut members: Vec<Member>, uid: u32, name: &'static str, value: &str) -> Vec<Member> {
    members.retain(|member| member.is_of(uid));
    let value = value.to_owned();
    let is_the_jobs = move |text: &[u8]| environ::variable(text, name) == Some(value.as_bytes());
    let answers =
        Environs::new(Proc::host().root()).ask_all(members.iter().map(|m| m.pid), PATIENCE, is_the_jobs);
    members.retain(|member| answers.contains(&(member.pid, true)));
    members
}

impl Member {
    fn key(&self) -> ProcessKey {
        (self.pid, self.stat.start_ticks)
    }

    /// Whether it is this user's, and not the caller.
    fn is_of(&self, uid: u32) -> bool {
        let folder = std::fs::metadata(format!("/proc/{}", self.pid));
        self.pid != std::process::id() && folder.is_ok_and(|folder| folder.uid() == uid)
    }

    /// Whether the process catches the signal, or blocks it as one does to wait for it.
    pub fn handles(&self, signal: i32) -> bool {
        let mut proc = Proc::host();
        let status = proc.read(&format!("{}/status", self.pid)).unwrap_or_default();
        let mask = |word: &[u8]| u128::from_str_radix(str::from_utf8(word).ok()?, 16).ok();
        let [caught, blocked] =
            fields(status, ["SigCgt:", "SigBlk:"]).map(|word| word.and_then(mask).unwrap_or(0));
        // A shell blocks every signal for a moment around a fork, which says nothing of what it handles.
        let blocks_everything = blocked.count_ones() > 28;
        (caught | if blocks_everything { 0 } else { blocked }) >> (signal - 1) & 1 == 1
    }

    /// Signals this very process, and never another that has taken its pid since.
    pub fn signal(&self, signal: i32) {
        let (Some(pid), Some(signal)) = (Pid::from_raw(self.pid as i32), Signal::from_named_raw(signal))
        else {
            return;
        };
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty());
        if Proc::host().stat(self.pid).is_none_or(|stat| stat.start_ticks != self.stat.start_ticks) {
            return;
        }
        let sent = match pidfd {
            Ok(pidfd) => rustix::process::pidfd_send_signal(pidfd, signal),
            // Kernels before 5.3, and sandboxes that forbid the call.
            Err(_) => rustix::process::kill_process(pid, signal),
        };
        if let Err(error) = sent
            && error != Errno::SRCH
        {
            tracing::debug!(pid = self.pid, %error, "cannot signal a process");
        }
    }
}
