//! The `google-*` options that say where VMs may go, and of which machine type.

use spotrunner_cloud::{Location, Selection, region_in, region_of};
use spotrunner_pool::Variant;

use super::{
    machine_types::doubt_for_vms,
    shape::{is_path, is_resource_name},
};
use crate::reader::options::{Given, Options};

pub(crate) const MOST_SELECTIONS: usize = 1000;
const FLEX_KEYS: &str = "machine-type, disk-type, disk-iops, disk-throughput, region, zone and subnetwork";

/// A region and the zones that are allowed or denied in it. With none allowed, all others are.
#[derive(Clone, Default)]
struct Area {
    region: Option<String>,
    allowed: Vec<String>,
    denied: Vec<String>,
}

/// In order of preference: every zone with the first machine type, then with the next.
pub(crate) fn read(options: &Options<'_>, has_template: bool) -> Vec<Selection> {
    let area = area(options);
    let machine_types = listed(options, "google-machine-type", "n1-standard-1", is_resource_name);
    let flexible = options.all("google-flex-selection");
    for option in options.all("google-machine-type").iter().filter(|option| machine_types.contains(&option.value)) {
        doubt_for_vms(&option.place, &option.value);
    }
    let choices: Vec<_> = if has_template {
        vec![(area, None, Variant::default())]
    } else if flexible.is_empty() {
        let names = if machine_types.is_empty() { vec!["n1-standard-1".into()] } else { machine_types };
        names.into_iter().map(|name| (area.clone(), Some(name), Variant::default())).collect()
    } else {
        if !machine_types.is_empty() {
            options.place.warn("google-machine-type has no effect: each google-flex-selection names its own");
        }
        let read = |option: &Given<'_>| {
            let choice = flex(&option.value, &area).map_err(|fix| option.reject(&fix)).ok()?;
            choice.1.iter().for_each(|name| doubt_for_vms(&option.place, name));
            Some(choice)
        };
        flexible.iter().filter_map(read).collect()
    };
    let in_each = |(area, machine_type, variant): (Area, Option<String>, Variant)| {
        let selection =
            move |location| Selection { location, machine_type: machine_type.clone(), variant: variant.clone() };
        area.locations().into_iter().map(selection)
    };
    let selections: Vec<_> = choices.into_iter().flat_map(in_each).take(MOST_SELECTIONS + 1).collect();
    if selections.len() > MOST_SELECTIONS {
        options.place.error(format!("zones times machine types may be at most {MOST_SELECTIONS}; list fewer"));
        return Vec::new();
    }
    selections
}

fn area(options: &Options<'_>) -> Area {
    let is_bulk = options.is_on("google-bulk-insert");
    let zones = listed(options, "google-zone", "us-central1-a", is_zone);
    // Other tools read GOOGLE_REGION too, and docker-machine heeds it only for a bulk insert.
    let region = options.one("google-region").filter(|option| is_bulk || !option.is_from_environment);
    let location_zones = options.all("google-location-zone");
    let is_regional = region.is_some() || !location_zones.is_empty();
    if is_bulk && !is_regional {
        options
            .place
            .warn("google-bulk-insert has no effect without google-region: builders are created side by side anyway");
    }
    if !is_regional || (!zones.is_empty() && options.is_in_file("google-zone")) {
        if let Some(option) = location_zones.first() {
            option.place.error("cannot be combined with google-zone; keep one of them");
        } else if let Some(option) = region {
            option.place.warn("has no effect: google-zone names the zones");
        }
        return Area {
            allowed: if zones.is_empty() { vec!["us-central1-a".into()] } else { zones },
            ..Area::default()
        };
    }
    let mut area = Area::default();
    match region {
        Some(option) if is_region(&option.value) => area.region = Some(option.value),
        Some(option) => option.reject("write a region, such as europe-north1"),
        None => {}
    }
    for option in &location_zones {
        area.add(&option.value).unwrap_or_else(|fix| option.reject(&fix));
    }
    if let Some(option) = location_zones.last() {
        area.check().unwrap_or_else(|fix| option.place.error(fix));
    }
    area
}

