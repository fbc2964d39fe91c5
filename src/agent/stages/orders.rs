//! What the manager has allowed or demanded, and what the job is waiting to be allowed.

use tokio::sync::watch;

use crate::{
    agent::fault::Fault,
    protocol::{Cancel, Grant},
};

#[derive(Default)]
pub struct Orders {
    pub asked: watch::Sender<Option<Grant>>,
    granted: watch::Sender<Vec<Grant>>,
    canceled: watch::Sender<Option<Cancel>>,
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
