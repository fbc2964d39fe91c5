//! What a pool's VMs look like, apart from zone and machine type.

use std::{collections::BTreeMap, path::PathBuf};

use crate::job::Secret;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub project: String,
    /// Always of the form `projects/P/global/images/NAME` or `projects/P/global/images/family/NAME`.
    pub image: String,
    pub disk_size_gb: u32,
    /// `None` leaves the choice to Compute Engine, which picks one that the series accepts.
    pub disk_type: Option<String>,
    pub min_cpu_platform: Option<String>,
    /// A name or a path.
    pub network: String,
    pub subnetwork: Option<String>,
    pub external_address: bool,
    pub connect_to_internal_address: bool,
    /// `docker-machine` is among them, since existing firewall rules name it.
    pub tags: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub metadata: BTreeMap<String, String>,
    /// An e-mail address or `default`.
    pub service_account: Option<String>,
    pub scopes: Vec<String>,
    /// Never `root`, whose login Google's images refuse.
    pub username: String,
}

/// `[runners.cache]` with `Type = "gcs"`.
#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub name: String,
    /// `Path`, without slashes at its ends; may be empty.
    pub path: String,
    pub shared: bool,
    pub signing_key: SigningKey,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SigningKey {
    File(PathBuf),
    Inline {
        email: String,
        private_key: Secret,
    },
    /// The manager's own credentials.
    Default,
}
