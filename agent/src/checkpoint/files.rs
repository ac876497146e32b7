//! Plain files, whose bytes say nothing about whether they are complete. The evidence is circumstantial: who has
//! them open, how long they have rested, and how they compare with the checkpoint before.

use std::collections::BTreeMap;
use std::time::Duration;

use super::listing::Match;
use super::{Ending, Fingerprint, Set, Verdict};

/// A set that is much smaller than the one before must rest this many times longer.
const DOUBT: u32 = 20;

/// Matches with the same step are one set, such as one file for each rank.
pub fn group(matches: Vec<Match>) -> Vec<Set> {
    let mut sets = Vec::new();
    let mut by_step: BTreeMap<u64, Set> = BTreeMap::new();
    for Match { path, step, mut files } in matches {
        match step {
            Some(number) => by_step
                .entry(number)
                .or_insert(Set { path, step, files: Vec::new() })
                .files
                .append(&mut files),
            None => sets.push(Set { path, step, files }),
        }
    }
    sets.extend(by_step.into_values());
    sets
}

/// All that is known of a set that has no standing yet.
#[derive(Clone, Debug)]
pub struct Evidence<'a> {
    pub now: &'a Fingerprint,
    /// The last whole checkpoint before it.
    pub before: Option<&'a Fingerprint>,
    /// The job announces its checkpoints, and has not announced this one.
    pub unannounced: bool,
    /// It got its name after its last write.
    pub renamed: bool,
    /// A later set has been begun.
    pub superseded: bool,
    /// For how many looks in a row the job has had it open for writing.
    pub open_looks: u32,
    /// It has changed since the last look.
    pub changed: bool,
    pub at_rest: Duration,
}

/// Judges a set while the job runs (`ending` is `None`), or once it has ended.
pub fn inspect(set: &Evidence, settle: Duration, ending: Option<Ending>) -> Verdict {
    let torn = |reason: &str| Verdict::Torn(reason.to_owned());
    let below =
        |share: f64| set.before.is_some_and(|before| (set.now.bytes as f64) < share * before.bytes as f64);
    let lacks_files = set.before.is_some_and(|before| set.now.files < before.files);
    let much_smaller = lacks_files || below(0.9);
    // A writer that was seen at work once may have finished just before the job died.
    let caught_writing =
        set.open_looks > 1 || (set.open_looks == 1 && (!set.changed || set.before.is_none()));

    match ending {
        _ if set.now.bytes == 0 => torn("it is empty"),
        _ if set.unannounced => torn("the job has not announced it"),
        None if set.open_looks > 0 => torn("it is still being written"),
        Some(Ending::Abrupt) if caught_writing => torn("it was still being written when the job died"),
        _ if (set.renamed && !lacks_files) || (set.superseded && !much_smaller) => Verdict::Whole,
        None if set.at_rest < settle * if much_smaller { DOUBT } else { 1 } => torn("it is not yet at rest"),
        Some(Ending::Abrupt) if much_smaller || below(1.0) => {
            torn("it is smaller than the one before, and the job died just after writing it")
        }
        Some(Ending::Unobserved) if much_smaller && !set.superseded => {
            torn("it is much smaller than the one before, and nothing shows that it was finished")
        }
        _ => Verdict::Whole,
    }
}
