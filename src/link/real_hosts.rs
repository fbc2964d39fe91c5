//! The hosts of a running manager: VMs over SSH, and its own.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use russh::keys::{
    PrivateKey,
    ssh_key::{LineEnding, private::Ed25519Keypair},
};
use tokio::{net::TcpStream, time::timeout};

use super::{
    Hosts, Link, LinkError,
    local::LocalLink,
    program::AgentProgram,
    ssh::{self, SshLink},
};
use crate::store::Access;

const KNOCK_TIMEOUT: Duration = Duration::from_secs(1);

pub struct RealHosts {
    state: PathBuf,
    manager: PathBuf,
    program: Option<Arc<AgentProgram>>,
    identity: Arc<PrivateKey>,
    public_key: String,
    /// In a rehearsal each VM is a folder under this one.
    rehearsal: Option<PathBuf>,
}

impl RealHosts {
    pub fn new(state: &Path, needs_agent: bool, rehearsal: Option<PathBuf>) -> anyhow::Result<Self> {
        let manager = std::env::current_exe().context("cannot find the running program")?;
        let program = match AgentProgram::beside(&manager) {
            Err(error) if needs_agent && rehearsal.is_none() => return Err(error),
            found => found.ok().map(Arc::new),
        };
        let key_path = state.join("ssh_key");
        let identity = identity(&key_path).with_context(|| format!("cannot use the SSH key {}", key_path.display()))?;
        let public_key = identity.public_key().to_openssh()?;
        Ok(Self { state: state.into(), manager, program, identity: Arc::new(identity), public_key, rehearsal })
    }

    /// The static agent is mounted into containers; without them the manager can stand in for it.
    fn command(&self, in_docker: bool) -> (PathBuf, &'static [&'static str]) {
        match &self.program {
            Some(program) if in_docker => (program.path.clone(), &[]),
            _ => (self.manager.clone(), &["agent"]),
        }
    }
}

#[async_trait]
impl Hosts for RealHosts {
    fn public_key(&self) -> String {
        self.public_key.clone()
    }

    fn agent_build(&self) -> String {
        self.program.as_ref().map_or(env!("CARGO_PKG_VERSION").into(), |program| program.build.clone())
    }

    async fn knock(&self, name: &str, address: &str) -> Result<(), LinkError> {
        match &self.rehearsal {
            Some(root) => fs::metadata(root.join(name).join("metadata-host")).map(drop)?,
            None => drop(
                timeout(KNOCK_TIMEOUT, TcpStream::connect((address, ssh::PORT))).await.map_err(io::Error::from)??,
            ),
        }
        Ok(())
    }

    fn vm(&self, name: &str, access: &Access) -> Arc<dyn Link> {
        if let Some(root) = &self.rehearsal {
            let vm = root.join(name);
            return Arc::new(LocalLink { command: self.command(false), folder: vm.join("agent"), vm_folder: Some(vm) });
        }
        let (identity, program) = (self.identity.clone(), self.program.clone());
        Arc::new(SshLink { access: access.clone(), identity, program, session: Default::default() })
    }

    fn local(&self, name: &str, in_docker: bool) -> Arc<dyn Link> {
        Arc::new(LocalLink {
            command: self.command(in_docker),
            folder: self.state.join("agents").join(name),
            vm_folder: None,
        })
    }
}

/// The manager's SSH key, made at its first start.
fn identity(path: &Path) -> anyhow::Result<PrivateKey> {
    if !path.exists() {
        let mut seed = [0; 32];
        aws_lc_rs::rand::fill(&mut seed).map_err(|_| anyhow!("the system gives no random numbers"))?;
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().context("it has no folder")?)?;
        draft.write_all(PrivateKey::from(Ed25519Keypair::from_seed(&seed)).to_openssh(LineEnding::LF)?.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
    }
    Ok(PrivateKey::from_openssh(fs::read(path)?)?)
}
