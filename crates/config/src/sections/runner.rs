//! One `[[runners]]` table.

use std::{collections::BTreeMap, time::Duration};

use spotrunner_job::JobSettings;
use spotrunner_job_setup::SecretServer;

use super::{autoscaler, cache, credentials, docker, job, labels, machine};
use crate::{
    Runner,
    reader::{
        findings::{Place, suggestion},
        table::Table,
    },
};

pub const EXECUTORS: [&str; 5] = ["docker+machine", "docker-autoscaler", "instance", "docker", "shell"];
const AUTOSCALERS: [&str; 2] = ["docker-autoscaler", "instance"];
const OTHER_EXECUTORS: [&str; 5] = ["ssh", "kubernetes", "custom", "parallels", "virtualbox"];
const USUAL_SOCKETS: [&str; 2] = ["unix:///var/run/docker.sock", "unix:///run/docker.sock"];
const FOREIGN: &str = "it belongs to another executor";
const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(600);
const SHORTEST_BOOT: Duration = Duration::from_secs(10);
const LONGEST_HOLD: Duration = Duration::from_secs(24 * 3600);

/// What the top of the file says of all runners.
pub(crate) struct Shared {
    pub concurrent: u32,
    pub labels: BTreeMap<String, String>,
    pub secret_servers: Option<Vec<SecretServer>>,
}

/// The runner, or why it is skipped.
pub(crate) fn read<'a>(table: Table<'a>, shared: &Shared) -> Result<Runner, (Place<'a>, String)> {
    let token = credentials::token(&table);
    let executor = table.text("executor").unwrap_or_default();
    if let Some((place, reason)) = reason_to_skip(&table, &executor, &token) {
        let name = table.place.reading.leniently(|| table.text("name")).flatten().unwrap_or_default();
        table.place.reading.skipped.borrow_mut().extend((!token.is_empty()).then(|| name.clone()));
        table.skip();
        return Err((place, if name.is_empty() { reason } else { format!("for {name:?}, {reason}") }));
    }
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        table.at("token").error("has a space or a character that no token has; paste it again");
    }
    table.without_effect(&OTHER_EXECUTORS, FOREIGN);
    table.without_effect(
        &["unhealthy_requests_limit", "unhealthy_interval", "job_status_final_update_retry_limit"],
        "calls to GitLab are retried with back-off for as long as it takes",
    );
    table.without_effect(
        &["tags", "tag_list", "run_untagged", "locked", "access_level", "maximum_timeout"],
        "GitLab keeps this setting, so change it on the runner's page there",
    );
    table.without_effect(&["disable_verbose", "tls-skip-verify"], "gitlab-runner dropped it long ago, too");
    table.without_effect(
        &["referees", "monitoring", "experimental", "proxy_exec", "step_runner_image"],
        "spotrunner lacks this feature",
    );
    let is_autoscaler = AUTOSCALERS.contains(&executor.as_str());
    if is_autoscaler {
        let fix = "remove it. Jobs on a builder get equal shares of it, and [runners.docker] can set memory and cpus";
        table.refuse(&["use_slot_cgroups"], fix);
        table.without_effect(&["slot_cgroup_template"], "use_slot_cgroups is not supported");
    } else {
        table.without_effect(
            &["use_slot_cgroups", "slot_cgroup_template"],
            "gitlab-runner, too, ignores it with this executor; use cgroup_parent in [runners.docker]",
        );
        table.without_effect(&["autoscaler"], FOREIGN);
    }
    if executor != "instance" {
        table.without_effect(&["instance"], FOREIGN);
    }

    let (own, cache) = (table.table("spotrunner"), table.table("cache"));
    let (on_vms, mut job) = (is_autoscaler || executor == "docker+machine", job::read(&table));
    let docker = if executor == "shell" || executor == "instance" {
        table.without_effect(&["docker"], &format!("the {executor} executor runs no containers"));
        None
    } else {
        job::expect_credential_helpers(&table, &job);
        let docker = table.table("docker");
        // There it names a socket on the VM, as for Podman or a rootless Docker.
        if is_autoscaler && docker.text("host").is_some_and(|host| !USUAL_SOCKETS.contains(&host.as_str())) {
            docker.refuse(&["host"], "have the builders' engine listen on /var/run/docker.sock, and remove this");
        }
        Some(docker::read(&docker, on_vms, &job.environment))
    };
    let limit = table.positive("limit");
    let mut max_wait = own.duration("max_wait").unwrap_or(DEFAULT_MAX_WAIT);
    let pool = if is_autoscaler {
        table.without_effect(&["machine"], FOREIGN);
        let pool = autoscaler::read(&table.table("autoscaler"), &own, limit, docker.as_ref(), &job, shared.concurrent);
        max_wait = pool.setup.patience;
        if docker.is_none() {
            autoscaler::read_instance(&table.table("instance"), &pool, &mut job);
        }
        Some(pool)
    } else if on_vms {
        let reason = "this executor has google-zone, google-machine-type and google-preemptible in MachineOptions";
        own.without_effect(&autoscaler::OWN_KEYS, reason);
        docker.as_ref().map(|docker| machine::read(&table.table("machine"), &own, limit, docker, &job, max_wait))
    } else {
        let reason = &format!("the {executor} executor has no pool");
        table.without_effect(&["machine"], reason);
        own.without_effect(&machine::OWN_KEYS, reason);
        own.without_effect(&autoscaler::OWN_KEYS, reason);
        None
    };
    if pool.is_some() && own.in_use("max_wait").is_some() && max_wait < SHORTEST_BOOT {
        own.at("max_wait")
            .warn(r#"no VM boots that fast, so each job that needs one fails; write "10m", or remove it"#);
    }
    let max_hold = if pool.is_some() { max_hold(&own, docker.is_some()) } else { Duration::ZERO };
    let name = table.text("name").unwrap_or_default();
    Ok(Runner {
        id: slug(&name).into(),
        name,
        server: credentials::server(&table),
        short_token: credentials::shorten(&token),
        token: token.into(),
        former_tokens: Vec::new(),
        token_life: credentials::life(&table),
        limit,
        request_concurrency: table.positive("request_concurrency").unwrap_or(1),
        strict_check_interval: table.is_on("strict_check_interval"),
        job: JobSettings { docker, max_uploaded_cache_bytes: cache.bytes("MaxUploadedArchiveSize"), ..job },
        bucket: cache::read(cache),
        pool,
        rerun: own.choice("rerun", &[("always", true), ("never", false)]).unwrap_or(false),
        max_wait,
        max_hold,
        labels: labels::read(&table, &shared.labels),
        secret_servers: shared.secret_servers.clone(),
        first_slot: 0,
        gitlab_id: table.place.reading.apart(|| table.integer("id")).0.filter(|id| *id > 0),
    })
}

