//! `maintenance_periods`: when builders may be replaced for their image or age.

use chrono::{DateTime, DurationRound, TimeDelta, Utc};
use chrono_tz::Tz;

use crate::Period;

/// Periods can only be asked about one moment, so the future is sampled. A shorter period may be missed.
const STEP: TimeDelta = TimeDelta::minutes(5);

#[derive(Clone, Debug)]
pub struct Maintenance {
    pub periods: Vec<Period>,
    pub zone: Tz,
}

impl Maintenance {
    /// How far ahead periods are looked for.
    pub const HORIZON: TimeDelta = TimeDelta::days(35);

    pub fn is_open(&self, moment: DateTime<Utc>) -> bool {
        let wall_clock = moment.with_timezone(&self.zone).naive_local();
        self.periods.iter().any(|period| period.contains(wall_clock))
    }

    pub fn next_open(&self, from: DateTime<Utc>) -> Option<DateTime<Utc>> {
        samples(from).find(|moment| self.is_open(*moment))
    }

    /// The longest wait for a period, or `None` if none comes.
    pub fn longest_gap(&self, from: DateTime<Utc>) -> Option<TimeDelta> {
        let first = self.next_open(from)?;
        let open: Vec<_> = samples(first).filter(|moment| self.is_open(*moment)).collect();
        Some(open.windows(2).map(|pair| pair[1] - pair[0] - STEP).max().unwrap_or(Self::HORIZON))
    }
}

fn samples(from: DateTime<Utc>) -> impl Iterator<Item = DateTime<Utc>> {
    let first = from.duration_trunc(STEP).unwrap_or(from);
    (0..).map(|count| STEP * count).take_while(|ahead| *ahead <= Maintenance::HORIZON).map(move |ahead| first + ahead)
}
