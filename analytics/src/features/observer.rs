use std::collections::BTreeMap;
use std::sync::Arc;

use relume_protocol::sample::Sample;

use super::Features;
use crate::signals::{Deriver, Signals, Subject};

/// Follows one node's samples, and keeps the windows and some further state `S` for each subject.
pub struct Observer<S> {
    before: Option<Arc<Sample>>,
    deriver: Deriver,
    /// Boxed, because each moves to a new map with every sample.
    subjects: BTreeMap<Subject, Box<(Features, S)>>,
}

impl<S> Default for Observer<S> {
    fn default() -> Self {
        Self { before: None, deriver: Deriver::default(), subjects: BTreeMap::new() }
    }
}

impl<S: Default> Observer<S> {
    /// Calls `each` for every subject, and returns the state of those that are no more.
    pub fn push(
        &mut self,
        sample: Arc<Sample>,
        mut each: impl FnMut(&Signals, &mut Features, &mut S),
    ) -> Vec<S> {
        let before =
            self.before.replace(sample.clone()).filter(|before| before.agent_run == sample.agent_run);
        let mut earlier = std::mem::take(&mut self.subjects);
        if let Some(before) = before.filter(|before| before.monotonic < sample.monotonic) {
            self.deriver.derive(&before, &sample, |signals| {
                let mut subject = earlier.remove(&signals.subject()).unwrap_or_default();
                let (features, state) = &mut *subject;
                features.push(signals);
                each(signals, features, state);
                self.subjects.insert(signals.subject(), subject);
            });
        }
        earlier.into_values().map(|subject| subject.1).collect()
    }

    pub fn into_states(self) -> impl Iterator<Item = S> {
        self.subjects.into_values().map(|subject| subject.1)
    }
}
