//! The hosts of a running manager: VMs over SSH, and its own.

use std::{
    fs, io,
    net::{IpAddr, UdpSocket},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use russh::keys::{
    PrivateKey,
    ssh_key::{LineEnding, private::Ed25519Keypair},
};
use spotrunner_protocol::{Access, Jump};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use crate::{
    Hosts, Link, LinkError,
    local::LocalLink,
    program::AgentProgram,
    session::{Dialer, PORT},
    ssh::SshLink,
    upload::Uploads,
};

const KNOCK_TIMEOUT: Duration = Duration::from_secs(1);

pub struct RealHosts {
    state: PathBuf,
    manager: PathBuf,
    program: Option<Arc<AgentProgram>>,
    /// For the other kind of processor, once a pool has needed it.
    foreign_program: OnceLock<Arc<AgentProgram>>,
    dialer: Arc<Dialer>,
    uploads: Arc<Uploads>,
}

impl RealHosts {
    pub fn new(state: &Path, needs_agent: bool) -> anyhow::Result<Self> {
        let manager = std::env::current_exe().context("cannot find the running program")?;
        let program = match AgentProgram::beside(&manager) {
            Err(error) if needs_agent => return Err(error),
            found => found.ok().map(Arc::new),
        };
        let key_path = state.join("ssh_key");
        let identity = identity(&key_path).with_context(|| {
            let fix = "restore it, or delete it and lose the builders that accept it";
            format!("cannot use the SSH key {} (if it is damaged, {fix})", key_path.display())
        })?;
        let (dialer, uploads) = (Arc::new(Dialer::new(identity)), Arc::new(Uploads::new(state.into())));
        Ok(Self { state: state.into(), manager, program, foreign_program: OnceLock::new(), dialer, uploads })
    }

    fn foreign_program(&self, architecture: &str) -> Result<Arc<AgentProgram>, String> {
        if let Some(program) = self.foreign_program.get() {
            return Ok(program.clone());
        }
        let program = AgentProgram::foreign(architecture)?;
        Ok(self.foreign_program.get_or_init(|| Arc::new(program)).clone())
    }

    fn program_for(&self, access: &Access) -> Option<Arc<AgentProgram>> {
        match &access.foreign_architecture {
            Some(architecture) => self.foreign_program(architecture).ok(),
            None => self.program.clone(),
        }
    }

    /// Slower to start than the agent's own program, and takes more memory for each job.
    pub fn manager_as_agent(&self) -> (PathBuf, &'static [&'static str]) {
        (self.manager.clone(), &["agent"])
    }
}

#[async_trait]
impl Hosts for RealHosts {
    fn public_key(&self) -> String {
        self.dialer.public_key()
    }

    fn agent_build(&self) -> String {
        self.program.as_ref().map_or(env!("CARGO_PKG_VERSION").into(), |program| program.build.clone())
    }

    async fn check_way(&self, jump: Option<&Jump>, foreign_architecture: Option<&str>) -> Result<(), String> {
        foreign_architecture.map(|architecture| self.foreign_program(architecture)).transpose()?;
        match jump {
            Some(jump) => self.dialer.log_in_to(jump).await.map(drop).map_err(|error| error.to_string()),
            None => Ok(()),
        }
    }

    async fn knock(&self, _: &str, access @ Access { address, jump, .. }: &Access) -> Result<(), LinkError> {
        // The first VM's boot is time enough for this. A failure shows at the upload.
        if let Some(program) = self.program_for(access) {
            self.uploads.ready(&program).await.ok();
        }
        match jump {
            None => drop(
                timeout(KNOCK_TIMEOUT, TcpStream::connect((address.as_str(), PORT)))
                    .await
                    .map_err(io::Error::from)??,
            ),
            Some(jump) => {
                if let Err(error) = self.dialer.pass(jump, address).await {
                    // Each knock costs the jump host a login.
                    sleep(KNOCK_TIMEOUT).await;
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn address_towards(&self, address: &str) -> Option<IpAddr> {
        // This only asks the routing table: nothing is sent.
        let socket = UdpSocket::bind("0.0.0.0:0").ok()?;
        socket.connect((address, PORT)).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
    }

    fn vm(&self, _: &str, access: &Access) -> Arc<dyn Link> {
        let (dialer, uploads, program) = (self.dialer.clone(), self.uploads.clone(), self.program_for(access));
        Arc::new(SshLink { access: access.clone(), dialer, uploads, program, sessions: Default::default() })
    }

    fn local(&self, name: &str) -> Arc<dyn Link> {
        Arc::new(LocalLink {
            command: self.program.as_ref().map_or(self.manager_as_agent(), |program| (program.path.clone(), &[])),
            folder: self.state.join("agents").join(name),
        })
    }
}

/// The manager's SSH key, made at its first start.
fn identity(path: &Path) -> anyhow::Result<PrivateKey> {
    if !path.exists() {
        let mut seed = [0; 32];
        aws_lc_rs::rand::fill(&mut seed).map_err(|_| anyhow!("the system gives no random numbers"))?;
        let key = PrivateKey::from(Ed25519Keypair::from_seed(&seed)).to_openssh(LineEnding::LF)?;
        spotrunner_files::write_secret(path, key.as_bytes())?;
    }
    Ok(PrivateKey::from_openssh(fs::read(path)?)?)
}
