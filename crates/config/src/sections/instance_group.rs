//! `[runners.autoscaler.plugin_config]`, and the keys of `[runners.spotrunner]` that vary the VMs of its group.

use spotrunner_cloud::{Group, Location, Selection, Shape, architecture, region_in};
use spotrunner_pool::Variant;

use super::{
    selections::{MOST_SELECTIONS, is_region, is_zone},
    shape::{TAG, is_project, is_resource_name, template_path},
};
use crate::reader::table::Table;

const A_PLACE: &str = "a zone such as europe-north1-a, or a region such as europe-north1";

pub(crate) fn read(plugin: &Table<'_>, own: &Table<'_>) -> Shape {
    let project = required(plugin, "project", is_project, "the project's id, such as my-project");
    let place = required(plugin, "zone", is_place, A_PLACE);
    let template = own.parsed("instance_template", |text| template_path(text, &project));
    let group = if template.is_some() {
        plugin.without_effect(&["name"], "instance_template is set too, and wins");
        None
    } else {
        let name = required(plugin, "name", is_resource_name, "the name of a managed instance group");
        Some(Group { name, is_regional: is_region(&place), place: place.clone() })
    };
    if own.is_on("secure_boot") {
        own.at("secure_boot").error("the instance template decides this; set it there instead");
    }
    if own.get("spot").is_some() && !own.is_on("spot") {
        own.at("spot").warn("false changes nothing: a template for Spot VMs still makes those");
    }
    let mut locations: Vec<_> = listed(own, "zones", is_place, A_PLACE).into_iter().map(location).collect();
    if locations.is_empty() {
        let is_regional = group.as_ref().is_some_and(|group| group.is_regional);
        locations.push(if is_regional { Location::OfGroup { region: place } } else { location(place) });
    }
    if let Some(region) = template.as_deref().and_then(region_in)
        && locations.iter().any(|location| location.region() != region)
    {
        own.at("instance_template").error(format!("this template is for {region}, so name only zones there in zones"));
    }
    Shape {
        key_file: plugin.file_name("credentials_file").inspect(|path| {
            plugin.at("credentials_file").expect_file(path, "The pool makes no VM until it can");
        }),
        selections: selections(own, &locations),
        spot: own.is_on("spot"),
        tags: vec![TAG.into()],
        project,
        template,
        group,
        ..Shape::default()
    }
}

/// Every zone with the first machine type, then with the next.
fn selections(own: &Table<'_>, locations: &[Location]) -> Vec<Selection> {
    let names = listed(own, "machine_types", is_resource_name, "a machine type, such as n2-standard-4");
    names.iter().for_each(|name| super::machine_types::doubt_for_vms(&own.at("machine_types"), name));
    if names.iter().any(|name| architecture(name) != architecture(&names[0])) {
        own.at("machine_types").warn("no image boots on both Arm and x86-64; give each kind a runner of its own");
    }
    if names.len() * locations.len() > MOST_SELECTIONS {
        own.at("machine_types")
            .error(format!("zones times machine types may be at most {MOST_SELECTIONS}; list fewer"));
        return Vec::new();
    }
    let machine_types = if names.is_empty() { vec![None] } else { names.into_iter().map(Some).collect() };
    let in_each = |machine_type: Option<String>| {
        let in_location =
            move |location| Selection { location, machine_type: machine_type.clone(), variant: Variant::default() };
        locations.iter().cloned().map(in_location)
    };
    machine_types.into_iter().flat_map(in_each).collect()
}

fn is_place(text: &str) -> bool {
    is_zone(text) || is_region(text)
}

fn location(place: String) -> Location {
    if is_region(&place) { Location::Region { name: place, denied_zones: Vec::new() } } else { Location::Zone(place) }
}

fn required(plugin: &Table<'_>, key: &str, fits: fn(&str) -> bool, wanted: &str) -> String {
    let text = plugin.text(key).unwrap_or_default();
    if !fits(&text) {
        plugin.at(key).error(format!("is {}; write {wanted}", if text.is_empty() { "missing" } else { "not valid" }));
    }
    text
}

fn listed(own: &Table<'_>, key: &str, fits: fn(&str) -> bool, wanted: &str) -> Vec<String> {
    let items = own.get(key).map(|value| value.one_or_more()).unwrap_or_default();
    let read = items.iter().filter_map(|item| {
        let text = Some(item.text()?).filter(|text| fits(text));
        item.place.accept(text.ok_or_else(|| format!("an entry is not valid; write {wanted}")))
    });
    read.collect()
}
