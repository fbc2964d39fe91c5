//! Deletes the VM, for as long as it takes. It is gone only when the cloud says so.

use std::time::Duration;

use spotrunner_cloud::{Cloud, CloudError, Power};
use spotrunner_pool::Removal;
use spotrunner_store::BuilderEnd;
use tokio::time::{Instant, sleep};
use tracing::{error, info};

use super::{BuilderNews, BuilderTask, Existence};

/// How long after its sender gave up a create call may still take effect. A later one makes a stray.
const LATE_CREATE: Duration = Duration::from_secs(120);
const DELETE_TIMEOUT: Duration = Duration::from_secs(600);
const FAILURES_BEFORE_ALARM: u32 = 3;

impl BuilderTask {
    pub(super) async fn remove(&mut self, end: &BuilderEnd) {
        if self.existence == Existence::No {
            return;
        }
        let doubt_ends = Instant::now() + self.services.until(end.at + LATE_CREATE).min(LATE_CREATE);
        let (mut backoff, mut failures) = (self.services.backoff(1000, 60), 0_u32);
        loop {
            match self.delete().await {
                Ok(()) if self.existence == Existence::Maybe && Instant::now() < doubt_ends => {
                    self.tell(BuilderNews::Removal(Removal::Stuck)).await;
                    sleep(Duration::from_secs(10)).await;
                }
                Ok(()) => return info!("Machine removed"),
                Err(error) => {
                    failures += 1;
                    if failures >= FAILURES_BEFORE_ALARM {
                        if failures % 10 == FAILURES_BEFORE_ALARM {
                            error!(%error, failures, "Cannot delete the machine; trying again until it is gone");
                        }
                        self.tell(BuilderNews::DeleteFailing).await;
                        if self.may_stop {
                            self.halt().await;
                        }
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    async fn delete(&mut self) -> Result<(), CloudError> {
        let Some(operation) = self.cloud.delete(&self.vm).await? else { return Ok(()) };
        self.existence = Existence::Yes;
        self.tell(BuilderNews::Removal(Removal::Accepted)).await;
        let late = || CloudError::Unanswered("the delete operation does not end".into());
        self.own_time.timeout(DELETE_TIMEOUT, self.follow(&operation)).await.ok_or_else(late)??
    }

    /// A stopped VM costs little, runs nothing, and leaves its place under `limit` to another.
    async fn halt(&self) {
        let cloud = &self.cloud;
        let removal = match cloud.get(&self.vm).await.map(|vm| vm.map(|vm| vm.power)) {
            Ok(None) if self.existence == Existence::Maybe => Removal::Stuck,
            Ok(None | Some(Power::Stopped)) => {
                self.tell(BuilderNews::Halted).await;
                Removal::Accepted
            }
            _ if self.existence == Existence::Yes && cloud.stop(&self.vm).await.is_ok() => Removal::Accepted,
            _ => Removal::Stuck,
        };
        self.tell(BuilderNews::Removal(removal)).await;
    }
}
