//! The table `usage` of a made-up month, as a collector leaves it.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use relume_analytics::usage::{Amount, Attempt, Totals, Use};
use relume_collector::history::Ledger;
use relume_protocol::id::JobId;

use crate::Outcome;

const DAYS: i64 = 30;
const USERS: u64 = 200;
/// Each node runs so many jobs at once, each for so many hours.
const JOBS: u64 = 4;
const JOB_HOURS: i64 = 4;

pub fn write(nodes: u64, history: &Path) -> Outcome {
    let (ledger, now, mut random) = (Ledger::open(history), Timestamp::now(), fastrand::Rng::with_seed(1));
    for hour in 1..=24 * DAYS {
        let (time, mut rows) = (now - SignedDuration::from_hours(24 * DAYS - hour), Vec::new());
        for (node, slot) in (0..nodes).flat_map(|node| (0..=JOBS).map(move |slot| (node, slot))) {
            let number = ((hour / JOB_HOURS) as u64 * nodes + node) * JOBS + slot;
            let job = || Attempt {
                job_id: JobId::new(1000 + (number % USERS) as u32, number << 16),
                number: 1,
                job: format!("job{}", number % 997),
            };
            let mut totals = Totals::default();
            Amount::ALL.iter().for_each(|&amount| totals[amount] = 3600.0 * random.f64());
            rows.push(Use {
                time,
                node: format!("n{node}").parse()?,
                attempt: (slot < JOBS).then(job),
                totals,
            });
        }
        ledger.append(&rows, time)?;
    }
    Ok(ledger.merge(now)?)
}
