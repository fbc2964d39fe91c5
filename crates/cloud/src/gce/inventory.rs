//! A project's VMs beyond this manager's own: other managers', and those that docker-machine may have made.

use google_cloud_compute_v1::model::{Instance, scheduling::ProvisioningModel};
use google_cloud_gax::paginator::ItemPaginator;
use spotrunner_pool::Placement;

use super::{Gce, instance, refused};
use crate::{CloudError, Vm};

/// A builder of any manager.
pub struct Labelled {
    pub vm: Vm,
    pub placement: Placement,
    pub manager_id: String,
    pub pool: String,
}

impl Gce {
    /// Those with the tag that docker-machine gives to all of its VMs, and without any spotrunner's label.
    pub async fn legacy_vms(&self, project: &str) -> Result<Vec<(Vm, Placement)>, CloudError> {
        self.select(project, |found| is_legacy(&found).then(|| placed(project, found))).await
    }

    pub async fn labelled_vms(&self, project: &str) -> Result<Vec<Labelled>, CloudError> {
        let labelled = |mut found: Instance| {
            let manager_id = found.labels.remove(instance::MANAGER_LABEL)?;
            let pool = found.labels.remove(instance::POOL_LABEL).unwrap_or_default();
            let (vm, placement) = placed(project, found);
            Some(Labelled { vm, placement, manager_id, pool })
        };
        self.select(project, labelled).await
    }

    async fn select<T>(&self, project: &str, pick: impl Fn(Instance) -> Option<T>) -> Result<Vec<T>, CloudError> {
        let mut zones = self.clients(project).await?.instances.aggregated_list().set_project(project).by_item();
        let mut picked = Vec::new();
        while let Some((_, zone)) = zones.next().await.transpose().map_err(refused)? {
            picked.extend(zone.instances.into_iter().filter_map(&pick));
        }
        Ok(picked)
    }
}

fn is_legacy(found: &Instance) -> bool {
    let has_tag = found.tags.as_ref().is_some_and(|tags| tags.items.iter().any(|tag| tag == "docker-machine"));
    has_tag && !found.labels.contains_key(instance::MANAGER_LABEL)
}

fn placed(project: &str, found: Instance) -> (Vm, Placement) {
    let machine_type =
        found.machine_type.as_deref().and_then(|link| link.rsplit('/').next()).unwrap_or_default().into();
    let spot = found.scheduling.as_ref().is_some_and(|scheduling| {
        scheduling.preemptible == Some(true) || scheduling.provisioning_model == Some(ProvisioningModel::Spot)
    });
    let vm = instance::observe(project, found);
    let placement = Placement { zone: vm.name.zone.clone(), machine_type, spot, variant: Default::default() };
    (vm, placement)
}
