//! The command line: one file per subcommand.

mod admin;
mod check;
mod cost;
#[cfg(feature = "sandbox")]
mod demo;
mod doctor;
mod history;
mod logging;
mod machine;
mod manual;
mod migrate;
mod online;
#[cfg(test)]
mod reference;
mod replaying;
mod run;
mod runners;
mod simulate;
mod state_dir;
mod table;
mod tune;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use clap::{Args, Parser, Subcommand};
use nix::unistd::geteuid;

use self::{
    runners::{list, register, reset_token, save_tokens, unregister, verify},
    state_dir::StateDir,
};

/// A GitLab runner that keeps a pool of Spot builders on Google Compute Engine.
#[derive(Parser)]
#[command(name = "spotrunner", version)]
struct CommandLine {
    #[command(flatten)]
    log: logging::LogFlags,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Take jobs from GitLab and run them, until stopped by a signal
    Run(run::Arguments),
    /// Say what a config.toml will do, without going online
    Check(check::Arguments),
    #[command(flatten)]
    Admin(admin::Command),
    /// Show VM-hours and money by day, project and pool
    Cost(cost::Arguments),
    /// Export the jobs or builders of the past, as CSV or JSON
    History(history::Arguments),
    /// Replay past jobs through a config, and say what they would wait and cost
    Simulate(simulate::Arguments),
    /// Find the cheapest idle settings that meet a wait target, from past jobs
    Tune(tune::Arguments),
    /// Try the token, the Google project and the bucket, without taking a job
    Doctor(doctor::Arguments),
    /// List, enter and delete builders, as with docker-machine
    #[command(subcommand)]
    Machine(machine::Command),
    /// Take over from gitlab-runner's service without harm to a job, or go back to it
    Migrate(migrate::Arguments),
    /// Add a runner to the config, and make it known to GitLab
    Register(Box<register::Arguments>),
    /// Ask GitLab whether it accepts each runner's token
    Verify(verify::Arguments),
    /// Remove a runner from GitLab and from the config
    Unregister(unregister::Arguments),
    /// List the runners of the config
    List(list::Arguments),
    /// Replace a runner's token with a new one
    ResetToken(reset_token::Arguments),
    /// Write the tokens that were rotated into a config that the service could not write
    SaveTokens(save_tokens::Arguments),
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man,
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
    /// The config [default: /etc/gitlab-runner/config.toml; for a user who has none there, ~/.gitlab-runner/config.toml]
    #[arg(short = 'c', long = "config", env = "CONFIG_FILE", value_name = "FILE")]
    #[arg(default_value_os_t = default_config(), hide_default_value = true)]
    path: PathBuf,
}

fn default_config() -> PathBuf {
    let system = PathBuf::from("/etc/gitlab-runner/config.toml");
    let home = std::env::home_dir().filter(|_| !geteuid().is_root() && !system.exists());
    home.map_or(system, |home| home.join(".gitlab-runner/config.toml"))
}

pub fn main() -> ExitCode {
    let CommandLine { log, command } = CommandLine::parse();
    match command {
        Command::Run(arguments) => run::run(arguments, &log),
        Command::Admin(command) => admin::run(command),
        Command::Cost(arguments) => admin::conclude(cost::run(arguments)),
        Command::History(arguments) => admin::conclude(history::run(arguments)),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man => manual::man(),
        Command::Check(arguments) => check::run(arguments),
        Command::Simulate(arguments) => admin::conclude(simulate::run(arguments)),
        Command::Tune(arguments) => admin::conclude(tune::run(arguments)),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Machine(command) => machine::run(command),
        Command::Migrate(arguments) => migrate::run(arguments),
        Command::Register(arguments) => runners::run(&log, register::run(arguments)),
        Command::Verify(arguments) => runners::run(&log, verify::run(arguments)),
        Command::Unregister(arguments) => runners::run(&log, unregister::run(arguments)),
        Command::List(arguments) => runners::run(&log, list::run(arguments)),
        Command::ResetToken(arguments) => runners::run(&log, reset_token::run(arguments)),
        Command::SaveTokens(arguments) => runners::run(&log, save_tokens::run(arguments)),
        Command::Agent { arguments } => crate::agent::main(arguments),
        #[cfg(feature = "sandbox")]
        Command::Demo(arguments) => demo::run(arguments),
    }
}
