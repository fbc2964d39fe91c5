//! A pool's settings that are each valid, but do not go together.

use std::collections::BTreeSet;

use chrono::{TimeDelta, Utc};
use spotrunner_cloud::{
    accepts_platform, architecture, boot_disk_type, includes_gpus, must_migrate, region_in, region_of,
};
use spotrunner_job::DockerSettings;
use spotrunner_pool::{Maintenance, Placement};
use spotrunner_protocol::find_foreign_agent;

use super::container_optimized;
use crate::{
    Pool,
    reader::{options::Options, table::Table},
};

/// Below this, Google itself warns of a `pd-standard` disk's speed.
const SMALL_HARD_DISK_GB: u32 = 200;
/// What an instance template decides.
const TEMPLATES_OWN: [&str; 17] = [
    "google-machine-type",
    "google-flex-selection",
    "google-machine-image",
    "google-disk-size",
    "google-disk-type",
    "google-provisioned-iops",
    "google-provisioned-throughput",
    "google-min-cpu-platform",
    "google-accelerator",
    "google-maintenance-policy",
    "google-network",
    "google-subnetwork",
    "google-use-internal-ip-only",
    "google-address",
    "google-service-account",
    "google-scopes",
    "google-no-service-account",
];

pub(crate) fn report(pool: &Pool, own: &Table<'_>, options: &Options<'_>, docker: &DockerSettings) {
    report_own_keys(pool, own);
    match &pool.shape.template {
        Some(path) => template(path, pool, own, options),
        None => {
            hardware(pool, options);
            pool.policy.placements.iter().for_each(|placement| disk(pool, placement, options));
            network(pool, options);
            gpus(pool, options, docker);
            secure_boot(pool, own);
            processors(pool, options);
        }
    }
}

pub(crate) fn report_own_keys(pool: &Pool, own: &Table<'_>) {
    floor(pool, own);
    maintenance(pool, own);
}

fn floor(Pool { executor, policy, shape, .. }: &Pool, own: &Table<'_>) {
    let (floor, place) = (policy.min_builders, own.at("min_builders"));
    match policy.limit {
        _ if floor > 1 && shape.static_address.is_some() => {
            place.error(format!("min_builders = {floor} cannot share one google-address; remove one of them"));
        }
        Some(limit) if floor > limit => {
            let key = if executor.is_autoscaler() { "max_instances or limit" } else { "limit" };
            place
                .error(format!("min_builders = {floor} is above {key} = {limit}; lower the first or raise the second"));
        }
        _ => {}
    }
}

fn maintenance(Pool { policy, .. }: &Pool, own: &Table<'_>) {
    let (Some(maintenance), place) = (&policy.maintenance, own.at("maintenance_periods")) else { return };
    let Some(gap) = maintenance.longest_gap(Utc::now()) else {
        let days = Maintenance::HORIZON.num_days();
        return place.warn(format!("none comes in the next {days} days, so only max_age replaces builders"));
    };
    let needed = gap + policy.renewal_lead();
    if needed > TimeDelta::seconds(policy.max_age.as_secs() as i64) {
        // Four hours cover the longest lead, and the part of an hour that is cut off.
        place.warn(format!(
            "they are up to {} h apart, and Compute Engine ends a VM at max_age, so some builders are replaced \
             outside them; write max_age = \"{}h\" or more",
            gap.num_hours(),
            gap.num_hours() + 4
        ));
    }
}

fn template(path: &str, pool: &Pool, own: &Table<'_>, options: &Options<'_>) {
    let secure_boot = pool.shape.secure_boot.then(|| own.at("secure_boot"));
    for place in TEMPLATES_OWN.iter().filter_map(|name| options.in_use(name)).chain(secure_boot) {
        place.error("cannot be combined with instance_template, which decides this; set it in the template instead");
    }
    if let Some((region, zone)) =
        region_in(path).and_then(|region| Some((region, zone_outside(region, pool, |_| true)?)))
    {
        own.at("instance_template").error(format!(
            "this template is for {region}, but builders would go to {zone}; name a zone there with google-zone"
        ));
    }
}

fn zone_outside<'a>(region: &str, pool: &'a Pool, counts: impl Fn(&Placement) -> bool) -> Option<&'a str> {
    let is_outside = |placement: &&Placement| counts(placement) && region_of(&placement.zone) != region;
    pool.policy.placements.iter().find(is_outside).map(|placement| placement.zone.as_str())
}

/// The machine types of which this is so, as a list in words.
fn types_where(pool: &Pool, is_so: impl Fn(&Placement) -> bool) -> Option<String> {
    let placements = pool.policy.placements.iter().filter(|placement| is_so(placement));
    let types: BTreeSet<_> = placements.map(|placement| placement.machine_type.as_str()).collect();
    (!types.is_empty()).then(|| Vec::from_iter(types).join(", "))
}

