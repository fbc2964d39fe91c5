//! `[runners.machine]`, and the pool's keys in `[runners.spotrunner]`.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Pool,
    options::Options,
    schedule,
    shape::{self, is_resource_name},
    table::Table,
};
use crate::{
    cloud::accepts_platform,
    pool::{Placement, Policy, Reuse},
    protocol::{DockerSettings, EngineSettings},
};

const REUSE: [(&str, Reuse); 3] =
    [("any", Reuse::Any), ("protect", Reuse::Protect), ("same-project", Reuse::SameProject)];
/// Compute Engine's limit on `maxRunDuration`.
const LONGEST_MAX_AGE: Duration = Duration::from_secs(120 * 24 * 3600);
const LONGEST_NAME_TEMPLATE: usize = 44;
const MOST_PLACEMENTS: usize = 1000;

pub(super) fn read(machine: &Table<'_>, own: &Table<'_>, limit: Option<u32>, docker: &DockerSettings) -> Pool {
    machine.tolerate(&["MachineDriver"]);
    machine.without_effect(&["MaxRemovalAttempts"], "a delete is retried until the VM is gone");
    machine.refuse(&["MachineOptionsWithName"], "move what does not need the VM's name to MachineOptions");
    let options = Options::read(machine);
    let max_age = own.duration("max_age").unwrap_or(Policy::DEFAULT_MAX_AGE);
    if !(Policy::SHORTEST_MAX_AGE..=LONGEST_MAX_AGE).contains(&max_age) {
        own.at("max_age").error(r#"write a duration from "1h" to "2880h""#);
    }
    let placements = placements(&options);
    if !placements.iter().any(|placement| placement.spot) {
        own.without_effect(&["on_demand_limit"], "without google-preemptible every VM is a standard one");
    }
    let mounts_docker_socket = docker.volumes.iter().any(|volume| {
        let source = volume.split_once(':').map(|(source, _)| source.trim_end_matches('/'));
        source
            .is_some_and(|source| source.ends_with("docker.sock") || ["", "/run", "/var", "/var/run"].contains(&source))
    });
    let policy = Policy {
        schedule: schedule::read(machine),
        limit,
        max_builds: machine.positive("MaxBuilds"),
        max_growth_rate: machine.positive("MaxGrowthRate"),
        placements,
        on_demand_limit: own.count("on_demand_limit").unwrap_or(0),
        max_age,
        reuse: own.choice("reuse", &REUSE).unwrap_or_default(),
        privileged: docker.privileged || docker.services_privileged == Some(true) || mounts_docker_socket,
    };
    let pool = Pool { policy, shape: shape::read(&options), engine: engine(&options), name_template: name(machine) };
    report_unsent_platform(&pool, &options);
    options.report_the_rest();
    pool
}

fn report_unsent_platform(pool: &Pool, options: &Options<'_>) {
    let Some(platform) = pool.shape.min_cpu_platform.as_ref().filter(|name| *name != "Automatic") else { return };
    let types = pool.policy.placements.iter().map(|placement| placement.machine_type.as_str());
    let without: BTreeSet<_> = types.filter(|name| !accepts_platform(name, platform)).collect();
    if !without.is_empty() {
        let types = Vec::from_iter(without).join(", ");
        options
            .place
            .warn(format!("google-min-cpu-platform has no effect on {types}, where {platform:?} cannot be chosen"));
    }
}

fn placements(options: &Options<'_>) -> Vec<Placement> {
    let listed = |name, default: &str, fits: fn(&str) -> bool| {
        let mut values = Vec::new();
        for option in options.all(name) {
            if !fits(&option.value) {
                option.reject(&format!("write one name, such as {default}, and repeat the option for more"));
            } else if !values.contains(&option.value) {
                values.push(option.value);
            }
        }
        if values.is_empty() { vec![default.into()] } else { values }
    };
    let zones = listed("google-zone", "us-central1-a", |zone| is_resource_name(zone) && zone.split('-').count() >= 3);
    let machine_types = listed("google-machine-type", "n1-standard-1", is_resource_name);
    if zones.len() * machine_types.len() > MOST_PLACEMENTS {
        options.place.error(format!("zones times machine types may be at most {MOST_PLACEMENTS}; list fewer"));
        return Vec::new();
    }
    let spot = options.is_on("google-preemptible");
    let in_each_zone = |machine_type: String| {
        zones.iter().map(move |zone| Placement { zone: zone.clone(), machine_type: machine_type.clone(), spot })
    };
    machine_types.into_iter().flat_map(in_each_zone).collect()
}

fn engine(options: &Options<'_>) -> EngineSettings {
    let mut flags: Vec<_> =
        options.all("engine-opt").iter().map(|option| format!("--{}", option.value.trim_start_matches('-'))).collect();
    for flag in ["registry-mirror", "insecure-registry", "label", "storage-driver"] {
        flags.extend(options.all(&format!("engine-{flag}")).iter().map(|option| format!("--{flag}={}", option.value)));
    }
    let is_url = |text: &str| url::Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    // docker-machine takes "none" to mean that the image has Docker, which is found out here anyway.
    let install_url = options.checked("engine-install-url", |url| url == "none" || is_url(url), "write an https URL");
    EngineSettings {
        install_url: install_url.filter(|url| url != "none"),
        flags,
        environment: options.all("engine-env").iter().filter_map(|option| option.pair('=')).collect(),
    }
}

fn name(machine: &Table<'_>) -> String {
    let written = machine.text("MachineName").unwrap_or("spotrunner-%s".into());
    let Some((before, after)) = written.split_once("%s").filter(|(_, after)| !after.contains("%s")) else {
        machine.at("MachineName").error(r#"needs exactly one %s, as in "builder-%s""#);
        return written;
    };
    let clean = |part: &str| part.to_ascii_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    let (mut before, mut after) = (clean(before), clean(after));
    if !before.starts_with(|letter: char| letter.is_ascii_lowercase()) {
        before.insert_str(0, "runner-");
    }
    let room = LONGEST_NAME_TEMPLATE - "%s".len();
    if before.len() > room {
        before.truncate(room - 1);
        before.push('-');
    }
    after.truncate(room - before.len());
    let template = format!("{before}%s{}", after.trim_end_matches('-'));
    if template != written {
        machine
            .at("MachineName")
            .warn(format!("does not fit Compute Engine's rules for names, so {template:?} is used"));
    }
    template
}
