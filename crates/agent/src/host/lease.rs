//! A job's part of a builder.

use std::{path::PathBuf, sync::Arc};

use spotrunner_job::Job;
use spotrunner_protocol::RunId;

use super::{Cgroup, OwnHost, claims::Claim, networks::Network};

pub struct Lease {
    pub claim: Claim,
    pub cgroup: Option<Arc<Cgroup>>,
    /// Set on a shared builder.
    pub network: Option<Network>,
    pub docker_root: Option<PathBuf>,
}

impl OwnHost {
    /// What the builder cannot give, the job does without, and `warnings` says so.
    pub async fn lease(&self, run: RunId, job: &Job, warnings: &mut Vec<String>) -> Lease {
        let (claim, slot) = (self.claims.open(run), job.identity.builder_slot.unwrap_or(0));
        let cgroup = match self.cgroups.get() {
            Some(cgroups) => cgroups.make(slot, job.settings.docker.as_ref(), warnings).await,
            None => None,
        };
        if let Some(instance) = self.instance.get() {
            instance.note_folders(job, &claim);
        }
        let network = self.networks.get().map(|networks| networks.of(slot));
        Lease { claim, cgroup, network, docker_root: self.docker_root.get().cloned().flatten() }
    }
}

impl Lease {
    /// Ends whatever the job has left running.
    pub async fn end(&self) -> anyhow::Result<()> {
        let removed = match &self.cgroup {
            Some(cgroup) => cgroup.remove().await,
            None => Ok(()),
        };
        self.claim.close();
        removed
    }
}
