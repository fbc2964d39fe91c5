//! The hosts of `--rehearse`, for the demo and the tests: each VM is a folder with a local agent in it.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use spotrunner_job::Assignment;
use spotrunner_link::{EarlyPulls, Hosts, Link, LinkError, LocalLink, RealHosts, Stream};
use spotrunner_protocol::Access;

/// The fake cloud writes it once the VM runs.
const METADATA_HOST: &str = "metadata-host";

struct FolderHosts {
    root: PathBuf,
    /// For jobs on the manager's own host.
    real: RealHosts,
}

struct FolderLink {
    vm: PathBuf,
    agent: LocalLink,
}

/// The real hosts, unless a folder for VMs is given.
pub fn or_real(root: Option<PathBuf>, state: &Path, needs_agent: bool) -> anyhow::Result<Arc<dyn Hosts>> {
    Ok(match root {
        Some(root) => Arc::new(FolderHosts { root, real: RealHosts::new(state, false)? }),
        None => Arc::new(RealHosts::new(state, needs_agent)?),
    })
}

#[async_trait]
impl Hosts for FolderHosts {
    fn public_key(&self) -> String {
        self.real.public_key()
    }

    fn agent_build(&self) -> String {
        self.real.agent_build()
    }

    async fn knock(&self, name: &str, _: &Access) -> Result<(), LinkError> {
        Ok(fs::metadata(self.root.join(name).join(METADATA_HOST)).map(drop)?)
    }

    fn address_towards(&self, address: &str) -> Option<IpAddr> {
        self.real.address_towards(address)
    }

    fn vm(&self, name: &str, _: &Access) -> Arc<dyn Link> {
        let vm = self.root.join(name);
        Arc::new(FolderLink {
            agent: LocalLink { command: self.real.manager_as_agent(), folder: vm.join("agent") },
            vm,
        })
    }

    fn local(&self, name: &str) -> Arc<dyn Link> {
        self.real.local(name)
    }
}

#[async_trait]
impl Link for FolderLink {
    async fn install(&self, _: &EarlyPulls) -> Result<(), LinkError> {
        let metadata = fs::read_to_string(self.vm.join(METADATA_HOST))?;
        self.agent.start(|command| command.arg("--watch-preemption").env("GCE_METADATA_HOST", metadata.trim())).await
    }

    async fn open(&self) -> Result<Box<dyn Stream>, LinkError> {
        self.agent.open().await
    }

    fn adapt(&self, assignment: &mut Assignment) {
        let settings = &mut assignment.settings;
        (settings.docker, settings.builds_dir, settings.cache_dir) = (None, None, None);
        assignment.identity.working_directory.clone_from(&self.vm);
    }

    fn agent_command(&self) -> Vec<String> {
        let (program, arguments) = &self.agent.command;
        [&*program.to_string_lossy()].iter().chain(*arguments).map(|word| word.to_string()).collect()
    }

    fn has_docker(&self) -> bool {
        false
    }
}
