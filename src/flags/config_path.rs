//! The `--config` flag.

use std::path::PathBuf;

use clap::Args;
use nix::unistd::geteuid;

#[derive(Args, Clone)]
pub struct ConfigPath {
    /// The config [default: /etc/gitlab-runner/config.toml; for a user who has none there, ~/.gitlab-runner/config.toml]
    #[arg(short = 'c', long = "config", env = "CONFIG_FILE", value_name = "FILE")]
    #[arg(default_value_os_t = default_config(), hide_default_value = true)]
    pub path: PathBuf,
}

pub fn default_config() -> PathBuf {
    let system = PathBuf::from("/etc/gitlab-runner/config.toml");
    let home = std::env::home_dir().filter(|_| !geteuid().is_root() && !system.exists());
    home.map_or(system, |home| home.join(".gitlab-runner/config.toml"))
}
