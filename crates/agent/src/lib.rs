//! Runs a builder's jobs, or one job on the manager's own host.
//!
//! `daemon` serves the manager, `stages` tells a job's story, and an `executor` runs each stage:
//! the author's commands as a `script`, and the runner's own work as a `task`.

mod daemon;
mod executor;
mod fault;
mod host;
mod kernel;
pub mod log;
pub mod name_service;
mod process;
mod program;
mod script;
mod stages;
pub mod task;
mod trial;
mod usage;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use clap::Parser;
use program::Program;

/// Runs jobs for spotrunner, which starts it. It is not meant to be run by hand.
#[derive(Parser)]
#[command(name = "spotrunner-agent", no_binary_name = true, version)]
enum Command {
    /// Start the agent in the background, unless it is running already
    Start(daemon::Options),
    /// Join standard input and output to the running agent
    Attach {
        #[arg(long)]
        dir: PathBuf,
    },
    #[command(hide = true)]
    Serve(daemon::Options),
    #[command(hide = true)]
    Task,
    #[command(hide = true)]
    Tasks,
    #[command(hide = true)]
    Fetch { url: String },
    #[command(hide = true, subcommand)]
    Trial(trial::Trial),
    #[command(hide = true)]
    Sweep {
        job: String,
        #[arg(long)]
        host: Option<String>,
        #[arg(long)]
        keep_volumes: bool,
    },
}

/// `args` leaves out the program's name.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    name_service::use_built_in_sources();
    let args: Vec<_> = args.into_iter().collect();
    let program = Program::called_with(args.len());
    let result = match Command::parse_from(&args) {
        Command::Start(options) => daemon::start(&options, &program, &args[1..]),
        Command::Attach { dir } => daemon::attach(&dir),
        Command::Serve(options) => block_on(daemon::serve(options, program)),
        Command::Fetch { url } => block_on(host::fetch(&url)),
        Command::Sweep { job, host, keep_volumes } => block_on(executor::docker::sweep(job, host, keep_volumes)),
        Command::Trial(trial) => trial.run(),
        Command::Task => return task::main(),
        Command::Tasks => block_on(task::relay::serve(&program)),
    };
    result
        .inspect_err(|error| eprintln!("spotrunner-agent: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// One thread is enough, and hundreds of agents may share the manager's host.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
