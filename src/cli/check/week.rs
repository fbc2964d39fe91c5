//! A schedule laid out over one week, to the minute.

use chrono::{DateTime, Datelike, Days, NaiveDate, Utc, Weekday};
use chrono_tz::Tz;
use spotrunner_pool::{Idle, Schedule};

const MINUTES_IN_A_DAY: u32 = 24 * 60;
const MOST_STRETCHES_SHOWN: usize = 12;

/// From which minute of the day each setting holds.
type Day = Vec<(u32, Idle)>;

/// The week that holds `at`, in the first section's time zone.
pub fn lines(schedule: &Schedule, at: DateTime<Utc>, describe: impl Fn(Idle) -> String) -> Vec<String> {
    let Some(zone) = schedule.sections().first().map(|section| section.zone) else {
        return vec![format!("always {}", describe(schedule.otherwise()))];
    };
    let monday = at.with_timezone(&zone).date_naive().week(Weekday::Mon).first_day();
    let week = (0..7).map(|days| monday + Days::new(days));
    let days: Vec<_> = week.map(|date| (date.weekday(), day(schedule, zone, date))).collect();
    let mut lines = vec![format!("from Monday {monday}, in {zone} time")];
    for alike in days.chunk_by(|(_, one), (_, next)| one == next) {
        let (first, stretches) = &alike[0];
        let mut label = match alike {
            [_, .., (last, _)] => format!("{first}-{last}"),
            _ => first.to_string(),
        };
        for (index, &(from, idle)) in stretches.iter().enumerate().take(MOST_STRETCHES_SHOWN) {
            let to = stretches.get(index + 1).map_or(MINUTES_IN_A_DAY, |&(next, _)| next);
            let label = std::mem::take(&mut label);
            lines.push(format!("{label:<8}{}-{}  {}", clock(from), clock(to), describe(idle)));
        }
        if stretches.len() > MOST_STRETCHES_SHOWN {
            lines.push(format!("{:8}and {} more changes", "", stretches.len() - MOST_STRETCHES_SHOWN));
        }
    }
    lines
}

fn day(schedule: &Schedule, zone: Tz, date: NaiveDate) -> Day {
    schedule.day(zone, date).into_iter().map(|stretch| (stretch.minute_of_day, stretch.idle)).collect()
}

fn clock(minute: u32) -> String {
    format!("{:02}:{:02}", minute / 60, minute % 60)
}
