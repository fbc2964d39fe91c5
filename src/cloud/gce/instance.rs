//! The body of an insert call, and reading an instance back.

use chrono::DateTime;
use google_cloud_compute_v1::model::{Instance, instance::Status};
use serde_json::{Value, json};

use crate::cloud::{Order, Power, Vm, VmName, accepts_platform};

pub const MANAGER_LABEL: &str = "spotrunner-manager";
const POOL_LABEL: &str = "spotrunner-pool";
const STARTUP_SCRIPT: &str = include_str!("startup.sh");

pub fn describe(order: &Order) -> serde_json::Result<Instance> {
    let Order { vm, shape, placement, .. } = order;
    let mut labels = shape.labels.clone();
    labels.insert(MANAGER_LABEL.into(), order.manager_id.clone());
    labels.insert(POOL_LABEL.into(), order.pool.clone());
    let disk_type = shape.disk_type.as_ref().map(|name| format!("zones/{}/diskTypes/{name}", vm.zone));
    let platform = shape.min_cpu_platform.as_ref().filter(|name| accepts_platform(&placement.machine_type, name));
    let accounts: Vec<_> =
        shape.service_account.iter().map(|email| json!({ "email": email, "scopes": shape.scopes })).collect();
    serde_json::from_value(json!({
        "name": vm.name,
        "description": "GitLab CI builder, managed by spotrunner",
        "machineType": format!("zones/{}/machineTypes/{}", vm.zone, placement.machine_type),
        "minCpuPlatform": platform,
        "labels": labels,
        "tags": { "items": shape.tags },
        "disks": [{
            "boot": true,
            "autoDelete": true,
            "initializeParams": {
                "sourceImage": shape.image,
                "diskSizeGb": shape.disk_size_gb.to_string(),
                "diskType": disk_type,
                "labels": labels,
            },
        }],
        "networkInterfaces": [interface(order)],
        "serviceAccounts": accounts,
        "metadata": { "items": metadata(order) },
        "scheduling": {
            "provisioningModel": if placement.spot { "SPOT" } else { "STANDARD" },
            "automaticRestart": false,
            "onHostMaintenance": placement.spot.then_some("TERMINATE"),
            "maxRunDuration": { "seconds": order.life.as_secs().to_string() },
            "instanceTerminationAction": "DELETE",
        },
    }))
}

fn interface(order: &Order) -> Value {
    let shape = &order.shape;
    let region = order.vm.zone.rsplit_once('-').map_or("", |(region, _)| region);
    // A bare subnetwork lives where its network does, which under Shared VPC is the host project.
    let host =
        shape.network.split_once("/global/").map_or(format!("projects/{}", shape.project), |(host, _)| host.into());
    let path =
        |name: &str, parent: &str| if name.contains('/') { name.into() } else { format!("{host}/{parent}/{name}") };
    let access = if shape.external_address { json!([{ "type": "ONE_TO_ONE_NAT" }]) } else { json!([]) };
    // A subnetwork implies its network, which need not be the default one.
    let is_implied = shape.subnetwork.is_some() && shape.network == "default";
    json!({
        "network": (!is_implied).then(|| path(&shape.network, "global/networks")),
        "subnetwork": shape.subnetwork.as_ref().map(|name| path(name, &format!("regions/{region}/subnetworks"))),
        "accessConfigs": access,
    })
}

fn metadata(order: &Order) -> Vec<Value> {
    let mut items = order.shape.metadata.clone();
    if let Some(own) = items.insert("startup-script".into(), STARTUP_SCRIPT.into()) {
        items.insert("spotrunner-user-startup-script".into(), own);
    }
    let ours = format!("{}:{} spotrunner", order.shape.username, order.public_key);
    items.entry("ssh-keys".into()).and_modify(|keys| *keys = format!("{ours}\n{keys}")).or_insert(ours);
    // docker-machine's VMs shut out the project's keys too.
    items.entry("block-project-ssh-keys".into()).or_insert("TRUE".into());
    items.insert("enable-oslogin".into(), "FALSE".into());
    items.insert("enable-guest-attributes".into(), "TRUE".into());
    items.into_iter().map(|(key, value)| json!({ "key": key, "value": value })).collect()
}

pub fn observe(project: &str, instance: Instance) -> Vm {
    let zone = instance.zone.as_deref().and_then(|link| link.rsplit('/').next()).unwrap_or_default().into();
    let interface = instance.network_interfaces.into_iter().next().unwrap_or_default();
    Vm {
        name: VmName { project: project.into(), zone, name: instance.name.unwrap_or_default() },
        instance_id: instance.id.unwrap_or_default(),
        power: match instance.status {
            Some(Status::Running) => Power::Running,
            Some(Status::Terminated | Status::Stopped) => Power::Stopped,
            Some(Status::Stopping | Status::PendingStop | Status::Deprovisioning) => Power::Stopping,
            Some(Status::Suspending | Status::Suspended | Status::Repairing) => Power::Stopping,
            _ => Power::Starting,
        },
        created_at: instance
            .creation_timestamp
            .and_then(|text| Some(DateTime::parse_from_rfc3339(&text).ok()?.to_utc())),
        internal_address: interface.network_ip,
        external_address: interface.access_configs.into_iter().find_map(|access| access.nat_ip),
    }
}
