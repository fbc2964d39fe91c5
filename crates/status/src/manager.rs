use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{BuilderCounts, JobCounts, Problem, RecentWaits, word};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    /// The value of the label `spotrunner-manager` on its VMs.
    pub manager_id: String,
    /// The id by which GitLab knows this manager.
    pub system_id: String,
    pub started_at: DateTime<Utc>,
    /// The manager's clock when it answered.
    pub now: DateTime<Utc>,
    /// Whether `/readyz` answers 200.
    pub ready: bool,
    pub not_ready_because: Option<String>,
    pub drain: Drain,
    pub jobs: JobCounts,
    pub builders: BuilderCounts,
    #[serde(default)]
    pub recent_waits: RecentWaits,
    /// The zone in which times are shown to people.
    #[serde(default)]
    pub time_zone: String,
    pub config: Configuration,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Drain {
    pub state: DrainState,
    pub since: Option<DateTime<Utc>>,
}

/// `drained` means that no job, builder or job request is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DrainState {
    Serving,
    Draining,
    Drained,
}

/// The config in force, which is not the file's if that was rejected.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Configuration {
    pub path: String,
    pub loaded_at: DateTime<Utc>,
    pub concurrent: u32,
    pub check_interval_seconds: u64,
    /// The ids of its runners.
    pub pools: Vec<String>,
    pub warnings: Vec<String>,
}

/// One minute's means, over all pools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// Since the Unix epoch.
    pub minute: i64,
    pub busy: f32,
    pub idle: f32,
    pub booting: f32,
    pub waiting: f32,
}

impl Status {
    /// The answer to "is CI healthy?" in a word or two.
    pub fn verdict(&self) -> String {
        match (self.drain.state, self.ready, self.problems.len()) {
            (DrainState::Serving, true, 0) => "healthy".into(),
            (DrainState::Serving, true, _) => "working, with problems".into(),
            (DrainState::Serving, false, _) => {
                format!("not ready: {}", self.not_ready_because.as_deref().unwrap_or_default())
            }
            (state, ..) => word(state),
        }
    }

    pub fn zone(&self) -> Tz {
        self.time_zone.parse().unwrap_or(Tz::UTC)
    }

    /// Google's answers are long, so one that a problem quotes is not said again.
    pub fn unless_told<'a>(&self, reason: &'a str) -> &'a str {
        let is_told = self.problems.iter().any(|problem| problem.message.ends_with(reason));
        if is_told { "see its problem" } else { reason }
    }

    pub fn waits(&self) -> String {
        format!("Median wait: {}", self.recent_waits.in_words())
    }

    pub fn workload(&self) -> String {
        let (jobs, builders) = (self.jobs, self.builders);
        format!(
            "Jobs: {} running, {} waiting. Builders: {} busy, {} idle, {} booting",
            jobs.running, jobs.waiting, builders.busy, builders.idle, builders.booting
        )
    }
}
