//! NVIDIA cards, through NVML, which is loaded at run time.
//!
//! Invariants:
//! - Any call into NVML may never return, so the sampler makes none. Each card has a thread that reads it, and another
//!   that waits for its Xids.
//! - A reading that has grown old is absent. A fault is remembered whatever becomes of the readings.

mod card;
mod nvml;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use relume_protocol::config;
use relume_protocol::counters::ProcessCounter as C;
use relume_protocol::sample::Sample;

use card::Card;
pub use nvml::{SurveyError, survey};

/// NVML's own figures change no faster.
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

type Cards = Mutex<Vec<Arc<Mutex<Card>>>>;

/// Its threads end when it is dropped, unless they are stuck.
pub struct Gpus {
    cards: Arc<Cards>,
    stale_after: Duration,
}

impl Gpus {
    pub fn start(interval: Duration, settings: config::Gpu) -> Self {
        let (cards, period) = (Arc::default(), interval.max(SHORTEST_PERIOD));
        let watch = nvml::Watch {
            cards: Arc::downgrade(&cards),
            period,
            application_xids: settings.application_xids,
        };
        crate::spawn("gpu", move || watch.start());
        Self { cards, stale_after: 3 * period + Duration::from_secs(2) }
    }

    /// Adds the cards to a sample, and to its processes what they use of them.
    pub fn describe(&self, sample: &mut Sample) {
        for card in crate::lock(&self.cards).iter() {
            let card = crate::lock(card);
            let (gpu, users) = card.account(Instant::now(), self.stale_after);
            for user in users {
                let Ok(at) = sample.processes.binary_search_by_key(&user.pid, |it| it.identity.pid) else {
                    continue;
                };
                let counters = &mut sample.processes[at].counters;
                counters.set(C::Gpus, Some(counters.get(C::Gpus).unwrap_or(0) | gpu.bit()));
                for (counter, value) in
                    [(C::GpuMemoryBytes, user.memory_bytes), (C::GpuBusyPercent, user.busy_percent)]
                {
                    counters.set(
                        counter,
                        counters.get(counter).into_iter().chain(value).reduce(u64::saturating_add),
                    );
                }
            }
            sample.gpus.push(gpu);
        }
        sample.gpus.sort_by(|a, b| a.uuid.cmp(&b.uuid));
    }
}
