//! A config in plain words.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::{most_vms, week};
use crate::{
    config::{Loaded, Pool, Runner, Settings},
    pool::{Idle, Policy, Reuse},
};

pub fn of(Loaded { settings, warnings }: &Loaded, at: DateTime<Utc>) -> String {
    let mut lines = vec![
        format!("Runs at most {} at once.", counted(settings.concurrent, "job")),
        match &settings.listen_address {
            Some(address) => format!("Serves /metrics, /healthz and /readyz on {address}."),
            None => "Opens no HTTP port; set listen_address for /metrics, /healthz and /readyz.".into(),
        },
    ];
    for runner in &settings.runners {
        lines.push(format!("\nRunner \"{}\" ({})", runner.name.replace(char::is_control, " "), runner.executor()));
        let mut rows = runner_rows(runner);
        rows.extend(runner.pool.iter().flat_map(|pool| pool_rows(pool, settings, at)));
        for (label, text) in rows {
            lines.push(format!("  {label:<10}{}", text.replace('\n', "\n            ")));
        }
    }
    if most_vms(settings) > 0 {
        lines.push(format!(
            "\nThis file can have at most {}, besides any that are failing or being deleted.",
            counted(most_vms(settings), "VM")
        ));
    }
    lines.push(String::new());
    lines.extend(warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.push(match warnings.len() as u64 {
        0 => "The configuration is usable.\n".into(),
        count => format!("The configuration is usable, with {}.\n", counted(count, "warning")),
    });
    lines.join("\n")
}

fn runner_rows(runner: &Runner) -> Vec<(&'static str, String)> {
    let host = if runner.pool.is_some() { "one to a builder" } else { "on this machine" };
    let mut jobs = match &runner.job.docker {
        None => format!("in a shell, {host}"),
        Some(docker) => {
            let kind = if docker.privileged { "privileged containers" } else { "containers" };
            format!("in {kind}, {host}; default image: {}", docker.image.as_deref().unwrap_or("none"))
        }
    };
    jobs.extend(runner.limit.map(|limit| format!("; at most {limit} at once")));
    let cache = match &runner.bucket {
        None => "on the machine that ran the job".into(),
        Some(bucket) => {
            let sharing = if bucket.shared { "shared between runners" } else { "for this runner only" };
            format!("{bucket}, {sharing}")
        }
    };
    let mut rows = vec![("GitLab", runner.server.public_url()), ("Jobs", jobs), ("Cache", cache)];
    if runner.pool.is_some() {
        let fate = if runner.rerun { "runs again, twice at most" } else { "fails as runner_system_failure" };
        let wait = span(runner.max_wait);
        rows.push(("Failures", format!("a job that loses its VM in mid-script {fate}; it waits {wait} for a VM")));
    }
    rows
}

fn pool_rows(Pool { policy, shape, .. }: &Pool, settings: &Settings, at: DateTime<Utc>) -> Vec<(&'static str, String)> {
    let mut placements: Vec<_> = policy.placements.iter().map(ToString::to_string).collect();
    if policy.on_demand_limit > 0 && policy.placements[0].spot {
        placements.push(format!("up to {} while there is no Spot", counted(policy.on_demand_limit, "standard VM")));
    }
    let disk = shape.disk_type.as_deref().map(|kind| format!(" {kind}")).unwrap_or_default();
    let address = if shape.connect_to_internal_address { "internal" } else { "external" };
    let builders = format!(
        "{}\nin project {}, with a {} GB{disk} disk, reached by SSH on the {address} address\nfrom {}",
        placements.join("\nelse "),
        shape.project,
        shape.disk_size_gb,
        shape.image
    );
    let jobs = policy.max_builds.map(|most| format!("{} or ", counted(most, "job"))).unwrap_or_default();
    let mut most = match policy.limit {
        Some(limit) => format!("{limit} (limit)"),
        None => format!(
            "{} (no limit is set, so concurrent {} + the largest idle count {})",
            policy.most_vms(settings.concurrent),
            settings.concurrent,
            policy.schedule.largest_idle_count()
        ),
    };
    most.extend(policy.max_growth_rate.map(|rate| format!("; {rate} may boot at once")));
    vec![
        ("Builders", builders),
        ("Lifetime", format!("a builder is replaced after {jobs}{}", span(policy.max_age))),
        ("Reuse", reuse(policy).into()),
        ("Week", week::lines(&policy.schedule, at, idle).join("\n")),
        ("Now", format!("{} (at {})", idle(policy.schedule.at(at)), at.format("%Y-%m-%d %H:%M:%S UTC"))),
        ("Most VMs", most),
    ]
}

fn reuse(policy: &Policy) -> &'static str {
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

fn idle(idle: Idle) -> String {
    let kept = match (idle.target(0), idle.count) {
        (least, most) if least < most => format!("{least} to {most} idle ({} per busy builder)", idle.scale_factor),
        (_, count) => format!("{count} idle"),
    };
    match idle.time.is_zero() {
        true => format!("{kept}, others deleted at once"),
        false => format!("{kept}, others deleted after {} unused", span(idle.time)),
    }
}

fn span(span: Duration) -> String {
    match span.as_secs() {
        seconds if seconds >= 3600 && seconds % 3600 == 0 => format!("{} h", seconds / 3600),
        seconds if seconds >= 60 && seconds % 60 == 0 => format!("{} min", seconds / 60),
        seconds => format!("{seconds} s"),
    }
}

fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
