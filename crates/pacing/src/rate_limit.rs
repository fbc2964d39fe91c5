//! A steady rate, with a burst that a quiet spell earns.

use std::time::Duration;

use tokio::time::Instant;

pub struct RateLimit {
    spacing: Duration,
    burst: Duration,
    /// When the calls made so far will have been paid for.
    paid_until: Instant,
}

impl RateLimit {
    /// Calls may run `burst` ahead of one for each `spacing`.
    pub fn new(spacing: Duration, burst: Duration) -> Self {
        Self { spacing, burst, paid_until: Instant::now() }
    }

    pub fn opens_at(&self) -> Instant {
        self.paid_until.checked_sub(self.burst).unwrap_or(self.paid_until)
    }

    pub fn spend(&mut self) {
        self.paid_until = self.paid_until.max(Instant::now()) + self.spacing;
    }

    /// It is as good as a new one.
    pub fn is_rested(&self) -> bool {
        self.paid_until <= Instant::now()
    }
}
