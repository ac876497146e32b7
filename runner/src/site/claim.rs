//! The threads that keep a runner's claim: they beat, look for a newer claim, and append to the job's log.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use relume_protocol::event::Outcome;
use relume_protocol::id;
use relume_store::Access;
use relume_store::fence::{Fence, FenceError, Log};

use super::heartbeat::{self, Assurance, BEAT_EVERY};
use crate::store_lease::StoreLease;
use crate::supervisor::Input;

/// For a job that was not submitted, where only a second `relume run` can claim it.
const LOOK_EVERY: Duration = Duration::from_secs(2);

pub enum ClaimRequest {
    Claim(u32),
    Close(Outcome),
}

/// Makes this runner the job's owner. Returns the number of earlier attempts, and how the job has ended if it has. One
/// whose `winner` has had its result kept ends here.
pub fn take_over(
    fence: &mut Fence<impl Log>,
    winner: Option<u32>,
) -> Result<(u32, Option<(Outcome, String)>), FenceError> {
    match (fence.take_over(), winner) {
        (Ok(attempt), None) => Ok((attempt - 1, None)),
        (Ok(_), Some(winner)) => {
            fence.finish(Outcome::Succeeded)?;
            Ok((
                0,
                Some((
                    Outcome::Succeeded,
                    format!("copy {winner} has finished first, and its result is kept"),
                )),
            ))
        }
        (Err(FenceError::Finished { outcome, attempts }), _) => {
            Ok((attempts, Some((outcome, "it had ended so under an earlier runner".into()))))
        }
        (Err(error), _) => Err(error),
    }
}

/// What the supervisor has asked of the job's log, and what it has been told of the store.
#[derive(Default)]
pub struct Claims {
    /// It is tried until the store takes it.
    pub pending: Option<ClaimRequest>,
    /// Why the last try has failed.
    failure: Option<FenceError>,
}

impl Claims {
    /// Appends what is pending, or else looks for a newer claim. Returns what the supervisor must hear.
    pub fn advance(&mut self, fence: &mut Fence<impl Log>) -> Vec<Input> {
        let (result, answer) = match self.pending {
            Some(ClaimRequest::Claim(attempt)) => (fence.claim(attempt), Some(Input::Claimed)),
            Some(ClaimRequest::Close(outcome)) => (fence.finish(outcome), Some(Input::Closed)),
            None => (fence.check(), None),
        };
        let was_failing = std::mem::replace(&mut self.failure, result.clone().err()).is_some();
        match result {
            Ok(()) => {
                self.pending = None;
                answer.into_iter().chain(was_failing.then_some(Input::Store(true))).collect()
            }
            Err(FenceError::Fenced(_)) => vec![Input::Fenced],
            Err(FenceError::Finished { .. }) if self.pending.is_none() => Vec::new(),
            Err(_) if was_failing => Vec::new(),
            Err(_) => vec![Input::Store(false)],
        }
    }
}

pub(crate) fn start(
    lease: Arc<StoreLease>,
    heard_by_site: Assurance,
    tell: impl Fn(Input) + Send + 'static,
) -> Sender<ClaimRequest> {
    let beating = lease.clone();
    heartbeat::start(0, vec![heard_by_site], move |count| beating.store.beat(beating.placement, count));
    let (requests, inbox) = channel();
    crate::spawn("claims", move || {
        let mut claims = Claims::default();
        loop {
            if let Ok(request) = inbox.recv_timeout(BEAT_EVERY) {
                claims.pending = Some(request);
            }
            let answers = claims.advance(&mut crate::lock(&lease.fence));
            for answer in answers {
                match (&answer, &claims.failure) {
                    (Input::Closed, _) => lease.close(),
                    (Input::Store(false), Some(error)) => {
                        tracing::warn!("{error}; the job runs on, and a restart would wait for the store")
                    }
                    _ => {}
                }
                let is_last = matches!(answer, Input::Closed | Input::Fenced);
                tell(answer);
                if is_last {
                    return;
                }
            }
        }
    });
    requests
}

/// The job's own state folder is the fence for `relume run`. It matters where the journal's lock does not reach
/// other hosts, and a file system that cannot create-if-absent leaves the lock alone on guard.
pub(crate) fn guard_folder(state: &Path, tell: impl Fn(Input) + Send + 'static) {
    let claim = || -> Result<_, FenceError> {
        let mut fence = Fence::open(Access::folder(state).open()?[0].below("log"), None, id::random())?;
        fence.take_over().map(|_| fence)
    };
    match claim() {
        Ok(mut fence) => drop(crate::spawn("claims", move || {
            while !matches!(fence.check(), Err(FenceError::Fenced(_))) {
                std::thread::sleep(LOOK_EVERY);
            }
            tell(Input::Fenced);
        })),
        Err(error) => tracing::debug!(%error, "the job's folder takes no claim"),
    }
}
