//! `[runners.autoscaler]` and `[runners.instance]`: the pool of a `docker-autoscaler` or `instance` runner.

use std::time::Duration;

use spotrunner_cloud::{Shape, Throttle};
use spotrunner_job::{DockerSettings, EngineSettings, JobSettings, NodeSetup};
use spotrunner_pool::Policy;
use spotrunner_status::Prices;

use super::{
    autoscaler_policies, connector, image, instance_group, machine, mismatches, node, policy, shape, sizes, takeover,
};
use crate::{
    Pool, PoolExecutor,
    reader::{findings::Place, table::Table},
};

/// The keys of `[runners.spotrunner]` that only these pools have.
pub(crate) const OWN_KEYS: [&str; 3] = ["zones", "machine_types", "spot"];
const PLUGINS: [&str; 2] = ["googlecloud", "googlecompute"];
const DEFAULT_ACQUIRE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const DEFAULT_VMS_A_SECOND: u32 = 100;
const WITHOUT_EFFECT: [(&[&str], &str); 7] = [
    (&["update_interval", "update_interval_when_expecting"], "spotrunner follows each VM over its own connection"),
    (
        &["deletion_retry_interval", "shutdown_deletion_interval", "shutdown_deletion_retries"],
        "a delete is retried until the VM is gone, or at a stop until shutdown_timeout",
    ),
    (&["failure_threshold"], "a builder that stays silent is replaced anyway"),
    (&["reservation_throttling"], "while Google refuses VMs, no job is taken beyond the ready builders"),
    (&["log_internal_ip", "log_external_ip"], "a job's log names its builder, and `spotrunner machine ip` its address"),
    (&["state_storage"], "builders and their jobs always outlast a restart, through the state folder"),
    (
        &[
            "instance_operation_time_buckets",
            "instance_creation_time_buckets",
            "instance_is_running_time_buckets",
            "instance_deletion_time_buckets",
            "instance_readiness_time_buckets",
            "instance_life_duration_buckets",
        ],
        "spotrunner has metrics of its own, and none of fleeting's",
    ),
];

