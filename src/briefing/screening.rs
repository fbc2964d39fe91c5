//! Refuses the jobs that could not run, before a builder is spent on them.

use serde_json::Value;

use super::bare_assignment;
use crate::{
    job::{LONGEST_VARIABLE, Refusal, Variable, payload::Image},
    protocol::{Job, JobSettings},
};

const OTHER_SECRET_PROVIDERS: [&str; 5] =
    ["vault", "azure_key_vault", "aws_secrets_manager", "gitlab_secrets_manager", "akeyless"];

pub fn screen(payload: &str, settings: &JobSettings) -> Result<(), Refusal> {
    check(&Job::new(&bare_assignment(payload, settings))?)
}

pub(super) fn check(job: &Job) -> Result<(), Refusal> {
    let payload = &job.payload;
    let has_run_steps = match &payload.run {
        Value::String(text) => !matches!(text.trim(), "" | "[]" | "null"),
        Value::Array(steps) => !steps.is_empty(),
        other => !other.is_null(),
    };
    if has_run_steps {
        return Err(unsupported("`run:` steps", "Use `script:`"));
    }
    if !payload.inputs.is_empty() {
        return Err(unsupported("job `inputs:`", "Use variables"));
    }
    for (name, request) in &payload.secrets {
        if let Some(provider) = OTHER_SECRET_PROVIDERS.iter().find(|it| request.others.contains_key(**it)) {
            return Err(unsupported(&format!("`secrets:{name}:{provider}`"), "Use `gcp_secret_manager`"));
        }
    }
    if payload.main_steps().next().is_none() {
        return Err(Refusal::configuration("GitLab sent this job without a script. Give it a `script:`."));
    }
    let is_too_long = |it: &&Variable| !it.file && it.key.len() + it.value.expose().len() > LONGEST_VARIABLE;
    if let Some(variable) = job.variables.in_force().find(is_too_long) {
        return Err(Refusal::configuration(format!(
            "the variable {} is over 128 KiB, and Linux would start no program with it. Make it a file variable.",
            variable.key
        )));
    }
    job.caches()?;
    if job.settings.docker.is_some() {
        [&payload.image].into_iter().chain(&payload.services).try_for_each(check_options)?;
    }
    Ok(())
}

fn check_options(image: &Image) -> Result<(), Refusal> {
    for (executor, options) in &image.executor_opts {
        let known = |key: &str| executor == "kubernetes" || executor == "docker" && matches!(key, "user" | "platform");
        if let Some(key) = options.keys().find(|key| !known(key)) {
            return Err(unsupported(&format!("the option `{executor}:{key}` of image {}", image.name), "Remove it"));
        }
    }
    Ok(())
}

fn unsupported(feature: &str, fix: &str) -> Refusal {
    Refusal::configuration(format!("spotrunner does not support {feature}. {fix}, or tag the job for another runner."))
}
