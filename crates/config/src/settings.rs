//! What a `config.toml` means, once read and checked.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use spotrunner_cloud::Bucket;
use spotrunner_gitlab::Server;
use spotrunner_job::{JobSettings, Secret};
use spotrunner_job_setup::SecretServer;
use spotrunner_pool::RunnerId;
use spotrunner_status::Accounting;

use crate::{Pool, TokenLife};

const FINGERPRINT_DIGITS: usize = 16;

#[derive(Clone, Debug)]
pub struct Settings {
    pub concurrent: u32,
    pub check_interval: Duration,
    pub log_level: tracing::Level,
    pub log_format: LogFormat,
    /// `host:port`, ready to bind.
    pub listen_address: Option<String>,
    pub shutdown_timeout: Duration,
    /// `[machine.shutdown_drain] enabled`.
    pub shutdown_drain: bool,
    /// `[spotrunner] manager_id`, valid as a label's value.
    pub manager_id: Option<String>,
    /// `[spotrunner] admin_token_file`.
    pub admin_token_file: Option<PathBuf>,
    /// `[spotrunner] rotate_tokens`.
    pub rotate_tokens: bool,
    /// `[spotrunner] read_only_token_file`.
    pub read_only_token_file: Option<PathBuf>,
    /// `[spotrunner] queue_warning`.
    pub queue_warning: Duration,
    pub accounting: Accounting,
    /// Never empty.
    pub runners: Vec<Runner>,
    /// The names of the runners that have a token, and that spotrunner cannot serve.
    pub skipped: Vec<String>,
    /// Those of them that are skipped for a mistake, by the id that they would have, with the mistakes.
    pub faulty: Vec<(RunnerId, Vec<String>)>,
    /// Those that the config has the manager read.
    pub files: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Runner,
    Text,
    Json,
}

#[derive(Clone, Debug)]
pub struct Runner {
    /// The name's slug, with `-2`, `-3` for repeats. Valid as a label's value, and only a label.
    pub id: RunnerId,
    /// The key `id`: GitLab's number for it, which outlasts its tokens.
    pub gitlab_id: Option<i64>,
    pub name: String,
    pub server: Server,
    pub token: Secret,
    /// The fingerprints of the tokens that rotation has replaced.
    pub former_tokens: Vec<String>,
    /// The start of the token, which names the runner in logs and unshared caches.
    pub short_token: String,
    pub token_life: TokenLife,
    /// Of jobs.
    pub limit: Option<u32>,
    pub request_concurrency: u32,
    pub strict_check_interval: bool,
    pub job: JobSettings,
    pub bucket: Option<Bucket>,
    /// `None` runs jobs on the manager's own host.
    pub pool: Option<Pool>,
    /// `[runners.spotrunner] rerun = "always"`.
    pub rerun: bool,
    /// `[runners.spotrunner] max_wait`.
    pub max_wait: Duration,
    /// `[runners.spotrunner] max_hold`. Zero is off.
    pub max_hold: Duration,
    /// `[labels]` and `[runners.labels]`, for GitLab.
    pub labels: BTreeMap<String, String>,
    /// `[spotrunner] secret_servers`.
    pub secret_servers: Option<Vec<SecretServer>>,
    /// The lowest `CI_CONCURRENT_ID`. Above 0 only while gitlab-runner may be using the folders of the lower ones.
    pub first_slot: u32,
}

impl Settings {
    pub fn rotates_token_of(&self, runner: &Runner) -> bool {
        self.rotate_tokens && runner.job.feature_flags.get("FF_DISABLE_AUTOMATIC_TOKEN_ROTATION") != Some(&true)
    }
}

impl Runner {
    /// Stands for the token in the store.
    pub fn token_fingerprint(&self) -> String {
        crate::editing::kept_tokens::fingerprint(&self.token)[..FINGERPRINT_DIGITS].into()
    }

    /// Whether what was taken or made with that token is this runner's.
    pub fn has_had(&self, token_fingerprint: &str) -> bool {
        let is_former = |former: &String| former.get(..FINGERPRINT_DIGITS) == Some(token_fingerprint);
        self.token_fingerprint() == token_fingerprint || self.former_tokens.iter().any(is_former)
    }

    /// The executor's name as GitLab knows it.
    pub fn executor(&self) -> &'static str {
        match (&self.pool, &self.job.docker) {
            (Some(pool), _) => pool.executor.name(),
            (None, Some(_)) => "docker",
            (None, None) => "shell",
        }
    }
}
