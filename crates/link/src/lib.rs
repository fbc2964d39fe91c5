//! Reaches a builder, over SSH or as a local process, and starts the agent there.

mod channel;
mod connection;
mod early_pulls;
mod local;
mod program;
mod real_hosts;
mod session;
mod sessions;
mod ssh;
mod upload;

use std::{net::IpAddr, sync::Arc};

use async_trait::async_trait;
pub use connection::{Connection, Encoded};
pub use early_pulls::EarlyPulls;
pub use local::LocalLink;
pub use real_hosts::RealHosts;
use spotrunner_protocol::{Access, Jump};
use tokio::io::{AsyncRead, AsyncWrite};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[async_trait]
pub trait Hosts: Send + Sync {
    /// The key that VMs must admit, in OpenSSH's form.
    fn public_key(&self) -> String;
    /// Identifies the agent program that new VMs get.
    fn agent_build(&self) -> String;
    /// Says what would keep every builder of a pool from getting an agent, before any is paid for.
    async fn check_way(&self, _jump: Option<&Jump>, _foreign_architecture: Option<&str>) -> Result<(), String> {
        Ok(())
    }
    /// Succeeds once the VM accepts connections.
    async fn knock(&self, name: &str, access: &Access) -> Result<(), LinkError>;
    /// The manager's own address on the way to this one.
    fn address_towards(&self, _address: &str) -> Option<IpAddr> {
        None
    }
    fn vm(&self, name: &str, access: &Access) -> Arc<dyn Link>;
    /// An agent of its own for one job on the manager's host.
    fn local(&self, name: &str) -> Arc<dyn Link>;
}

#[async_trait]
pub trait Link: Send + Sync {
    /// Puts the agent in place and starts it detached. A VM whose Docker runs already pulls meanwhile. Safe to repeat.
    async fn install(&self, pulls: &EarlyPulls) -> Result<(), LinkError>;
    /// A new stream to the running agent.
    async fn open(&self) -> Result<Box<dyn Stream>, LinkError>;
    /// Removes what the link left on the manager's host.
    fn discard(&self) {}
    /// Fits a job's settings to the host.
    fn adapt(&self, _assignment: &mut spotrunner_job::Assignment) {}
    /// How the agent is run on a builder. Empty for other hosts.
    fn agent_command(&self) -> Vec<String> {
        Vec::new()
    }
    fn has_docker(&self) -> bool {
        true
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkError {
    #[error("{0}")]
    Unreachable(String),
    #[error("its SSH host key is not one that Compute Engine's API lists for it")]
    WrongHostKey,
    #[error("it refuses the manager's SSH key")]
    LoginRefused,
    #[error("the agent could not be started: {0}")]
    InstallFailed(String),
    /// The host answers, but no agent does.
    #[error("its agent is not running")]
    NoAgent,
    #[error("its agent broke the protocol: {0}")]
    Violation(String),
}

impl From<std::io::Error> for LinkError {
    fn from(error: std::io::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

/// Text from a builder, made safe for one line of a log.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 600;
    let words: Vec<_> =
        text.split(|c: char| c.is_control() || c.is_whitespace()).filter(|word| !word.is_empty()).collect();
    words.join(" ").chars().take(LONGEST).collect()
}
