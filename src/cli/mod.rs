//! The command line, and the commands that only ask and print.

mod admin;
mod check;
mod cost;
mod help;
mod history;
mod manual;
mod prices;
#[cfg(test)]
mod reference;
mod replaying;
mod scan;
mod simulate;
mod sizes;
mod tune;

use std::{ffi::OsString, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

#[cfg(feature = "sandbox")]
use crate::demo;
use crate::{
    bake, daemon, doctor,
    flags::LogFlags,
    machine, migrate,
    registration::{self, list, register, reset_token, save_tokens, unregister, verify},
};

/// A GitLab runner that keeps a pool of Spot builders on Google Compute Engine.
#[derive(Parser)]
#[command(name = "spotrunner", version)]
struct CommandLine {
    #[command(flatten)]
    log: LogFlags,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Take jobs from GitLab and run them, until stopped by a signal
    Run(daemon::Arguments),
    /// Say what a config.toml will do, without going online
    Check(check::Arguments),
    /// Say which jobs of a pipeline would be refused or run differently, without going online
    Scan(scan::Arguments),
    #[command(flatten)]
    Admin(admin::Command),
    /// Show VM-hours and money by project, group, job, pool or day
    Cost(cost::Arguments),
    /// Ask Google for the prices of the config's machine types, and print them as TOML
    Prices(prices::Arguments),
    /// Show what jobs use of their machines, and what the right sizes would save
    Sizes(sizes::Arguments),
    /// Export the jobs or builders of the past, as CSV or JSON
    History(history::Arguments),
    /// Replay past jobs through a config, and say what they would wait and cost
    Simulate(simulate::Arguments),
    /// Find the cheapest idle settings that meet a wait target, from past jobs
    Tune(tune::Arguments),
    /// Try the token, the Google project and the bucket, without taking a job
    Doctor(doctor::Arguments),
    /// Make an image with Docker and the pool's most used images on it, for builders to boot from
    Bake(bake::Arguments),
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
    /// Run a small pipeline against fakes of GitLab and Google Cloud
    #[cfg(feature = "sandbox")]
    Demo(demo::Arguments),
}

pub fn main() -> ExitCode {
    let mut matches = help::grouped(CommandLine::command()).get_matches();
    let CommandLine { log, mut command } =
        CommandLine::from_arg_matches_mut(&mut matches).unwrap_or_else(|error| error.exit());
    if matches!(
        command,
        Command::Run(_) | Command::Doctor(_) | Command::Bake(_) | Command::Machine(_) | Command::Prices(_)
    ) {
        // SAFETY: no thread has been started yet.
        unsafe { spotrunner_job::proxies::adapt_environment() };
    }
    if let Command::Bake(arguments) = &mut command {
        match arguments.become_the_managers_user() {
            // SAFETY: no thread has been started yet.
            Ok(Some(home)) => unsafe { std::env::set_var("HOME", home) },
            Ok(None) => {}
            Err(error) => {
                eprintln!("error: {error:#}");
                return ExitCode::FAILURE;
            }
        }
    }
    match command {
        Command::Run(arguments) => daemon::run(arguments, &log),
        Command::Admin(command) => admin::run(command),
        Command::Cost(arguments) => admin::conclude(cost::run(arguments)),
        Command::Prices(arguments) => prices::run(arguments),
        Command::Sizes(arguments) => admin::conclude(sizes::run(arguments)),
        Command::History(arguments) => admin::conclude(history::run(arguments)),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man => manual::man(),
        Command::Check(arguments) => check::run(arguments),
        Command::Scan(arguments) => scan::run(arguments),
        Command::Simulate(arguments) => admin::conclude(simulate::run(arguments)),
        Command::Tune(arguments) => admin::conclude(tune::run(arguments)),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Bake(arguments) => bake::run(arguments),
        Command::Machine(command) => machine::run(command),
        Command::Migrate(arguments) => migrate::run(arguments),
        Command::Register(arguments) => registration::run(&log, register::run(arguments)),
        Command::Verify(arguments) => registration::run(&log, verify::run(arguments)),
        Command::Unregister(arguments) => registration::run(&log, unregister::run(arguments)),
        Command::List(arguments) => registration::run(&log, list::run(arguments)),
        Command::ResetToken(arguments) => registration::run(&log, reset_token::run(arguments)),
        Command::SaveTokens(arguments) => registration::run(&log, save_tokens::run(arguments)),
        Command::Agent { arguments } => spotrunner_agent::main(arguments),
        #[cfg(feature = "sandbox")]
        Command::Demo(arguments) => demo::run(arguments),
    }
}
