//! What an insert call refers to: its project, images, templates, regions and reserved addresses.

use serde_json::{Value, json};

use super::{Conditions, api::Request, failures::Failure};

pub(super) fn image_behind<'a>(conditions: &'a Conditions, name: &'a str) -> &'a str {
    conditions.families.get(name).map_or(name, String::as_str)
}

pub(super) fn image(conditions: &Conditions, request: &Request<'_>) -> Result<Value, Failure> {
    let name = image_behind(conditions, known(conditions, request.name)?);
    let features = [("UEFI_COMPATIBLE", boots_by_uefi(name)), ("WINDOWS", name.starts_with("windows"))];
    let features = features.into_iter().filter(|(_, has_it)| *has_it).map(|(kind, _)| json!({ "type": kind }));
    Ok(json!({
        "kind": "compute#image",
        "id": id(name),
        "name": name,
        "status": "READY",
        "diskSizeGb": image_size(name).to_string(),
        "guestOsFeatures": Vec::from_iter(features),
    }))
}

pub(super) fn image_size(image: &str) -> u64 {
    if image == "twenty-gigabytes" { 20 } else { 10 }
}

pub(super) fn boots_by_uefi(image: &str) -> bool {
    image != "bios"
}

pub(super) fn project(conditions: &Conditions, name: &str) -> Result<Value, Failure> {
    let items = conditions.project_metadata.iter().map(|(key, value)| json!({ "key": key, "value": value }));
    let cpus = json!({ "metric": "CPUS_ALL_REGIONS", "limit": 1000.0, "usage": 0.0 });
    Ok(json!({
        "name": known(conditions, name)?,
        "defaultServiceAccount": "1234-compute@developer.gserviceaccount.com",
        "commonInstanceMetadata": { "items": Vec::from_iter(items) },
        "quotas": Vec::from_iter(conditions.global_quotas.iter().chain([&cpus])),
    }))
}

pub(super) fn region(conditions: &Conditions, request: &Request<'_>) -> Result<Value, Failure> {
    let name = known(conditions, request.name)?;
    // Google keeps no order here.
    let zones = ["c", "a", "b"].map(|letter| format!("{name}-{letter}"));
    let link = |zone| format!("https://www.googleapis.com/compute/v1/projects/{}/zones/{zone}", request.project);
    let zones: Vec<_> = zones.iter().filter(|zone| !conditions.unknown.contains(zone)).map(link).collect();
    Ok(json!({ "kind": "compute#region", "name": name, "zones": zones, "quotas": conditions.quotas }))
}

pub(super) fn address(conditions: &Conditions, request: &Request<'_>) -> Result<Value, Failure> {
    let address = conditions.addresses.get(request.name).ok_or_else(|| Failure::not_found(request.name))?;
    Ok(json!({ "kind": "compute#address", "name": request.name, "address": address }))
}

pub(super) fn template(conditions: &Conditions, name: &str) -> Result<Value, Failure> {
    let properties = conditions.templates.get(name).ok_or_else(|| Failure::not_found(name))?;
    let id = id(&properties.to_string());
    Ok(json!({ "kind": "compute#instanceTemplate", "id": id, "name": name, "properties": properties }))
}

/// `overrides` is a merge patch, as in RFC 7396, but its labels replace the template's.
pub(super) fn from_template(
    conditions: &Conditions,
    path: &str,
    zone: &str,
    overrides: Value,
) -> Result<Value, Failure> {
    let (_, name) = path.split_once("/instanceTemplates/").ok_or_else(|| Failure::invalid("Invalid template URL."))?;
    let mut body = template(conditions, name)?["properties"].take();
    // A template has bare names where an instance has paths.
    let mut place = |pointer: &str, collection: &str| {
        if let Some(Value::String(name)) = body.pointer_mut(pointer) {
            *name = format!("zones/{zone}/{collection}/{name}");
        }
    };
    place("/machineType", "machineTypes");
    place("/disks/0/initializeParams/diskType", "diskTypes");
    place("/guestAccelerators/0/acceleratorType", "acceleratorTypes");
    place("/disks/1/initializeParams/diskType", "diskTypes");
    if let Some(Value::String(name)) = body.pointer_mut("/resourcePolicies/0") {
        *name = format!("regions/{}/resourcePolicies/{name}", zone.rsplit_once('-').unwrap_or_default().0);
    }
    if overrides["labels"].is_object() {
        body["labels"] = json!({});
    }
    merge(&mut body, overrides);
    Ok(body)
}

pub(super) fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (field, value) in patch {
                match value {
                    Value::Null => drop(target.remove(&field)),
                    value => merge(target.entry(field).or_insert(Value::Null), value),
                }
            }
        }
        (target, patch) => *target = patch,
    }
}

fn known<'a>(conditions: &Conditions, name: &'a str) -> Result<&'a str, Failure> {
    if conditions.unknown.iter().any(|unknown| unknown == name) { Err(Failure::not_found(name)) } else { Ok(name) }
}

fn id(content: &str) -> String {
    crc32fast::hash(content.as_bytes()).to_string()
}
