//! The flags that many commands share.

mod config_path;
mod log;
mod state_dir;

pub use config_path::{ConfigPath, default_config};
pub use log::{LogChoice, LogFlags};
pub use state_dir::StateDir;
