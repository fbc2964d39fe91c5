//! What an insert call refers to: images, templates, regions and reserved addresses.

use serde_json::{Value, json};

use super::{Conditions, api::Request, failures::Failure};

pub(super) fn image_behind<'a>(conditions: &'a Conditions, name: &'a str) -> &'a str {
    conditions.families.get(name).map_or(name, String::as_str)
}

pub(super) fn image(conditions: &Conditions, request: &Request<'_>) -> Result<Value, Failure> {
    let name = image_behind(conditions, known(conditions, request.name)?);
    Ok(json!({ "kind": "compute#image", "id": id(name), "name": name, "status": "READY", "diskSizeGb": "10" }))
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

/// A field of `overrides` replaces the template's whole, which is the harshest reading of Google's rules.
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
    overrides.as_object().into_iter().flatten().for_each(|(field, value)| body[field] = value.clone());
    Ok(body)
}

fn known<'a>(conditions: &Conditions, name: &'a str) -> Result<&'a str, Failure> {
    if conditions.unknown.iter().any(|unknown| unknown == name) { Err(Failure::not_found(name)) } else { Ok(name) }
}

fn id(content: &str) -> String {
    crc32fast::hash(content.as_bytes()).to_string()
}
