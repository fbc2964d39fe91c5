//! The idle settings in force at a given moment.

use std::sync::Arc;

use chrono::{DateTime, NaiveDate, TimeZone, Utc};
use chrono_tz::Tz;

use crate::{Idle, Period};

#[derive(Clone, Debug, Default)]
pub struct Schedule {
    otherwise: Idle,
    sections: Arc<[Section]>,
    /// An operator's count, which stands in for every other. Idle times still follow the sections.
    fixed_count: Option<u32>,
    is_from_off_peak_keys: bool,
}

/// Part of a day in which the idle settings stay the same.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub from: DateTime<Utc>,
    /// `from` on the wall clock.
    pub minute_of_day: u32,
    pub idle: Idle,
}

/// One `[[runners.machine.autoscaling]]` table, the `OffPeak*` keys, or a `[[runners.autoscaler.policy]]`.
#[derive(Clone, Debug)]
pub struct Section {
    pub periods: Vec<Period>,
    pub zone: Tz,
    pub idle: Idle,
}

impl Schedule {
    /// The last section that is active wins.
    pub fn new(otherwise: Idle, sections: Vec<Section>) -> Self {
        Self { otherwise, sections: sections.into(), fixed_count: None, is_from_off_peak_keys: false }
    }

    pub fn with_off_peak(otherwise: Idle, off_peak: Section) -> Self {
        Self { is_from_off_peak_keys: true, ..Self::new(otherwise, vec![off_peak]) }
    }

    /// gitlab-runner has ignored those since 14.0.
    pub fn is_from_off_peak_keys(&self) -> bool {
        self.is_from_off_peak_keys
    }

    pub fn with_idle_count(&self, count: u32) -> Self {
        Self { fixed_count: Some(count), ..self.clone() }
    }

    pub fn constant(idle: Idle) -> Self {
        Self::new(idle, Vec::new())
    }

    pub fn at(&self, now: DateTime<Utc>) -> Idle {
        let section = self.sections.iter().rfind(|section| section.period_at(now).is_some());
        let idle = section.map_or(self.otherwise, |section| section.idle);
        self.fixed_count.map_or(idle, |count| Idle { count, time: idle.time, ..Idle::default() })
    }

    /// The period that puts a section in force.
    pub fn period_at(&self, now: DateTime<Utc>) -> Option<&Period> {
        self.sections.iter().rev().find_map(|section| section.period_at(now))
    }

    /// One day of `zone`'s calendar, to the minute.
    pub fn day(&self, zone: Tz, date: NaiveDate) -> Vec<Stretch> {
        let stretch = |minute_of_day: u32| {
            let wall_clock = date.and_hms_opt(minute_of_day / 60, minute_of_day % 60, 0)?;
            let from = zone.from_local_datetime(&wall_clock).earliest()?.to_utc();
            // The middle of the minute, so that a period of one second a minute is not shown as lasting.
            Some(Stretch { from, minute_of_day, idle: self.at(from + chrono::TimeDelta::seconds(30)) })
        };
        let step = self.grain_seconds().map_or(15, |seconds| seconds.div_ceil(60));
        let mut day: Vec<_> = (0..24 * 60).step_by(step as usize).filter_map(stretch).collect();
        day.dedup_by_key(|stretch| stretch.idle);
        day.shrink_to_fit();
        day
    }

    /// The settings change only on multiples of this. `None` if they never do.
    pub fn grain_seconds(&self) -> Option<u32> {
        self.sections.iter().flat_map(|section| &section.periods).map(Period::grain_seconds).min()
    }

    pub fn otherwise(&self) -> Idle {
        self.otherwise
    }

    pub fn sections(&self) -> &[Section] {
        &self.sections
    }

    pub fn largest_idle_count(&self) -> u32 {
        let scheduled = self.sections.iter().map(|section| section.idle.most());
        self.fixed_count.unwrap_or_else(|| scheduled.fold(self.otherwise.most(), u32::max))
    }
}

impl Section {
    fn period_at(&self, now: DateTime<Utc>) -> Option<&Period> {
        let wall_clock = now.with_timezone(&self.zone).naive_local();
        self.periods.iter().find(|period| period.contains(wall_clock))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn helsinki(sections: &[(&str, u32)]) -> Schedule {
        let section = |&(period, count): &(&str, u32)| Section {
            periods: vec![period.parse().unwrap()],
            zone: Tz::Europe__Helsinki,
            idle: Idle { count, ..Idle::default() },
        };
        Schedule::new(Idle::default(), sections.iter().map(section).collect())
    }

    fn counts<const N: usize>(schedule: &Schedule, times: [&str; N]) -> [u32; N] {
        times.map(|time| schedule.at(time.parse().unwrap()).count)
    }

    #[test]
    fn a_period_holds_from_its_first_second_to_its_last_in_winter_and_summer() {
        let schedule = helsinki(&[("* * 10-15 * * mon-fri *", 1)]);
        let winter =
            ["2026-01-14T07:59:59.999Z", "2026-01-14T08:00:00Z", "2026-01-14T13:59:59.999Z", "2026-01-14T14:00:00Z"];
        let summer = ["2026-07-15T06:59:59Z", "2026-07-15T07:00:00Z", "2026-07-15T12:59:59Z", "2026-07-15T13:00:00Z"];
        assert_eq!(counts(&schedule, winter), [0, 1, 1, 0]);
        assert_eq!(counts(&schedule, summer), [0, 1, 1, 0]);
    }

    #[test]
    fn an_hour_that_the_clocks_skip_never_matches() {
        let schedule = helsinki(&[("* * 2 * * * *", 2), ("* * 3 * * * *", 3), ("* * 4 * * * *", 4)]);
        assert_eq!(counts(&schedule, ["2026-03-29T00:59:59Z", "2026-03-29T01:00:00Z"]), [2, 4]);
    }

    #[test]
    fn an_hour_that_the_clocks_repeat_matches_both_times() {
        let schedule = helsinki(&[("* * 3 * * * *", 1)]);
        let times = ["2026-10-24T23:59:59Z", "2026-10-25T00:00:00Z", "2026-10-25T01:59:59Z", "2026-10-25T02:00:00Z"];
        assert_eq!(counts(&schedule, times), [0, 1, 1, 0]);
    }

    #[test]
    fn the_last_active_section_wins() {
        let schedule = helsinki(&[("* * * * * * *", 9), ("* * 12 * * * *", 2)]);
        assert_eq!(counts(&schedule, ["2026-01-14T09:00:00Z", "2026-01-14T10:00:00Z"]), [9, 2]);
        assert_eq!(schedule.largest_idle_count(), 9);
    }
}
