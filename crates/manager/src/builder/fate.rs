//! What the loop, a builder's task and its job's supervisor share about that builder.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use chrono::{DateTime, Utc};
use spotrunner_protocol::{RunId, ToAgent};
use spotrunner_store::{Loss, LossKind};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::warming::Wish;

#[derive(Default)]
pub struct Fate {
    loss: OnceLock<Loss>,
    lost: CancellationToken,
    pub(super) stored: CancellationToken,
    pub(super) release: Notify,
    /// Unknown if its job was gone before this process began.
    released_run: Mutex<Option<RunId>>,
    pub(super) wish: watch::Sender<Option<Arc<Wish>>>,
    pub(super) delete_is_failing: AtomicBool,
}

impl Fate {
    pub fn new(loss: Option<Loss>) -> Self {
        let fate = Self::default();
        if let Some(loss) = loss {
            fate.seal(loss);
            fate.note_stored();
        }
        fate
    }

    /// Anyone may end a builder, which leads to its deletion. The first cause stands.
    pub fn seal(&self, loss: Loss) -> &Loss {
        let first = self.loss.get_or_init(|| loss);
        self.lost.cancel();
        first
    }

    pub fn lose(&self, kind: LossKind, cause: impl Into<String>, at: DateTime<Utc>) {
        self.seal(Loss { kind, cause: cause.into(), at });
    }

    pub fn loss(&self) -> Option<&Loss> {
        self.loss.get()
    }

    pub async fn lost(&self) -> Loss {
        self.lost.cancelled().await;
        self.loss.wait().clone()
    }

    /// No later start will take the builder for one in service.
    pub fn note_stored(&self) {
        self.stored.cancel();
    }

    pub fn ask_release(&self, run: Option<RunId>) {
        *self.released_run.lock().expect("nothing panics under this lock") = run;
        self.release.notify_one();
    }

    pub(super) fn release_order(&self) -> ToAgent {
        ToAgent::Release { run: *self.released_run.lock().expect("nothing panics under this lock") }
    }

    pub fn ask_to_pull(&self, wish: Arc<Wish>) {
        self.wish.send_replace(Some(wish));
    }

    pub fn is_delete_failing(&self) -> bool {
        self.delete_is_failing.load(Ordering::Relaxed)
    }
}

/// What an agent's `GoingDown` means. The time is the manager's, since the agent's word is not trusted.
pub fn going_down(preempted: bool, at: DateTime<Utc>) -> Loss {
    match preempted {
        true => Loss { kind: LossKind::Preempted, cause: "was preempted".into(), at },
        false => Loss { kind: LossKind::Vanished, cause: "was shut down".into(), at },
    }
}
