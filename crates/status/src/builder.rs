use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::span;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Builder {
    pub name: String,
    pub pool: String,
    pub state: BuilderState,
    pub project: String,
    pub zone: String,
    pub machine_type: String,
    /// Null in a pool without sizes.
    #[serde(default)]
    pub size: Option<String>,
    pub spot: bool,
    /// Where the manager reaches it, once it has booted.
    pub address: Option<String>,
    pub created_at: DateTime<Utc>,
    /// When Compute Engine ends the VM by itself.
    pub ends_at: DateTime<Utc>,
    /// How many jobs it has been given.
    pub uses: u32,
    /// The id of the job that it runs. Of several, the first of `jobs`.
    pub job: Option<u64>,
    /// The ids of all that it runs, in the order that it got them.
    #[serde(default)]
    pub jobs: Vec<u64>,
    /// The failed jobs that it keeps, for `spotrunner machine ssh --job`.
    #[serde(default)]
    pub held: Vec<Hold>,
    /// How many jobs it can run at once.
    #[serde(default = "one")]
    pub slots: u32,
    pub draining: bool,
    /// Why it gets no more jobs, or is being deleted.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Hold {
    pub job: u64,
    pub until: DateTime<Utc>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BuilderState {
    Booting,
    Idle,
    Busy,
    Unreachable,
    Deleting,
    DeleteStuck,
}

impl BuilderState {
    pub const ALL: [Self; 6] =
        [Self::Booting, Self::Idle, Self::Busy, Self::Unreachable, Self::Deleting, Self::DeleteStuck];

    pub fn label(self) -> &'static str {
        ["booting", "idle", "busy", "unreachable", "deleting", "delete_stuck"][self as usize]
    }
}

fn one() -> u32 {
    1
}

impl Builder {
    /// An earlier manager tells of `job` alone.
    pub fn running(&self) -> Vec<String> {
        self.job.iter().chain(self.jobs.iter().skip(1)).map(u64::to_string).collect()
    }

    pub fn note(&self, now: DateTime<Utc>) -> Option<String> {
        let holds =
            self.held.iter().map(|it| format!("holds job {} for {}", it.job, span((it.until - now).num_seconds())));
        Some(Vec::from_iter(holds).join(", ")).filter(|holds| !holds.is_empty()).or_else(|| self.reason.clone())
    }

    pub fn placement(&self) -> String {
        let size = self.size.as_ref().map(|size| format!(" ({size})")).unwrap_or_default();
        format!("{} {}{size} in {}", if self.spot { "Spot" } else { "standard" }, self.machine_type, self.zone)
    }
}
