//! The few facts about a job that the manager needs to place, supervise and report it.

use std::time::Duration;

use serde_json::Value;

use super::Secret;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(7200);
/// Compute Engine ends a VM after at most 120 days, and GitLab caps timeouts at a month.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(100 * 86_400);
const LONGEST_NAME: usize = 255;

/// Read leniently, so that a job whose payload is otherwise unreadable can still be failed with a reason.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub id: u64,
    pub token: Secret,
    pub name: String,
    /// The branch or tag.
    pub reference: String,
    pub project_id: u64,
    pub project_path: String,
    /// From the repository's address, since a job can set its own `CI_PROJECT_URL`.
    pub project_url: Option<String>,
    /// A server too old to say counts as unprotected, unless its variables say otherwise.
    pub protected: bool,
    pub timeout: Duration,
    pub queued_for: Option<Duration>,
    pub queue: Option<Queue>,
    /// How many jobs the project has on shared runners, as GitLab words it: `0` to `4`, `5+` or `+Inf`.
    pub project_jobs_running: String,
    pub failure_reasons: Vec<String>,
    /// The value of `SPOTRUNNER_RERUN`.
    pub rerun: Option<String>,
}

/// GitLab's queue when it handed the job out.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    pub size: u32,
    pub depth: u32,
}

impl Ticket {
    /// `None` when the payload lacks the id or token without which GitLab cannot be told anything.
    pub fn read(payload: &[u8]) -> Option<Self> {
        let json: Value = serde_json::from_slice(payload).ok()?;
        let list = |pointer: &str| json.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        let variable = |key: &str| list("/variables").rfind(|entry| entry["key"] == key)?["value"].as_str();
        // The first definition is GitLab's own; a later one would be the job author's.
        let protected_by_variable = || {
            list("/variables")
                .find(|entry| entry["key"] == "CI_COMMIT_REF_PROTECTED")
                .is_some_and(|v| v["value"] == "true")
        };
        let timeout = json["runner_info"]["timeout"].as_u64().filter(|seconds| *seconds > 0);
        let text =
            |value: &Value, longest| value.as_str().unwrap_or_default().chars().take(longest).collect::<String>();
        let count = |key: &str| u32::try_from(json["job_info"][key].as_u64()?).ok();
        let repository = json["git_info"]["repo_url"].as_str().and_then(|url| url::Url::parse(url).ok());
        let repository = repository.filter(|url| matches!(url.scheme(), "http" | "https"));
        let path = repository.as_ref().map_or("", |url| url.path().trim_end_matches(".git").trim_matches('/'));
        Some(Self {
            name: text(&json["job_info"]["name"], LONGEST_NAME),
            reference: text(&json["git_info"]["ref"], LONGEST_NAME),
            project_path: path.into(),
            project_url: repository.as_ref().map(|url| format!("{}/{path}", url.origin().ascii_serialization())),
            queue: count("queue_size").zip(count("queue_depth")).map(|(size, depth)| Queue { size, depth }),
            project_jobs_running: text(&json["job_info"]["project_jobs_running_on_instance_runners_count"], 4),
            id: json["id"].as_u64()?,
            token: json["token"].as_str()?.into(),
            project_id: json["job_info"]["project_id"].as_u64().unwrap_or(0),
            protected: json["git_info"]["protected"].as_bool().unwrap_or_else(protected_by_variable),
            timeout: timeout.map_or(DEFAULT_TIMEOUT, Duration::from_secs).min(LONGEST_TIMEOUT),
            queued_for: json["job_info"]["time_in_queue_seconds"]
                .as_f64()
                .and_then(|s| Duration::try_from_secs_f64(s).ok()),
            failure_reasons: list("/features/failure_reasons").filter_map(Value::as_str).map(String::from).collect(),
            rerun: variable("SPOTRUNNER_RERUN").map(String::from),
        })
    }
}
