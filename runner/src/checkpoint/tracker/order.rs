//! Which save is the newest. That is the one which was last seen to be written, whatever its name or its step.

use std::collections::HashMap;

use super::{Tracked, Tracker};
use crate::checkpoint::name::{series, step_position};
use crate::checkpoint::{Fingerprint, Set, Standing, formats};

/// The order in which saves were seen. A save is known by the time of its last write, which a rename keeps.
#[derive(Default)]
pub(super) struct SaveOrder {
    /// With the place of each, from 1, and the number of its files.
    places: HashMap<i64, (u64, usize)>,
    count: u64,
}

impl SaveOrder {
    pub fn push(&mut self, save: &Fingerprint) {
        self.count += 1;
        self.places.entry(save.modified_micros).or_insert((self.count, save.files));
    }

    /// A file that is added to an old save, such as its evaluation, does not make it new.
    fn place_of(&self, set: &Set, fingerprint: &Fingerprint) -> Option<u64> {
        let before_additions = set.files.iter().filter_map(|file| self.places.get(&file.modified_micros()));
        let as_it_is = self.places.get(&fingerprint.modified_micros);
        before_additions.filter(|(_, files)| *files < set.files.len()).chain(as_it_is).map(|it| it.0).min()
    }

    pub fn keep_only(&mut self, tracked: &[Tracked]) {
        let times = tracked.iter().flat_map(|it| &it.set.files).map(|file| file.modified_micros());
        self.places = times.filter_map(|time| Some((time, *self.places.get(&time)?))).collect();
    }
}

impl Tracker {
    /// Saves that nobody saw being written may have been copied, which scrambles their times. So within one series of
    /// names they go by their steps.
    pub(super) fn put_in_order(&mut self) {
        self.read_steps_from_names();
        let place_of = |it: &Tracked| self.order.place_of(&it.set, &it.fingerprint);
        let mut placed: Vec<(i64, u64)> = self
            .tracked
            .iter()
            .filter_map(|it| Some((it.fingerprint.modified_micros, place_of(it)?)))
            .collect();
        placed.sort_unstable();
        let mut last_of_series = HashMap::new();
        for Tracked { fingerprint, .. } in self.tracked.iter().filter(|it| !it.was_seen_written) {
            let last = last_of_series.entry(series(&fingerprint.path)).or_insert(i64::MIN);
            *last = fingerprint.modified_micros.max(*last);
        }
        let key = |it: &Tracked| {
            let written = it.fingerprint.modified_micros;
            let before_it = placed[..placed.partition_point(|&(time, _)| time <= written)].last();
            let (place, time) = match (place_of(it), before_it) {
                (Some(place), _) => (place, written),
                (None, _) if it.was_seen_written => (u64::MAX, written),
                (None, Some(&(_, place))) => (place, written),
                (None, None) => (0, last_of_series[&series(&it.fingerprint.path)]),
            };
            (!self.is_backup(&it.set), place, time, it.set.step.unwrap_or(u64::MAX), written)
        };
        let keys: Vec<_> = self.tracked.iter().map(key).collect();
        let mut keyed: Vec<_> = keys.into_iter().zip(std::mem::take(&mut self.tracked)).collect();
        keyed.sort_by_key(|(key, _)| *key);
        self.tracked = keyed.into_iter().map(|(_, tracked)| tracked).collect();
    }

    fn read_steps_from_names(&mut self) {
        if formats::has_step_in_header(self.spec.format) {
            return;
        }
        let counts = |it: &&Tracked| self.standings.get(&it.fingerprint) != Some(&Standing::Excluded);
        let names = self.tracked.iter().filter(counts).map(|tracked| &tracked.set.name);
        let position = if self.has_slots { None } else { step_position(names) };
        for Tracked { set, announced_step, .. } in &mut self.tracked {
            set.step = announced_step.or_else(|| set.name.numbers.get(position?).copied());
        }
    }
}
