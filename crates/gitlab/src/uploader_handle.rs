//! What a job's supervisor and its uploader share.

use std::sync::{
    Arc, Mutex, MutexGuard, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use spotrunner_job::Outcome;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct UploaderHandle {
    pub(crate) ending: OnceLock<Ending>,
    pub(crate) ended: CancellationToken,
    pub(crate) urgent: Notify,
    /// Wakes the keep-alives.
    pub(crate) confirmation_wanted: Notify,
    is_asked: AtomicBool,
    pub(crate) is_unwatched: AtomicBool,
    pub(crate) delivery: Arc<LogDelivery>,
    stands: CancellationToken,
    /// GitLab wants the job stopped gracefully.
    pub canceling: CancellationToken,
    /// GitLab accepts nothing more for the job.
    pub over: CancellationToken,
}

pub(crate) struct Ending {
    pub outcome: Outcome,
    pub is_log_intact: bool,
}

/// Whether a job's log gets through, for the operator.
#[derive(Default)]
pub struct LogDelivery(Mutex<Option<Box<LogFault>>>);

#[derive(Clone)]
pub struct LogFault {
    pub since: Instant,
    pub cause: String,
    /// The result was sent without the log's end.
    pub is_final: bool,
}

impl LogDelivery {
    pub fn fault(&self) -> Option<LogFault> {
        self.lock().as_deref().cloned()
    }

    pub(crate) fn fails(&self, cause: String) {
        let mut fault = self.lock();
        let since = fault.as_ref().map_or_else(Instant::now, |fault| fault.since);
        *fault = Some(Box::new(LogFault { since, cause, is_final: false }));
    }

    pub(crate) fn is_given_up(&self) {
        self.lock().iter_mut().for_each(|fault| fault.is_final = true);
    }

    pub(crate) fn flows(&self) {
        *self.lock() = None;
    }

    fn lock(&self) -> MutexGuard<'_, Option<Box<LogFault>>> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

impl UploaderHandle {
    pub fn reporting_to(delivery: Arc<LogDelivery>) -> Self {
        Self { delivery, ..Self::default() }
    }

    /// Sends the log now rather than at the next interval.
    pub fn flush(&self) {
        self.urgent.notify_one();
    }

    /// GitLab asks for the log every few seconds only while the job's page is open.
    pub fn is_watched(&self) -> bool {
        !self.is_unwatched.load(Ordering::Relaxed)
    }

    /// The log must be complete. It is not intact if lost bytes, which GitLab may have, were made up for.
    pub fn finish(&self, outcome: Outcome, is_log_intact: bool) {
        self.ending.get_or_init(|| Ending { outcome, is_log_intact });
        self.ended.cancel();
        self.flush();
    }

    /// GitLab has told this process how the job stands.
    pub fn confirm(&self) {
        self.stands.cancel();
    }

    /// Has GitLab asked if need be. Never returns for a job that is over; `canceling` is up to date when it does.
    pub async fn confirmed(&self) {
        if !self.stands.is_cancelled() && !self.is_asked.swap(true, Ordering::Relaxed) {
            self.confirmation_wanted.notify_one();
        }
        self.stands.cancelled().await;
    }

    pub(crate) fn awaits_confirmation(&self) -> bool {
        self.is_asked.load(Ordering::Relaxed) && !self.stands.is_cancelled()
    }
}
