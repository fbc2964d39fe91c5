//! One file for each table of `config.toml`, or group of keys in one.

pub(crate) mod accounting;
pub(crate) mod autoscaler;
mod autoscaler_policies;
pub(crate) mod cache;
mod connector;
mod container_optimized;
pub(crate) mod credentials;
pub(crate) mod docker;
pub(crate) mod global;
mod image;
mod instance_group;
pub(crate) mod job;
pub(crate) mod key_files;
mod labels;
pub(crate) mod machine;
mod machine_types;
pub(crate) mod mismatches;
pub(crate) mod node;
mod policy;
pub(crate) mod runner;
pub(crate) mod s3;
pub(crate) mod schedule;
pub(crate) mod selections;
pub(crate) mod shape;
mod sizes;
pub(crate) mod takeover;
