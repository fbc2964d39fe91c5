//! The parts of a `[[runners]]` entry that govern how a job runs. Empty text in the file is `None` here.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    VolumeSpec,
    lexical_path::{rooted, within},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobSettings {
    /// `None` is the shell executor.
    pub docker: Option<DockerSettings>,
    pub output_limit_bytes: u64,
    pub builds_dir: Option<String>,
    /// The checkout's path has no token or slot in it, since no other job ever uses the builder.
    pub common_build_dir: bool,
    pub cache_dir: Option<String>,
    pub environment: Vec<(String, String)>,
    pub clone_url: Option<String>,
    /// `bash` or `sh`.
    pub shell: Option<String>,
    /// Who runs the shell executor's jobs, if not the manager's own user.
    pub shell_user: Option<String>,
    pub pre_get_sources_script: Option<String>,
    pub post_get_sources_script: Option<String>,
    pub pre_build_script: Option<String>,
    pub post_build_script: Option<String>,
    pub prepare_timeout: Option<Duration>,
    pub get_sources_timeout: Option<Duration>,
    pub debug_trace_disabled: bool,
    /// These three default to true in Docker and to false in the shell.
    pub safe_directory_checkout: Option<bool>,
    pub clean_git_config: Option<bool>,
    pub custom_build_dir: Option<bool>,
    pub feature_flags: BTreeMap<String, bool>,
    pub artifact_upload_timeout: Option<Duration>,
    pub artifact_response_header_timeout: Option<Duration>,
    pub max_uploaded_cache_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

/// `[runners.docker]`, under gitlab-runner's names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DockerSettings {
    /// Always `None` on a VM.
    pub host: Option<String>,
    pub image: Option<String>,
    pub helper_image: Option<String>,
    pub helper_image_flavor: Option<String>,
    pub pull_policy: Vec<PullPolicy>,
    pub allowed_pull_policies: Vec<PullPolicy>,
    pub allowed_images: Vec<String>,
    pub allowed_services: Vec<String>,
    pub allowed_users: Vec<String>,
    pub allowed_privileged_images: Vec<String>,
    pub allowed_privileged_services: Vec<String>,
    pub privileged: bool,
    pub services_privileged: Option<bool>,
    pub volumes: Vec<String>,
    pub volumes_from: Vec<String>,
    pub volume_driver: Option<String>,
    pub volume_driver_ops: BTreeMap<String, String>,
    pub volume_keep: bool,
    pub disable_cache: bool,
    pub cache_dir: Option<String>,
    pub disable_entrypoint_overwrite: bool,
    /// As written: 0 means 30 s, and a negative number means no wait.
    pub wait_for_services_timeout: i64,
    pub services_limit: Option<u32>,
    pub services: Vec<ConfiguredService>,
    pub resources: Resources,
    /// The `service_` twins of the keys in `resources`.
    pub service_resources: Resources,
    pub cpuset_mems: Option<String>,
    pub shm_size: u64,
    pub oom_kill_disable: bool,
    pub oom_score_adjust: i64,
    pub network_mode: Option<String>,
    pub network_mtu: Option<u32>,
    pub enable_ipv6: bool,
    pub dns: Vec<String>,
    pub dns_search: Vec<String>,
    pub extra_hosts: Vec<String>,
    pub links: Vec<String>,
    pub hostname: Option<String>,
    pub mac_address: Option<String>,
    pub runtime: Option<String>,
    pub user: Option<String>,
    pub group_add: Vec<String>,
    pub userns_mode: Option<String>,
    pub pid_mode: Option<String>,
    pub ipcmode: Option<String>,
    pub cap_add: Vec<String>,
    pub cap_drop: Vec<String>,
    pub security_opt: Vec<String>,
    pub services_security_opt: Vec<String>,
    pub devices: Vec<String>,
    pub services_devices: BTreeMap<String, Vec<String>>,
    pub device_cgroup_rules: Vec<String>,
    pub tmpfs: BTreeMap<String, String>,
    pub services_tmpfs: BTreeMap<String, String>,
    pub sysctls: BTreeMap<String, String>,
    /// Soft and hard limit by name.
    pub ulimit: BTreeMap<String, (i64, i64)>,
    pub container_labels: BTreeMap<String, String>,
    pub log_options: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub memory_bytes: Option<i64>,
    pub memory_swap_bytes: Option<i64>,
    pub memory_reservation_bytes: Option<i64>,
    pub nano_cpus: Option<i64>,
    pub cpu_shares: Option<i64>,
    pub cpuset_cpus: Option<String>,
    pub cgroup_parent: Option<String>,
    pub gpus: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ConfiguredService {
    pub name: String,
    pub alias: Option<String>,
    pub command: Vec<String>,
    pub entrypoint: Vec<String>,
    pub environment: Vec<(String, String)>,
}

pub const MIRROR_FLAG: &str = "--registry-mirror=";

/// docker-machine's `engine-*` options.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineSettings {
    /// `None` installs the distribution's own package.
    pub install_url: Option<String>,
    /// Arguments for dockerd, such as `--mtu=1460` and `--registry-mirror=…`.
    pub flags: Vec<String>,
    pub environment: Vec<(String, String)>,
}

/// The contents of `tls-ca-file`, `tls-cert-file` and `tls-key-file`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TlsPem {
    pub ca: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<crate::Secret>,
}

/// Where the job runs, as its variables and its log describe it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunnerIdentity {
    pub manager_id: String,
    pub runner_name: String,
    pub short_token: String,
    pub gitlab_url: String,
    pub concurrent_id: u32,
    pub concurrent_project_id: u32,
    /// Where the shell executor keeps `builds` and `cache` unless told otherwise.
    pub working_directory: PathBuf,
    pub executor: String,
    /// No other job runs on its host meanwhile.
    pub has_own_host: bool,
    /// Set on a builder with several slots: the one that is this job's until it is released.
    pub builder_slot: Option<u32>,
}

impl RunnerIdentity {
    /// Names the folders and volumes that are kept for later jobs. Alone on a host, each job finds the last one's.
    pub fn folder_slot(&self) -> u32 {
        self.builder_slot.unwrap_or(if self.has_own_host { 0 } else { self.concurrent_project_id })
    }
}

impl JobSettings {
    /// Whether checkouts may lie in a folder of the host, where another runner with the token would look too.
    pub fn builds_on_the_host(&self) -> bool {
        let builds = rooted(self.builds_dir.as_deref().unwrap_or("builds"));
        let holds_builds = |it: VolumeSpec<'_>| {
            it.source.is_some() && (it.destination.contains('$') || within(&rooted(it.destination), &builds).is_some())
        };
        self.docker.as_ref().is_none_or(|it| it.volumes.iter().any(|text| holds_builds(VolumeSpec::parse(text))))
    }
}
