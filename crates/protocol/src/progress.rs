//! How far a run has come. It is only shown and counted, so no job may depend on it.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub stage: JobStage,
    /// Since the run began.
    pub caches: CacheUse,
    /// The stages that are over, in order, each with its milliseconds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub spent: Vec<(JobStage, u32)>,
}

impl Progress {
    /// More than there are stages.
    const MOST_STAGES: usize = 16;

    pub fn spend(&mut self, stage: JobStage, time: Duration) {
        let millis = u32::try_from(time.as_millis()).unwrap_or(u32::MAX);
        match self.spent.iter_mut().find(|(known, _)| *known == stage) {
            Some((_, sum)) => *sum = sum.saturating_add(millis),
            None => self.spent.push((stage, millis)),
        }
    }

    /// For what a builder has sent.
    pub fn bounded(self) -> Self {
        Self { spent: self.spent[..self.spent.len().min(Self::MOST_STAGES)].to_vec(), ..self }
    }
}

/// The names are gitlab-runner's, and those of the log's sections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobStage {
    #[default]
    #[serde(alias = "resolve_secrets")]
    PrepareExecutor,
    PrepareScript,
    GetSources,
    RestoreCache,
    DownloadArtifacts,
    AfterScript,
    ArchiveCache,
    ArchiveCacheOnFailure,
    UploadArtifactsOnSuccess,
    UploadArtifactsOnFailure,
    CleanupFileVariables,
    /// Also any other step, since a label must not take a builder's own words.
    #[serde(other)]
    StepScript,
}

impl JobStage {
    pub fn precedes_script(self) -> bool {
        use JobStage::*;
        matches!(self, PrepareExecutor | PrepareScript | GetSources | RestoreCache | DownloadArtifacts)
    }
}

impl fmt::Display for JobStage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheUse {
    pub hits: u8,
    pub misses: u8,
    pub errors: u8,
    pub saves: u8,
    pub save_errors: u8,
    pub bytes_downloaded: u64,
    pub bytes_uploaded: u64,
    /// Set if the bucket was the cause of an error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<BucketFault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BucketFault {
    Missing,
    Denied,
    Unreachable,
    #[serde(other)]
    Other,
}

impl CacheUse {
    pub fn add(&mut self, more: Self) {
        *self = Self {
            hits: self.hits.saturating_add(more.hits),
            misses: self.misses.saturating_add(more.misses),
            errors: self.errors.saturating_add(more.errors),
            saves: self.saves.saturating_add(more.saves),
            save_errors: self.save_errors.saturating_add(more.save_errors),
            fault: self.fault.or(more.fault),
            bytes_downloaded: self.bytes_downloaded.saturating_add(more.bytes_downloaded),
            bytes_uploaded: self.bytes_uploaded.saturating_add(more.bytes_uploaded),
        };
    }
}
