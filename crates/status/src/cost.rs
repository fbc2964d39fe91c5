use std::{num::NonZeroU16, ops::RangeInclusive};

use chrono::{Days, NaiveDate};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

const DEFAULT_DAYS: u16 = 30;

/// What the builders have used, those that still live included.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Cost {
    pub from: NaiveDate,
    /// The last day that is included.
    pub until: NaiveDate,
    /// Where days begin and end.
    pub time_zone: String,
    /// Null unless the config has prices.
    pub currency: Option<String>,
    pub total: Usage,
    /// The largest first.
    pub pools: Vec<Usage>,
    /// The largest first. Those past 1,000 are summed as `(other projects)`. `(no project)` is time without a job.
    pub projects: Vec<Usage>,
    /// The oldest first, without those on which no VM ran.
    pub days: Vec<Usage>,
    /// The machines whose hours are in no sum of money.
    pub unpriced: Vec<Unpriced>,
    /// What Google charges for besides, unless the prices include it.
    pub left_out: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// The pool's id, the project's path, or the date.
    pub name: String,
    pub vm_hours: Split,
    /// Null if none of the hours has a price.
    pub money: Option<Split>,
    pub unpriced_vm_hours: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Split {
    /// Running a job, or cleaning up after one.
    pub busy: f64,
    /// From the order until ready, or until gone if the boot fails.
    pub booting: f64,
    /// Ready without a job, or being deleted.
    pub idle: f64,
    /// In a boot or an attempt that a preemption cut short.
    pub lost: f64,
    pub total: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Unpriced {
    pub machine_type: String,
    pub spot: bool,
    pub vm_hours: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct CostFilter {
    /// How many days; 30 unless given.
    #[param(value_type = Option<u16>, minimum = 1, maximum = 65535, nullable = false)]
    pub days: Option<NonZeroU16>,
    /// The last of them; today unless given.
    #[param(nullable = false)]
    pub until: Option<NaiveDate>,
}

impl CostFilter {
    pub fn range(&self, today: NaiveDate) -> RangeInclusive<NaiveDate> {
        let (days, until) = (self.days.map_or(DEFAULT_DAYS, NonZeroU16::get), self.until.unwrap_or(today));
        until.checked_sub_days(Days::new(u64::from(days) - 1)).unwrap_or(until)..=until
    }
}

impl Split {
    /// Without the total.
    pub fn parts(&self) -> [f64; 4] {
        [self.busy, self.booting, self.idle, self.lost]
    }
}

impl Cost {
    pub fn period(&self) -> String {
        format!("{} to {}, {}", self.from, self.until, self.time_zone)
    }

    /// With as many decimals as the report's size calls for.
    pub fn hours(&self, hours: f64) -> String {
        let decimals = if self.total.vm_hours.total < 10.0 { 3 } else { 1 };
        format!("{hours:.decimals$}")
    }

    /// A `+` marks a sum that lacks some hours. Empty if it lacks all.
    pub fn money(&self, usage: &Usage) -> String {
        let mark = if usage.unpriced_vm_hours > 0.0 { "+" } else { "" };
        usage.money.map(|money| format!("{:.2}{mark}", money.total)).unwrap_or_default()
    }

    /// The sentences under the tables.
    pub fn notes(&self) -> Vec<String> {
        // The history may be younger than the period, or kept for less.
        let late_start = self.days.first().filter(|first| first.name != self.from.to_string());
        let late_start = late_start.map(|first| format!("The period's first recorded hours are on {}.", first.name));
        late_start.into_iter().chain(self.notes_on_money()).collect()
    }

    fn notes_on_money(&self) -> Vec<String> {
        let Some(currency) = &self.currency else {
            return vec!["To see money too, put hourly prices under [spotrunner.prices] in the config.".into()];
        };
        let split = self.total.money.map(|Split { busy, booting, idle, lost, .. }| {
            format!(
                "In {currency}: {busy:.2} busy, {booting:.2} booting, {idle:.2} idle, {lost:.2} lost to preemption."
            )
        });
        let unpriced = self.unpriced.iter().map(|Unpriced { machine_type, spot, vm_hours }| {
            let (hours, table) = (self.hours(*vm_hours), if *spot { "spot" } else { "standard" });
            format!("{hours} VM-hours have no price, and are in no sum of money: add {machine_type} to [spotrunner.prices.{table}].")
        });
        let left_out = format!("Left out, unless your prices include them: {}.", self.left_out.join(", "));
        split.into_iter().chain(unpriced).chain([left_out]).collect()
    }
}
