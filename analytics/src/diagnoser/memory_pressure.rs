//! Memory is so short that pages which the subject needs are evicted, and read again.

use relume_protocol::counters::{NodeCounter, ProcessCounter as C};
use relume_protocol::event::{Culprit, FindingKind};
use relume_protocol::units::size;

use super::reading::{Reading, hindrance, percent, rate, score};
use crate::features::{Features, views};
use crate::model::Model;
use crate::signals::{Activity, Gauge, Signals, total};

/// A culprit holds at least this share of the memory. Where none does, the limit is too low for the files in use.
const HOARD: f64 = 0.2;

pub fn read(signals: &Signals, features: &Features, model: &Model) -> Option<Reading> {
    let row = features.row(views::reclaim)?;
    let (score, window) = (score(model, &row)?, &features.window);
    let is_full = |member: &&Activity| {
        member
            .get(C::GroupUsedBytes)
            .zip(member.get(C::GroupLimitBytes))
            .is_some_and(|(used, limit)| used > limit / 5 * 4)
    };
    let limited = signals.members().find(is_full);
    let (whose, bytes) = match limited {
        Some(member) => ("its cgroup's", member.get(C::GroupLimitBytes)?),
        None => ("the node's", signals.sample.counters.get(NodeCounter::MemoryTotalBytes)?),
    };
    let shares_it = |other: &&Activity| {
        limited.is_none_or(|member| other.get(C::MemoryGroup) == member.get(C::MemoryGroup))
    };
    let held = |other: &Activity| total(other.private_bytes().into_iter().chain(other.get(C::SharedBytes)));
    let sharers = || signals.activities.iter().filter(shares_it);
    let began = signals.members().map(|member| member.process.identity.start_ticks).min();
    let is_newcomer =
        |other: &&Activity| !signals.is_member(other) && Some(other.process.identity.start_ticks) > began;
    let is_hoard = |held: u64| held as f64 > HOARD * bytes as f64;
    // The job had room until others came, however large it is itself.
    let hoarder = match is_hoard(total(sharers().filter(is_newcomer).map(held))) {
        true => sharers().filter(is_newcomer).max_by_key(|other| held(other)),
        false => sharers().max_by_key(|other| held(other)).filter(|other| is_hoard(held(other))),
    };

    let stalled = window.mean(Gauge::MemoryPressure);
    let evidence = format!(
        "{whose} {} are used up, and {} of evicted pages are read again{}",
        size(bytes),
        rate(window.mean(Gauge::Refaults)?),
        stalled.map_or_else(String::new, |share| format!(
            "; the node waited for memory {} of the time",
            percent(share)
        )),
    );
    let culprit = hoarder.map(|hoarder| Culprit::from(hoarder.process));
    // Its own appetite would follow the job to any node.
    let rival =
        if hoarder.is_some_and(|hoarder| !signals.is_member(hoarder)) { culprit.as_ref() } else { None };
    let harm = hindrance(FindingKind::MemoryPressure, window, window.share_above(Gauge::Blocked, 0.0), rival);
    Some(Reading::new(score, harm, culprit, evidence).with_pace(window).with_row(&row))
}
