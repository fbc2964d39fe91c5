//! Carries one job's log and final state from the store to GitLab, and brings back a cancel.
//!
//! It keeps nothing durable: after a restart GitLab's 416 says where to go on.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::{Answer, ApiError, GitLab, JobAddress, Update, Verdict};
use crate::{backoff::Backoff, job::Outcome, store::JobLog};

const FIRST_INTERVAL: Duration = Duration::from_secs(3);
/// A quiet job learns of a cancel only from the answer to this.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
const LARGEST_PATCH: u64 = 1024 * 1024;
/// A proxy in front of a restarting GitLab also says 404.
const NOT_FOUND_PATIENCE: Duration = Duration::from_secs(300);
/// GitLab has long since dropped a job that it has not heard of for this long.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// What a job's supervisor and its uploader share.
#[derive(Default)]
pub struct Feed {
    outcome: OnceLock<Outcome>,
    urgent: Notify,
    /// GitLab wants the job stopped gracefully.
    pub canceling: CancellationToken,
    /// GitLab accepts nothing more for the job.
    pub over: CancellationToken,
}

impl Feed {
    /// Sends the log now rather than at the next interval.
    pub fn flush(&self) {
        self.urgent.notify_one();
    }

    /// The log must be complete.
    pub fn finish(&self, outcome: Outcome) {
        self.outcome.get_or_init(|| outcome);
        self.flush();
    }
}

pub struct Uploader<'a> {
    pub gitlab: Arc<dyn GitLab>,
    pub job: JobAddress,
    pub known_failure_reasons: &'a [String],
    pub log: &'a JobLog,
    pub feed: &'a Feed,
}

struct Progress {
    sent: u64,
    interval: Duration,
    last_heard: Instant,
}

enum Next {
    Now,
    AtInterval,
    After(Duration),
    Done,
}

impl Uploader<'_> {
    /// Returns when GitLab has the final state, or wants nothing more.
    pub async fn run(&self, random: fastrand::Rng) {
        // Short at its longest, so that what waited through an outage follows within seconds.
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(4), random);
        let mut progress = Progress { sent: 0, interval: FIRST_INTERVAL, last_heard: Instant::now() };
        let mut failing_since: Option<Instant> = None;
        loop {
            let next = match self.step(&mut progress).await {
                Ok(next) => {
                    if failing_since.take().is_some() {
                        info!("GitLab takes the job's updates again");
                    }
                    backoff.reset();
                    next
                }
                Err(error) => {
                    let since = *failing_since.get_or_insert_with(|| {
                        warn!(%error, "The job's log and result wait on disk");
                        Instant::now()
                    });
                    let patience =
                        if matches!(error, ApiError::NotFound) { NOT_FOUND_PATIENCE } else { DELIVERY_PATIENCE };
                    if since.elapsed() > patience {
                        error!(%error, "Giving up on reporting the job");
                        break;
                    }
                    Next::After(backoff.pause().max(error.retry_after()))
                }
            };
            match next {
                Next::Now => {}
                Next::After(pause) => sleep(pause).await,
                Next::AtInterval => tokio::select! {
                    biased;
                    () = self.feed.urgent.notified() => {}
                    () = sleep_until((Instant::now() + progress.interval).min(progress.last_heard + KEEP_ALIVE)) => {}
                },
                Next::Done => break,
            }
        }
        self.feed.over.cancel();
    }

    async fn step(&self, progress: &mut Progress) -> Result<Next, ApiError> {
        // Read before the log's length, so that a final state never overtakes the last lines.
        let outcome = self.feed.outcome.get();
        let bytes = self.log.read(progress.sent, LARGEST_PATCH).map_err(|e| ApiError::unavailable(e.to_string()))?;
        let size = bytes.len() as u64;
        let answer = match outcome {
            _ if size > 0 => self.gitlab.patch_trace(&self.job, progress.sent, bytes).await?,
            Some(outcome) => self.gitlab.update_job(&self.job, &self.final_update(outcome)).await?,
            None if progress.last_heard.elapsed() < KEEP_ALIVE => return Ok(Next::AtInterval),
            None => self.gitlab.update_job(&self.job, &Update::Running).await?,
        };
        let Answer { verdict, canceling, interval } = answer;
        progress.last_heard = Instant::now();
        progress.interval = interval.unwrap_or(progress.interval);
        if canceling {
            self.feed.canceling.cancel();
        }
        Ok(match verdict {
            Verdict::Over => Next::Done,
            Verdict::Repeat => Next::After(interval.unwrap_or(Duration::from_secs(1))),
            Verdict::ResumeAt(offset) => {
                progress.sent = offset;
                Next::After(Duration::from_millis(300))
            }
            Verdict::Accepted if size == 0 && outcome.is_some() => Next::Done,
            Verdict::Accepted => {
                progress.sent += size;
                if outcome.is_some() || size == LARGEST_PATCH { Next::Now } else { Next::AtInterval }
            }
        })
    }

    fn final_update(&self, outcome: &Outcome) -> Update {
        let (failure_reason, exit_code) = match outcome {
            Outcome::Success => (None, None),
            Outcome::Failed { reason, exit_code } => {
                (Some(reason.gitlab_name(self.known_failure_reasons)), exit_code.filter(|code| *code != 0))
            }
        };
        Update::Final { failure_reason, exit_code, checksum: self.log.checksum(), bytes: self.log.len() }
    }
}
