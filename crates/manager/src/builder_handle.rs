//! What the loop, a builder's task and its jobs' supervisors share about that builder.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, atomic::AtomicBool};

use chrono::{DateTime, Utc};
use spotrunner_config::Runner;
use spotrunner_protocol::RunId;
use spotrunner_store::{BuilderEnd, Claim, EndKind};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct BuilderHandle {
    end: OnceLock<BuilderEnd>,
    has_ended: CancellationToken,
    pub stored: CancellationToken,
    pub release: Notify,
    /// Its default disk takes quota that another builder needs.
    pub must_yield_disk: AtomicBool,
    /// The builder's own task has a connection to it.
    pub is_answering: AtomicBool,
    /// Those that the agent has yet to answer.
    releases: Mutex<Vec<Release>>,
    pub pull_list: watch::Sender<Option<Arc<PullList>>>,
}

/// An attempt that the agent is to clean up after.
#[derive(Clone, Copy, PartialEq)]
pub struct Release {
    pub claim: Claim,
    /// Unknown only for one slot, if the record is of the first release or has fallen behind.
    pub run: Option<RunId>,
}

/// What an idle builder is to pull. The runner has the registry credentials.
pub struct PullList {
    pub runner: Arc<Runner>,
    pub images: Vec<String>,
}

impl BuilderHandle {
    pub fn new(end: Option<BuilderEnd>) -> Self {
        let handle = Self::default();
        if let Some(end) = end {
            handle.end_with(end);
            handle.note_stored();
        }
        handle
    }

    /// Anyone may end a builder, which leads to its deletion. The first cause stands.
    pub fn end_with(&self, end: BuilderEnd) -> &BuilderEnd {
        let first = self.end.get_or_init(|| end);
        self.has_ended.cancel();
        first
    }

    pub fn end(&self, kind: EndKind, cause: impl Into<String>, at: DateTime<Utc>) {
        self.end_with(BuilderEnd::new(kind, cause, at));
    }

    pub fn ending(&self) -> Option<&BuilderEnd> {
        self.end.get()
    }

    pub async fn ended(&self) -> BuilderEnd {
        self.has_ended.cancelled().await;
        self.end.wait().clone()
    }

    /// No later start will take the builder for one in service.
    pub fn note_stored(&self) {
        self.stored.cancel();
    }

    pub fn ask_release(&self, release: Release) {
        self.releases().push(release);
        self.release.notify_one();
    }

    pub fn releases(&self) -> MutexGuard<'_, Vec<Release>> {
        self.releases.lock().expect("nothing panics under this lock")
    }

    pub fn ask_to_pull(&self, pull_list: Arc<PullList>) {
        self.pull_list.send_replace(Some(pull_list));
    }
}

/// What an agent's `GoingDown` means. The time is the manager's, since the agent is not trusted.
pub fn going_down(preempted: bool, at: DateTime<Utc>) -> BuilderEnd {
    match preempted {
        true => BuilderEnd::new(EndKind::Preempted, "was preempted", at),
        false => BuilderEnd::new(EndKind::Vanished, "was shut down", at),
    }
}
