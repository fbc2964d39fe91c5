//! Writes a schedule of plain counts and times as `[[runners.autoscaler.policy]]` tables.

use anyhow::Context;
use spotrunner_pool::{Idle, Period, Schedule};

pub fn idle_policies(schedule: &Schedule) -> anyhow::Result<String> {
    let policy = |when: String, idle: Idle| {
        let (count, seconds) = (idle.count, idle.time.as_secs());
        format!(
            "    [[runners.autoscaler.policy]]\n{when}      idle_count = {count}\n      idle_time = \"{seconds}s\"\n"
        )
    };
    let in_five_fields = |period: &Period| {
        period.in_five_fields().with_context(|| format!("a policy's five fields cannot say {:?}", period.text()))
    };
    let mut text = policy(String::new(), schedule.otherwise());
    for section in schedule.sections() {
        let periods = section.periods.iter().map(in_five_fields).collect::<anyhow::Result<Vec<_>>>()?;
        text +=
            &policy(format!("      periods = {periods:?}\n      timezone = {:?}\n", section.zone.name()), section.idle);
    }
    Ok(text)
}
