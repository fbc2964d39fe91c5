//! What a replay takes from a config, and what it assumes of the cloud.

use spotrunner_pool::{Placement, Policy, Schedule};
use spotrunner_sizing::Sizes;

use crate::Millis;

#[derive(Clone, Debug)]
pub struct Setup {
    pub rules: Rules,
    pub concurrent: u32,
    /// Never empty.
    pub pools: Vec<PoolSetup>,
}

#[derive(Clone, Debug)]
pub struct PoolSetup {
    pub id: String,
    pub name: String,
    pub policy: Policy,
    /// The runner's `limit`, as it bounds jobs.
    pub most_jobs: Option<u32>,
    /// The pause after taking a job, under `strict_check_interval`.
    pub gap: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rules {
    Spotrunner,
    #[value(alias = "docker+machine")]
    DockerMachine,
}

#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// From ordering a VM until it can take a job.
    pub boot: Millis,
    /// Preemptions for each hour that a Spot VM exists.
    pub preemption_rate: f64,
}

impl Setup {
    /// As gitlab-runner reads the same file: without `[runners.spotrunner]`, and without the `OffPeak*` keys.
    pub fn under_docker_machine(mut self) -> Self {
        for PoolSetup { policy, most_jobs, .. } in &mut self.pools {
            (policy.limit, policy.min_builders) = (*most_jobs, 0);
            (policy.slots, policy.idle_counts_slots) = (1, false);
            policy.placements.retain(Placement::is_default);
            policy.sizes = Sizes::new(policy.sizes.all()[0].machine_types.clone(), [], |_| None);
            if policy.schedule.is_from_off_peak_keys() {
                policy.schedule = Schedule::constant(policy.schedule.otherwise());
            }
        }
        Self { rules: Rules::DockerMachine, ..self }
    }

    pub fn with_schedule(&self, schedule: &Schedule) -> Self {
        let mut setup = self.clone();
        setup.pools.iter_mut().for_each(|pool| pool.policy.schedule = schedule.clone());
        setup
    }

    /// The pool that a trace means by this name.
    pub fn pool_named(&self, name: &str) -> Option<usize> {
        let by_id = self.pools.iter().position(|pool| pool.id == name);
        by_id.or_else(|| self.pools.iter().position(|pool| pool.name == name))
    }
}
