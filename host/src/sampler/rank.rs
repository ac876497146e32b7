//! A process as a rank of a parallel launch.

use super::profile::Profile;
use crate::environ::{self, Environs, Lookup};
use crate::procfs::Proc;

#[derive(Default)]
pub struct Rank {
    lookup: Option<Lookup<(Option<u32>, Option<u64>)>>,
    pub number: Option<u32>,
    pub world: Option<u64>,
    pub profile: Profile,
}

impl Rank {
    /// An exec brings a new environment and new code. What is known stands until the new answer is in.
    pub fn after_exec(self) -> Self {
        Self { lookup: None, profile: Profile::default(), ..self }
    }

    pub fn look_up(&mut self, proc: &Proc, pid: u32, environs: &Environs) {
        if self.lookup.is_none() {
            let uid = proc.owner(pid).unwrap_or(0);
            self.lookup = environs.ask(pid, move |environ| {
                let rank = environ::rank(environ);
                (rank, rank.and_then(|_| environ::world(environ, uid)))
            });
        }
        if let Some(answer) = self.lookup.as_ref().and_then(|lookup| lookup.get()) {
            (self.number, self.world) = *answer;
        }
    }
}
