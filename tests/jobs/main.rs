//! What a job can observe, through the real manager and agent, with real shells, git and Docker.

mod artifacts;
mod caches;
mod containerd_store;
mod docker_in_docker;
mod docker_settings;
mod docker_trouble;
mod early_start;
mod endings;
mod git;
#[path = "../harness/mod.rs"]
mod harness;
mod images;
mod measures;
mod neighbours;
mod notice;
mod outages;
mod peer;
mod pulls;
mod refusals;
mod runner;
mod scripts;
mod second_engine;
mod secrets;
mod selftest;
mod services;
mod setbacks;
mod slots;
mod variables;
mod wire;
