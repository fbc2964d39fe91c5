//! What the advice costs beside the present settings, at the config's prices.

use spotrunner_replay::{DAY, Finding, Millis, Outcome};

use crate::cli::replaying::Scenario;

/// For a mean day of the history.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Spend {
    pub vm_hours_per_day: f64,
    /// Known if every VM of the replay has a price.
    pub cost_per_day: Option<f64>,
    pub wait_mean_seconds: f64,
}

impl Spend {
    pub fn of(outcome: &Outcome, scenario: &Scenario, span: Millis) -> Self {
        let (figures, days) = (outcome.figures(), span as f64 / DAY as f64);
        let cost = outcome.cost(|machine_type, spot| scenario.price(machine_type, spot));
        Self {
            vm_hours_per_day: cents(figures.total_vm_hours / days),
            cost_per_day: cost.map(|cost| cents(cost / days)),
            wait_mean_seconds: figures.wait_mean_seconds,
        }
    }

    /// The share by which this is dearer: in money if both have a price, or else in VM-hours.
    pub fn rise_over(self, present: Self) -> Option<f64> {
        let (after, now) =
            self.cost_per_day.zip(present.cost_per_day).unwrap_or((self.vm_hours_per_day, present.vm_hours_per_day));
        (now > 0.0).then(|| after / now - 1.0)
    }
}

/// The forecast's VM-hours, at the mean price of the replay's VMs.
pub fn cost_range_per_day(finding: &Finding, scenario: &Scenario) -> Option<[f64; 2]> {
    let cost = finding.outcome.cost(|machine_type, spot| scenario.price(machine_type, spot))?;
    let hourly = cost / finding.whole.total_vm_hours.max(f64::MIN_POSITIVE);
    Some(finding.forecast.vm_hours_per_day.map(|hours| cents(hours * hourly)))
}

fn cents(amount: f64) -> f64 {
    (amount * 100.0).round() / 100.0
}
