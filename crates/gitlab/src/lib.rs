//! GitLab's runner API.

mod client;
mod reply;
mod runners;
mod server;
mod uploader;
mod uploader_handle;
#[cfg(test)]
mod uploader_tests;

use std::time::Duration;

use async_trait::async_trait;
pub use client::Client;
pub use reply::Reply;
pub use runners::{IssuedToken, Profile, RunnerManager, RunnersApi, is_created_token};
pub use server::Server;
use spotrunner_job::{Refusal, Secret};
pub use uploader::{LogSource, Uploader};
pub use uploader_handle::{LogDelivery, LogFault, UploaderHandle};

#[async_trait]
pub trait GitLab: Send + Sync {
    async fn request_job(&self, server: &Server, request: &JobRequest) -> Result<Offer, ApiError>;
    async fn patch_trace(&self, job: &JobAddress, offset: u64, bytes: Vec<u8>) -> Result<Answer, ApiError>;
    async fn update_job(&self, job: &JobAddress, update: &Update) -> Result<Answer, ApiError>;

    /// As PEM, the certificates by which the server was last trusted. Empty before the first call over TLS.
    fn chain(&self, _server: &Server) -> String {
        String::new()
    }
}

pub struct JobRequest {
    pub token: Secret,
    pub short_token: String,
    pub system_id: String,
    pub executor: &'static str,
    pub features: serde_json::Value,
    pub labels: std::collections::BTreeMap<String, String>,
    pub gpus: Option<String>,
    pub last_update: Option<String>,
}

pub enum Offer {
    /// GitLab already counts the job as running, and no call hands it back.
    Job(Secret),
    /// The start of a job that cannot be had whole, which is enough to fail it.
    Part(Secret, Refusal),
    Nothing {
        last_update: Option<String>,
        long_polling: bool,
    },
}

#[derive(Clone, Debug)]
pub struct JobAddress {
    pub server: Server,
    pub id: u64,
    pub token: Secret,
    pub debug_trace: bool,
    /// The runner's short token and system id, which label the calls' metrics.
    pub caller: [String; 2],
}

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    Running,
    /// A success has no `failure_reason`.
    Final {
        failure_reason: Option<&'static str>,
        exit_code: Option<i32>,
        /// Left out if GitLab's log may differ from ours.
        log: Option<LogSummary>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogSummary {
    pub checksum: u32,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answer {
    pub verdict: Verdict,
    pub canceling: bool,
    /// When GitLab wants to hear again.
    pub interval: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Accepted,
    /// The final state is noted, and must be sent again.
    Repeat,
    /// The log must go on from this offset.
    ResumeAt(u64),
    /// The job is over as far as GitLab is concerned.
    Over,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum ApiError {
    #[error(
        "GitLab rejected the runner token (403). Copy it again from the runner's page in GitLab, or create a new runner there, and put it in `token`"
    )]
    TokenRejected,
    #[error("GitLab answered 404. Check that `url` is the address of GitLab's front page")]
    NotFound,
    /// The same call would most likely be turned down again.
    #[error("{cause}")]
    Refused { status: u16, cause: String },
    #[error("{cause}")]
    Unavailable { cause: String, retry_after: Option<Duration> },
}

impl ApiError {
    pub fn unavailable(cause: impl Into<String>) -> Self {
        Self::Unavailable { cause: cause.into(), retry_after: None }
    }

    pub fn retry_after(&self) -> Duration {
        match self {
            Self::Unavailable { retry_after: Some(pause), .. } => *pause,
            _ => Duration::ZERO,
        }
    }
}
