//! How many spares a pool keeps, and for how long.

use std::time::Duration;

/// `IdleCount`, `IdleCountMin`, `IdleScaleFactor` and `IdleTime`, or their kin in a `[[runners.autoscaler.policy]]`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Idle {
    pub count: u32,
    pub count_min: u32,
    pub scale_factor: f64,
    /// Set in a policy, where `count` is the floor and the factor raises it as far as this. Otherwise `count` is the cap.
    pub scale_limit: Option<u32>,
    pub time: Duration,
}

impl Idle {
    /// How many spares to keep beside `busy` ones. Both are builders, or both are slots.
    pub fn target(&self, busy: u32) -> u32 {
        if self.scale_factor <= 0.0 {
            return self.count;
        }
        let scaled = f64::from(busy) * self.scale_factor;
        match self.scale_limit {
            // 30 times 0.1 is a hair over 3.
            Some(limit) => ((scaled - 1e-9).ceil() as u32).min(limit).max(self.count),
            None => (scaled as u32).max(self.count_min).max(1).min(self.count),
        }
    }

    /// The highest that [`Self::target`] can be.
    pub fn most(&self) -> u32 {
        self.scale_limit.filter(|_| self.scale_factor > 0.0).map_or(self.count, |limit| limit.max(self.count))
    }
}

#[cfg(test)]
mod tests {
    use super::Idle;

    #[test]
    fn a_policys_factor_raises_its_count_as_far_as_its_limit() {
        let idle = Idle { count: 2, scale_factor: 0.1, scale_limit: Some(5), ..Idle::default() };
        assert_eq!([0, 20, 21, 30, 900].map(|busy| idle.target(busy)), [2, 2, 3, 3, 5]);
        assert_eq!((idle.most(), Idle { scale_factor: 0.0, ..idle }.most()), (5, 2));
        assert_eq!([0, 1].map(|busy| Idle { count: 0, ..idle }.target(busy)), [0, 1]);
        assert_eq!(Idle { count: 9, ..idle }.target(900), 9);
    }
}
