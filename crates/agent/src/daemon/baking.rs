//! Readies the builder's disk to become an image.

use std::sync::atomic::Ordering;

use anyhow::{Context, anyhow, bail};
use spotrunner_job::{Failure, PullPolicy, WantedImage};
use spotrunner_protocol::{FromAgent, HostStep};

use super::Agent;
use crate::{
    executor::docker::{Pull, connect},
    host::{UNCONFIRMED, Unfit},
};

impl Agent {
    pub(super) async fn pull_for_image(&self, WantedImage { name, login }: WantedImage) -> FromAgent {
        let mut may_pass = true;
        let pull = async {
            let settings = self.docker.borrow().clone().context("the builder has no Docker")?;
            let pull = Pull { name: &name, policies: &[PullPolicy::Always], platform: None, login: login.as_ref() };
            let (host, docker) = (self.own_host.as_ref().context(UNCONFIRMED)?, connect(&settings).await?);
            let is_new = docker.inspect_image(&name).await.is_err();
            let image = pull.run(&docker, &|line| eprintln!("{line}")).await.map_err(|fault| {
                may_pass = !matches!(fault.reason, Failure::Configuration | Failure::System);
                anyhow!(fault.message)
            })?;
            // What a builder boots with is never pruned.
            if is_new && !host.has_room_to_spare(&docker).await? {
                host.give_back(&docker, &name).await?;
                may_pass = false;
                bail!("it would leave jobs less than half of the disk. Raise google-disk-size");
            }
            Ok(image.size.unwrap_or(0).unsigned_abs())
        };
        let result = pull.await.map_err(|error| self.masked(Unfit::new(HostStep::Scrub, error)).cause);
        FromAgent::Pulled { name, result, may_pass }
    }

    pub(super) async fn scrub(&self, has_more_disks: bool) -> Result<(), Unfit> {
        let _upkeep = self.upkeep.lock().await;
        let refused = |cause| Unfit::new(HostStep::Scrub, cause);
        let host = self.own_host.as_ref().ok_or_else(|| refused(UNCONFIRMED))?;
        let settings = self.docker.borrow().clone().ok_or_else(|| refused("the builder has no Docker"))?;
        if self.working_directory.get().is_some() {
            return Err(refused("the builder has run a job"));
        }
        self.is_scrubbed.store(true, Ordering::Relaxed);
        host.scrub(&settings, has_more_disks).await.map_err(|error| self.masked(Unfit::new(HostStep::Scrub, error)))
    }
}
