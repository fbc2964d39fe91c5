//! One `[[runners]]` table.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    Runner, cache, docker,
    findings::{Place, Reading, suggestion},
    job, machine,
    table::Table,
};
use crate::{gitlab::Server, protocol::JobSettings};

const EXECUTORS: [&str; 3] = ["docker+machine", "docker", "shell"];
const OTHER_EXECUTORS: [&str; 7] = ["ssh", "kubernetes", "custom", "parallels", "virtualbox", "autoscaler", "instance"];
const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(600);

/// The runner, or why it is skipped.
pub(super) fn read(table: Table<'_>) -> Result<Runner, (Place<'_>, String)> {
    let token = expand(&table.text("token").unwrap_or_default(), table.place.reading);
    let executor = table.text("executor").unwrap_or_default();
    if let Some(reason) = reason_to_skip(&table, &executor, &token) {
        table.skip();
        return Err(reason);
    }
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        table.at("token").error("has a space or a character that no token has; paste it again");
    }
    table.tolerate(&["id", "token_obtained_at", "token_expires_at"]);
    table.without_effect(&OTHER_EXECUTORS, "it belongs to another executor");
    table.without_effect(
        &["unhealthy_requests_limit", "unhealthy_interval", "job_status_final_update_retry_limit"],
        "calls to GitLab are retried with back-off for as long as it takes",
    );
    table.without_effect(&["labels"], "labels are not sent to GitLab");
    table.without_effect(
        &["referees", "monitoring", "experimental", "proxy_exec", "step_runner_image"],
        "spotrunner lacks this feature",
    );
    table.refuse(&["use_slot_cgroups", "slot_cgroup_template"], "use cgroup_parent in [runners.docker]");

    let (own, cache) = (table.table("spotrunner"), table.table("cache"));
    let on_vms = executor == "docker+machine";
    let docker = if executor == "shell" {
        table.without_effect(&["docker"], "the shell executor runs no containers");
        None
    } else {
        Some(docker::read(&table.table("docker"), on_vms))
    };
    let limit = table.positive("limit");
    let pool = if on_vms {
        docker.as_ref().map(|docker| machine::read(&table.table("machine"), &own, limit, docker))
    } else {
        let reason = "only the docker+machine executor has a pool";
        table.without_effect(&["machine"], reason);
        own.without_effect(&["max_age", "reuse", "on_demand_limit"], reason);
        None
    };
    let name = table.text("name").unwrap_or_default();
    Ok(Runner {
        id: slug(&name),
        name,
        server: server(&table),
        short_token: shorten(&token),
        token: token.into(),
        limit,
        request_concurrency: table.positive("request_concurrency").unwrap_or(1),
        strict_check_interval: table.is_on("strict_check_interval"),
        job: JobSettings {
            docker,
            max_uploaded_cache_bytes: cache.bytes("MaxUploadedArchiveSize"),
            ..job::read(&table)
        },
        bucket: cache::read(cache),
        pool,
        rerun: own.choice("rerun", &[("always", true), ("never", false)]).unwrap_or(false),
        max_wait: own.duration("max_wait").unwrap_or(DEFAULT_MAX_WAIT),
    })
}

fn reason_to_skip<'a>(table: &Table<'a>, executor: &str, token: &str) -> Option<(Place<'a>, String)> {
    if !EXECUTORS.contains(&executor) {
        let hint = suggestion(executor, EXECUTORS);
        let reason = format!("the executor {executor:?} is not one of docker+machine, docker and shell{hint}");
        return Some((table.at("executor"), reason));
    }
    if executor == "docker+machine" {
        let machine = table.table("machine");
        let (place, driver) = (machine.at("MachineDriver"), machine.text("MachineDriver").unwrap_or_default());
        machine.skip();
        if driver != "google" {
            return Some((
                place,
                format!(r#"the driver is {driver:?}, and only MachineDriver = "google" is supported"#),
            ));
        }
    }
    let reason = "the token is empty, or names a variable that is not set; write the runner's token from GitLab";
    token.is_empty().then(|| (table.at("token"), reason.into()))
}

fn server(table: &Table<'_>) -> Server {
    let reading = table.place.reading;
    let written = expand(&table.text("url").unwrap_or_default(), reading);
    let url = written.trim().trim_end_matches('/');
    let parsed = url::Url::parse(url)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.fragment().is_none());
    if parsed.is_none() {
        table.at("url").error(r#"write GitLab's address, such as "https://gitlab.com""#);
    }
    let host = parsed.as_ref().and_then(url::Url::host_str).unwrap_or_default();
    let certs = reading.path.parent().unwrap_or(Path::new("")).join("certs");
    let file = |key, ending| match table.text(key).map(PathBuf::from) {
        Some(path) => {
            table.at(key).expect_file(&path, "GitLab cannot be reached without it");
            Some(path)
        }
        None => Some(certs.join(format!("{host}.{ending}"))).filter(|path| path.exists()),
    };
    let has_legacy_ending = parsed.as_ref().is_some_and(|url| url.path().ends_with("/ci"));
    let server = Server {
        url: url.strip_suffix("/ci").filter(|_| has_legacy_ending).unwrap_or(url).into(),
        ca_file: file("tls-ca-file", "crt"),
        certificate_file: file("tls-cert-file", "auth.crt"),
        key_file: file("tls-key-file", "auth.key"),
    };
    if server.certificate_file.is_some() != server.key_file.is_some() {
        table.at("tls-cert-file").error("a client certificate needs both tls-cert-file and tls-key-file");
    }
    server
}

/// Replaces `$NAME` and `${NAME}` from the environment.
fn expand(text: &str, reading: &Reading<'_>) -> String {
    let mut parts = text.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let bare_end = part.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').unwrap_or(part.len());
        let braced = part.strip_prefix('{').and_then(|part| part.split_once('}'));
        let (name, rest) = braced.unwrap_or(part.split_at(bare_end));
        expanded += &if name.is_empty() { "$".into() } else { reading.variable(name).unwrap_or_default() };
        expanded += rest;
    }
    expanded
}

/// As gitlab-runner shortens it, so that unshared caches keep their names.
fn shorten(token: &str) -> String {
    let prefixes = ["glrt-t1_", "glrt-t2_", "glrt-t3_", "glrt-", "glrtr-", "t1_", "t2_", "t3_"];
    prefixes.iter().find_map(|prefix| token.strip_prefix(prefix)).unwrap_or(token).chars().take(9).collect()
}

fn slug(name: &str) -> String {
    let words: Vec<_> =
        name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut slug = words.join("-").to_ascii_lowercase();
    // Leaves room in a 63-character label for the number of a repeat.
    slug.truncate(56);
    if slug.is_empty() { "runner".into() } else { slug.trim_end_matches('-').into() }
}
