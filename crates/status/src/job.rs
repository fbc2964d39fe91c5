use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A job that this manager has taken. GitLab shows a runner nothing of the jobs still in its queue.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub id: u64,
    /// Its page in GitLab.
    pub url: Option<String>,
    pub name: String,
    /// The project's path.
    pub project: String,
    /// The branch or tag.
    #[serde(rename = "ref")]
    pub reference: String,
    pub pool: String,
    pub state: JobState,
    /// The step that a running job has reached, in gitlab-runner's words, such as `get_sources`.
    pub stage: Option<String>,
    pub builder: Option<String>,
    pub waiting_because: Option<String>,
    /// How long it waited in GitLab's queue.
    pub queued_seconds: Option<u64>,
    pub taken_at: DateTime<Utc>,
    pub times_out_at: DateTime<Utc>,
}

/// `reporting` means that the job has ended and GitLab is being told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Waiting,
    Running,
    Reporting,
}

impl Job {
    /// Why it waits, or else how far it has come.
    pub fn doing(&self) -> &str {
        self.waiting_because.as_deref().or(self.stage.as_deref()).unwrap_or_default()
    }

    /// For a row of a table.
    pub fn doing_in_brief(&self) -> String {
        const LONGEST: usize = 120;
        match self.doing().chars().count() {
            ..=LONGEST => self.doing().into(),
            _ => self.doing().chars().take(LONGEST).chain(['…']).collect(),
        }
    }
}
