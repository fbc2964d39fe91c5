//! A job as its author describes it, and the payload that GitLab makes of it.

use serde_json::{Map, Value, json};

use super::{GitLab, Record};

#[derive(Clone, Debug)]
pub struct FakeJob {
    pub name: String,
    pub project: String,
    /// A branch or tag.
    pub reference: String,
    pub protected: bool,
    /// The only runner token that may take it, as with tags.
    pub runner: Option<String>,
    /// Jobs that must end first, and whose artifacts it gets.
    pub needs: Vec<u64>,
    pub script: Vec<String>,
    pub after_script: Vec<String>,
    pub timeout_seconds: u64,
    /// Entries of the payload's `variables`, after GitLab's own.
    pub variables: Vec<Value>,
    /// Laid over the payload. Objects are merged, and anything else replaces.
    pub overlay: Value,
}

impl FakeJob {
    pub fn new<Line: ToString>(script: impl IntoIterator<Item = Line>) -> Self {
        Self {
            name: "test".into(),
            project: GitLab::PROJECT.into(),
            reference: "main".into(),
            protected: false,
            runner: None,
            needs: Vec::new(),
            script: script.into_iter().map(|line| line.to_string()).collect(),
            after_script: Vec::new(),
            timeout_seconds: 600,
            variables: Vec::new(),
            overlay: Map::new().into(),
        }
    }

    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn for_runner(self, token: &str) -> Self {
        Self { runner: Some(token.into()), ..self }
    }

    pub fn needs(mut self, job: u64) -> Self {
        self.needs.push(job);
        self
    }

    pub fn after_script<Line: ToString>(self, lines: impl IntoIterator<Item = Line>) -> Self {
        Self { after_script: lines.into_iter().map(|line| line.to_string()).collect(), ..self }
    }

    pub fn variable(self, key: &str, value: &str) -> Self {
        self.variable_with(key, value, &[])
    }

    /// `flags` are any of `masked`, `file` and `raw`.
    pub fn variable_with(mut self, key: &str, value: &str, flags: &[&str]) -> Self {
        self.variables.push(variable(key, value, flags));
        self
    }

    pub fn artifacts(self, paths: &[&str]) -> Self {
        let archive =
            json!({ "paths": paths, "when": "on_success", "artifact_type": "archive", "artifact_format": "zip" });
        self.with(json!({ "artifacts": [archive] }))
    }

    pub fn cache(self, key: &str, paths: &[&str]) -> Self {
        self.with(json!({ "cache": [{ "key": key, "paths": paths, "policy": "pull-push", "when": "on_success" }] }))
    }

    pub fn with(mut self, overlay: Value) -> Self {
        lay_over(&mut self.overlay, overlay);
        self
    }
}

pub(super) fn payload(record: &Record, url: &str, jobs: &[Record]) -> Value {
    let Record { id, token, job, sha, project_id, .. } = record;
    let project_name = job.project.rsplit('/').next().unwrap_or_default();
    let repository = format!("{}/{}.git", url.replacen("://", &format!("://gitlab-ci-token:{token}@"), 1), job.project);
    let public = [
        ("CI", "true"),
        ("GITLAB_CI", "true"),
        ("CI_JOB_ID", &id.to_string()),
        ("CI_JOB_NAME", &job.name),
        ("CI_JOB_STAGE", "test"),
        ("CI_PIPELINE_ID", &id.to_string()),
        ("CI_SERVER_URL", url),
        ("CI_PROJECT_ID", &project_id.to_string()),
        ("CI_PROJECT_NAME", project_name),
        ("CI_PROJECT_PATH", &job.project),
        ("CI_COMMIT_SHA", sha),
        ("CI_COMMIT_REF_NAME", &job.reference),
        ("CI_COMMIT_REF_PROTECTED", &job.protected.to_string()),
        ("CI_REPOSITORY_URL", &repository),
    ]
    .map(|(key, value)| variable(key, value, &[]));
    let variables = [&public[..], &[variable("CI_JOB_TOKEN", token, &["masked"])], &job.variables].concat();
    let mut steps =
        vec![json!({ "name": "script", "script": job.script, "when": "on_success", "allow_failure": false })];
    if !job.after_script.is_empty() {
        steps.push(
            json!({ "name": "after_script", "script": job.after_script, "when": "always", "allow_failure": true }),
        );
    }
    let dependency = |other: &Record| {
        let file =
            other.artifacts.get("archive").map(|file| json!({ "filename": file.file_name, "size": file.bytes.len() }));
        json!({ "id": other.id, "name": other.job.name, "token": token, "artifacts_file": file })
    };
    let mut payload = json!({
        "id": id,
        "token": token,
        "allow_git_fetch": true,
        "job_info": {
            "id": id, "name": job.name, "stage": "test", "project_id": project_id, "project_name": project_name,
            "time_in_queue_seconds": record.queued_at.elapsed().as_secs_f64(),
        },
        "git_info": {
            "repo_url": repository, "ref": job.reference, "sha": sha, "before_sha": "0".repeat(40), "ref_type": "branch",
            "refspecs": [
                format!("+{sha}:refs/pipelines/{id}"),
                format!("+refs/heads/{0}:refs/remotes/origin/{0}", job.reference),
            ],
            "depth": 20, "protected": job.protected,
        },
        "runner_info": { "timeout": job.timeout_seconds },
        "variables": variables,
        "steps": steps,
        "image": null,
        "services": [],
        "artifacts": null,
        "cache": [],
        "credentials": [],
        "dependencies": jobs.iter().filter(|other| job.needs.contains(&other.id)).map(dependency).collect::<Value>(),
        "features": {
            "trace_sections": true,
            "failure_reasons": ["unknown_failure", "script_failure", "runner_system_failure", "job_execution_timeout"],
        },
    });
    lay_over(&mut payload, job.overlay.clone());
    payload
}

/// The features without which GitLab fails the job instead of handing it out.
pub(super) fn required_features(payload: &Value) -> Vec<&'static str> {
    let any = |list: &str, test: fn(&Value) -> bool| payload[list].as_array().into_iter().flatten().any(test);
    let needs = [
        ("upload_multiple_artifacts", any("artifacts", |entry| entry["artifact_type"] != "archive")),
        ("artifacts_exclude", any("artifacts", |entry| !entry["exclude"][0].is_null())),
        ("multi_build_steps", any("steps", |step| step["name"] == "release")),
        ("fallback_cache_keys", any("cache", |cache| !cache["fallback_keys"][0].is_null())),
        ("job_inputs", any("inputs", |_| true)),
        ("vault_secrets", payload["secrets"].as_object().is_some_and(|secrets| !secrets.is_empty())),
    ];
    needs.into_iter().filter_map(|(feature, is_needed)| is_needed.then_some(feature)).collect()
}

fn variable(key: &str, value: &str, flags: &[&str]) -> Value {
    let mut variable = json!({ "key": key, "value": value, "public": !flags.contains(&"masked"), "masked": false });
    flags.iter().for_each(|flag| variable[flag] = true.into());
    variable
}

fn lay_over(base: &mut Value, overlay: Value) {
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            overlay.into_iter().for_each(|(key, value)| lay_over(base.entry(key).or_insert(Value::Null), value));
        }
        (base, overlay) => *base = overlay,
    }
}
