//! Keeps a failed job's containers and files, for someone to look into.

use std::time::Duration;

use spotrunner_job::Failure;
use spotrunner_protocol::Cancel;
use tokio::time::timeout;

use super::{CHORE_LIMIT, Stages};
use crate::{fault::Fault, log::LogWriter};

/// The manager ends a hold. This is for one that has gone.
const MARGIN: Duration = Duration::from_secs(120);

impl Stages {
    pub fn is_held(&self) -> bool {
        self.held_for.is_some()
    }

    /// Returns for how long, if the job is held.
    pub(super) async fn hold(&mut self, result: &Result<(), Fault>) -> Option<Duration> {
        let (span, fault) = self.context.assignment.hold.zip(result.as_ref().err())?;
        let is_scripts_failure = self.script_began && matches!(fault.reason, Failure::Script | Failure::Timeout);
        let is_ended = self.orders.is_canceled(Cancel::Graceful) || self.orders.breakdown().is_some();
        if !is_scripts_failure || is_ended || self.is_outgrown(fault) || self.notice.is_going_down().await {
            return None;
        }
        if let Err(error) = timeout(CHORE_LIMIT, self.executor.hold()).await.unwrap_or_else(|late| Err(late.into())) {
            self.log.warning(format_args!("The job's container cannot be held: {error:#}"));
            return None;
        }
        let (seconds, id) = (span.as_secs(), self.context.job.payload.id);
        let time = if seconds % 60 == 0 { format!("{} min", seconds / 60) } else { format!("{seconds} s") };
        let way_in = format!("To enter it, run on the runner's manager: spotrunner machine ssh --job {id}");
        self.log.last_line(|log| log.notice(format_args!("The job's container is held for up to {time}. {way_in}")));
        Some(span)
    }

    pub(super) async fn end_hold(&mut self) {
        let Some(span) = self.held_for.take() else { return };
        let _ = timeout(span + MARGIN, self.orders.canceled(Cancel::Abort)).await;
        self.clean_up().await;
    }
}
