//! `[[runners.autoscaler.policy]]`. Its counts are of jobs, not of VMs.

use std::time::Duration;

use spotrunner_pool::{Idle, Period, Schedule, Section};

use super::schedule;
use crate::reader::table::Table;

const ALWAYS: [&str; 5] = ["*"; 5];
/// That of gitlab-runner's default policy.
const UNMATCHED_IDLE_TIME: Duration = Duration::from_secs(300);

/// The runner never has more than `most_jobs` at once.
pub(crate) fn read(autoscaler: &Table<'_>, most_jobs: u32) -> Schedule {
    let (mut otherwise, mut sections) = (Idle { time: UNMATCHED_IDLE_TIME, ..Idle::default() }, Vec::new());
    let tables = autoscaler.tables("policy");
    for (index, table) in tables.iter().enumerate() {
        let (idle, periods) = (idle(table, most_jobs), periods(table));
        if table.is_on("preemptive_mode") {
            table.without_effect(&["preemptive_mode"], "a job is taken as soon as a builder can be booted for it");
        }
        let is_always = |period: &Period| period.text().split_whitespace().eq(ALWAYS);
        if table.in_use("periods").is_some() && !periods.iter().any(is_always) {
            sections.push(Section { periods, zone: schedule::zone(table, "timezone"), idle });
            continue;
        }
        if table.in_use("timezone").is_some() {
            schedule::zone(table, "timezone");
        }
        if index > 0 {
            table.place.warn("this policy always holds, and the last match wins, so those above it never apply");
        }
        (otherwise, sections) = (idle, Vec::new());
    }
    Schedule::new(otherwise, sections)
}

fn idle(policy: &Table<'_>, most_jobs: u32) -> Idle {
    let idle = Idle {
        count: policy.count("idle_count").unwrap_or(0),
        scale_factor: policy.unless_negative("scale_factor").and_then(|key| policy.number(key)).unwrap_or(0.0),
        time: policy.duration("idle_time").unwrap_or_default(),
        ..Idle::default()
    };
    if idle.scale_factor == 0.0 {
        policy.without_effect(&["scale_factor_limit"], "it only applies with scale_factor");
        return idle;
    }
    // What the most jobs would bring bounds it too, so that the pool's ceiling is known without a limit.
    let scale_limit = policy.positive("scale_factor_limit").or(Some(u32::MAX));
    Idle { scale_limit: Some(Idle { scale_limit, ..idle }.target(most_jobs)), ..idle }
}

fn periods(policy: &Table<'_>) -> Vec<Period> {
    let mut periods = Vec::new();
    for item in policy.items("periods") {
        let Some(text) = item.text().filter(|text| !text.is_empty()) else { continue };
        match Period::from_five_fields(&text) {
            Ok(period) => {
                period.surprises().iter().for_each(|surprise| item.place.warn(format!("{text:?}: {surprise}")));
                periods.push(period);
            }
            Err(error) => item.place.error(format!(r#"{text:?}: {error}; a valid one is "* 9-17 * * mon-fri""#)),
        }
    }
    periods
}
