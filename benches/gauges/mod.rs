//! What the benchmarks of whole programs confine them in, read off them, and wait for them with.

// Each benchmark uses its own part.
#![allow(dead_code, unused_imports)]

mod cgroup;
mod patience;
mod process;

pub use cgroup::{Cgroup, Limits};
pub use patience::{catch_interruptions, hold, until};
pub use process::Process;

pub const MB: f64 = 1e6;

/// Of an even number, the upper one.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
