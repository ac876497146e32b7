//! Finds out whether a table is long: whether it has a row for each device at each moment, and not one for all.
//!
//! A device is whatever has rows of its own: a GPU, a disk, a host, or a series. The table is long if several rows
//! have the same time, or nearly, and some columns tell those rows apart in the same way at each moment.

use std::collections::HashMap;
use std::hash::Hash;

use super::blocks::Block;
use super::quantity::Quantity;
use super::roles::Reason;
use crate::novelty::LEAST_ROWS;

/// Columns that name devices. Of two that tell the rows apart equally well, the earlier is used.
const DEVICE_NAMES: &str = "index gpuindex gpuid host hostname producername node nodename instance server machine \
                            gpu device dev iface interface rank pid cpu core disk uuid gpuuuid pcibusid serial \
                            series metric variable field measurement name tags";
/// These are as often the names of metrics, so a column of numbers that has one is not a device's by its name alone.
const ALSO_METRICS: [&str; 4] = ["cpu", "core", "disk", "gpu"];
/// These may tell rows with one time apart, but name no device.
const NOT_DEVICES: &str = "value state status pstate hour minute min second seconds sec ms step sample";
/// A column of numbers with another name is a device's only if it has at most this many values.
const MOST_UNNAMED_DEVICES: usize = 64;
/// With more values than a host has GPUs, a column `index` numbers rows.
const MOST_INDICES: usize = 16;
/// One tool reads its devices within this time.
const ONE_SWEEP_S: f64 = 0.5;

/// A number for each row, from 0, which is the same for rows that are alike.
#[derive(Clone)]
pub struct Groups {
    pub of_row: Vec<usize>,
    pub count: usize,
}

impl Groups {
    pub fn by<T: Hash + Eq>(values: impl Iterator<Item = T>) -> Self {
        let mut numbers = HashMap::new();
        let number = |value| {
            let next = numbers.len();
            *numbers.entry(value).or_insert(next)
        };
        let of_row = values.map(number).collect();
        Self { of_row, count: numbers.len() }
    }

    /// Rows that are alike in both.
    fn and(&self, other: &Self) -> Self {
        Self::by(self.of_row.iter().zip(&other.of_row))
    }
}

/// Each row's moment. Taken in `order`, a moment ends at a pause above `tolerance_s`, or when a device comes again.
pub fn moments(order: &[usize], times: &[f64], tolerance_s: f64, devices: Option<&Groups>) -> Groups {
    let mut moments = Groups { of_row: vec![0; order.len()], count: 0 };
    let mut last_seen = vec![0; devices.map_or(0, |it| it.count)];
    let mut last_time = None;
    for &row in order {
        let device = devices.map(|it| it.of_row[row]);
        let comes_again = device.is_some_and(|device| last_seen[device] == moments.count);
        if comes_again || last_time.is_none_or(|last| times[row] - last > tolerance_s) {
            moments.count += 1;
        }
        if let Some(device) = device {
            last_seen[device] = moments.count;
        }
        moments.of_row[row] = moments.count - 1;
        last_time = Some(times[row]);
    }
    moments
}

pub fn in_order_of(times: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..times.len()).collect();
    order.sort_by(|&a, &b| times[a].total_cmp(&times[b]));
    order
}

pub struct Devices {
    /// The columns that name them. With none, and several devices, they are known by their order in each moment.
    pub columns: Vec<usize>,
    pub groups: Groups,
    /// Rows that follow each other within this time are of one moment.
    pub tolerance_s: f64,
    /// Why the table might be long, though it is not read so.
    pub doubt: Option<String>,
}

/// A column that may name devices.
struct Candidate {
    column: usize,
    groups: Groups,
    is_text: bool,
    /// Its place in [`DEVICE_NAMES`].
    rank: Option<usize>,
}

