//! An agent on a VM, over one SSH session whose host key is pinned.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use russh::{Channel, ChannelMsg, client::Msg};
use tokio::{sync::Mutex, time::timeout};

use super::{
    Link, LinkError, Stream, printable,
    program::AgentProgram,
    session::{Dialer, Session},
};
use crate::store::Access;

/// Executable and persistent even on Container-Optimized OS.
const HOME: &str = "/var/lib/google/spotrunner";
const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);
const CHANNEL_TIMEOUT: Duration = Duration::from_secs(5);
const INSTALL_TIMEOUT: Duration = Duration::from_secs(180);
const LONGEST_COMPLAINT: usize = 4096;

pub struct SshLink {
    pub access: Access,
    pub dialer: Arc<Dialer>,
    pub program: Option<Arc<AgentProgram>>,
    pub session: Mutex<Option<Session>>,
}

impl SshLink {
    /// Runs a script as root. A session that fails to open a channel is dropped, and the next call logs in anew.
    async fn run(&self, script: &str) -> Result<Channel<Msg>, LinkError> {
        let late = |_| LinkError::Unreachable("SSH did not answer in time".into());
        let mut kept = self.session.lock().await;
        let session = match kept.take().filter(|session| !session.is_closed()) {
            Some(session) => session,
            None => timeout(LOGIN_TIMEOUT, self.dialer.log_in(&self.access)).await.map_err(late)??,
        };
        let start = async {
            let channel = session.channel_open_session().await?;
            channel.exec(false, format!("sudo -n sh -c '{script}'")).await.map(|()| channel)
        };
        let channel = timeout(CHANNEL_TIMEOUT, start).await.map_err(late)??;
        *kept = Some(session);
        Ok(channel)
    }

    async fn upload_and_start(&self) -> Result<(), LinkError> {
        let missing =
            || LinkError::InstallFailed("the agent for its processor was not beside the manager at its start".into());
        let gzipped = self.program.as_ref().ok_or_else(missing)?.gzipped().await?;
        let id = self.access.instance_id;
        let script = format!(
            "set -e; mkdir -p {HOME}; cd {HOME}; gzip -d >upload.$$; chmod 755 upload.$$; mv upload.$$ spotrunner-agent; \
             exec {HOME}/spotrunner-agent start --dir {HOME}/state --watch-preemption --own-host {id}"
        );
        let (mut reader, writer) = self.run(&script).await?.split();
        let upload = async {
            if writer.data_bytes(gzipped).await.is_ok() {
                let _ = writer.eof().await;
            }
            // The exit status tells how it went.
            std::future::pending().await
        };
        let verdict = async {
            let (mut status, mut complaint) = (None, Vec::new());
            while let Some(message) = reader.wait().await {
                match message {
                    ChannelMsg::ExtendedData { data, .. } if complaint.len() < LONGEST_COMPLAINT => {
                        complaint.extend_from_slice(&data)
                    }
                    ChannelMsg::ExitStatus { exit_status: 0 } => return Ok(()),
                    ChannelMsg::ExitStatus { exit_status } => status = Some(format!("exit status {exit_status}")),
                    ChannelMsg::ExitSignal { signal_name, .. } => status = Some(format!("signal {signal_name:?}")),
                    _ => {}
                }
            }
            let failed = |status| {
                LinkError::InstallFailed(printable(&format!("{status}: {}", String::from_utf8_lossy(&complaint))))
            };
            Err(status.map_or(LinkError::Unreachable("the connection closed".into()), failed))
        };
        let result = tokio::select! { result = upload => result, result = verdict => result };
        let _ = writer.close().await;
        result
    }
}

#[async_trait]
impl Link for SshLink {
    async fn install(&self) -> Result<(), LinkError> {
        timeout(INSTALL_TIMEOUT, self.upload_and_start())
            .await
            .map_err(|_| LinkError::Unreachable("the upload stalled".into()))?
    }

    async fn open(&self) -> Result<Box<dyn Stream>, LinkError> {
        Ok(Box::new(self.run(&format!("exec {HOME}/spotrunner-agent attach --dir {HOME}/state")).await?.into_stream()))
    }
}
