//! The idle settings that the search may propose.

use std::{sync::LazyLock, time::Duration};

use chrono_tz::Tz;
use spotrunner_pool::{Idle, Schedule, Section};

const LONGEST_IDLE_TIME: u32 = 12 * 3600;

/// Round numbers of seconds from 0 up, about 5% apart.
static IDLE_TIMES: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let step = |time: u32| [5, 10, 30, 60, 300, 600, 1800].into_iter().rfind(|step| step * 15 <= time).unwrap_or(5);
    let next = |time: &u32| Some((time / step(*time) + 1) * step(*time)).filter(|next| *next <= LONGEST_IDLE_TIME);
    std::iter::successors(Some(0), next).collect()
});

/// `IdleCount` and `IdleTime`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pair {
    pub count: u32,
    pub seconds: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub otherwise: Pair,
    /// Each with its entry of `Periods`.
    pub periods: Vec<(String, Pair)>,
}

impl Pair {
    /// `rung` counts along the idle times.
    pub(super) fn on_rung(count: u32, rung: usize) -> Self {
        Self { count, seconds: IDLE_TIMES[rung.min(Self::top_rung())] }
    }

    pub(super) fn top_rung() -> usize {
        IDLE_TIMES.len() - 1
    }

    pub(super) fn rung(self) -> usize {
        IDLE_TIMES.partition_point(|time| *time < self.seconds)
    }

    fn idle(self) -> Idle {
        Idle { count: self.count, time: Duration::from_secs(self.seconds.into()), ..Idle::default() }
    }
}

impl Candidate {
    pub fn fixed(otherwise: Pair) -> Self {
        Self { otherwise, periods: Vec::new() }
    }

    pub fn schedule(&self, zone: Tz) -> Schedule {
        let section = |(period, pair): &(String, Pair)| Section {
            periods: vec![period.parse().expect("the search writes valid periods")],
            zone,
            idle: pair.idle(),
        };
        Schedule::new(self.otherwise.idle(), self.periods.iter().map(section).collect())
    }

    /// With every idle time so many rungs longer.
    pub(super) fn with_longer_times(&self, rungs: isize) -> Self {
        self.map(|pair| Pair::on_rung(pair.count, pair.rung().saturating_add_signed(rungs)))
    }

    /// With every idle count so many steps of about 5% higher.
    pub(super) fn with_higher_counts(&self, steps: isize) -> Self {
        self.map(|pair| Pair { count: (f64::from(pair.count) * 1.05_f64.powi(steps as i32)).round() as u32, ..pair })
    }

    fn map(&self, change: impl Fn(Pair) -> Pair) -> Self {
        let periods = self.periods.iter().map(|(period, pair)| (period.clone(), change(*pair))).collect();
        Self { otherwise: change(self.otherwise), periods }
    }
}
