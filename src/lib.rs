//! The code behind the `spotrunner` and `spotrunner-agent` programs. It is not a library to build on.

mod briefing;
mod cli;
mod cloud;
mod config;
mod gitlab;
mod job;
mod pool;
mod protocol;
#[cfg(feature = "sandbox")]
#[doc(hidden)]
pub mod sandbox;

pub use cli::main;
