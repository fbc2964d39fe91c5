//! What a job used, what a machine type has, and the rule that matches the two. No I/O, no clock.

mod course;
mod machine;
mod proposal;
mod rule;
mod run;
mod sizes;
#[cfg(test)]
mod tests;
mod usage;

pub use course::Course;
pub use machine::{Machine, RESERVED_MIB};
pub use proposal::propose;
pub use rule::{Choice, RUNS_KEPT, RUNS_NEEDED, Reason, choose};
pub use run::{Run, RunEnd, job_name};
pub use sizes::{AUTO, DEFAULT, Size, Sizes, Wish};
pub use usage::{Measures, MemoryLimit, Usage};
