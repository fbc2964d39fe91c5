//! Pulls images while the builder idles, and gets out of the way of a job.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use spotrunner_job::{Job, PullPolicy, WantedImage};
use spotrunner_protocol::RunId;
use tokio::sync::{Mutex, watch};

use super::Agent;
use crate::executor::docker::{Pull, connect};

#[derive(Default)]
pub struct Warming {
    /// Pulled, refused or too large: none is worth a second try. Held while pulling.
    settled: Mutex<BTreeSet<String>>,
    job_images: watch::Sender<BTreeMap<RunId, Vec<String>>>,
}

impl Warming {
    pub fn make_way_for(&self, run: RunId, job: &Job) {
        let names = job.images().into_iter().map(|image| image.name).collect();
        self.job_images.send_modify(|jobs| drop(jobs.insert(run, names)));
    }

    pub fn job_has_left(&self, run: RunId) {
        self.job_images.send_modify(|jobs| drop(jobs.remove(&run)));
    }
}

impl Agent {
    pub(super) fn warm(self: &Arc<Self>, images: Vec<WantedImage>) {
        let agent = self.clone();
        tokio::spawn(async move {
            if let Err(error) = agent.pull_ahead(images).await {
                eprintln!("pulling ahead: {error:#}");
            }
        });
    }

    async fn pull_ahead(&self, images: Vec<WantedImage>) -> anyhow::Result<()> {
        let settings = self.docker.borrow().clone();
        let Some((host, settings)) = self.own_host.as_ref().zip(settings) else { return Ok(()) };
        let (mut settled, mut job_images) = (self.warming.settled.lock().await, self.warming.job_images.subscribe());
        let docker = connect(&settings).await?;
        for WantedImage { name, login } in images {
            if settled.contains(&name) || docker.inspect_image(&name).await.is_ok() {
                continue;
            }
            if !job_images.borrow().is_empty() || !host.has_room_to_spare(&docker).await? {
                break;
            }
            let pull = Pull { name: &name, policies: &[PullPolicy::Always], platform: None, login: login.as_ref() };
            // A job that needs this very image joins the download that is under way.
            let is_in_the_way = |jobs: &BTreeMap<_, Vec<String>>| {
                !jobs.is_empty() && jobs.values().all(|needed| !needed.contains(&name))
            };
            let pulled = tokio::select! {
                pulled = pull.run(&docker, &|line| eprintln!("{line}")) => pulled,
                _ = job_images.wait_for(is_in_the_way) => break,
            };
            match pulled {
                Ok(_) if host.has_room_to_spare(&docker).await? || !job_images.borrow().is_empty() => {}
                Ok(_) => host.give_back(&docker, &name).await?,
                Err(fault) => eprintln!("pulling ahead: {}", fault.message),
            }
            settled.insert(name);
        }
        Ok(())
    }
}
