//! The private parts that `benches/` measures or has to speak to.

pub mod archiver;
pub mod download;
pub mod masker;
pub mod planner;
pub mod protocol;
