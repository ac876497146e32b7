//! An attempt's Slurm steps. Their tasks are children of `slurmstepd`, and may be on other nodes.

use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use relume_protocol::event::JobRef;

use super::clerk::Ask;
use super::family::Family;
use crate::process::Member;

/// It marks an attempt's tasks. `srun` passes on a name that begins so even under `--export=NONE`.
pub const MARK: &str = "SLURM_RELUME_ATTEMPT";
/// Looking for tasks reads all of /proc, so it gets rarer for as long as it finds no new ones.
const LOOK_EVERY: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(10));

pub fn is_srun(member: &Member) -> bool {
    member.stat.name == "srun"
}

pub struct Steps {
    pub clerk: Sender<Ask>,
    /// The allocation has other nodes.
    is_spread: bool,
    mark: String,
    /// The attempt has been seen to have an `srun`.
    pub has_any: bool,
    /// Slurm has sent the attempt's tasks a TERM. To some programs a second one means: stop without saving.
    pub have_had_term: bool,
    looked: Instant,
    rest: Duration,
}

impl Steps {
    pub fn new(clerk: Sender<Ask>, is_spread: bool) -> Self {
        Self {
            clerk,
            is_spread,
            mark: String::new(),
            has_any: false,
            have_had_term: false,
            looked: Instant::now(),
            rest: LOOK_EVERY.0,
        }
    }

    /// Returns its value for [`MARK`].
    pub fn attempt_started(&mut self, about: &JobRef) -> String {
        self.mark = format!("{}.{}", about.job_id, about.attempt);
        self.has_any = false;
        self.have_had_term = false;
        self.rest = LOOK_EVERY.0;
        self.mark.clone()
    }

    /// Adds this node's tasks to the family, and returns them all if they have changed.
    pub fn look(&mut self, family: &Family, is_urgent: bool) -> Option<Vec<u32>> {
        if !is_urgent && self.looked.elapsed() < self.rest {
            return None;
        }
        self.has_any |= family.members().iter().any(is_srun);
        let tasks = self.has_any.then(|| family.adopt_tasks(MARK, &self.mark)).flatten();
        self.rest = if tasks.is_some() { LOOK_EVERY.0 } else { (2 * self.rest).min(LOOK_EVERY.1) };
        self.looked = Instant::now();
        tasks
    }

    /// Has Slurm signal the tasks if some may be on other nodes. Returns the processes that are left to signal here.
    ///
    /// `srun` is never among those: it answers TERM by killing its tasks.
    pub fn signal(&self, family: &Family, mut members: Vec<Member>, signal: i32) -> Vec<Member> {
        members.retain(|member| !is_srun(member));
        let sruns: Vec<u32> = family.members().into_iter().filter(is_srun).map(|srun| srun.pid).collect();
        let is_repeated = self.have_had_term && signal == libc::SIGTERM;
        let goes_through_slurm = self.is_spread && !sruns.is_empty();
        if goes_through_slurm && !is_repeated {
            let _ = self.clerk.send(Ask::Signal { sruns, signal });
        }
        if goes_through_slurm || is_repeated {
            let in_steps = family.in_steps();
            members.retain(|member| in_steps.iter().all(|task| task.pid != member.pid));
        }
        members
    }
}
