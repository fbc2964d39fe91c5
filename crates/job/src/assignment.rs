//! All that a builder is told: how to get ready, and one job.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{DockerSettings, EngineSettings, JobSettings, LogStyle, RunnerIdentity, Secret, TlsPem, Variable};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Preparation {
    /// `None` where jobs run in the shell, which on a builder is the `instance` executor.
    pub docker: Option<DockerSettings>,
    pub engine: EngineSettings,
    pub helper_login: Option<RegistryLogin>,
    pub setup: NodeSetup,
}

/// What is done on a builder, in this order, before it is ready.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSetup {
    pub awaits_cloud_init: bool,
    /// The VM's start-up scripts may bring Docker, so it is not installed while they run.
    pub awaits_docker: bool,
    /// They have run once already, for a baked image, and what they do anew must not fall into a job.
    pub awaits_start_up_scripts: bool,
    /// `instance_ready_command`, which may be what waits for Docker's installation. The login user runs it.
    pub first_command: Option<String>,
    pub sysctls: BTreeMap<String, String>,
    pub awaits_gpu_driver: bool,
    pub ready_command: Option<String>,
    /// Fetched from a container.
    pub network_check_url: Option<String>,
    /// For each wait.
    pub patience: Duration,
    /// How many jobs the builder runs at once. 0, which an earlier manager sends, means 1.
    pub slots: u32,
    /// From Google's notice of preemption to the shutdown.
    pub notice: Duration,
}

impl NodeSetup {
    /// Those that the operator has asked for, which `awaits_docker` is not.
    pub fn waits(&self) -> u32 {
        let waits = [
            self.awaits_cloud_init,
            self.awaits_start_up_scripts,
            self.first_command.is_some(),
            self.awaits_gpu_driver,
            self.ready_command.is_some(),
            self.network_check_url.is_some(),
        ];
        waits.into_iter().map(u32::from).sum()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignment {
    /// GitLab's answer to the job request, as received.
    pub payload: Secret,
    pub settings: JobSettings,
    #[serde(rename = "seat")]
    pub identity: RunnerIdentity,
    pub tls: TlsPem,
    pub log_style: LogStyle,
    /// What remains of the job's timeout. A span, since the two clocks may differ.
    pub time_left: Duration,
    /// How much log the manager already holds, which counts towards `output_limit`.
    pub log_bytes_used: u64,
    /// By sanitised cache key. `None` when the runner has no bucket.
    pub cache_urls: Option<BTreeMap<String, CacheUrls>>,
    /// The values of the job's `secrets:`.
    pub secrets: Vec<Variable>,
    /// By image name, and only for the images that the job uses.
    pub registry_logins: BTreeMap<String, RegistryLogin>,
    /// As PEM, the roots that the manager's machine trusts beyond the built-in ones.
    pub manager_roots: String,
    /// As PEM, GitLab's certificates and the root that vouches for them. Empty if the manager has not seen them.
    pub gitlab_chain: String,
    /// For the job's log.
    pub warnings: Vec<String>,
    /// Another builder can be tried if this one fails the job before its script.
    pub may_move: bool,
    pub sizing: Sizing,
    /// How long to keep the job's containers if its script fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<Duration>,
}

/// What the summary of a job's use needs to know of its builder.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sizing {
    /// The names of the pool's sizes, either side of the builder's.
    pub smaller: Vec<String>,
    pub larger: Vec<String>,
    pub is_auto: bool,
    /// If the builder's memory runs out, the manager ends the log, since the next run gets more.
    pub may_grow: bool,
    /// That run follows at once, so this one must upload nothing.
    pub may_rerun: bool,
    /// Of the whole builder, with its currency.
    pub hourly_price: Option<(f64, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RegistryLogin {
    pub username: String,
    pub password: Secret,
    pub identity_token: Option<Secret>,
    /// Where it was found, for the job's log.
    pub source: String,
}

/// An image that the next job may well need.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WantedImage {
    pub name: String,
    /// The runner's own, never a job's.
    pub login: Option<RegistryLogin>,
}

/// Signed URLs for one cache object.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheUrls {
    pub get: Secret,
    /// Only for a key that the job may save.
    pub put: Option<Secret>,
    /// Signed into `put`, so they must be sent with it.
    pub put_headers: BTreeMap<String, String>,
}
