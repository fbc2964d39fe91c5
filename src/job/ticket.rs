//! The few facts about a job that the manager needs to place, supervise and report it.

use std::time::Duration;

use serde_json::Value;

use super::Secret;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(7200);
/// Compute Engine ends a VM after at most 120 days, and GitLab caps timeouts at a month.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(100 * 86_400);

/// Read leniently, so that a job whose payload is otherwise unreadable can still be failed with a reason.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub id: u64,
    pub token: Secret,
    pub project_id: u64,
    /// A server too old to say counts as unprotected, unless its variables say otherwise.
    pub protected: bool,
    pub timeout: Duration,
    pub queued_for: Option<Duration>,
    pub failure_reasons: Vec<String>,
    /// The value of `SPOTRUNNER_RERUN`.
    pub rerun: Option<String>,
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
        Some(Self {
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
