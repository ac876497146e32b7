//! The part of the shell that depends on where the job runs.

use std::sync::mpsc::Sender;
use std::time::Instant;

use relume_protocol::id::NodeName;

use crate::checkpoint::copier::Copier;
use crate::site::claim::ClaimRequest;
use crate::site::heartbeat::Assurance;
use crate::slurm::client::SlurmQuery;
use crate::slurm::steps::Steps;
use crate::supervisor::Effect;

/// The threads that speak with what is around the job.
pub enum Surroundings {
    Local,
    Slurm(Steps),
    Site { placement: u32, claims: Sender<ClaimRequest>, copier: Copier, heard_by_site: Assurance },
}

impl Surroundings {
    pub fn steps(&self) -> Option<&Steps> {
        if let Self::Slurm(steps) = self { Some(steps) } else { None }
    }

    pub fn steps_mut(&mut self) -> Option<&mut Steps> {
        if let Self::Slurm(steps) = self { Some(steps) } else { None }
    }

    pub fn placement(&self) -> Option<u32> {
        if let Self::Site { placement, .. } = self { Some(*placement) } else { None }
    }

    /// The supervisor has these effects only in the place that they are for.
    pub fn perform(&mut self, effect: Effect, lost: &[NodeName]) {
        match (self, effect) {
            (Self::Site { claims, .. }, Effect::Claim(attempt)) => {
                drop(claims.send(ClaimRequest::Claim(attempt)))
            }
            (Self::Site { claims, .. }, Effect::Close(outcome)) => {
                drop(claims.send(ClaimRequest::Close(outcome)))
            }
            (Self::Site { copier, .. }, Effect::DeferCopy(defers)) => copier.defer_next(defers),
            (Self::Site { copier, .. }, Effect::Confirm(request)) => copier.confirm(request),
            (Self::Slurm(steps), Effect::SpareTasksTerm) => steps.have_had_term = true,
            (Self::Slurm(steps), Effect::Requeue { leaving }) => {
                steps.ask(SlurmQuery::Requeue { leaving, lost: lost.to_vec() })
            }
            (Self::Slurm(steps), Effect::ConsultSlurm) => steps.ask(SlurmQuery::Fate),
            (Self::Slurm(steps), Effect::AskAboutTerm) => steps.ask(SlurmQuery::Term(Instant::now())),
            (Self::Slurm(steps), Effect::Vet { order, leaving, could_stay }) => {
                steps.ask(SlurmQuery::Vet { order, leaving, could_stay })
            }
            _ => {}
        }
    }
}
