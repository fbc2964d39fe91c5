//! The way to a builder's agent.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Access {
    pub instance_id: u64,
    pub address: String,
    pub username: String,
    /// Pinned before the first job, which could rewrite what Google's API reports.
    pub host_keys: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jump: Option<Jump>,
    /// Set if its processor is of another kind than the manager's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub foreign_architecture: Option<String>,
}

/// An SSH server that passes connections on to the builders.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Jump {
    pub username: String,
    pub host: String,
    pub port: u16,
    /// In OpenSSH's form.
    pub host_key: String,
}

impl fmt::Display for Jump {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { username, host, port, .. } = self;
        match host.contains(':') {
            true => write!(formatter, "{username}@[{host}]:{port}"),
            false => write!(formatter, "{username}@{host}:{port}"),
        }
    }
}
