//! Ends runs, and says whether the builder is fit for more.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::future::join_all;
use spotrunner_protocol::{Cancel, HostStep, RunId};
use tokio::time::timeout;

use super::{Agent, TEAR_DOWN_LIMIT};
use crate::host::{OwnHost, Unfit};

/// Far more jobs than can pass while one message is delayed.
const RELEASES_REMEMBERED: usize = 1024;
/// With the tear-down's, this stays under the 5 minutes that a manager waits for the answer.
const SHARED_PRUNE_LIMIT: Duration = Duration::from_secs(100);

impl Agent {
    pub(super) async fn release_all(&self, meant: Option<RunId>) -> Result<(), Unfit> {
        let _upkeep = self.upkeep.lock().await;
        if let Some(meant) = meant {
            if self.all_held().iter().any(|run| run.id != meant) && self.was_released(meant) {
                return Ok(());
            }
            self.note_release(meant);
        }
        self.await_end(self.end_all()).await?;
        self.make_room().await
    }

    /// Leaves the run's neighbours alone, and waits for no other release.
    pub(super) async fn release_one(self: &Arc<Self>, id: RunId) -> Result<(), Unfit> {
        self.note_release(id);
        let ended = self.await_end(self.end(id)).await;
        self.forget(id);
        // A repeated release finds no run, and must get the same answer.
        ended.inspect_err(|_| self.untidy.store(true, Ordering::Relaxed))?;
        self.own_host.iter().try_for_each(OwnHost::check_memory)?;
        // A removal cannot be called off, so it goes on past the limit, and keeps jobs from what it removes.
        let agent = self.clone();
        let made_room = timeout(SHARED_PRUNE_LIMIT, tokio::spawn(async move { agent.make_room().await })).await;
        made_room.ok().and_then(Result::ok).ok_or_else(|| Unfit::new(HostStep::Prune, "it took too long"))?
    }

    pub(super) async fn end_all(&self) {
        join_all(self.all_held().iter().map(|run| self.end(run.id))).await;
    }

    pub(super) fn was_released(&self, id: RunId) -> bool {
        self.released.lock().expect("never poisoned").contains(&id)
    }

    async fn end(&self, id: RunId) {
        let Some(run) = self.held(id) else { return };
        run.orders.cancel(Cancel::Abort);
        run.torn_down.cancelled().await;
        self.note_release(id);
        self.forget(id);
    }

    async fn await_end(&self, ending: impl Future<Output = ()>) -> Result<(), Unfit> {
        // Without Docker, the cleaning up would only use up its time.
        let mut sick = self.sick.subscribe();
        let has_ended = tokio::select! {
            biased;
            ended = timeout(TEAR_DOWN_LIMIT, ending) => ended.is_ok(),
            _ = sick.wait_for(Option::is_some) => false,
        };
        if let Some(unfit) = self.sick.borrow().clone() {
            return Err(unfit);
        }
        if !has_ended || self.untidy.load(Ordering::Relaxed) {
            let whose = if self.is_shared() { "a job's" } else { "the last job's" };
            let what = if self.docker.borrow().is_some() { "containers" } else { "containers or processes" };
            return Err(Unfit::new(HostStep::CleanUp, format_args!("{whose} {what} could not all be removed")));
        }
        Ok(())
    }

    async fn make_room(&self) -> Result<(), Unfit> {
        let (Some(host), docker) = (&self.own_host, self.docker.borrow().clone()) else { return Ok(()) };
        host.make_room(docker.as_ref()).await.map_err(|unfit| self.masked(unfit))
    }

    fn note_release(&self, id: RunId) {
        let mut released = self.released.lock().expect("never poisoned");
        released.retain(|known| *known != id);
        released.push_front(id);
        released.truncate(RELEASES_REMEMBERED);
    }

    fn forget(&self, id: RunId) {
        self.runs.lock().expect("never poisoned").remove(&id);
    }
}
