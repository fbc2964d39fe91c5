//! The body of an insert call, and reading an instance back.

use std::collections::BTreeMap;

use chrono::DateTime;
use google_cloud_compute_v1::model::{Instance, instance::Status};
use serde_json::{Value, json};

use crate::{Order, Power, Vm, VmName, accepts_platform, includes_gpus};

pub const MANAGER_LABEL: &str = "spotrunner-manager";
pub const POOL_LABEL: &str = "spotrunner-pool";
const STARTUP_SCRIPT: &str = include_str!("startup.sh");

/// With a template, a field that is sent replaces the template's, so it carries what the template had in it.
pub fn describe(order: &Order) -> serde_json::Result<Instance> {
    let (inherited, mut body) = match &order.survey.template {
        Some(template) => (&template.properties, json!({})),
        None => (&Value::Null, machine(order)),
    };
    body["name"] = json!(order.vm.name);
    body["labels"] = labels(order, &inherited["labels"]);
    body["tags"] = json!({ "items": tags(order, &inherited["tags"]["items"]) });
    body["metadata"] = json!({ "items": metadata(order, &inherited["metadata"]["items"]) });
    body["scheduling"] = scheduling(order, &inherited["scheduling"]);
    serde_json::from_value(body)
}

/// All that a template would otherwise say.
fn machine(order: &Order) -> Value {
    let Order { vm: VmName { zone, .. }, shape, placement, survey, .. } = order;
    let (disk, interface) = (shape.disk(placement), shape.interface(placement));
    let platform = shape.min_cpu_platform.as_ref().filter(|name| accepts_platform(&placement.machine_type, name));
    let account = shape.service_account.as_ref().map(|email| json!({ "email": email, "scopes": shape.scopes }));
    let access = shape.external_address.then(|| json!({ "type": "ONE_TO_ONE_NAT", "natIP": survey.static_address }));
    let accelerator = shape.accelerator.as_ref().map(|accelerator| {
        let kind = format!("zones/{zone}/acceleratorTypes/{}", accelerator.kind);
        json!({ "acceleratorType": kind, "acceleratorCount": accelerator.count })
    });
    json!({
        "description": "GitLab CI builder, managed by spotrunner",
        "machineType": format!("zones/{zone}/machineTypes/{}", placement.machine_type),
        "minCpuPlatform": platform,
        "guestAccelerators": accelerator.as_slice(),
        "disks": [{
            "boot": true,
            "autoDelete": true,
            "initializeParams": {
                "sourceImage": shape.image,
                "diskSizeGb": shape.disk_size_gb.to_string(),
                "diskType": disk.kind.map(|name| format!("zones/{zone}/diskTypes/{name}")),
                "provisionedIops": disk.iops,
                "provisionedThroughput": disk.throughput,
                "labels": labels(order, &Value::Null),
            },
        }],
        "networkInterfaces": [{
            "network": interface.network,
            "subnetwork": interface.subnetwork,
            "accessConfigs": access.as_slice(),
        }],
        "serviceAccounts": account.as_slice(),
    })
}

fn labels(order: &Order, inherited: &Value) -> Value {
    let mut labels = inherited.clone();
    order.shape.labels.iter().for_each(|(key, value)| labels[key] = json!(value));
    labels[MANAGER_LABEL] = json!(order.manager_id);
    labels[POOL_LABEL] = json!(order.pool);
    labels
}

fn tags<'a>(order: &'a Order, inherited: &'a Value) -> Vec<&'a str> {
    let ours = order.shape.tags.iter().map(String::as_str);
    let theirs = inherited.as_array().into_iter().flatten().filter_map(Value::as_str);
    ours.chain(theirs.filter(|tag| !order.shape.tags.iter().any(|own| own == tag))).collect()
}

fn metadata(order: &Order, inherited: &Value) -> Vec<Value> {
    let pair = |item: &Value| Some((item["key"].as_str()?.into(), item["value"].as_str().unwrap_or_default().into()));
    let mut items: BTreeMap<String, String> = inherited.as_array().into_iter().flatten().filter_map(pair).collect();
    let ours = format!("{}:{} spotrunner", order.shape.username, order.public_key);
    let keys = [Some(&ours), order.shape.metadata.get("ssh-keys"), items.get("ssh-keys")];
    let keys = keys.into_iter().flatten().cloned().collect::<Vec<_>>().join("\n");
    items.extend(order.shape.metadata.clone());
    items.insert("ssh-keys".into(), keys);
    if let Some(own) = items.insert("startup-script".into(), STARTUP_SCRIPT.into()) {
        items.insert("spotrunner-user-startup-script".into(), own);
    }
    // docker-machine's VMs shut out the project's keys too.
    items.entry("block-project-ssh-keys".into()).or_insert("TRUE".into());
    items.insert("enable-oslogin".into(), "FALSE".into());
    items.insert("enable-guest-attributes".into(), "TRUE".into());
    items.into_iter().map(|(key, value)| json!({ "key": key, "value": value })).collect()
}

fn scheduling(Order { shape, placement, life, .. }: &Order, inherited: &Value) -> Value {
    let mut scheduling = inherited.clone();
    // A template may draw on a reservation, which is a model of its own.
    if placement.spot || inherited["provisioningModel"].as_str().is_none_or(|model| model == "SPOT") {
        scheduling["provisioningModel"] = json!(if placement.spot { "SPOT" } else { "STANDARD" });
    }
    if inherited["preemptible"].is_boolean() {
        scheduling["preemptible"] = json!(placement.spot);
    }
    if !placement.spot {
        scheduling["preemptionNoticeDuration"] = Value::Null;
    }
    // Neither a Spot VM nor one with a GPU can be moved to another host while it runs.
    if placement.spot || shape.accelerator.is_some() || includes_gpus(&placement.machine_type) {
        scheduling["onHostMaintenance"] = json!("TERMINATE");
    } else if let Some(policy) = &shape.maintenance_policy {
        scheduling["onHostMaintenance"] = json!(policy);
    }
    scheduling["automaticRestart"] = json!(false);
    scheduling["maxRunDuration"] = json!({ "seconds": life.as_secs().to_string() });
    scheduling["instanceTerminationAction"] = json!("DELETE");
    scheduling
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
        network: interface.network,
        internal_address: interface.network_ip,
        external_address: interface.access_configs.into_iter().find_map(|access| access.nat_ip),
    }
}
