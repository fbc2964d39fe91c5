//! The managed instance group of a `docker-autoscaler` or `instance` runner. It is only ever read.

use std::{collections::BTreeMap, fmt};

use serde_json::{Value, json};

use crate::{Location, Selection, Shape, Template};

/// In its shape's project.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: String,
    /// A zone or a region.
    pub place: String,
    pub is_regional: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupSurvey {
    /// As in [`Shape::template`].
    pub template: String,
    /// Of a regional group.
    pub zones: Vec<String>,
    /// Those of its instance flexibility, in order of preference.
    pub machine_types: Vec<String>,
    /// Instance selections that have disks or a CPU platform of their own, and so are not among `machine_types`.
    pub unused_selections: Vec<String>,
    /// Its all-instances configuration.
    pub labels: BTreeMap<String, String>,
    pub metadata: BTreeMap<String, String>,
    pub running_vms: u32,
    /// Stopped or suspended.
    pub standby_vms: u32,
    pub has_autoscaler: bool,
}

impl fmt::Display for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the instance group {} in {}", self.name, self.place)
    }
}

impl Group {
    /// What follows `gcloud compute instance-groups managed VERB`.
    pub fn gcloud_arguments(&self, project: &str) -> [String; 3] {
        let scope = if self.is_regional { "region" } else { "zone" };
        [self.name.clone(), format!("--project={project}"), format!("--{scope}={}", self.place)]
    }
}

impl GroupSurvey {
    /// What it has that costs money and runs no job of ours, in words.
    pub fn leftovers(&self) -> Option<String> {
        let vms = match self.running_vms + self.standby_vms {
            0 => None,
            1 => Some("1 VM".into()),
            count => Some(format!("{count} VMs")),
        };
        let parts = Vec::from_iter(vms.into_iter().chain(self.has_autoscaler.then(|| "an autoscaler".into())));
        (!parts.is_empty()).then(|| parts.join(" and "))
    }

    /// The verbs and flags of the gcloud commands that empty it. An autoscaled group refuses a resize, so that goes first.
    pub fn emptying(&self) -> Vec<(&'static str, &'static [&'static str])> {
        let steps: [(bool, &str, &[&str]); 3] = [
            (self.has_autoscaler, "stop-autoscaling", &[]),
            (self.has_autoscaler || self.running_vms > 0, "resize", &["--size=0"]),
            (self.standby_vms > 0, "update", &["--stopped-size=0", "--suspended-size=0"]),
        ];
        steps.into_iter().filter(|(is_needed, ..)| *is_needed).map(|(_, verb, flags)| (verb, flags)).collect()
    }

    /// The shape's selections, with the group's zones and machine types where it leaves them open.
    pub(crate) fn selections(&self, shape: &Shape) -> Vec<Selection> {
        let in_zones = shape.selections.iter().flat_map(|selection| match selection.location {
            Location::OfGroup { .. } => {
                let in_zone = |zone: &String| Selection { location: Location::Zone(zone.clone()), ..selection.clone() };
                self.zones.iter().map(in_zone).collect()
            }
            _ => vec![selection.clone()],
        });
        let (in_zones, of_sizes): (Vec<_>, Vec<_>) = in_zones.partition(|selection| selection.variant.size.is_none());
        if self.machine_types.is_empty() || in_zones.iter().any(|selection| selection.machine_type.is_some()) {
            return [in_zones, of_sizes].concat();
        }
        let of_type = |name: &String| {
            Vec::from_iter(in_zones.iter().map(|it| Selection { machine_type: Some(name.clone()), ..it.clone() }))
        };
        self.machine_types.iter().flat_map(of_type).chain(of_sizes).collect()
    }

    pub(crate) fn lay_over(&self, Template { properties, .. }: &mut Template) {
        self.labels.iter().for_each(|(key, value)| properties["labels"][key] = json!(value));
        if !self.metadata.is_empty() {
            let is_kept = |item: &&Value| item["key"].as_str().is_none_or(|key| !self.metadata.contains_key(key));
            let kept = properties["metadata"]["items"].as_array().into_iter().flatten().filter(is_kept).cloned();
            let laid = self.metadata.iter().map(|(key, value)| json!({ "key": key, "value": value }));
            properties["metadata"]["items"] = kept.chain(laid).collect();
        }
    }
}
