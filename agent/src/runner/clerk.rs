//! The thread that speaks with Slurm for a runner, so that a controller that is slow or down holds up nothing else.
//!
//! It answers in the order of the questions: what Slurm says of a TERM always comes before the attempt's end.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use relume_protocol::id::NodeName;

use super::life::Input;
use crate::sampler::procfs::Proc;
use crate::slurm::{Allocation, Fate};

/// A limit can be changed, and a preemption brings the end forward. Thousands of jobs may be asking.
const POLL_EVERY: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(300));
const STEP_POLL: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(10));

pub enum Ask {
    /// The runner has had a TERM. Slurm sends that for a preemption and for a cancel alike.
    Term,
    /// No process of the attempt is left here. Once none of its steps is either, the answer is this input.
    Clear {
        emptied: Input,
        has_steps: bool,
    },
    /// For the steps of these `srun`s.
    Signal {
        sruns: Vec<u32>,
        signal: i32,
    },
    /// Whether the job could do without the node. The answer is [`Input::Vetted`], and then this input.
    Vet {
        order: Input,
        leaving: NodeName,
        could_stay: bool,
    },
    Requeue {
        leaving: Option<NodeName>,
    },
}

struct Clerk<T> {
    allocation: Allocation,
    /// relume's name for this node.
    node: NodeName,
    tell: T,
    poll_at: Instant,
    is_failing: bool,
}

/// `polls` if the job's end time is of use.
pub fn start(
    allocation: Allocation,
    node: NodeName,
    polls: bool,
    tell: impl Fn(Input) + Send + 'static,
) -> Sender<Ask> {
    let (asks, inbox) = channel();
    let clerk = Clerk { allocation, node, tell, poll_at: Instant::now(), is_failing: !polls };
    crate::spawn("slurm", move || clerk.run(&inbox, polls));
    asks
}

impl<T: Fn(Input)> Clerk<T> {
    fn run(mut self, inbox: &Receiver<Ask>, polls: bool) {
        loop {
            let wait =
                if polls { self.poll_at.saturating_duration_since(Instant::now()) } else { POLL_EVERY.1 };
            match inbox.recv_timeout(wait) {
                Ok(ask) => self.answer(ask, inbox),
                Err(RecvTimeoutError::Timeout) if polls => drop(self.consult()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn answer(&mut self, ask: Ask, inbox: &Receiver<Ask>) {
        match ask {
            Ask::Term => {
                // To some programs a second TERM means: stop without saving.
                let reached_job = matches!(
                    self.consult(),
                    Some(Fate::Requeued | Fate::Ended | Fate::Preempted(Duration::ZERO))
                );
                (self.tell)(Input::Signalled { signal: libc::SIGTERM, reached_job });
            }
            Ask::Clear { emptied, has_steps } => {
                self.end_steps(has_steps, inbox);
                self.consult();
                (self.tell)(emptied);
            }
            Ask::Signal { sruns, signal } => {
                let steps = self.allocation.steps(|pid| sruns.contains(&pid));
                if let Err(cause) =
                    steps.and_then(|it| it.iter().try_for_each(|step| self.allocation.signal(step, signal)))
                {
                    tracing::warn!("cannot signal the job's tasks: {cause}");
                }
            }
            Ask::Vet { order, leaving, could_stay } => {
                let objection = self.allocation.exclusions(self.slurm_name(&leaving), could_stay).err();
                (self.tell)(Input::Vetted(objection));
                (self.tell)(order);
            }
            Ask::Requeue { leaving } => {
                match self.allocation.requeue(leaving.as_ref().map(|node| self.slurm_name(node))) {
                    Ok(Some(fate)) => (self.tell)(Input::Slurm(fate)),
                    result => (self.tell)(Input::Requeued(result.map(drop))),
                }
            }
        }
    }

    fn slurm_name<'a>(&'a self, node: &'a NodeName) -> &'a str {
        self.allocation.node.as_deref().filter(|_| *node == self.node).unwrap_or(node.as_str())
    }

    fn consult(&mut self) -> Option<Fate> {
        let fate = self.allocation.fate();
        let wait = match &fate {
            Ok(Fate::Runs(Some((left, _)))) => *left / 4,
            Ok(_) => POLL_EVERY.1,
            Err(_) => 4 * POLL_EVERY.0,
        };
        self.poll_at = Instant::now() + wait.clamp(POLL_EVERY.0, POLL_EVERY.1);
        match &fate {
            Ok(fate) => (self.tell)(Input::Slurm(*fate)),
            Err(cause) if !self.is_failing => {
                tracing::warn!("Slurm does not say when the job must end ({cause}); the job runs on")
            }
            Err(_) => {}
        }
        self.is_failing = fate.is_err();
        fate.ok()
    }

    /// A step outlives an `srun` that was killed, and the next one would run beside it. Unless the attempt is known to
    /// have had steps, a Slurm that does not answer is not waited for.
    fn end_steps(&mut self, has_steps: bool, inbox: &Receiver<Ask>) {
        let mut wait = STEP_POLL.0;
        loop {
            match self.allocation.steps(|srun| Proc::host().stat(srun).is_none()) {
                Ok(steps) if steps.is_empty() => return,
                Ok(steps) => steps.iter().for_each(|step| drop(self.allocation.signal(step, libc::SIGKILL))),
                Err(_) if !has_steps => return,
                Err(cause) if wait == STEP_POLL.0 => {
                    tracing::warn!("{cause}; no attempt starts until the last one's step is known to be gone")
                }
                Err(_) => {}
            }
            if let Ok(ask) = inbox.recv_timeout(wait) {
                self.answer(ask, inbox);
            }
            wait = (2 * wait).min(STEP_POLL.1);
        }
    }
}
