//! The command line: one file per subcommand.

mod check;
#[cfg(feature = "sandbox")]
mod demo;
mod doctor;
mod logging;
mod run;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use clap::{Args, Parser, Subcommand};

/// A GitLab runner that keeps a pool of Spot builders on Google Compute Engine.
#[derive(Parser)]
#[command(name = "spotrunner", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Take jobs from GitLab and run them, until stopped by a signal
    Run(run::Arguments),
    /// Say what a config.toml will do, without going online
    Check(check::Arguments),
    /// Try the token, the Google project and the bucket, without taking a job
    Doctor(doctor::Arguments),
    #[command(hide = true, disable_help_flag = true)]
    Agent {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run a small pipeline against stand-ins for GitLab and Google Cloud
    #[cfg(feature = "sandbox")]
    Demo(demo::Arguments),
}

#[derive(Args, Clone)]
struct ConfigPath {
    /// gitlab-runner's config.toml
    #[arg(short = 'c', long = "config", env = "CONFIG_FILE", value_name = "FILE")]
    #[arg(default_value = "/etc/gitlab-runner/config.toml")]
    path: PathBuf,
}

pub fn main() -> ExitCode {
    match CommandLine::parse().command {
        Command::Run(arguments) => run::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Agent { arguments } => crate::agent::main(arguments),
        #[cfg(feature = "sandbox")]
        Command::Demo(arguments) => demo::run(arguments),
    }
}
