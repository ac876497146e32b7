//! A submitted job's runner towards the store: the real fence and claim rules, with a model of the copies.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use relume_protocol::command::Start;
use relume_runner::checkpoint::CopyError;
use relume_runner::site::claim::{self, ClaimRequest, Claims};
use relume_runner::supervisor::{Effect, Input, Place, Placed};
use relume_store::Store;
use relume_store::fence::{Fence, FenceError, StoredSet};

use super::Net;
use super::store::Route;

pub struct Stay {
    pub placement: u32,
    pub fence: Fence<Route>,
    /// The step of the newest checkpoint, until that is in the store.
    pub uncopied: Option<u64>,
    store_back_at: Rc<Cell<Duration>>,
    copies: u64,
    claims: Claims,
    unanswered_confirms: Vec<u64>,
}

impl Stay {
    /// With a `winner`, it keeps that copy's result and runs nothing. Also returns the job's place, and its attempts so far.
    pub(super) fn claim(
        net: &mut Net,
        Start { about, placement, action, .. }: Start,
        winner: Option<u32>,
        store_back_at: &Rc<Cell<Duration>>,
    ) -> Result<(Self, Place, u32), FenceError> {
        if let Some(winner) = winner {
            net.checks.result_kept(&about.job_id, winner);
        }
        let route = Route {
            store: net.store.clone(),
            back_at: store_back_at.clone(),
            job: about.job_id,
            has_written: false,
        };
        let mut fence = Fence::open(route, Some(placement), net.random.u64(1..))?;
        let (attempts, finished) = claim::take_over(&mut fence, winner)?;
        let stay = Self {
            placement,
            fence,
            uncopied: None,
            store_back_at: store_back_at.clone(),
            copies: 0,
            claims: Claims::default(),
            unanswered_confirms: Vec::new(),
        };
        Ok((stay, Place::Site(Placed { placement, action, finished }), attempts))
    }

    pub(super) fn reaches_store(&self, net: &Net) -> bool {
        net.store.borrow().is_up() && net.now >= self.store_back_at.get()
    }

    pub fn perform(&mut self, effect: Effect) {
        match effect {
            Effect::Claim(attempt) => self.claims.pending = Some(ClaimRequest::Claim(attempt)),
            Effect::Close(outcome) => self.claims.pending = Some(ClaimRequest::Close(outcome)),
            Effect::Confirm(request) => self.unanswered_confirms.push(request),
            _ => {}
        }
    }

    pub(super) fn tick(&mut self, net: &mut Net, is_second: bool) -> Vec<Input> {
        let mut inputs = Vec::new();
        if let Some(copied) = self.copy(net) {
            inputs.extend(
                self.unanswered_confirms.drain(..).map(|request| Input::Confirmed(request, copied.clone())),
            );
        }
        if is_second || self.claims.pending.is_some() {
            inputs.extend(self.claims.advance(&mut self.fence));
        }
        inputs
    }

    /// `None` while a copy is under way.
    fn copy(&mut self, net: &mut Net) -> Option<Result<(), CopyError>> {
        let Some(step) = self.uncopied else { return Some(Ok(())) };
        if net.random.u8(..3) > 0 {
            return None;
        }
        self.copies += 1;
        let name = Store::set_name(self.placement, self.copies);
        let committed =
            self.fence.commit(&StoredSet { name, step: Some(step), ..StoredSet::default() }, None);
        if committed.is_ok() {
            self.uncopied = None;
        }
        Some(committed.map_err(CopyError::from))
    }
}
