//! Managed instance groups. They can only be read, so any call that would change one is a complaint.

use serde_json::{Value, json};

use super::{Conditions, api::Request, failures::Failure, resources::merge};

const API: &str = "https://www.googleapis.com/compute/v1";

#[derive(Clone, Debug, Default)]
pub struct Group {
    /// A zone, or a region. A regional group has the zones `b` and `c`.
    pub place: String,
    /// A global one's name.
    pub template: String,
    /// A merge patch for the resource, in the API's JSON.
    pub more: Value,
}

/// A zonal group is not found under its region, nor a regional one under `zones/`.
pub(super) fn get(conditions: &Conditions, request: &Request<'_>, under_regions: bool) -> Result<Value, Failure> {
    let is_meant =
        |group: &&Group| group.place == request.zone && under_regions == (group.place.split('-').count() == 2);
    let group = conditions.groups.get(request.name).filter(is_meant).ok_or_else(|| Failure::not_found(request.name))?;
    let (project, place) = (format!("{API}/projects/{}", request.project), &group.place);
    let template = format!("{project}/global/instanceTemplates/{}", group.template);
    let mut resource = json!({
        "kind": "compute#instanceGroupManager",
        "name": request.name,
        "instanceTemplate": template,
        "versions": [{ "instanceTemplate": template, "targetSize": { "calculated": 0 } }],
        "targetSize": 0,
        "status": { "isStable": true },
    });
    if under_regions {
        let zones = ["c", "b"].map(|letter| json!({ "zone": format!("{project}/zones/{place}-{letter}") }));
        resource["region"] = json!(format!("{project}/regions/{place}"));
        resource["distributionPolicy"] = json!({ "zones": zones, "targetShape": "EVEN" });
    } else {
        resource["zone"] = json!(format!("{project}/zones/{place}"));
    }
    if group.more.is_object() {
        merge(&mut resource, group.more.clone());
    }
    Ok(resource)
}
