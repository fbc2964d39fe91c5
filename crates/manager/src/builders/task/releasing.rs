//! Has the agent clean up after each job that has left, and follows those orders over one connection.

use std::time::Duration;

use spotrunner_link::{Connection, LinkError};
use spotrunner_protocol::{RunId, ToAgent};
use tokio::time::{Instant, sleep_until};

use super::{BuilderNews, BuilderTask};
use crate::builder_handle::{BuilderHandle, Release};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(300);

/// The orders that have been sent and not answered, oldest first, with their deadlines.
#[derive(Default)]
pub(super) struct Releasing(Vec<(Release, Instant)>);

impl Releasing {
    pub async fn send_new(&mut self, handle: &BuilderHandle, connection: &mut Connection) -> Result<(), LinkError> {
        let mut new = handle.releases().clone();
        new.retain(|release| self.0.iter().all(|(sent, _)| sent != release));
        for release in new {
            connection.send(ToAgent::Release { run: release.run }).await?;
            self.0.push((release, Instant::now() + RELEASE_TIMEOUT));
        }
        Ok(())
    }

    pub fn oldest(&self) -> Option<Release> {
        self.0.first().map(|(release, _)| *release)
    }

    pub fn of_run(&self, run: RunId) -> Option<Release> {
        self.0.iter().map(|(release, _)| *release).find(|release| release.run == Some(run))
    }

    pub async fn overdue(&self) -> Option<Release> {
        let (release, deadline) = self.0.first()?;
        sleep_until(*deadline).await;
        Some(*release)
    }
}

impl BuilderTask {
    /// `unfit` is told first, so that the slot never looks free.
    pub(super) async fn finish_release(&self, releasing: &mut Releasing, release: Release, unfit: Option<String>) {
        releasing.0.retain(|(sent, _)| *sent != release);
        self.handle.releases().retain(|open| *open != release);
        if let Some(cause) = unfit {
            self.tell(BuilderNews::Unfit(cause)).await;
        }
        self.tell(BuilderNews::Released(release.claim)).await;
    }
}
