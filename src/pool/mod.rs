//! Pool decisions, as pure functions: no I/O, no clock, nothing of Google's.

mod period;
mod policy;
mod schedule;

pub use period::Period;
pub use policy::{Idle, Placement, Policy, Reuse};
pub use schedule::{Schedule, Section};
