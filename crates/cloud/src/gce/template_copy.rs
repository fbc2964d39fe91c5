//! A template's properties as the body of an insert call.

use serde_json::Value;
use spotrunner_pool::Placement;

use crate::{Template, VmName, boot_disk_type, region_of};

/// A template belongs to no zone, so it has bare names where an instance has paths.
pub fn in_zone(template: &Template, VmName { project, zone, .. }: &VmName, placement: &Placement) -> Value {
    let (zonal, regional) = (format!("zones/{zone}"), format!("projects/{project}/regions/{}", region_of(zone)));
    let mut body = template.properties.clone();
    if let Some(kind) = other_disk_type(template, placement) {
        let disks = body["disks"].as_array_mut().into_iter().flatten();
        for disk in disks.filter(|disk| disk["boot"] == true).map(|disk| &mut disk["initializeParams"]) {
            disk["diskType"] = kind.into();
            (disk["provisionedIops"], disk["provisionedThroughput"]) = (Value::Null, Value::Null);
        }
    }
    for (field, parent, collection) in [
        ("machineType", &zonal, "machineTypes"),
        ("guestAccelerators/acceleratorType", &zonal, "acceleratorTypes"),
        ("resourcePolicies", &regional, "resourcePolicies"),
        ("disks/source", &zonal, "disks"),
        ("disks/initializeParams/diskType", &zonal, "diskTypes"),
        ("disks/initializeParams/resourcePolicies", &regional, "resourcePolicies"),
    ] {
        qualify(&mut body, &Vec::from_iter(field.split('/')), &format!("{parent}/{collection}"));
    }
    body
}

/// Set if the machine type is not the template's own, and refuses the type of its boot disk.
pub fn other_disk_type<'a>(template: &'a Template, Placement { machine_type, .. }: &Placement) -> Option<&'a str> {
    let own = template.disks().find(|disk| disk["boot"] == true)?["initializeParams"]["diskType"].as_str()?;
    boot_disk_type(machine_type, Some(own)).filter(|kind| *kind != own && template.machine_type() != Some(machine_type))
}

fn qualify(value: &mut Value, fields: &[&str], collection: &str) {
    match (value, fields) {
        (Value::Array(items), _) => items.iter_mut().for_each(|item| qualify(item, fields, collection)),
        (Value::String(name), []) if !name.contains('/') => *name = format!("{collection}/{name}"),
        (Value::Object(object), [field, rest @ ..]) => {
            object.get_mut(*field).into_iter().for_each(|inner| qualify(inner, rest, collection));
        }
        _ => {}
    }
}