/// `times` has each row's time, or else any numbers that are in the same order.
pub fn find(block: &Block, roles: &[Option<Reason>], times: &[f64]) -> Devices {
    let sure: Vec<usize> = (0..roles.len()).filter(|&column| roles[column] == Some(Reason::Device)).collect();
    let one = Groups::by(times.iter().map(|_| ()));
    let groups = sure.iter().fold(one, |groups, &column| groups.and(&Groups::by(block.texts(column))));
    let given = Devices { columns: sure, groups, tolerance_s: 0.0, doubt: None };

    let order = in_order_of(times);
    let is_shared = |(_, moments): &(f64, Groups)| 6 * moments.count <= 5 * times.len();
    let clustered = tolerances(&order, times).into_iter().map(|it| (it, moments(&order, times, it, None)));
    let shared: Vec<(f64, Groups)> = clustered.filter(is_shared).collect();
    let candidates = candidates(block, roles, !shared.is_empty());
    let found = shared
        .iter()
        .find_map(|(tolerance_s, moments)| by_columns(&given, &candidates, moments, *tolerance_s))
        .or_else(|| by_turns(block, &candidates, &order, times))
        .or_else(|| shared.iter().find_map(|(tolerance_s, moments)| by_order(moments, *tolerance_s, times)));
    found.unwrap_or_else(|| {
        let counts_round = |it: &Candidate| {
            let first = block.texts(it.column).take(2).collect::<Vec<_>>();
            let rounds = moments(&order, times, f64::INFINITY, Some(&it.groups)).count;
            first == ["0", "1"] && rounds > 1 && rounds == times.len().div_ceil(it.groups.count)
        };
        let has_time = roles.contains(&Some(Reason::Time));
        let varying =
            candidates.iter().find(|it| it.rank.is_some() && (it.is_text || (!has_time && counts_round(it))));
        let doubt = if shared.iter().any(|(tolerance_s, _)| *tolerance_s < ONE_SWEEP_S) {
            Some("several of its rows have the same time, and no column tells them apart as devices".into())
        } else {
            let title = varying.map(|it| &block.header.titles[it.column]);
            title.map(|title| {
                format!("its column {title:?} has several values, but their rows do not share times")
            })
        };
        Devices { doubt, ..given }
    })
}

/// The pauses up to which rows might be of one moment, the longest first: each after which the pauses leap, and 0.
fn tolerances(order: &[usize], times: &[f64]) -> Vec<f64> {
    let mut pauses: Vec<f64> = order.windows(2).map(|pair| times[pair[1]] - times[pair[0]]).collect();
    pauses.sort_by(f64::total_cmp);
    let longer_half = &pauses[2 * pauses.len() / 5..];
    let leaps = longer_half.windows(3).rev().filter(|it| it[0] > 0.0 && it[1] >= 5.0 * it[0]);
    leaps.map(|it| it[0]).chain([0.0]).collect()
}

/// In order of preference. Columns with other names than a device's are worth looking at only if times are shared.
fn candidates(block: &Block, roles: &[Option<Reason>], has_shared_times: bool) -> Vec<Candidate> {
    let candidate = |(column, name): (usize, &String)| {
        let name = name.strip_prefix("tag").filter(|&rest| rest != "s").unwrap_or(name);
        let rank = DEVICE_NAMES.split_whitespace().position(|it| it == name);
        let may_name = matches!(roles[column], None | Some(Reason::Unnamed))
            || (name == "index" && roles[column] == Some(Reason::RowNumber));
        if !may_name || NOT_DEVICES.split(' ').any(|it| it == name) || (rank.is_none() && !has_shared_times) {
            return None;
        }
        let texts = block.texts(column).filter(|text| !text.is_empty());
        let words = texts.clone().filter(|text| Quantity::parse(text, true).is_none()).count();
        let is_text = 10 * words > texts.clone().count();
        if !is_text && rank.is_none() && !texts.clone().all(|text| text.parse::<i32>().is_ok()) {
            return None;
        }
        let groups = Groups::by(block.texts(column));
        let is_few = if name == "index" {
            groups.count <= MOST_INDICES
        } else {
            is_text || rank.is_some() || groups.count <= MOST_UNNAMED_DEVICES
        };
        (groups.count > 1 && is_few).then_some(Candidate { column, groups, is_text, rank })
    };
    let mut candidates: Vec<_> = block.header.names.iter().enumerate().filter_map(candidate).collect();
    candidates.sort_by_key(|it| it.rank.unwrap_or(usize::MAX));
    candidates
}

