//! Which submitted jobs keep their node's disk or link busy. That is recorded when it differs from what was expected of
//! them, so that later jobs of the same name are kept apart.

use std::collections::HashMap;
use std::time::Duration;

use relume_protocol::event::{EventKind, Strain};
use relume_protocol::id::JobId;

use crate::controller::context::Context;
use crate::health::Summary;

/// On average. Ten such jobs would fill a hard disk or a gigabit link.
const STRAINING_BYTES_PER_SECOND: f64 = 10e6;
/// A job is judged after so many samples, and again whenever their number has doubled.
const FIRST_SAMPLES: u32 = 4;
/// A job that was expected to strain a device may only be starting up, until it has been seen this often.
const ACQUITTING_SAMPLES: u32 = 256;
const FORGET_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
struct Seen {
    /// The sums of the rates of storage and of network.
    sums: [f64; 2],
    samples: u32,
    at: Duration,
}

#[derive(Default)]
pub struct Strains(HashMap<JobId, Seen>);

impl Strains {
    /// `summary` is live.
    pub fn weigh(&mut self, context: &mut Context, summary: &Summary) {
        for part in &summary.jobs {
            let job = context.cluster.jobs.get(&part.job.id);
            let Some(job) = job.filter(|job| {
                job.submitted.is_some() && job.is_running() && job.node() == Some(&summary.node)
            }) else {
                continue;
            };
            let seen = self.0.entry(part.job.id.clone()).or_default();
            let rates = [part.io_bytes_per_second, part.network_bytes_per_second];
            seen.sums.iter_mut().zip(rates).for_each(|(sum, rate)| *sum += rate.unwrap_or(0.0));
            seen.samples += 1;
            seen.at = context.now.monotonic;
            if seen.samples < FIRST_SAMPLES || !seen.samples.is_power_of_two() {
                continue;
            }
            let [disk, network] = seen.sums.map(|sum| sum / f64::from(seen.samples));
            let strains = |rate: f64, was_expected: bool| {
                rate >= STRAINING_BYTES_PER_SECOND || (was_expected && seen.samples < ACQUITTING_SAMPLES)
            };
            let strain = Strain {
                disk: strains(disk, job.strain.disk),
                network: strains(network, job.strain.network),
            };
            if strain != job.strain {
                let measured = EventKind::StrainMeasured {
                    strain,
                    disk_bytes_per_second: disk as u64,
                    network_bytes_per_second: network as u64,
                };
                context.record(measured, Some(&job.about));
            }
        }
    }

    pub fn forget(&mut self, now: Duration) {
        self.0.retain(|_, seen| now < seen.at + FORGET_AFTER);
    }
}
