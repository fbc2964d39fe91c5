//! The `--state-dir` flag.

use std::{env, path::PathBuf};

use anyhow::Context;
use nix::unistd::geteuid;

const OF_ROOT: &str = "/var/lib/spotrunner";

#[derive(clap::Args, Clone)]
pub struct StateDir {
    /// The manager's state folder [default: /var/lib/spotrunner for root, else $XDG_STATE_HOME/spotrunner]
    #[arg(long, env = "STATE_DIRECTORY", value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
}

impl StateDir {
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        if let Some(path) = &self.state_dir {
            return Ok(path.clone());
        }
        if geteuid().is_root() {
            return Ok(OF_ROOT.into());
        }
        let base = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let base = base.or_else(|| Some(env::home_dir()?.join(".local/state")));
        Ok(base.context("there is no home folder to keep state in; give --state-dir")?.join("spotrunner"))
    }

    /// A user who has never run a manager means the system's service.
    pub fn of_service(&self) -> PathBuf {
        self.path().ok().filter(|own| self.state_dir.is_some() || own.exists()).unwrap_or_else(|| OF_ROOT.into())
    }

    /// As [`Self::of_service`], which keeps giving this answer when the process becomes another user.
    pub fn settle(&mut self) -> PathBuf {
        self.state_dir.insert(self.of_service()).clone()
    }
}
