//! Replays a history of jobs through the pool's own planner, and searches it for cheaper settings. No I/O, no clock.

mod docker_machine;
mod engine;
mod outcome;
mod queue;
mod reading;
mod replayed_pool;
mod setup;
mod sizing;
#[cfg(test)]
mod tests;
mod trace;
mod tune;

pub use engine::{ReplayError, replay};
pub use outcome::{Bound, Figures, Outcome, Slice, Timeline};
pub use reading::{LARGEST_FILE, read, too_large};
pub use setup::{Conditions, PoolSetup, Rules, Setup};
pub use trace::{MOST_JOBS, Trace, TraceError, TracedJob};
pub use tune::{
    Advice, Cycle, Finding, Forecast, Measure, Pair, Question, Stage, TOLERANCE, Target, Trial, Verdict, tune,
};

/// A span, or a moment counted from the Unix epoch. A replay does too much arithmetic for calendar dates.
pub type Millis = i64;

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;

pub fn date_of(moment: Millis) -> chrono::DateTime<chrono::Utc> {
    chrono::DateTime::from_timestamp_millis(moment).unwrap_or_default()
}

pub fn millis(span: std::time::Duration) -> Millis {
    span.as_millis() as Millis
}
