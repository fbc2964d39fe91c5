//! The keys of `[runners.spotrunner]` that the planner goes by, whatever the pool's executor.

use std::time::Duration;

use spotrunner_cloud::{Shape, Survey};
use spotrunner_pool::{Maintenance, Policy, Reuse, Schedule};

use super::schedule;
use crate::reader::table::Table;

const REUSE: [(&str, Reuse); 3] =
    [("any", Reuse::Any), ("protect", Reuse::Protect), ("same-project", Reuse::SameProject)];
/// Compute Engine's limit on `maxRunDuration`.
const LONGEST_MAX_AGE: Duration = Duration::from_secs(120 * 24 * 3600);

/// What gitlab-runner has keys for is left unset.
pub(crate) fn read(own: &Table<'_>, shape: &Shape) -> Policy {
    let max_age = own.duration("max_age").unwrap_or(Policy::DEFAULT_MAX_AGE);
    if !(Policy::SHORTEST_MAX_AGE..=LONGEST_MAX_AGE).contains(&max_age) {
        own.at("max_age").error(r#"write a duration from "1h" to "2880h""#);
    }
    Policy {
        schedule: Schedule::default(),
        idle_counts_slots: false,
        slots: slots(own).unwrap_or(1),
        limit: None,
        min_builders: own.count("min_builders").unwrap_or(0),
        max_builds: None,
        max_growth_rate: None,
        placements: Survey::offline(shape).placements,
        sizes: Default::default(),
        on_demand_limit: own.count("on_demand_limit").unwrap_or(0),
        max_age,
        maintenance: maintenance(own),
        reuse: own.choice("reuse", &REUSE).unwrap_or_default(),
        privileged: false,
    }
}

pub(crate) fn slots(own: &Table<'_>) -> Option<u32> {
    let slots = own.count("jobs_per_builder")?;
    if !(1..=Policy::MOST_SLOTS).contains(&slots) {
        own.at("jobs_per_builder").error(format!("write a number from 1 to {}", Policy::MOST_SLOTS));
    }
    Some(slots.clamp(1, Policy::MOST_SLOTS))
}

fn maintenance(own: &Table<'_>) -> Option<Maintenance> {
    let periods = schedule::periods(own, "maintenance_periods");
    if periods.is_empty() {
        own.without_effect(&["maintenance_timezone"], "maintenance_periods is not set");
        return None;
    }
    Some(Maintenance { periods, zone: schedule::zone(own, "maintenance_timezone") })
}
