//! Finds the builders of every manager in the config's projects, by their labels.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use spotrunner_cloud::{Gce, Labelled};
use spotrunner_config::Settings;

use super::fleet::{Machine, Origin};

pub async fn find(cloud: &Gce, settings: &Settings) -> anyhow::Result<Vec<Machine>> {
    let pools: Vec<_> = settings.runners.iter().filter_map(|runner| runner.pool.as_ref()).collect();
    let projects: BTreeSet<_> = pools.iter().map(|pool| &pool.shape.project).collect();
    ensure!(!projects.is_empty(), "the config has no pool, so there is no project to look in");
    let mut machines = Vec::new();
    for project in projects {
        let vms = cloud.labelled_vms(project).await.with_context(|| format!("cannot list the VMs of {project}"))?;
        machines.extend(vms.into_iter().map(|Labelled { vm, placement, manager_id, pool }| Machine {
            name: vm.name.clone(),
            pool,
            manager_id: Some(manager_id),
            placement,
            origin: Origin::Labelled { is_abandoned: false },
            state: vm.power.into(),
            address: vm.external_address.clone().or(vm.internal_address.clone()),
            vm: Some(vm),
        }));
    }
    machines.sort_by(|one, other| (&one.manager_id, &one.name.name).cmp(&(&other.manager_id, &other.name.name)));
    Ok(machines)
}
