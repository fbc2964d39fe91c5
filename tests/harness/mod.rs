//! Runs the real `spotrunner` program against the fakes.

// Each test binary uses its own part.
#![allow(dead_code, unused_imports)]

pub mod docker;
pub mod https;
mod manager;
pub mod measures;
pub mod qemu;
pub mod registry;
mod subcommand;
mod wait;
mod world;

pub use manager::{Manager, PROGRAM};
pub use spotrunner_sandbox::gitlab::{Endpoint, FakeJob, GitLab, GitLabFault, Record, Status};
pub use subcommand::Ran;
pub use wait::{allow_for_slowness, slowness, wait_for, wait_until, wait_until_within};
pub use world::{TOKEN, World};
