//! What only the cloud can say about a shape.

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;
use spotrunner_pool::Placement;

use crate::{Bake, GroupSurvey, Interface, Location, Shape};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Survey {
    /// In order of preference.
    pub placements: Vec<Placement>,
    /// The image that a new VM would get, unless the manager may not read it.
    pub image: Option<String>,
    /// What a new VM boots from in its place, or why none does. `None` unless the pool asks for one.
    pub bake: Option<Result<Bake, String>>,
    /// With what the group lays over it.
    pub template: Option<Template>,
    pub group: Option<GroupSurvey>,
    /// The shape's `static_address`, as a number.
    pub static_address: Option<String>,
    /// The project's `startup-script-url`, unless the manager may not read it.
    pub project_script_url: Option<String>,
    /// The project has a start-up script of either kind, or the manager may not find out.
    pub may_have_project_script: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    /// Tells it from an earlier template of the same name.
    pub id: u64,
    /// In the API's JSON.
    pub properties: Value,
}

impl Survey {
    /// Without asking: a region's zones read `REGION-*`, and a template's machine type `template`.
    pub fn offline(shape: &Shape) -> Self {
        Self { placements: placements(shape, &BTreeMap::new(), None), ..Self::default() }
    }

    pub fn usable_bake(&self) -> Option<&Bake> {
        self.bake.as_ref()?.as_ref().ok()
    }

    pub fn may_have_start_up_script(&self, shape: &Shape) -> bool {
        let items = self.template.iter().filter_map(|template| template.properties["metadata"]["items"].as_array());
        let mut keys =
            items.flatten().filter_map(|item| item["key"].as_str()).chain(shape.metadata.keys().map(String::as_str));
        self.may_have_project_script
            || keys.any(|key| ["startup-script", "startup-script-url", "user-data"].contains(&key))
    }

    pub fn template_path<'a>(&'a self, shape: &'a Shape) -> Option<&'a String> {
        self.group.as_ref().map(|group| &group.template).or(shape.template.as_ref())
    }

    pub fn interface(&self, shape: &Shape, placement: &Placement) -> Interface {
        let Some(template) = &self.template else { return shape.interface(placement) };
        let path = |field: &str| template.properties["networkInterfaces"][0][field].as_str().map(String::from);
        Interface { network: path("network"), subnetwork: path("subnetwork") }
    }
}

impl Template {
    pub fn has_accelerators(&self) -> bool {
        self.properties["guestAccelerators"][0].is_object()
    }

    /// What it gives a VM that no second VM could have.
    pub fn exclusive_part(&self) -> Option<&'static str> {
        let is_fixed = |interface: &Value| {
            interface["networkIP"].is_string() || interface["accessConfigs"][0]["natIP"].is_string()
        };
        if self.disks().any(|disk| disk["source"].is_string() && disk["mode"] != "READ_ONLY") {
            Some("a writable disk")
        } else {
            self.properties["networkInterfaces"].as_array()?.iter().any(is_fixed).then_some("a fixed address")
        }
    }

    pub fn restores_snapshot(&self) -> bool {
        self.disks().any(|disk| disk["initializeParams"]["sourceSnapshot"].is_string())
    }

    pub fn preemption_notice(&self) -> Option<Duration> {
        let seconds = self.properties["scheduling"]["preemptionNoticeDuration"]["seconds"].as_str()?;
        seconds.parse().ok().map(Duration::from_secs)
    }

    pub fn encrypts_boot_disk(&self) -> bool {
        self.disks().any(|disk| disk["boot"] == true && disk["diskEncryptionKey"].is_object())
    }

    pub fn disks(&self) -> impl Iterator<Item = &Value> {
        self.properties["disks"].as_array().into_iter().flatten()
    }

    pub(crate) fn machine_type(&self) -> Option<&str> {
        self.properties["machineType"].as_str()?.rsplit('/').next()
    }

    pub(crate) fn is_spot(&self) -> bool {
        let scheduling = &self.properties["scheduling"];
        scheduling["provisioningModel"] == "SPOT" || scheduling["preemptible"] == true
    }
}

pub(crate) fn placements(
    shape: &Shape,
    zones_by_region: &BTreeMap<&str, Vec<String>>,
    template: Option<&Template>,
) -> Vec<Placement> {
    let spot = shape.spot || template.is_some_and(Template::is_spot);
    let of_template = template.and_then(Template::machine_type);
    let mut placements = Vec::new();
    for selection in &shape.selections {
        let zones = match &selection.location {
            Location::Zone(zone) => vec![zone.clone()],
            Location::OfGroup { region } => vec![format!("{region}-*")],
            Location::Region { name, denied_zones } => match zones_by_region.get(name.as_str()) {
                Some(zones) => zones.iter().filter(|zone| !denied_zones.contains(zone)).cloned().collect(),
                None => vec![format!("{name}-*")],
            },
        };
        for zone in zones {
            let machine_type =
                selection.machine_type.as_deref().or(of_template).unwrap_or(Shape::TEMPLATES_TYPE).into();
            let placement = Placement { zone, machine_type, spot, variant: selection.variant.clone() };
            if !placements.contains(&placement) {
                placements.push(placement);
            }
        }
    }
    placements
}
