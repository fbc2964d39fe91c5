//! All that can end a stage early: the job's timeout, the stage's own, a cancel, and a breakdown.

use std::{sync::Arc, time::Duration};

use spotrunner_job::{Failure, Job};
use spotrunner_protocol::Cancel;
use tokio::time::{Instant, sleep_until};

use super::Orders;
use crate::{
    fault::Fault,
    log::{Log, LogWriter},
};

/// A stage's own deadline, and what to say when it passes.
pub type Limit = Option<(Instant, String)>;

pub struct Limits {
    deadline: Instant,
    timeout: String,
    orders: Arc<Orders>,
}

impl Limits {
    pub fn new(time_left: Duration, job: &Job, orders: Arc<Orders>) -> Self {
        let seconds = job.payload.timeout_seconds();
        Self {
            deadline: Instant::now() + time_left,
            timeout: format!("execution took longer than {seconds} seconds"),
            orders,
        }
    }

    pub fn stage(&self, setting: &str, span: Option<Duration>) -> Limit {
        let deadline = Instant::now().checked_add(span?).filter(|deadline| *deadline < self.deadline)?;
        Some((deadline, format!("the stage took longer than the {:?} that {setting} allows", span?)))
    }

    pub fn by_variable(&self, job: &Job, variable: &str, default: Option<Duration>, log: &Log) -> Limit {
        match job.variables.duration(variable).map(|span| span.map(|span| self.stage(variable, Some(span)))) {
            Ok(Some(Some(limit))) => return Some(limit),
            Ok(Some(None)) => log.warning(format_args!("{variable} is ignored: the job has less time than that left")),
            Err(text) => {
                log.warning(format_args!("{variable} is ignored: \"{text}\" is not a duration such as 90s or 1h30m"))
            }
            Ok(None) => {}
        }
        self.stage(variable, default)
    }

    pub fn has_ended(&self, by: Cancel) -> bool {
        Instant::now() >= self.deadline || self.orders.is_canceled(by)
    }

    /// Resolves when a stage must end. `by` is the mildest cancel that ends it.
    pub async fn interruption(&self, limit: &Limit, by: Cancel) -> Fault {
        let (deadline, message) = limit.as_ref().map_or((self.deadline, &self.timeout), |(at, text)| (*at, text));
        tokio::select! {
            biased;
            fault = self.orders.broken_down() => fault,
            () = self.orders.canceled(by) => Fault::new(Failure::Canceled, "canceled"),
            () = sleep_until(deadline) => Fault::new(Failure::Timeout, message),
        }
    }

    pub async fn bound<T>(
        &self,
        limit: &Limit,
        by: Cancel,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        tokio::select! {
            biased;
            cause = self.interruption(limit, by) => Err(cause),
            result = work => result,
        }
    }
}
