//! Subcommands that run to their end, in a manager's environment.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use super::{PROGRAM, TOKEN, World};

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl World {
    /// It finds the config and the state folder through its environment.
    pub fn spotrunner(&self, arguments: &[&str]) -> Command {
        let (manager, mut command) = (self.command(Path::new(PROGRAM)), Command::new(PROGRAM));
        command.env_clear().envs(manager.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.args(arguments).env("CONFIG_FILE", self.path("config.toml")).stdin(Stdio::null());
        command
    }

    /// Fails the test if the output shows a secret or a panic.
    #[track_caller]
    pub fn complete(&self, command: &mut Command) -> Ran {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        for text in [TOKEN, "PRIVATE KEY", "Signature=", "ya29.", "panicked at"] {
            assert!(!stdout.contains(text) && !stderr.contains(text), "{text} is in:\n{stdout}{stderr}");
        }
        Ran { code: output.status.code().unwrap(), stdout, stderr }
    }
}
