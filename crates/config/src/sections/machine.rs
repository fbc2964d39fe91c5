//! `[runners.machine]`: the pool of a `docker+machine` runner.

use std::time::Duration;

use spotrunner_job::{DockerSettings, JobSettings, NodeSetup};
use spotrunner_pool::Policy;
use spotrunner_status::Prices;

use super::{container_optimized, image, mismatches, node, policy, schedule, shape, sizes, takeover};
use crate::{
    Pool, PoolExecutor,
    pool::sample_name,
    reader::{options::Options, table::Table},
};

/// The keys of `[runners.spotrunner]` that only a pool has.
pub(crate) const OWN_KEYS: [&str; 19] = [
    "max_hold",
    "jobs_per_builder",
    "max_age",
    "reuse",
    "on_demand_limit",
    "instance_template",
    "min_builders",
    "sysctls",
    "ready_command",
    "maintenance_periods",
    "maintenance_timezone",
    "jump_host",
    "jump_host_key",
    "prepull_images",
    "secure_boot",
    "size",
    "sizes",
    "preemption_notice",
    "use_baked_image",
];
const LONGEST_NAME_TEMPLATE: usize = 44;
pub(crate) const DEFAULT_NAME: &str = "spotrunner-%s";

pub(crate) fn read(
    machine: &Table<'_>,
    own: &Table<'_>,
    limit: Option<u32>,
    docker: &DockerSettings,
    job: &JobSettings,
    max_wait: Duration,
) -> Pool {
    machine.tolerate(&["MachineDriver"]);
    machine.without_effect(&["MaxRemovalAttempts"], "a delete is retried until the VM is gone");
    let name_template = name(machine);
    let options = Options::read(machine, &sample_name(&name_template));
    let shape = shape::add_own_keys(sizes::add_to(shape::read(&options, own), own), own);
    if shape.static_address.is_some() && limit != Some(1) {
        options.place.warn("google-address serves one VM, so the pool is held to one; for more, use Cloud NAT");
    }
    if !shape.spot && shape.template.is_none() {
        own.without_effect(
            &["on_demand_limit", "preemption_notice"],
            "without google-preemptible every VM is a standard one",
        );
    }
    let engine = node::engine(&options);
    let takeover_keys = takeover::keys(docker, &engine, job);
    let policy = Policy {
        schedule: schedule::read(machine),
        limit: if shape.static_address.is_some() { Some(1) } else { limit },
        max_builds: machine.positive("MaxBuilds"),
        max_growth_rate: machine.positive("MaxGrowthRate"),
        privileged: !takeover_keys.is_empty(),
        ..policy::read(own, &shape)
    };
    let setup = NodeSetup { slots: policy.slots, ..node::setup(own, &options, &shape, docker, max_wait) };
    let obstacles = container_optimized::obstacles(&shape, &engine, &setup, docker);
    let mut pool = Pool {
        executor: PoolExecutor::DockerMachine,
        suggested_image: image::suggested(&shape.image, &shape.selections, obstacles.is_empty()),
        policy,
        shape,
        engine,
        setup,
        jump: node::jump(own),
        prepull_images: node::prepull_images(own),
        name_template,
        takeover_keys,
        shutdown_drain: false,
        survey: None,
        prices: Prices::default(),
    };
    sizes::read_usual(&mut pool, own, &options.place, Some(docker));
    image::warn_if_ended(&pool, &options);
    for obstacle in obstacles.iter().filter(|_| container_optimized::is_image(&pool.shape.image)) {
        let other = pool.suggested_image;
        options.place.warn(format!("on Container-Optimized OS, {obstacle}. Or write \"google-machine-image={other}\""));
    }
    mismatches::report(&pool, own, &options, docker);
    options.report_the_rest();
    pool
}

fn name(machine: &Table<'_>) -> String {
    let written = machine.text("MachineName").unwrap_or(DEFAULT_NAME.into());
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
