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
    /// What `rows` are of. Null unless it was asked for.
    pub by: Option<Grouping>,
    /// The largest first, and days the oldest first. Those past 20,000 are summed as `(others)`.
    #[serde(default)]
    pub rows: Vec<Usage>,
    /// Time without a job is divided among those who used its pool.
    #[serde(default)]
    pub share_idle: bool,
    /// What the Spot VMs' hours would have cost on standard ones without those lost to preemption, less what they cost.
    /// Null unless each of their types has both prices.
    pub spot_saving: Option<f64>,
    /// The machines whose hours are in no sum of money.
    pub unpriced: Vec<Unpriced>,
    /// What Google charges for besides, unless the prices include it.
    pub left_out: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// The pool's id, the project's or group's path, the job, or the date.
    pub name: String,
    pub vm_hours: Split,
    /// Null if none of the hours has a price.
    pub money: Option<Split>,
    pub unpriced_vm_hours: f64,
    #[serde(default)]
    pub spot: Portion,
    #[serde(default)]
    pub standard: Portion,
}

/// What one kind of VM has of a sum.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Portion {
    pub vm_hours: f64,
    /// Of those that have a price.
    pub money: f64,
}

/// A `group` is the one that holds the project directly. A `job` is named `PROJECT: NAME`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    Project,
    Group,
    Job,
    Pool,
    Day,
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
    /// Fills `rows`.
    #[param(inline, nullable = false)]
    pub by: Option<Grouping>,
    /// Divides each pool's time without a job among its users, by their VM-hours in it.
    #[param(nullable = false)]
    pub share_idle: Option<bool>,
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
        let shared = "Each pool's booting and idle time is divided among its users, by their VM-hours in it.";
        let shared = self.share_idle.then(|| shared.into());
        late_start.into_iter().chain(shared).chain(self.notes_on_spot()).chain(self.notes_on_money()).collect()
    }

    fn notes_on_spot(&self) -> Vec<String> {
        let (spot, standard, currency) = (self.total.spot, self.total.standard, self.currency.as_deref());
        if spot.vm_hours + standard.vm_hours == 0.0 {
            return Vec::new();
        }
        let [of_spot, of_standard] = [spot, standard].map(|Portion { vm_hours, money }| {
            let money = currency.filter(|_| money > 0.0).map(|currency| format!(" for {money:.2} {currency}"));
            format!("{} VM-hours{}", self.hours(vm_hours), money.unwrap_or_default())
        });
        let saving = currency.filter(|_| spot.vm_hours > 0.0).map(|currency| match self.spot_saving {
            Some(saved @ 0.0..) => format!("Spot saved {saved:.2} {currency}, after the hours lost to preemption."),
            Some(saved) => {
                format!("Spot cost {:.2} {currency} more than it saved, with the hours lost to preemption.", -saved)
            }
            None => "To see what Spot saved, give its machine types both a Spot and a standard price.".into(),
        });
        [format!("Spot: {of_spot}. Standard: {of_standard}.")].into_iter().chain(saving).collect()
    }

    fn notes_on_money(&self) -> Vec<String> {
        let Some(currency) = &self.currency else {
            return vec!["To see money too, put hourly prices under [spotrunner.prices] in the config. `spotrunner prices` prints them.".into()];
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
