//! Ends a job's processes if the agent is killed outright, and so cannot.

use std::{ffi::OsStr, io, process::Stdio};

use tokio::process::{Child, Command};

/// A shell that reads from a pipe of the agent's, which the kernel closes however the agent ends.
/// Dropping it closes the pipe too.
pub struct Lifeline(Child);

impl Lifeline {
    pub fn new(last_command: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r _ || "$@""#, "spotrunner-lifeline"]).args(last_command);
        // A signal to the agent's group must spare it.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().map(Self)
    }

    /// The command will not be needed.
    pub fn dismiss(mut self) {
        self.0.start_kill().ok();
    }
}
