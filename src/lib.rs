//! The code behind the `spotrunner` and `spotrunner-agent` programs. It is not a library to build on.

// `cargo fuzz` sets this. Its instrumented build is slow, so it leaves out the parts that no target reaches.
#![cfg_attr(fuzzing, allow(unused))]

mod agent;
mod backoff;
mod briefing;
#[cfg(not(fuzzing))]
mod cli;
#[cfg(not(fuzzing))]
mod cloud;
#[cfg(not(fuzzing))]
mod config;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(not(fuzzing))]
mod gitlab;
#[cfg(not(fuzzing))]
mod http;
mod job;
#[cfg(not(fuzzing))]
mod link;
#[cfg(not(fuzzing))]
mod manager;
#[cfg(feature = "sandbox")]
#[doc(hidden)]
pub mod measured;
#[cfg(not(fuzzing))]
mod metrics;
mod name_service;
mod pool;
mod protocol;
#[cfg(not(fuzzing))]
mod registration;
#[cfg(feature = "sandbox")]
#[doc(hidden)]
pub mod sandbox;
mod simulate;
#[cfg(not(fuzzing))]
mod status;
#[cfg(not(fuzzing))]
mod store;

use std::{ffi::OsString, process::ExitCode};

#[cfg(not(fuzzing))]
pub fn main() -> ExitCode {
    name_service::use_built_in_sources();
    cli::main()
}

/// `args` leaves out the program's name.
#[cfg(not(fuzzing))]
pub fn agent_main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    name_service::use_built_in_sources();
    agent::main(args)
}
