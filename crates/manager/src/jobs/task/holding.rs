//! How long a failed job may keep its builder.

use std::time::Duration;

use spotrunner_config::Runner;
use spotrunner_job::{HOLD_VARIABLE, parse_duration};
use spotrunner_status::span;

use super::{attempt::Host, supervisor::Supervisor};
use crate::event::JobNews;

impl Supervisor<'_> {
    /// The time, and a warning for the job's log if that is not what the job asks for.
    pub(super) fn hold_under(&self, runner: &Runner) -> (Option<Duration>, Option<String>) {
        let (asked, most) = (self.job.ticket.hold.trim(), runner.max_hold);
        let (hold, warning) = match parse_duration(asked) {
            _ if asked.is_empty() => return (None, None),
            None => (None, "has no effect, since it is no duration. Write one such as 15m".into()),
            Some(Duration::ZERO) => return (None, None),
            Some(_) if most.is_zero() => (None, "has no effect, since this runner has no `max_hold`".into()),
            Some(hold) if hold <= most => return (Some(hold), None),
            Some(_) => (Some(most), format!("is cut to this runner's `max_hold` of {}", span(most.as_secs() as i64))),
        };
        (hold, Some(format!("{HOLD_VARIABLE} {warning}")))
    }

    /// The agent's word counts only for a job that may be held.
    pub(super) async fn pass_on_hold(&mut self, host: &Host) {
        let hold = host.runner.as_ref().filter(|_| self.is_held).and_then(|runner| self.hold_under(runner).0);
        if let Some((hold, builder)) = hold.zip(self.builder()) {
            self.tell(JobNews::Held(builder, self.journal.services.now() + hold)).await;
        }
    }
}
