//! Which Slurm job a process is in: by its cgroup or, where that does not say, by the step daemon above it.

use std::collections::{BTreeMap, HashMap};

use relume_protocol::counters::ProcessCounter as C;
use relume_protocol::id::JobId;
use relume_protocol::sample::{JobSample, Phase, Process};

use super::home::{self, JobName, SlurmGroup};
use crate::environ::{Environs, Lookup};
use crate::procfs::Proc;

pub const STEP_DAEMON: &str = "slurmstepd";
/// Opaque names are never reused, so the numbers of old ones are only ballast.
const NAMES_KEPT: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Membership {
    #[default]
    Outside,
    /// It is below a step daemon whose title has not been read yet.
    Pending,
    Job {
        number: u32,
        uid: u32,
    },
}

impl Membership {
    pub fn job_id(self) -> Option<JobId> {
        if let Self::Job { number, uid } = self { Some(JobId::of_slurm(uid, number)) } else { None }
    }
}

/// What is above a process.
#[derive(Clone, Copy)]
pub enum Above {
    Daemon(Option<(u32, bool)>),
    Process(Membership),
}

/// A step daemon's title, which it sets some time after its start.
#[derive(Default)]
pub struct Title(Option<Lookup<Option<(u32, bool)>>>);

impl Title {
    /// Anyone can give a process that name, so it counts only for root's and our own.
    pub fn read(&mut self, proc: &Proc, pid: u32, environs: &Environs) -> Above {
        match self.0.as_ref().map(|lookup| lookup.get().copied()) {
            Some(None) => Above::Daemon(None),
            Some(Some(found @ Some(_))) => Above::Daemon(found),
            _ if proc
                .owner(pid)
                .is_some_and(|uid| uid == 0 || uid == rustix::process::geteuid().as_raw()) =>
            {
                self.0 = environs.ask_file(pid, "cmdline", home::titled);
                Above::Daemon(None)
            }
            _ => Above::Process(Membership::Outside),
        }
    }
}

#[derive(Default)]
pub struct SlurmJobs {
    numbers: HashMap<String, u32>,
}

impl SlurmJobs {
    /// A process that loses its parent stays in the job that it `was` in.
    pub fn place(
        &mut self,
        was: Membership,
        group: Option<&SlurmGroup>,
        above: Above,
        owner: impl FnOnce() -> Option<u32>,
    ) -> Membership {
        let inherited = match (was, above) {
            (Membership::Job { number, .. }, _) | (_, Above::Process(Membership::Job { number, .. })) => {
                Some((number, false))
            }
            (_, Above::Daemon(title)) => title,
            _ => None,
        };
        let found = match group {
            Some(SlurmGroup::Daemons) => return Membership::Outside,
            Some(SlurmGroup::Job { name: JobName::Number(number), is_extern }) => Some((*number, *is_extern)),
            Some(SlurmGroup::Job { name: JobName::Opaque(name), is_extern }) => {
                self.number_of(name, inherited.map(|it| it.0)).map(|number| (number, *is_extern))
            }
            None => inherited,
        };
        let Some((number, is_extern)) = found else {
            let may_be_told =
                group.is_some() || matches!(above, Above::Daemon(_) | Above::Process(Membership::Pending));
            return if may_be_told { Membership::Pending } else { Membership::Outside };
        };
        // A set-uid program stays in the job of whoever ran it.
        let is_same = |it: &Membership| matches!(it, Membership::Job { number: own, .. } if *own == number);
        let parents = if let Above::Process(it) = above { it } else { Membership::Outside };
        [was, parents].into_iter().find(is_same).unwrap_or_else(|| match owner() {
            // The extern step is held open by a `sleep` of root's.
            Some(uid) if uid != 0 || !is_extern => Membership::Job { number, uid },
            _ => Membership::Outside,
        })
    }

    fn number_of(&mut self, name: &str, inherited: Option<u32>) -> Option<u32> {
        self.numbers.get(name).copied().or_else(|| {
            if self.numbers.len() >= NAMES_KEPT {
                self.numbers.clear();
            }
            self.numbers.insert(name.to_owned(), inherited?);
            inherited
        })
    }
}

/// An account of each Slurm job that no runner gives one of.
pub fn unwrapped(processes: &[Process]) -> impl Iterator<Item = JobSample> {
    let mut jobs = BTreeMap::new();
    for process in processes.iter().filter(|process| process.identity.labels.slurm_job.is_some()) {
        let Some((id, number)) = process.identity.job.as_ref().and_then(|id| Some((id, id.slurm_job()?)))
        else {
            continue;
        };
        let job = jobs.entry(id).or_insert_with(|| JobSample {
            phase: Phase::Suspended,
            ..JobSample::starting(id.clone(), format!("slurm-{number}"), 1)
        });
        job.memory_limit_bytes = job.memory_limit_bytes.max(process.counters.get(C::GroupLimitBytes));
        if !process.is_stopped() && !process.is_zombie() {
            job.phase = Phase::Running;
        }
    }
    jobs.into_values()
}
