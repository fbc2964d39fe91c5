//! How many spares a pool keeps, and for how long.

use std::time::Duration;

/// `IdleCount`, `IdleCountMin`, `IdleScaleFactor` and `IdleTime`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Idle {
    pub count: u32,
    pub count_min: u32,
    pub scale_factor: f64,
    pub time: Duration,
}

impl Idle {
    /// How many spares to keep beside `busy` ones. Both are builders, or both are slots.
    pub fn target(&self, busy: u32) -> u32 {
        if self.scale_factor <= 0.0 {
            return self.count;
        }
        let scaled = (f64::from(busy) * self.scale_factor) as u32;
        scaled.max(self.count_min).max(1).min(self.count)
    }
}
