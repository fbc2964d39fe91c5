//! An agent on the manager's own host.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Stdio,
    time::Duration,
};

use async_trait::async_trait;
use tokio::{net::UnixStream, process::Command, time::timeout};

use crate::{EarlyPulls, Link, LinkError, Stream, printable};

const START_TIMEOUT: Duration = Duration::from_secs(60);

pub struct LocalLink {
    /// The program and its first arguments.
    pub command: (PathBuf, &'static [&'static str]),
    pub folder: PathBuf,
}

impl LocalLink {
    /// `configure` adds to the command that starts the agent.
    pub async fn start(&self, configure: impl FnOnce(&mut Command) -> &mut Command) -> Result<(), LinkError> {
        let mut command = Command::new(&self.command.0);
        for (name, value) in spotrunner_job::proxies::replaced_variables() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        configure(command.args(self.command.1).arg("start").arg("--dir").arg(&self.folder).stdin(Stdio::null()));
        let failed = |cause: &str| LinkError::InstallFailed(printable(cause));
        let output = timeout(START_TIMEOUT, command.kill_on_drop(true).output())
            .await
            .map_err(|_| failed("it took too long"))?;
        match output.map_err(|error| failed(&error.to_string()))? {
            output if output.status.success() => Ok(()),
            output => Err(failed(&String::from_utf8_lossy(&output.stderr))),
        }
    }
}

#[async_trait]
impl Link for LocalLink {
    async fn install(&self, _: &EarlyPulls) -> Result<(), LinkError> {
        self.start(|command| command.arg("--once")).await
    }

    async fn open(&self) -> Result<Box<dyn Stream>, LinkError> {
        let connect = async {
            let folder = File::open(&self.folder)?;
            UnixStream::connect(spotrunner_files::socket_path(&folder, "agent.sock")).await
        };
        match connect.await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error)
                if matches!(error.kind(), std::io::ErrorKind::NotFound | std::io::ErrorKind::ConnectionRefused) =>
            {
                Err(LinkError::NoAgent)
            }
            Err(error) => Err(error.into()),
        }
    }

    fn discard(&self) {
        // An agent whose folder is gone ends its job and exits.
        let _ = fs::remove_dir_all(&self.folder);
    }
}
