use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// What jobs used of their machines, and what smaller ones would save.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct SizeReport {
    pub days: u16,
    /// Null unless every machine type that jobs ran on has a price. Costs are then vCPU-hours, with memory counted in.
    pub currency: Option<String>,
    /// Of all jobs, for the time that they held a builder.
    pub cost: f64,
    pub saving: f64,
    /// The dearest first, at most 1,000.
    pub jobs: Vec<JobSize>,
    /// For each pool whose config lacks something that the savings need.
    pub proposals: Vec<Proposal>,
}

/// The runs of one job, with those of its parallel copies.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct JobSize {
    pub pool: String,
    pub project: String,
    pub name: String,
    pub runs: u32,
    pub cost: f64,
    /// The mean of its measured runs.
    pub cpu_cores: Option<f64>,
    /// The highest peak of those.
    pub memory_mib: Option<u32>,
    pub out_of_memory_runs: u32,
    /// Of its latest run.
    pub size: String,
    pub machine_type: String,
    /// The job's share of that machine.
    pub given_cores: Option<f64>,
    pub given_memory_mib: Option<u32>,
    /// What `auto` would choose for an unprotected ref.
    pub would_do: String,
    /// It has too few measured runs for `would_do` to go by.
    pub lacks_runs: bool,
    pub reason: String,
    /// Negative for a job that needs more.
    pub saving: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Proposal {
    pub pool: String,
    /// To paste under the pool's `[[runners]]`.
    pub toml: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct SizeFilter {
    /// How many times 24 hours to look back; 30 unless given.
    #[param(value_type = Option<u16>, minimum = 1, maximum = 65535, nullable = false)]
    pub days: Option<NonZeroU16>,
}

impl SizeReport {
    pub fn unit(&self) -> &str {
        self.currency.as_deref().unwrap_or("vCPU-hours")
    }

    /// With as many decimals as the report's size calls for.
    pub fn amount(&self, amount: f64) -> String {
        format!("{:.*}", if self.cost < 1.0 { 4 } else { 2 }, amount + 0.0)
    }

    pub fn verdict(&self) -> String {
        let (days, cost, unit) = (self.days, self.amount(self.cost), self.unit());
        let start = format!("The jobs of the last {days} days cost {cost} {unit} while they ran.");
        match 100.0 * self.saving / self.cost {
            share @ 0.5.. => {
                format!("{start} The sizes that would do save {}, or {share:.0}%.", self.amount(self.saving))
            }
            _ => format!("{start} No other size would save anything yet."),
        }
    }

    /// The sentences under the verdict.
    pub fn notes(&self) -> impl Iterator<Item = &'static str> {
        let unit = "Memory counts as vCPUs, 7.46 GiB to one. For money, give every machine type a price under [spotrunner.prices].";
        let boots = "Each size boots and idles by itself, which `spotrunner simulate` counts too.";
        [self.currency.is_none().then_some(unit), (self.saving > 0.0).then_some(boots)].into_iter().flatten()
    }
}

impl JobSize {
    pub fn would_do_in_words(&self) -> &str {
        if self.lacks_runs { "not known" } else { &self.would_do }
    }

    pub fn cores_in_words(&self) -> String {
        let given = self.given_cores.map(|given| format!(" of {}", (given * 100.0).round() / 100.0));
        self.cpu_cores.map_or("unmeasured".into(), |used| format!("{used:.2}{}", given.unwrap_or_default()))
    }

    pub fn memory_in_words(&self) -> String {
        let given = self.given_memory_mib.map(|given| format!(" of {given}"));
        let used = self.memory_mib.map_or("unmeasured".into(), |used| format!("{used}{}", given.unwrap_or_default()));
        if self.out_of_memory_runs > 0 { format!("{used}, ran out in {}", self.out_of_memory_runs) } else { used }
    }
}