/// Takes the column that tells most rows of a moment apart, and so on until all are.
fn by_columns(
    given: &Devices,
    candidates: &[Candidate],
    moments: &Groups,
    tolerance_s: f64,
) -> Option<Devices> {
    let rows = moments.of_row.len();
    let clashes = |devices: &Groups| rows - moments.and(devices).count;
    let (mut columns, mut groups) = (given.columns.clone(), given.groups.clone());
    let (at_first, mut left) = (rows - moments.count, clashes(&groups));
    while left > 0 {
        let with = |candidate: &Candidate| {
            let finer = groups.and(&candidate.groups);
            let still = clashes(&finer);
            // A metric tells rows apart too, but its values do not come again at every moment.
            let presence = (rows - still) as f64 / (finer.count * moments.count) as f64;
            let is_named = candidate.rank.is_some();
            let is_plausible = match (is_named, candidate.is_text) {
                (true, true) => true,
                (true, false) => presence >= 0.3,
                (false, true) => presence >= 0.25,
                (false, false) => presence >= 0.95 && tolerance_s < ONE_SWEEP_S,
            };
            let recurs = 2 * finer.count <= rows || (is_named && rows < LEAST_ROWS);
            let helps = 50 * (left - still) >= at_first || (still == 0 && candidate.is_text);
            let is_last_resort = !is_named && !candidate.is_text;
            (is_plausible && recurs && helps).then_some((is_last_resort, still, candidate.column, finer))
        };
        let Some((_, still, column, finer)) =
            candidates.iter().filter_map(with).min_by_key(|it| (it.0, it.1))
        else {
            break;
        };
        columns.push(column);
        groups = finer;
        left = still;
    }
    // A few rows may be there twice.
    (10 * left <= at_first).then_some(Devices { columns, groups, tolerance_s, doubt: None })
}

/// Devices that are named as such, and whose rows take turns, whatever their times.
fn by_turns(block: &Block, candidates: &[Candidate], order: &[usize], times: &[f64]) -> Option<Devices> {
    let is_device = |it: &&Candidate| {
        it.rank.is_some() && (it.is_text || !ALSO_METRICS.contains(&block.header.names[it.column].as_str()))
    };
    let mut found: Option<Devices> = None;
    for candidate in candidates.iter().filter(is_device) {
        let others = found.as_ref().map(|it| (it.columns.clone(), it.groups.and(&candidate.groups)));
        // Hosts and their GPUs take turns only together.
        let pairs =
            candidates.iter().filter(is_device).map(|it| (vec![it.column], it.groups.and(&candidate.groups)));
        for (mut columns, groups) in
            [(Vec::new(), candidate.groups.clone())].into_iter().chain(others).chain(pairs)
        {
            let rounds = moments(order, times, f64::INFINITY, Some(&groups)).count;
            let takes_turns = rounds >= 2 && 10 * order.len() >= 9 * groups.count * rounds;
            if takes_turns && found.as_ref().is_none_or(|it| groups.count > it.groups.count) {
                columns.push(candidate.column);
                found = Some(Devices { columns, groups, tolerance_s: f64::INFINITY, doubt: None });
            }
        }
    }
    found
}

/// nvidia-smi names no GPU unless it is asked to, but writes them in the same order within a few milliseconds.
fn by_order(moments: &Groups, tolerance_s: f64, times: &[f64]) -> Option<Devices> {
    let mut sizes = vec![0; moments.count];
    let place = |&moment: &usize| {
        sizes[moment] += 1;
        sizes[moment]
    };
    let groups = Groups::by(moments.of_row.iter().map(place));
    let is_regular = moments.count > 1 && sizes[..moments.count - 1].iter().all(|&size| size == groups.count);
    // Times that are rounded to the second or the minute repeat too.
    let is_exact = times.iter().any(|time| time.fract() != 0.0);
    (is_regular && is_exact && tolerance_s < ONE_SWEEP_S).then_some(Devices {
        columns: Vec::new(),
        groups,
        tolerance_s,
        doubt: None,
    })
}
