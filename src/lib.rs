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
mod metrics;
mod pool;
mod protocol;
#[cfg(feature = "sandbox")]
#[doc(hidden)]
pub mod sandbox;
mod status;
mod store;

pub use agent::main as agent_main;
pub use cli::main;
