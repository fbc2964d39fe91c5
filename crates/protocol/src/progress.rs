//! How far a run has come. It serves only metrics and the status page, so nothing may depend on it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub stage: JobStage,
    /// Since the run began.
    pub caches: CacheUse,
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
    pub bytes_downloaded: u64,
    pub bytes_uploaded: u64,
}

impl CacheUse {
    pub fn add(&mut self, more: Self) {
        *self = Self {
            hits: self.hits.saturating_add(more.hits),
            misses: self.misses.saturating_add(more.misses),
            errors: self.errors.saturating_add(more.errors),
            bytes_downloaded: self.bytes_downloaded.saturating_add(more.bytes_downloaded),
            bytes_uploaded: self.bytes_uploaded.saturating_add(more.bytes_uploaded),
        };
    }
}
