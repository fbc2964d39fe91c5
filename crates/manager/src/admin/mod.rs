//! What an operator sees of the manager, and may change.

mod activity;
mod change;
mod control;
mod event_keeping;
mod job_problems;
mod problems;
mod report;
mod snapshot;

use std::time::Duration;

pub use activity::Activity;
pub use change::{AdminError, Change, Scope, Steering};
use chrono::{DateTime, Utc};
pub use control::{Command, Control};
pub use event_keeping::EventKeeper;
pub use snapshot::Snapshot;

use crate::{Services, builders::Builders, jobs::Jobs, overrides::Overrides, runners::Runners};

/// A read-only look at the loop's tables. The API, the page, the gauges and the probes all derive from it.
pub struct View<'a> {
    pub services: &'a Services,
    pub runners: &'a Runners,
    pub jobs: &'a Jobs,
    pub builders: &'a Builders,
    pub overrides: &'a Overrides,
    pub activity: &'a Activity,
    pub concurrent: u32,
    pub queue_warning: Duration,
    pub zone: &'static str,
    pub is_stopping: bool,
    pub disk_has_room: bool,
    pub started_at: DateTime<Utc>,
}
