//! Reads a managed instance group.

use google_cloud_compute_v1::model::{FixedOrPercent, InstanceGroupManager};

use super::{Clients, lookup::last_segment, unless};
use crate::{CloudError, Group, GroupSurvey};

impl Clients {
    pub(super) async fn group(&self, project: &str, group: &Group) -> Result<GroupSurvey, CloudError> {
        let Group { name, place, is_regional } = group;
        let (found, hint) = if *is_regional {
            let call = self.region_groups.get().set_project(project).set_region(place);
            let hint = format!("; {place} is a region, and a group in a single zone needs that zone there");
            (call.set_instance_group_manager(name).send().await, hint)
        } else {
            let call = self.groups.get().set_project(project).set_zone(place);
            (call.set_instance_group_manager(name).send().await, String::new())
        };
        let unusable = |why: &str| CloudError::Rejected(format!("{group} {why}"));
        let missing = format!("does not exist. Correct name, project or zone in plugin_config{hint}");
        let found = unless(404, found)?.ok_or_else(|| unusable(&missing))?;
        read(found).ok_or_else(|| unusable("names no instance template. Give it one"))
    }
}

fn read(group: InstanceGroupManager) -> Option<GroupSurvey> {
    // Versions override the group's own template. Google calculates a size for each, but a canary is given one.
    let is_calculated = |size: &FixedOrPercent| size.fixed.is_none() && size.percent.is_none();
    let main = group.versions.into_iter().find(|version| version.target_size.as_ref().is_none_or(is_calculated));
    let link = main.and_then(|version| version.instance_template).or(group.instance_template)?;
    let zones = group.distribution_policy.unwrap_or_default().zones;
    let mut zones: Vec<_> = zones.iter().filter_map(|it| Some(last_segment(it.zone.as_ref()?).to_owned())).collect();
    zones.sort();
    let mut selections = Vec::from_iter(group.instance_flexibility_policy.unwrap_or_default().instance_selections);
    selections.sort_by_key(|(name, selection)| (selection.rank.unwrap_or(0), name.clone()));
    let (plain, others): (Vec<_>, Vec<_>) =
        selections.into_iter().partition(|(_, it)| it.disks.is_empty() && it.min_cpu_platform.is_none());
    let patch = group.all_instances_config.and_then(|config| config.properties).unwrap_or_default();
    let count = |size: Option<i32>| size.unwrap_or(0).unsigned_abs();
    Some(GroupSurvey {
        template: link[link.find("projects/")?..].into(),
        zones,
        machine_types: plain.into_iter().flat_map(|(_, selection)| selection.machine_types).collect(),
        unused_selections: others.into_iter().map(|(name, _)| name).collect(),
        labels: patch.labels.into_iter().collect(),
        metadata: patch.metadata.into_iter().collect(),
        running_vms: count(group.target_size),
        standby_vms: count(group.target_stopped_size) + count(group.target_suspended_size),
        has_autoscaler: group.status.is_some_and(|status| status.autoscaler.is_some()),
    })
}
