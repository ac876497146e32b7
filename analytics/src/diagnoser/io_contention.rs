//! Others keep the storage busy that the job waits for.

use relume_protocol::event::FindingKind;

use super::Harm;
use super::reading::{Reading, hindrance, percent, rate, score};
use super::suspects::Suspects;
use crate::features::{Features, views};
use crate::model::Model;
use crate::signals::{Gauge, Signals};

const MEMORY_SAMPLES: f64 = 12.0;

#[derive(Default)]
pub struct IoContention {
    suspects: Suspects,
}

impl IoContention {
    pub fn read(&mut self, signals: &Signals, features: &Features, model: &Model) -> Option<Reading> {
        signals.job?;
        let weights = signals.rivals().map(|other| (other, other.disk_bytes().unwrap_or(0) as f64));
        self.suspects.weigh(MEMORY_SAMPLES, weights);
        let row = features.row(views::disk)?;
        let (score, window) = (score(model, &row)?, &features.window);

        let (blocked, usual) =
            (window.share_above(Gauge::Blocked, 0.0), window.usual(Gauge::Blocked).map(|it| it.min(1.0)));
        let rival = views::disk_rival_share(window);
        let traffic = match rival {
            Some(share) => format!("others made {} of the traffic", percent(share)),
            None => format!(
                "it got {} instead of {}",
                rate(window.mean(Gauge::OwnDisk)?),
                rate(window.usual(Gauge::OwnDisk)?)
            ),
        };
        let usually = usual.map_or_else(String::new, |usual| format!("; usually {}", percent(usual)));
        let evidence = format!("waited for storage {} of the time{usually}; {traffic}", percent(blocked));
        let is_seen = window.mean(Gauge::OthersDisk).is_some();
        let culprit = if rival.is_some() && is_seen { self.suspects.culprit(signals) } else { None };
        // Without a calmer time, nothing says how much of the wait is the job's own doing.
        let harm = usual.map_or(Harm::Reported { share: None }, |usual| {
            hindrance(FindingKind::IoContention, window, blocked - usual, culprit.as_ref())
        });
        let reading = Reading::new(score, harm, culprit, evidence).with_pace(window).with_row(&row);
        Some(if is_seen { reading } else { reading.lacking("the I/O of other users' processes") })
    }
}
