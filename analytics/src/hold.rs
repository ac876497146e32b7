//! A finding must persist before it opens, and stay away before it closes.

use relume_protocol::event::{EventKind, Finding};

#[derive(Default)]
pub struct Hold {
    /// Samples in a row that speak for opening or, once it is open, for closing.
    streak: u32,
    pub open: Option<Finding>,
}

/// What one sample says.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Absent,
    /// Enough to keep a finding open.
    Faint,
    Clear,
}

impl Hold {
    /// `finding` is asked once the sign has been clear for long enough, and may still decline.
    pub fn step(
        &mut self,
        (to_open, to_close): (u32, u32),
        sign: Sign,
        finding: impl FnOnce() -> Option<Finding>,
    ) -> Option<EventKind> {
        if self.open.is_some() {
            self.streak = if sign == Sign::Absent { self.streak + 1 } else { 0 };
            let closed = self.open.take_if(|_| self.streak >= to_close)?;
            self.streak = 0;
            return Some(EventKind::FindingClosed(closed));
        }
        self.streak = if sign == Sign::Clear { self.streak + 1 } else { 0 };
        let opened = (self.streak >= to_open).then(finding)??;
        self.streak = 0;
        Some(EventKind::FindingOpened(self.open.insert(opened).clone()))
    }
}

pub fn in_hundredths(share: f64) -> f64 {
    (share * 100.0).round() / 100.0
}