fn hardware(pool: &Pool, options: &Options<'_>) {
    let (shape, place) = (&pool.shape, &options.place);
    if let Some(platform) = shape.min_cpu_platform.as_ref().filter(|name| *name != "Automatic")
        && let Some(types) = types_where(pool, |placement| !accepts_platform(&placement.machine_type, platform))
    {
        place.warn(format!("google-min-cpu-platform has no effect on {types}, where {platform:?} cannot be chosen"));
    }
    let stays_put =
        |placement: &Placement| placement.spot || shape.accelerator.is_some() || includes_gpus(&placement.machine_type);
    if shape.maintenance_policy.as_deref() == Some("MIGRATE") && types_where(pool, stays_put).is_some() {
        place.warn(
            "google-maintenance-policy=MIGRATE has no effect on Spot VMs or those with GPUs, which need TERMINATE",
        );
    }
    let may_be_standard = !shape.spot || pool.policy.on_demand_limit > 0;
    if shape.maintenance_policy.as_deref() == Some("TERMINATE")
        && let Some(types) = types_where(pool, |placement| may_be_standard && must_migrate(&placement.machine_type))
    {
        place.warn(format!(
            "google-maintenance-policy=TERMINATE has no effect on a standard {types}, which needs MIGRATE"
        ));
    }
}

fn disk(Pool { shape, .. }: &Pool, placement: &Placement, Options { place, .. }: &Options<'_>) {
    let (wanted, disk, machine_type) = (shape.wanted_disk(placement), shape.disk(placement), &placement.machine_type);
    let kind = disk.kind.unwrap_or("the default disk type");
    if let Some(wanted) = wanted.kind.filter(|wanted| *wanted != kind) {
        place.warn(format!("{machine_type} cannot have the disk type {wanted}, so it gets {kind}"));
    }
    if (wanted.iops, wanted.throughput) != (disk.iops, disk.throughput) {
        let hyperdisk = Some("hyperdisk-balanced");
        let fix = match boot_disk_type(machine_type, hyperdisk) == hyperdisk {
            true => "write google-disk-type=hyperdisk-balanced".into(),
            false => format!("{machine_type} cannot boot from Hyperdisk, so raise google-disk-size for more speed"),
        };
        place.warn(format!("provisioned IOPS or throughput has no effect on {kind}; {fix}"));
    }
    if kind == "pd-standard" && disk.size_gb < SMALL_HARD_DISK_GB {
        let (size, writes, mebibytes) = (disk.size_gb, disk.size_gb * 3 / 2, f64::from(disk.size_gb) * 0.12);
        place.warn(format!(
            "{size} GB of pd-standard is rated at {writes} writes and {mebibytes:.1} MiB a second, which slows every \
             boot and pull; write pd-balanced as the disk type"
        ));
    }
}

fn network(pool: &Pool, options: &Options<'_>) {
    let inherits = |placement: &Placement| placement.variant.subnetwork.is_none();
    if let Some(region) = pool.shape.subnetwork.as_deref().and_then(region_in)
        && let Some(zone) = zone_outside(region, pool, inherits)
    {
        options.place.warn(format!(
            "google-subnetwork is in {region}, so no VM can be made in {zone}; write its bare name, or remove that zone"
        ));
    }
    if let (Some(_), Some(first)) = (&pool.shape.static_address, pool.policy.placements.first())
        && zone_outside(region_of(&first.zone), pool, |_| true).is_some()
    {
        options.place.error("google-address belongs to one region, so every google-zone must be in it");
    }
}

fn gpus(pool: &Pool, options: &Options<'_>, docker: &DockerSettings) {
    let (shape, place) = (&pool.shape, &options.place);
    let asks_for_gpus = docker.resources.gpus.is_some() || docker.service_resources.gpus.is_some();
    let may_reach_them = asks_for_gpus || docker.privileged || docker.runtime.is_some() || !docker.devices.is_empty();
    if shape.accelerator.is_some() && !may_reach_them {
        let fix = match container_optimized::is_image(&shape.image) {
            true => "give them devices and volumes in [runners.docker], as docs/pools.md shows",
            false => r#"add gpus = "all" to [runners.docker]"#,
        };
        place.warn(format!("jobs cannot see the GPUs of google-accelerator; {fix}"));
    }
    if let Some(types) = types_where(pool, |placement| !includes_gpus(&placement.machine_type))
        && asks_for_gpus
        && shape.accelerator.is_none()
    {
        place.warn(format!("[runners.docker] asks for gpus, but {types} has none; add google-accelerator"));
    }
    let is_public =
        ["cos-cloud/", "debian-cloud/", "ubuntu-os-cloud/"].iter().any(|project| shape.image.contains(project));
    let has_script =
        ["startup-script", "startup-script-url", "user-data"].iter().any(|key| shape.metadata.contains_key(*key));
    if pool.setup.awaits_gpu_driver && is_public && !has_script {
        place.warn("a builder waits for NVIDIA's driver, which this image lacks; use one that has it, or install it in a startup-script");
    }
}

fn secure_boot(pool: &Pool, own: &Table<'_>) {
    let shape = &pool.shape;
    // Google signs the driver that `cos-extensions` installs.
    if shape.secure_boot
        && !container_optimized::is_image(&shape.image)
        && types_where(pool, |placement| shape.accelerator.is_some() || includes_gpus(&placement.machine_type))
            .is_some()
    {
        own.at("secure_boot").warn("the kernel then refuses a GPU driver that is built at boot; use a signed one");
    }
}

fn processors(pool: &Pool, options: &Options<'_>) {
    let of_kind = |kind| types_where(pool, |placement| architecture(&placement.machine_type) == kind);
    if let (Some(arm), Some(x86)) = (of_kind("aarch64"), of_kind("x86_64")) {
        options.place.warn(format!("no image boots on both {arm} (Arm) and {x86}; give each kind a runner of its own"));
    }
    if let Some(Err(problem)) = pool.foreign_architecture().map(find_foreign_agent) {
        options.place.warn(problem);
    }
}
