//! The `Idle*` and `OffPeak*` keys and `[[runners.machine.autoscaling]]`.

use std::time::Duration;

use chrono::{Datelike, Utc};
use chrono_tz::{TZ_VARIANTS, Tz};
use spotrunner_pool::{Idle, Period, Schedule, Section};

use crate::reader::{findings::suggestion, table::Table};

pub(crate) fn read(machine: &Table<'_>) -> Schedule {
    let section = |table: &Table<'_>| {
        if table.in_use("Periods").is_none() {
            table.at("Periods").warn("there are none, so this section never applies");
        }
        Section { periods: periods(table, "Periods"), zone: zone(table, "Timezone"), idle: idle(table) }
    };
    let sections: Vec<_> = machine.tables("autoscaling").iter().map(section).collect();
    let off_peak_keys = ["OffPeakPeriods", "OffPeakTimezone", "OffPeakIdleCount", "OffPeakIdleTime"];
    match machine.in_use("OffPeakPeriods") {
        None => machine.without_effect(&off_peak_keys, "OffPeakPeriods is not set"),
        Some(_) if !sections.is_empty() => {
            machine.without_effect(&off_peak_keys, "[[runners.machine.autoscaling]] is set too, and wins");
        }
        Some(place) => {
            let off_peak = || Section {
                periods: periods(machine, "OffPeakPeriods"),
                zone: zone(machine, "OffPeakTimezone"),
                idle: Idle {
                    count: machine.count("OffPeakIdleCount").unwrap_or(0),
                    time: seconds(machine, "OffPeakIdleTime"),
                    ..Idle::default()
                },
            };
            if let Some(off_peak) = place.reading.leniently(off_peak) {
                place.warn("takes effect here, though gitlab-runner has ignored the OffPeak keys since 14.0");
                return Schedule::with_off_peak(idle(machine), off_peak);
            }
            place.warn("has no effect until the OffPeak keys are right");
        }
    }
    Schedule::new(idle(machine), sections)
}

fn idle(table: &Table<'_>) -> Idle {
    let idle = Idle {
        count: table.count("IdleCount").unwrap_or(0),
        count_min: table.unless_negative("IdleCountMin").and_then(|key| table.count(key)).unwrap_or(0),
        scale_factor: table.unless_negative("IdleScaleFactor").and_then(|key| table.number(key)).unwrap_or(0.0),
        scale_limit: None,
        time: seconds(table, "IdleTime"),
    };
    if idle.scale_factor == 0.0 {
        table.without_effect(&["IdleCountMin"], "it only applies with IdleScaleFactor");
    }
    idle
}

fn seconds(table: &Table<'_>, key: &str) -> Duration {
    let is_negative = table.integer(key).is_some_and(i64::is_negative);
    Duration::from_secs(if is_negative { table.count(key) } else { table.positive(key) }.unwrap_or(0).into())
}

pub(crate) fn periods(table: &Table<'_>, key: &str) -> Vec<Period> {
    let mut periods = Vec::new();
    for item in table.items(key) {
        let Some(text) = item.text().filter(|text| !text.is_empty()) else { continue };
        match text.parse::<Period>() {
            Ok(period) => {
                period.surprises().iter().for_each(|surprise| item.place.warn(format!("{text:?}: {surprise}")));
                if period.last_year() < Utc::now().year() {
                    item.place.warn(format!("{text:?}: its years are over, so it can never match again"));
                }
                periods.push(period);
            }
            Err(error) => item.place.error(format!(r#"{text:?}: {error}; a valid one is "* * 9-17 * * mon-fri *""#)),
        }
    }
    periods
}

pub(crate) fn zone(table: &Table<'_>, key: &str) -> Tz {
    let place = table.at(key);
    let Some(name) = table.text(key).filter(|name| name != "Local") else {
        let local = place.reading.variable("TZ").or_else(|| iana_time_zone::get_timezone().ok());
        return local.and_then(|name| name.trim_start_matches(':').parse().ok()).unwrap_or_else(|| {
            place.warn(r#"this machine's time zone is unknown, so UTC is used; name one, such as "Europe/Helsinki""#);
            Tz::UTC
        });
    };
    name.parse().unwrap_or_else(|_| {
        let hint = suggestion(&name, TZ_VARIANTS.iter().map(|zone| zone.name()));
        place.error(format!(r#"{name:?} is not an IANA time zone name, such as "Europe/Helsinki"{hint}"#));
        Tz::UTC
    })
}
