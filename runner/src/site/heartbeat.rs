//! When a runner or a helper writes its heartbeat to the store.
//!
//! The heartbeat is read only once its node is in doubt, to learn whether the job is alive all the same. So it rests while
//! the node's agent keeps saying that the site hears it, and an undisturbed job writes it once.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use relume_store::StoreError;

pub const BEAT_EVERY: Duration = Duration::from_secs(1);
/// The heartbeat goes on within a second more, and the controller watches it for 6 s.
pub const ASSURED_FOR: Duration = Duration::from_millis(2500);

/// When word last came that someone hears this process by another way.
#[derive(Clone, Default)]
pub struct Assurance(Arc<Mutex<Option<Instant>>>);

impl Assurance {
    pub fn renew(&self) {
        *crate::lock(&self.0) = Some(Instant::now());
    }

    fn holds(&self) -> bool {
        crate::lock(&self.0).is_some_and(|at| at.elapsed() < ASSURED_FOR)
    }
}

/// Beats from `first` on, and rests while all `assurances` hold. It has a thread to itself: it must stop only if the
/// process has, or has lost the store.
pub(super) fn start(
    first: u64,
    assurances: Vec<Assurance>,
    beat: impl Fn(u64) -> Result<(), StoreError> + Send + 'static,
) {
    crate::spawn("heartbeat", move || {
        // A heartbeat that is not there at all is no witness, so the first must arrive.
        let mut is_written = false;
        for count in first.. {
            if !is_written || !assurances.iter().all(Assurance::holds) {
                is_written |= beat(count).is_ok();
            }
            std::thread::sleep(BEAT_EVERY);
        }
    });
}
