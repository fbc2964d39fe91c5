//! The attempts that a builder runs, or has yet to clean up after.

use std::ops::{Deref, DerefMut};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::JobKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub job: JobKey,
    pub attempt: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Occupant {
    pub claim: Claim,
    /// GitLab's, by which the agent knows it. Unknown only in a record of the first release.
    pub job_id: Option<u64>,
    /// Names its folders and volumes on the builder.
    pub slot: u32,
    pub protected: bool,
    /// For the history.
    pub project: Option<String>,
    /// It ended before the builder did. For the history, and not worth a write of its own.
    pub has_finished: bool,
    /// The job's, for the history.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The job has failed, and keeps its slot and containers until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_until: Option<DateTime<Utc>>,
}

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Occupants(Vec<Occupant>);

/// A release that knows of one job to a builder reads the first two fields, and drops the third when it writes.
#[derive(Serialize, Deserialize)]
struct Stored {
    claim: Option<Claim>,
    claimed_job_id: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    occupants: Vec<Occupant>,
}

impl From<Stored> for Occupants {
    fn from(Stored { claim, claimed_job_id: job_id, mut occupants }: Stored) -> Self {
        let only = |claim| Occupant {
            claim,
            job_id,
            slot: 0,
            protected: false,
            project: None,
            has_finished: false,
            name: String::new(),
            held_until: None,
        };
        occupants.extend(claim.filter(|_| occupants.is_empty()).map(only));
        Self(occupants)
    }
}

impl From<Occupants> for Stored {
    fn from(Occupants(occupants): Occupants) -> Self {
        let first = occupants.first();
        Self { claim: first.map(|it| it.claim), claimed_job_id: first.and_then(|it| it.job_id), occupants }
    }
}

impl Occupants {
    /// The lowest, so that a job most often finds the checkout that an earlier one has left.
    pub fn free_slot(&self) -> u32 {
        (0..).find(|slot| self.iter().all(|occupant| occupant.slot != *slot)).unwrap_or_default()
    }
}

impl Deref for Occupants {
    type Target = Vec<Occupant>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Occupants {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
