//! The outside world as the manager's tasks reach it. A simulation swaps every part.

use std::{
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use chrono::{DateTime, Utc};
use tracing::error;

use super::{Health, Identity};
use crate::{
    backoff::Backoff,
    cloud::{CacheSigner, Paced},
    gitlab::GitLab,
    link::Hosts,
    metrics::Metrics,
    store::{Store, StoreError, Table},
};

pub struct Services {
    pub store: Store,
    pub cloud: Paced,
    pub signer: CacheSigner,
    pub gitlab: Arc<dyn GitLab>,
    pub hosts: Arc<dyn Hosts>,
    /// The wall clock, which may jump. Deadlines within one process use Tokio's.
    pub clock: Box<dyn Fn() -> DateTime<Utc> + Send + Sync>,
    pub random: Mutex<fastrand::Rng>,
    pub identity: Identity,
    pub working_directory: PathBuf,
    pub metrics: Metrics,
    pub health: Arc<Health>,
    pub disk_is_failing: AtomicBool,
    /// Each task that waits for a VM's port holds a clone, so that the count of clones is theirs.
    pub knockers: Arc<()>,
}

impl Services {
    pub(super) fn now(&self) -> DateTime<Utc> {
        (self.clock)()
    }

    /// Zero if the moment has passed.
    pub(super) fn until(&self, moment: DateTime<Utc>) -> Duration {
        (moment - self.now()).to_std().unwrap_or_default()
    }

    pub(super) fn since(&self, moment: DateTime<Utc>) -> Duration {
        (self.now() - moment).to_std().unwrap_or_default()
    }

    pub(super) fn random(&self) -> fastrand::Rng {
        self.random.lock().expect("nothing panics under this lock").fork()
    }

    pub(super) fn backoff(&self, first_millis: u64, longest_seconds: u64) -> Backoff {
        Backoff::new(Duration::from_millis(first_millis), Duration::from_secs(longest_seconds), self.random())
    }

    /// Every write's result passes through here, so that one failure stops the taking of jobs.
    pub(super) fn written<T>(&self, result: Result<T, StoreError>) -> Option<T> {
        if let Err(error) = &result
            && !self.disk_is_failing.swap(true, Ordering::Relaxed)
        {
            error!(folder = %self.store.folder().display(), %error, "Taking no new jobs: the state folder's disk is full or failing");
        }
        result.ok()
    }

    /// Whether another job could be stored.
    pub(super) fn check_disk(&self) -> bool {
        if self.written(self.store.check_space()).is_none() {
            return false;
        }
        if self.disk_is_failing.load(Ordering::Relaxed)
            && self.store.put(Table::Facts, "write_check", &self.now()).is_ok()
        {
            self.disk_is_failing.store(false, Ordering::Relaxed);
            tracing::info!("The state folder can be written again");
        }
        !self.disk_is_failing.load(Ordering::Relaxed)
    }
}
