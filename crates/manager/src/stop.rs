//! When a manager that was told to stop may exit.

use std::time::Duration;

use spotrunner_config::Settings;
use spotrunner_pool::{Removal, State};
use tokio::time::Instant;
use tracing::warn;

use crate::{builders::Builders, jobs::Jobs, runners::Runners};

/// How long `Terminate` waits for open job requests, each of which may be bringing a job.
const REQUEST_GRACE: Duration = Duration::from_secs(5);

pub struct Stop {
    pub waits_for_jobs: bool,
    since: Instant,
    /// When nothing but the deleting of idle builders was left to wait for.
    draining_since: Option<Instant>,
}

impl Stop {
    pub fn new(waits_for_jobs: bool) -> Self {
        Self { waits_for_jobs, since: Instant::now(), draining_since: None }
    }

    pub fn is_over(&mut self, settings: &Settings, runners: &Runners, jobs: &Jobs, builders: &Builders) -> bool {
        let hopeful = runners.hopeful_requests();
        let is_waiting = match self.waits_for_jobs {
            // A request that looks held may be one that a slow GitLab is finding a job for.
            true => runners.open_requests() > 0 || jobs.iter().len() > 0,
            false => hopeful > 0 && self.since.elapsed() < REQUEST_GRACE,
        };
        if is_waiting {
            return false;
        }
        if hopeful > 0 && self.draining_since.is_none() {
            warn!(
                "GitLab has not answered a job request in time. If it has handed over a job, it will fail that for lack of updates"
            );
        }
        let is_deleting = builders.iter().any(|builder| builder.planned_state() == State::Deleting(Removal::Asked));
        // A deleted or cleaned-up builder that nobody tends would keep running, or keep a job's secrets.
        let is_settling = builders.iter().any(|builder| builder.planned_state() == State::Settling);
        let drains_a_pool = runners.iter().flat_map(|runner| &runner.config.pool).any(|pool| pool.shutdown_drain);
        let is_worth_waiting =
            (settings.shutdown_drain || drains_a_pool || self.waits_for_jobs) && (is_deleting || is_settling);
        !is_worth_waiting || self.draining_since.get_or_insert_with(Instant::now).elapsed() >= settings.shutdown_timeout
    }
}
