//! How a job ended, and GitLab's words for that.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Success,
    Failed { reason: Failure, exit_code: Option<i32> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    /// A stage exited non-zero, git and artifact stages included.
    Script,
    Timeout,
    Canceled,
    ImagePull,
    /// A registry or secret store could not be reached.
    ExternalDependency,
    /// The job asks for something that this runner refuses or lacks.
    Configuration,
    /// The runner's or the builder's fault. Also what a reason from a later release reads as.
    #[serde(other)]
    System,
}

impl Outcome {
    pub fn failed(reason: Failure) -> Self {
        Self::Failed { reason, exit_code: None }
    }
}

impl Failure {
    /// The `failure_reason` to send to a server that lists `known` in the job's features.
    pub fn gitlab_name(self, known: &[String]) -> &'static str {
        let (wanted, otherwise) = match self {
            Self::Script => return "script_failure",
            Self::Timeout => return "job_execution_timeout",
            Self::System => return "runner_system_failure",
            Self::Canceled => ("job_canceled", "unknown_failure"),
            Self::ImagePull => ("image_pull_failure", "runner_system_failure"),
            Self::ExternalDependency => ("runner_external_dependency_failure", "runner_system_failure"),
            Self::Configuration => ("runner_configuration_error", "script_failure"),
        };
        if known.iter().any(|name| name == wanted) { wanted } else { otherwise }
    }
}
