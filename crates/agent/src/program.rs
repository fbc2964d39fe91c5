//! How the agent runs itself again, whether it is `spotrunner-agent` or `spotrunner agent`.

use std::{env, ffi::OsString, os::unix::process::CommandExt, path::PathBuf, process::Command};

#[derive(Clone)]
pub struct Program {
    pub path: PathBuf,
    /// What comes between the program's name and the agent's own arguments.
    pub prefix: Vec<OsString>,
}

impl Program {
    pub fn called_with(own_arguments: usize) -> Self {
        let mut prefix: Vec<_> = env::args_os().skip(1).collect();
        prefix.truncate(prefix.len().saturating_sub(own_arguments));
        Self { path: env::current_exe().unwrap_or_default(), prefix }
    }

    /// Runs this very build, even if an upgrade has replaced the file.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(&self.path).args(&self.prefix).arg(subcommand);
        command
    }
}