fn max_hold(own: &Table<'_>, has_containers: bool) -> Duration {
    if !has_containers {
        own.without_effect(&["max_hold"], "the instance executor has no container to hold");
        return Duration::ZERO;
    }
    let span = own.duration("max_hold").unwrap_or_default();
    if span > LONGEST_HOLD {
        own.at("max_hold").error(r#"write a duration of at most "24h""#);
    }
    span
}

fn reason_to_skip<'a>(table: &Table<'a>, executor: &str, token: &str) -> Option<(Place<'a>, String)> {
    if !EXECUTORS.contains(&executor) {
        let hint = suggestion(executor, EXECUTORS);
        let reason = format!("the executor {executor:?} is not one of {}{hint}", EXECUTORS.join(", "));
        return Some((table.at("executor"), reason));
    }
    if let Some(shell) = table.text("shell").filter(|shell| ["pwsh", "powershell", "cmd"].contains(&shell.as_str())) {
        return Some((
            table.at("shell"),
            format!("the shell {shell:?} is not one of bash and sh; Windows is not supported"),
        ));
    }
    if executor == "docker+machine" {
        let machine = table.table("machine");
        let (place, driver) = (machine.at("MachineDriver"), machine.text("MachineDriver").unwrap_or_default());
        machine.skip();
        if driver != "google" {
            let found =
                if driver.is_empty() { "no driver is named".into() } else { format!("the driver is {driver:?}") };
            return Some((place, format!(r#"{found}, and only MachineDriver = "google" is supported"#)));
        }
    }
    if AUTOSCALERS.contains(&executor)
        && let Some(skip) = autoscaler::reason_to_skip(table.table("autoscaler"))
    {
        return Some(skip);
    }
    let reason = "the token is empty, or names a variable that is not set; write the runner's token from GitLab";
    token.is_empty().then(|| (table.at("token"), reason.into()))
}

fn slug(name: &str) -> String {
    let words: Vec<_> =
        name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut slug = words.join("-").to_ascii_lowercase();
    // Leaves room in a 63-character label for the number of a repeat.
    slug.truncate(56);
    if slug.is_empty() { "runner".into() } else { slug.trim_end_matches('-').into() }
}