fn flex(text: &str, inherited: &Area) -> Result<(Area, Option<String>, Variant), String> {
    let (mut own, mut machine_type, mut variant) = (Area::default(), None, Variant::default());
    let (mut zones, mut seen) = (Vec::new(), Vec::new());
    for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let (key, value) =
            part.split_once('=').ok_or("write KEY=VALUE pairs, as in machine-type=n2-standard-2,disk-type=pd-ssd")?;
        let (key, value) = (key.trim(), value.trim());
        let name = |fits: fn(&str) -> bool| fits(value).then(|| value.to_owned()).ok_or(format!("correct its {key}"));
        let number = || {
            value
                .parse()
                .map(|count| Some(count).filter(|count| *count > 0))
                .or(Err(format!("write a number for {key}")))
        };
        match key {
            "zone" => zones.push(value),
            _ if seen.contains(&key) => return Err(format!("give {key} only once")),
            "machine-type" => machine_type = Some(name(is_resource_name)?),
            "disk-type" => variant.disk_type = Some(name(is_resource_name)?),
            "disk-iops" => variant.disk_iops = number()?,
            "disk-throughput" => variant.disk_throughput = number()?,
            "subnetwork" => variant.subnetwork = Some(name(is_path)?),
            "region" => own.region = Some(name(is_region)?),
            _ => return Err(format!("its keys are {FLEX_KEYS}")),
        }
        seen.push(key);
    }
    let area = match (&own.region, zones.is_empty()) {
        (None, true) => inherited.clone(),
        // The pool's zones say nothing about another region.
        (Some(region), true) => {
            let within = |zones: &[String]| zones.iter().filter(|zone| region_of(zone) == region).cloned().collect();
            Area { allowed: within(&inherited.allowed), denied: within(&inherited.denied), ..own.clone() }
        }
        (_, false) => {
            own.region = own.region.or(inherited.region.clone());
            zones.into_iter().try_for_each(|zone| own.add(zone))?;
            own
        }
    };
    area.check()?;
    if let Some(region) = variant.subnetwork.as_deref().and_then(region_in)
        && area.locations().iter().any(|location| location.region() != region)
    {
        return Err(format!("its subnetwork is in {region}, so add region={region}"));
    }
    Ok((area, Some(machine_type.ok_or("add machine-type=TYPE")?), variant))
}

impl Area {
    /// `ZONE`, `ZONE:ALLOW` or `ZONE:DENY`.
    fn add(&mut self, entry: &str) -> Result<(), String> {
        let (zone, preference) = entry.split_once(':').unwrap_or((entry, "ALLOW"));
        let zones = match preference.to_ascii_uppercase().as_str() {
            "ALLOW" | "PREFERRED" if is_zone(zone) => &mut self.allowed,
            "DENY" if is_zone(zone) => &mut self.denied,
            _ => return Err("write ZONE, ZONE:ALLOW or ZONE:DENY".into()),
        };
        zones.push(zone.into());
        match &self.region {
            Some(region) if region_of(zone) != region => Err(format!("the zone {zone} is not in the region {region}")),
            _ => Ok(()),
        }
    }

    fn check(&self) -> Result<(), String> {
        match self.locations().is_empty() {
            true => Err("no zone is left; allow one, or name the region with google-region".into()),
            false => Ok(()),
        }
    }

    fn locations(&self) -> Vec<Location> {
        match &self.region {
            Some(name) if self.allowed.is_empty() => {
                vec![Location::Region { name: name.clone(), denied_zones: self.denied.clone() }]
            }
            _ => self.allowed.iter().filter(|zone| !self.denied.contains(zone)).cloned().map(Location::Zone).collect(),
        }
    }
}

fn listed(options: &Options<'_>, name: &str, example: &str, fits: fn(&str) -> bool) -> Vec<String> {
    let mut values = Vec::new();
    for option in options.all(name) {
        if !fits(&option.value) {
            option.reject(&format!("write one name, such as {example}, and repeat the option for more"));
        } else if !values.contains(&option.value) {
            values.push(option.value);
        }
    }
    values
}

pub(crate) fn is_zone(text: &str) -> bool {
    is_resource_name(text) && text.split('-').count() >= 3
}

pub(crate) fn is_region(text: &str) -> bool {
    is_resource_name(text) && text.split('-').count() == 2
}