pub(crate) fn reason_to_skip(autoscaler: Table<'_>) -> Option<(Place<'_>, String)> {
    let plugin = autoscaler.text("plugin").unwrap_or_default();
    let reason = match plugin_name(&plugin) {
        name if PLUGINS.contains(&name) => connector::reason_to_skip(autoscaler.table("connector_config")),
        name => {
            let found = if name.is_empty() { "no plugin is named".into() } else { format!("the plugin is {name:?}") };
            Some((autoscaler.at("plugin"), format!(r#"{found}, and only plugin = "googlecloud" is supported"#)))
        }
    };
    autoscaler.skip();
    reason
}

/// From `REGISTRY/REPOSITORY/NAME:VERSION` or any part of it, or from a program's path.
fn plugin_name(text: &str) -> &str {
    let last = text.trim().rsplit('/').next().unwrap_or_default();
    last.split([':', '@']).next().unwrap_or_default().trim_start_matches("fleeting-plugin-")
}

/// `docker` is `None` for the `instance` executor.
pub(crate) fn read(
    autoscaler: &Table<'_>,
    own: &Table<'_>,
    limit: Option<u32>,
    docker: Option<&DockerSettings>,
    job: &JobSettings,
    concurrent: u32,
) -> Pool {
    autoscaler.tolerate(&["plugin"]);
    WITHOUT_EFFECT.iter().for_each(|(keys, reason)| autoscaler.without_effect(keys, reason));
    let isolation = autoscaler.table("vm_isolation");
    isolation.refuse(&["enabled"], "for a VM to each job, write max_use_count = 1 in its place");
    isolation.without_effect(&["nesting_host", "nesting_config", "image", "connector_config"], "VMs are not nested");

    let max_instances = autoscaler.positive("max_instances");
    let (username, is_external) = connector::read(&autoscaler.table("connector_config"));
    let mut shape = Shape {
        throttle: throttle(&autoscaler.table("scale_throttle"), max_instances),
        connect_to_internal_address: !is_external || own.in_use("jump_host").is_some(),
        username,
        ..shape::add_own_keys(sizes::add_to(instance_group::read(&autoscaler.table("plugin_config"), own), own), own)
    };
    shape.uses_baked_image &= docker.is_some();
    let engine = EngineSettings::default();
    let takeover_keys = docker.map_or(vec!["executor"], |docker| takeover::keys(docker, &engine, job));
    let max_builds = autoscaler.positive("max_use_count");
    let policy = Policy {
        schedule: autoscaler_policies::read(autoscaler, limit.unwrap_or(concurrent).min(concurrent)),
        idle_counts_slots: true,
        slots: slots(autoscaler, own, max_builds),
        limit: max_instances.into_iter().chain(limit).min(),
        max_builds,
        privileged: !takeover_keys.is_empty(),
        ..policy::read(own, &shape)
    };
    if docker.is_none() {
        own.without_effect(&["prepull_images", "use_baked_image"], "the instance executor runs no containers");
    }
    let mut pool = Pool {
        executor: if docker.is_some() { PoolExecutor::DockerAutoscaler } else { PoolExecutor::Instance },
        setup: NodeSetup { slots: policy.slots, ..setup(autoscaler, own, docker) },
        suggested_image: image::suggested("", &shape.selections, docker.is_some()),
        policy,
        shape,
        engine,
        jump: node::jump(own),
        prepull_images: docker.map_or(0, |_| node::prepull_images(own)),
        name_template: machine::DEFAULT_NAME.into(),
        takeover_keys,
        shutdown_drain: autoscaler.is_on("delete_instances_on_shutdown"),
        survey: None,
        prices: Prices::default(),
    };
    sizes::read_usual(&mut pool, own, &own.at("machine_types"), docker);
    mismatches::report_own_keys(&pool, own);
    pool
}

pub(crate) fn read_instance(instance: &Table<'_>, pool: &Pool, job: &mut JobSettings) {
    instance.without_effect(&["allowed_images"], "a job's image is not used, as in gitlab-runner without vm_isolation");
    let is_single_use = pool.policy.max_builds == Some(1);
    if !is_single_use {
        instance.without_effect(&["use_common_build_dir"], "it needs max_use_count = 1, as in gitlab-runner");
    }
    job.common_build_dir = instance.is_on("use_common_build_dir") && is_single_use;
}

fn slots(autoscaler: &Table<'_>, own: &Table<'_>, max_builds: Option<u32>) -> u32 {
    const KEY: &str = "capacity_per_instance";
    let (slots, place) = match (policy::slots(own), autoscaler.positive(KEY).unwrap_or(1)) {
        (Some(slots), capacity) => {
            if slots != capacity {
                autoscaler.without_effect(&[KEY], "jobs_per_builder is set too, and wins");
            }
            (slots, own.at("jobs_per_builder"))
        }
        (None, capacity) => (capacity, autoscaler.at(KEY)),
    };
    match max_builds {
        Some(uses) if uses < slots.min(Policy::MOST_SLOTS) => {
            place.warn(format!(
                "counts as {uses}, since max_use_count lets a builder take no more jobs than that in all"
            ));
        }
        _ if slots > Policy::MOST_SLOTS => {
            place.warn(format!("counts as {}, which is the most that it can be", Policy::MOST_SLOTS));
        }
        _ => {}
    }
    slots.min(Policy::MOST_SLOTS)
}

/// The default rate is above that of all calls to Compute Engine, so it needs no throttle.
fn throttle(table: &Table<'_>, max_instances: Option<u32>) -> Option<Throttle> {
    let (limit, burst) = (table.positive("limit"), table.positive("burst"));
    let is_endless = table.integer("limit").is_some_and(i64::is_negative);
    let per_second = limit.unwrap_or(DEFAULT_VMS_A_SECOND);
    (!is_endless && limit.or(burst).is_some())
        .then(|| Throttle { per_second, burst: burst.or(max_instances).unwrap_or(per_second) })
}

fn setup(autoscaler: &Table<'_>, own: &Table<'_>, docker: Option<&DockerSettings>) -> NodeSetup {
    let max_wait = own.duration("max_wait");
    if max_wait.is_some() {
        autoscaler.without_effect(&["instance_acquire_timeout"], "max_wait is set too, and wins");
    }
    let max_wait = max_wait.or(autoscaler.duration("instance_acquire_timeout")).unwrap_or(DEFAULT_ACQUIRE_TIMEOUT);
    let first_command = autoscaler.parsed("instance_ready_command", node::command);
    NodeSetup { first_command, awaits_docker: docker.is_some(), ..node::common_setup(own, docker, max_wait) }
}
