//! How an attempt's step count began, and whether it has ever fallen.

/// Enough for a line that names the checkpoint, and two true steps.
const FIRST_STEPS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trail {
    /// Its first few different steps.
    pub first: Vec<u64>,
    /// The epoch that the line of its first step names.
    pub first_epoch: Option<u64>,
    pub has_fallen: bool,
    pub last: Option<u64>,
}

impl Trail {
    pub fn see(&mut self, step: u64) {
        let last = self.last.replace(step);
        if last == Some(step) {
            return;
        }
        self.has_fallen |= last > Some(step) && self.first_rise().is_some();
        if self.first.len() < FIRST_STEPS {
            self.first.push(step);
        }
    }

    /// The first step that a higher one followed, with that one.
    pub fn first_rise(&self) -> Option<[u64; 2]> {
        self.first.array_windows().copied().find(|[first, second]| first < second)
    }
}
