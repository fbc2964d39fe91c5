//! A pool's schedule over the coming week, laid out at most once a day and only when asked for.

use std::sync::{Arc, Mutex};

use chrono::{DateTime, NaiveDate, Utc};
use chrono_tz::Tz;
use spotrunner_pool::{Schedule, Stretch};
use spotrunner_status::ScheduledChange;

/// Today, and the seven days in which any weekly period comes round.
const DAYS: usize = 8;

type Days = Arc<[(NaiveDate, Vec<Stretch>)]>;

pub struct Timetable {
    schedule: Schedule,
    days: Mutex<Days>,
}

impl Timetable {
    pub(crate) fn new(schedule: Schedule) -> Self {
        Self { schedule, days: Mutex::default() }
    }

    /// `None` if the idle settings never change.
    pub fn zone(&self) -> Option<Tz> {
        self.schedule.sections().first().map(|section| section.zone)
    }

    pub fn days(&self, now: DateTime<Utc>) -> Days {
        let Some(zone) = self.zone() else { return Days::default() };
        let today = now.with_timezone(&zone).date_naive();
        let mut days = self.days.lock().expect("nothing panics under this lock");
        if days.first().is_none_or(|(first, _)| *first != today) {
            *days = today.iter_days().take(DAYS).map(|date| (date, self.schedule.day(zone, date))).collect();
        }
        days.clone()
    }

    pub(crate) fn next_change(&self, now: DateTime<Utc>) -> Option<ScheduledChange> {
        let (days, present) = (self.days(now), self.schedule.at(now));
        let next = days.iter().flat_map(|(_, day)| day).find(|it| it.from > now && it.idle != present)?;
        Some(ScheduledChange {
            at: next.from,
            idle_count: next.idle.count,
            idle_time_seconds: next.idle.time.as_secs(),
        })
    }
}

#[cfg(test)]
mod tests {
    use spotrunner_pool::{Idle, Section};

    use super::*;

    #[test]
    fn the_next_change_is_found_over_a_weekend_and_a_change_of_the_clocks() {
        let section = Section {
            periods: vec!["* * 10-15 * * mon-fri *".parse().unwrap()],
            zone: Tz::Europe__Helsinki,
            idle: Idle { count: 3, ..Idle::default() },
        };
        let timetable = Timetable::new(Schedule::new(Idle::default(), vec![section]));
        let next = |now: &str| {
            let change = timetable.next_change(now.parse().unwrap()).unwrap();
            (change.at.to_rfc3339(), change.idle_count)
        };
        assert_eq!(next("2026-03-27T13:59:59Z"), ("2026-03-27T14:00:00+00:00".into(), 0));
        assert_eq!(next("2026-03-27T14:00:00Z"), ("2026-03-30T07:00:00+00:00".into(), 3));
        assert_eq!(next("2026-06-01T07:00:00Z"), ("2026-06-01T13:00:00+00:00".into(), 0));
        assert!(Timetable::new(Schedule::default()).next_change(Utc::now()).is_none());
    }
}
