//! Who can see whom on a builder: the jobs beside each other, and those that follow each other.

use spotrunner_config::{Pool, PoolExecutor};
use spotrunner_job::{DockerSettings, VolumeSpec};
use spotrunner_pool::{Policy, Reuse};

/// Empty if a job has its builder to itself.
pub fn neighbours(Pool { executor, policy, .. }: &Pool, docker: Option<&DockerSettings>) -> String {
    let sight = match (executor, policy.privileged) {
        _ if policy.new_slots() == 1 => return String::new(),
        (PoolExecutor::Instance, _) => "as one user, so each can read and change the others' files and secrets",
        (_, true) => "and each can take it over, and so read and change the others' files and secrets",
        (_, false) => "in containers of their own, so none sees another's checkout or secrets",
    };
    let company = match (policy.reuse, policy.privileged) {
        (Reuse::Any, true) => "any job may run beside any other, a protected ref's too",
        (Reuse::Any | Reuse::Protect, false) => "any job may run beside any other",
        (Reuse::Protect, true) => {
            "they may be of different projects, but a protected ref's job never runs beside an unprotected ref's"
        }
        (Reuse::SameProject, false) => "they are all of one project",
        (Reuse::SameProject, true) => {
            "they are all of one project, and a protected ref's job never runs beside an unprotected ref's"
        }
    };
    let shared = docker.map(in_common).filter(|shared| !shared.is_empty());
    let shared = shared.map(|shared| format!("\nthey have in common {}", shared.join(", "))).unwrap_or_default();
    format!("up to {} jobs run on a builder at once, {sight}{shared}\n{company}", policy.new_slots())
}

fn in_common(docker: &DockerSettings) -> Vec<String> {
    let is_apart = matches!(docker.network_mode.as_deref(), None | Some("bridge" | "default" | "none"));
    let network = (!is_apart || !docker.links.is_empty()).then(|| "their network".into());
    let volumes = docker.volumes.iter().map(|text| VolumeSpec::parse(text)).filter(|it| it.source.is_some());
    volumes.map(|volume| volume.destination.into()).chain(network).collect()
}

pub fn successors(Pool { executor, policy, takeover_keys, .. }: &Pool) -> String {
    let rule = reuse_rule(policy);
    match executor {
        _ if takeover_keys.is_empty() || policy.max_builds == Some(1) => rule.into(),
        PoolExecutor::Instance => {
            format!(
                "{rule}\njobs count as privileged because they run in the builder's shell, among earlier jobs' files"
            )
        }
        _ => format!("{rule}\njobs count as privileged because of {}", takeover_keys.join(", ")),
    }
}

fn reuse_rule(policy: &Policy) -> &'static str {
    match (policy.reuse, policy.privileged) {
        _ if policy.max_builds == Some(1) => "none: each job gets a new builder",
        (Reuse::Any, true) => "any job may follow any other, though a privileged job can take over its builder",
        (Reuse::Any | Reuse::Protect, false) => "any job may follow any other, since none is privileged",
        (Reuse::Protect, true) => {
            "jobs can take over their builder, so a protected ref's job never follows an unprotected ref's\n\
             ([runners.spotrunner] reuse = \"any\" allows it; \"same-project\" also keeps projects apart)"
        }
        (Reuse::SameProject, false) => "a builder serves one project only",
        (Reuse::SameProject, true) => {
            "a builder serves one project only, and a protected ref's job never follows an unprotected ref's"
        }
    }
}
