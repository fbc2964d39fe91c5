//! What the manager has allowed or demanded, and what the job is waiting to be allowed.

use spotrunner_job::Failure;
use spotrunner_protocol::{Cancel, Grant};
use tokio::sync::watch;

use crate::fault::Fault;

#[derive(Default)]
pub struct Orders {
    pub asked: watch::Sender<Option<Grant>>,
    granted: watch::Sender<Vec<Grant>>,
    canceled: watch::Sender<Option<Cancel>>,
    /// Why the job cannot go on here, through no fault of its own.
    breakdown: watch::Sender<Option<String>>,
}

impl Orders {
    pub fn grant(&self, grant: Grant) {
        self.granted.send_if_modified(|granted| {
            let is_new = !granted.contains(&grant);
            granted.extend(is_new.then_some(grant));
            is_new
        });
    }

    pub fn cancel(&self, how: Cancel) {
        self.canceled.send_modify(|canceled| *canceled = (*canceled).max(Some(how)));
    }

    /// Ends the job as a system failure. The first cause stands.
    pub fn give_up(&self, cause: &str) {
        self.breakdown.send_modify(|known| _ = known.get_or_insert_with(|| cause.into()));
    }

    pub(super) fn breakdown(&self) -> Option<Fault> {
        self.breakdown.borrow().as_ref().map(|cause| Fault::new(Failure::System, cause))
    }

    pub(super) async fn broken_down(&self) -> Fault {
        self.breakdown.subscribe().wait_for(Option::is_some).await.ok();
        self.breakdown().expect("a breakdown is never taken back")
    }

    pub(super) async fn permission(&self, grant: Grant) -> Result<(), Fault> {
        struct Asking<'a>(&'a Orders);
        impl Drop for Asking<'_> {
            fn drop(&mut self) {
                self.0.asked.send_replace(None);
            }
        }
        let _asking = Asking(self);
        self.asked.send_replace(Some(grant));
        self.granted.subscribe().wait_for(|granted| granted.contains(&grant)).await.ok();
        Ok(())
    }

    pub(super) fn is_canceled(&self, at_least: Cancel) -> bool {
        *self.canceled.borrow() >= Some(at_least)
    }

    pub(super) async fn canceled(&self, at_least: Cancel) {
        self.canceled.subscribe().wait_for(|how| *how >= Some(at_least)).await.ok();
    }
}
