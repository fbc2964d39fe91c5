//! An agent on a VM, over SSH sessions whose host key is pinned.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use spotrunner_job::local_roots;
use spotrunner_protocol::{Access, MANAGER_ROOTS};
use tokio::time::timeout;

use crate::{
    EarlyPulls, Link, LinkError, Stream, early_pulls,
    program::AgentProgram,
    session::{Dialer, Session},
    sessions::{Sessions, run},
    upload::Uploads,
};

/// Executable and persistent even on Container-Optimized OS.
const HOME: &str = "/var/lib/google/spotrunner";
const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);

pub struct SshLink {
    pub access: Access,
    pub dialer: Arc<Dialer>,
    pub uploads: Arc<Uploads>,
    pub program: Option<Arc<AgentProgram>>,
    pub sessions: Sessions,
}

impl SshLink {
    async fn log_in(&self) -> Result<Session, LinkError> {
        let login = timeout(LOGIN_TIMEOUT, self.dialer.log_in(&self.access)).await;
        login.map_err(|_| russh::Error::ConnectionTimeout)?
    }
}

#[async_trait]
impl Link for SshLink {
    fn agent_command(&self) -> Vec<String> {
        vec![format!("{HOME}/spotrunner-agent")]
    }

    async fn install(&self, pulls: &EarlyPulls) -> Result<(), LinkError> {
        let (pull, list) = (early_pulls::script(&format!("{HOME}/state")), early_pulls::list(pulls));
        let missing =
            || LinkError::InstallFailed("the agent for its processor was not beside the manager at its start".into());
        let (program, id) = (self.program.as_ref().ok_or_else(missing)?, self.access.instance_id);
        let script = format!(
            "set -e; mkdir -p {HOME}/state; cd {HOME}; {pull}; \
             read -r roots; printf %b \"$roots\" >state/{MANAGER_ROOTS}; \
             gzip -d >upload.$$; chmod 755 upload.$$; mv upload.$$ spotrunner-agent; \
             exec {HOME}/spotrunner-agent start --dir {HOME}/state --watch-preemption --own-host {id}"
        );
        // A session keeps the largest buffers that it ever had, so the upload gets one that is thrown away.
        let install = async {
            let session = self.log_in().await?;
            // They come along with the agent, so that no job has to bring them and no lasting session to carry them.
            let preface = format!("{list}{}\n", local_roots().pem.replace('\n', r"\n"));
            let upload = async { self.uploads.send(preface, program, run(&session, &script).await?).await };
            let (uploaded, lasting) = tokio::join!(upload, self.log_in());
            self.sessions.begin_with(lasting.ok()).await;
            uploaded
        };
        self.uploads.in_turn(install).await
    }

    async fn open(&self) -> Result<Box<dyn Stream>, LinkError> {
        self.sessions.stream(&format!("exec {HOME}/spotrunner-agent attach --dir {HOME}/state"), self.log_in()).await
    }
}
