//! A config in plain words.

use std::time::Duration;

use chrono::{DateTime, Utc};
use spotrunner_config::{Loaded, Runner, Settings};

use super::{most_vms, pool, sizes};
use crate::terminal::counted;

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
        let mut rows = runner_rows(runner, settings);
        rows.extend(runner.pool.iter().flat_map(|pool| pool::rows(runner, pool, settings, at)));
        for (label, text) in rows {
            lines.push(format!("  {label:<10}{}", text.replace('\n', "\n            ")));
        }
    }
    if most_vms(settings) > 0 {
        lines.push(format!(
            "\nThis file can have at most {}, besides any that are failing, held, or being deleted or replaced.",
            counted(most_vms(settings), "VM")
        ));
        lines.push(match sizes::most_vcpus_in_all(settings) {
            Some(vcpus) => format!("They have at most {}.", counted(vcpus, "vCPU")),
            None => "Not all their machine types are known here, so `spotrunner doctor` counts their vCPUs.".into(),
        });
    }
    lines.push(String::new());
    lines.extend(warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.push(match warnings.len() as u64 {
        0 => "The configuration is usable.\n".into(),
        count => format!("The configuration is usable, with {}.\n", counted(count, "warning")),
    });
    lines.join("\n")
}

fn runner_rows(runner: &Runner, settings: &Settings) -> Vec<(&'static str, String)> {
    let host = match runner.pool.as_ref().map(|pool| pool.policy.new_slots()) {
        None => "on this machine".into(),
        Some(1) => "one to a builder".into(),
        Some(slots) => format!("up to {slots} to a builder"),
    };
    let user = runner.pool.as_ref().map(|pool| format!(" as {}", pool.shape.username)).unwrap_or_default();
    let mut jobs = match &runner.job.docker {
        None => format!("in a shell{user}, {host}"),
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
    let mut rows = vec![("GitLab", runner.server.public_url())];
    rows.extend(token(runner, settings).map(|token| ("Token", token)));
    rows.push(("Jobs", jobs));
    rows.extend(runner.job.docker.iter().map(|docker| ("Helper", docker.helper_image_name())));
    rows.push(("Cache", cache));
    if runner.pool.is_some() {
        let fate = if runner.rerun { "runs again, twice at most" } else { "fails as runner_system_failure" };
        let wait = span(runner.max_wait);
        rows.push(("Failures", format!("a job that loses its VM in mid-script {fate}; it waits {wait} for a VM")));
    }
    if !runner.max_hold.is_zero() {
        rows.push(("Holds", format!("a failed job may keep its builder for up to {}", span(runner.max_hold))));
    }
    rows
}

fn token(runner: &Runner, settings: &Settings) -> Option<String> {
    let [expiry, rotation] = [runner.token_life.expires_at?, runner.token_life.rotation_time()?]
        .map(|time| time.format("%Y-%m-%d %H:%M UTC"));
    let has_own_caches = runner.bucket.as_ref().is_some_and(|bucket| !bucket.shared);
    let cost = if has_own_caches { "\nits caches then start afresh, which Shared = true avoids" } else { "" };
    Some(match settings.rotates_token_of(runner) {
        true => format!("lasts until {expiry}, and is rotated from {rotation}{cost}"),
        false => format!("lasts until {expiry}, and is not rotated"),
    })
}

pub fn span(span: Duration) -> String {
    match span.as_secs() {
        seconds if seconds >= 3600 && seconds % 3600 == 0 => format!("{} h", seconds / 3600),
        seconds if seconds >= 60 && seconds % 60 == 0 => format!("{} min", seconds / 60),
        seconds => format!("{seconds} s"),
    }
}
