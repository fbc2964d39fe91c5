//! What the manager says of itself, in the form that the admin API, the page and the commands share.
//!
//! Doc comments here become the OpenAPI document's descriptions. No field may hold a secret.

mod accounting;
mod builder;
mod cost;
mod diagnosis;
mod event;
mod job;
mod manager;
mod pool;
mod prices;
mod problem;
mod sizes;
mod story;
mod tally;
mod waits;

pub use accounting::{Accounting, PoolSizes};
pub use builder::{Builder, BuilderState, Hold};
pub use cost::{Cost, CostFilter, Grouping, Portion, Split, Unpriced, Usage};
pub use diagnosis::Diagnosis;
pub use event::{Event, EventFilter, EventLevel, EventLog};
pub use job::{Job, JobState};
pub use manager::{Configuration, Drain, DrainState, Sample, Status};
pub use pool::{BuilderCounts, JobCounts, Override, Pool, ScheduledChange, Source, Target};
pub use prices::{Prices, RegionPrices};
pub use problem::{Problem, ProblemKind, Problems};
pub use sizes::{JobSize, Proposal, SizeFilter, SizeReport};
pub use story::{Attempt, Caches, JobStory, Stage};
pub use tally::{Spent, Tally, first_projects};
pub use waits::{RecentWaits, Waits};

/// The word that the JSON has for an enum's value.
pub fn word(value: impl serde::Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|word| word.as_str().map(String::from)).unwrap_or_default()
}

/// A span in at most two units, such as `3m 20s`.
pub fn span(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h {}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d {}h", seconds / 86_400, seconds / 3600 % 24),
    }
}
