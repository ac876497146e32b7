//! The job's traffic queues behind others'.

use relume_protocol::counters::ProcessCounter as C;
use relume_protocol::event::FindingKind;

use super::reading::{Reading, hindrance, percent, rate, score};
use super::suspects::Suspects;
use crate::features::{Features, views};
use crate::model::Model;
use crate::signals::{Activity, Gauge, Signals};

const MEMORY_SAMPLES: f64 = 8.0;
/// What a process has done for this long in calm times is no news, so a server that the job talks to is not blamed.
const HABIT_SAMPLES: f64 = 40.0;
/// In round trips, as a multiple of the usual.
const LONG_QUEUE: f64 = 2.0;

#[derive(Default)]
pub struct NetworkContention {
    suspects: Suspects,
    habits: Suspects,
}

/// Of two ends on one node, the sender is to blame. The queue shows UDP, and connections that last less than a sample.
fn weight(other: &Activity) -> f64 {
    let bytes = |counter| other.socket_bytes(counter).unwrap_or(0) as f64;
    bytes(C::SocketSentBytes)
        + bytes(C::SocketReceivedBytes) / 2.0
        + other.get(C::SocketQueuedBytes).unwrap_or(0) as f64
}

impl NetworkContention {
    pub fn read(&mut self, signals: &Signals, features: &Features, model: &Model) -> Option<Reading> {
        signals.job?;
        let weights = || signals.others().map(|other| (other, weight(other)));
        let window = &features.window;
        let scored = features.row(views::network).and_then(|row| Some((score(model, &row)?, row)));
        if scored.is_none() {
            self.habits.weigh(HABIT_SAMPLES, weights());
        }
        let news = weights().map(|(other, weight)| (other, weight - 2.0 * self.habits.of(other)));
        self.suspects.weigh(MEMORY_SAMPLES, news);
        let (score, row) = scored?;

        let rival = views::network_rival_share(window);
        let evidence = format!(
            "its round trips take {:.1} ms, usually {:.1}; it moves {}, usually {}{}",
            1e3 * window.mean(Gauge::RoundTrip)?,
            1e3 * window.usual(Gauge::RoundTrip)?,
            rate(window.mean(Gauge::OwnNetwork)?),
            rate(window.usual(Gauge::OwnNetwork)?),
            rival.map_or_else(String::new, |share| format!(
                "; {} of the node's traffic is new",
                percent(share)
            )),
        );
        let culprit = rival.and_then(|_| self.suspects.culprit(signals));
        // A job may have reasons of its own to send less, so without steps it takes a long queue to prove harm.
        let is_proven = window.lost_pace().is_some() || window.ratio(Gauge::RoundTrip) >= Some(LONG_QUEUE);
        let lost = 1.0 - window.ratio(Gauge::OwnNetwork)?;
        let harm = hindrance(
            FindingKind::NetworkContention,
            window,
            lost,
            if is_proven { culprit.as_ref() } else { None },
        );
        Some(Reading::new(score, harm, culprit, evidence).with_pace(window).with_row(&row))
    }
}
