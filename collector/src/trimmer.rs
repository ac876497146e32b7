//! The thread that trims the journal from time to time, while this collector is the controller.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::journal::trim::trim;
use crate::{Shared, lock};

/// Within the journal's age. Each leaves a snapshot in the topic until that is as old.
const TRIMS: u32 = 10;
/// After a start or a failure.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub fn start(shared: Arc<Shared>, age: Duration) -> std::io::Result<()> {
    let every = (age / TRIMS).max(Duration::from_secs(1));
    let work = move || {
        let mut wait = every.min(LONGEST_WAIT);
        while !shared.bus.is_closed() {
            std::thread::sleep(std::mem::replace(&mut wait, every.min(LONGEST_WAIT)));
            let is_leading = lock(&shared.controller).is_leading();
            let trimmed = is_leading
                .then(|| trim(&shared.bus, &shared.journal, &shared.taught, Timestamp::now() - age));
            if let Some(Ok(())) = trimmed {
                wait = every;
            }
            let failure =
                trimmed.and_then(Result::err).map(|error| format!("The journal cannot be trimmed: {error}."));
            lock(&shared.troubles).trimming = failure.inspect(|failure| tracing::warn!("{failure}"));
        }
    };
    crate::spawn("trimmer", work).map(drop)
}
