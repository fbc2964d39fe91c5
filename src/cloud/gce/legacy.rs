//! VMs that docker-machine may have made.

use google_cloud_compute_v1::model::{Instance, scheduling::ProvisioningModel};
use google_cloud_gax::paginator::ItemPaginator;

use super::{Gce, instance, refused};
use crate::{
    cloud::{CloudError, Vm},
    pool::Placement,
};

impl Gce {
    /// Those with the tag that docker-machine gives to all of its VMs, and without any spotrunner's label.
    pub async fn legacy_vms(&self, project: &str) -> Result<Vec<(Vm, Placement)>, CloudError> {
        let mut zones = self.clients().await?.instances.aggregated_list().set_project(project).by_item();
        let mut vms = Vec::new();
        while let Some((_, zone)) = zones.next().await.transpose().map_err(refused)? {
            vms.extend(zone.instances.into_iter().filter(is_legacy).map(|found| placed(project, found)));
        }
        Ok(vms)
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
