//! The code behind the `spotrunner` and `spotrunner-agent` programs. It is not a library to build on.

mod agent;
mod backoff;
mod briefing;
mod cli;
mod cloud;
mod config;
mod gitlab;
mod http;
mod job;
mod link;
mod manager;
#[cfg(feature = "sandbox")]
#[doc(hidden)]
pub mod measured;
mod metrics;
mod name_service;
mod pool;
mod protocol;
mod registration;
#[cfg(feature = "sandbox")]
#[doc(hidden)]
pub mod sandbox;
mod simulate;
mod status;
mod store;

use std::{ffi::OsString, process::ExitCode};

pub fn main() -> ExitCode {
    name_service::use_built_in_sources();
    cli::main()
}

/// `args` leaves out the program's name.
pub fn agent_main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    name_service::use_built_in_sources();
    agent::main(args)
}
