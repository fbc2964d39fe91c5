//! The real daemon, driven from outside.

#[path = "../harness/mod.rs"]
mod harness;
