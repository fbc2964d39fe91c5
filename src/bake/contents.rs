//! The container images that go into a bake, and what the builder is told to do to its disk.

use std::{collections::HashSet, path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use spotrunner_config::Runner;
use spotrunner_job::{ImageName, PullPolicy, WantedImage};
use spotrunner_job_setup::runners_login;
use spotrunner_link::{Connection, Link};
use spotrunner_manager::most_used_images;
use spotrunner_protocol::{Frame, FromAgent, ToAgent};
use tokio::time::{Instant, timeout};

use super::{in_gibibytes, say, warn};

const MOST_IMAGES: usize = 50;
const PULL_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// It waits for the VM's start-up scripts.
const SCRUB_TIMEOUT: Duration = Duration::from_secs(20 * 60);

pub struct Contents {
    names: Vec<String>,
    /// The operator has named them, so none may be left out.
    are_required: bool,
}

pub fn image_name(text: &str) -> Result<String, &'static str> {
    match ImageName::new(text).is_plain() {
        true => Ok(text.into()),
        false => Err("write one image's name, such as node:22, and repeat --image for more"),
    }
}

pub fn check_count(names: &[String]) -> anyhow::Result<()> {
    ensure!(names.len() <= MOST_IMAGES, "--image may be given at most {MOST_IMAGES} times");
    Ok(())
}

impl Contents {
    pub fn choose(runner: &Runner, named: &[String], state: &Path) -> anyhow::Result<Self> {
        if !named.is_empty() {
            let mut seen = HashSet::new();
            let names = named.iter().filter(|name| seen.insert(*name)).cloned().collect();
            return Ok(Self { names, are_required: true });
        }
        let mut names = most_used_images(state, &runner.id).with_context(|| {
            format!(
                "cannot read its most used images in {}. Run this as that folder's owner, or give --image",
                state.display()
            )
        })?;
        let docker = runner.job.docker.as_ref().filter(|docker| docker.pull_policy != [PullPolicy::Never]);
        if names.is_empty() {
            names.extend(docker.and_then(|docker| image_name(docker.image.as_ref()?).ok()));
            say(format!("{} has no image that jobs have used twice, so only the runner's own is baked", runner.id));
        }
        Ok(Self { names: docker.map_or_else(Vec::new, |_| names), are_required: false })
    }

    /// Pulls the images, and then takes all that is the VM's own off its disk. Returns those that it has.
    pub async fn put_on(&self, link: &dyn Link, runner: &Runner, has_more_disks: bool) -> anyhow::Result<Vec<String>> {
        let (mut connection, mut pulled) = (Connection::open(link).await?, Vec::new());
        for name in &self.names {
            let (login, troubles) = runners_login(&runner.job, name).await;
            troubles.iter().for_each(warn);
            let (image, began) = (WantedImage { name: name.clone(), login }, Instant::now());
            say(format!("Pulling {name}"));
            let answer = ask(&mut connection, ToAgent::Pull { image }, PULL_TIMEOUT).await;
            match answer.with_context(|| format!("pulling {name}"))? {
                FromAgent::Pulled { result: Ok(bytes), .. } => {
                    say(format!("  {} in {} s", in_gibibytes(bytes), began.elapsed().as_secs()));
                    pulled.push(name.clone());
                }
                // A bake without it would take the place of one that has it.
                FromAgent::Pulled { result: Err(why), may_pass, .. }
                    if self.are_required || may_pass || !troubles.is_empty() =>
                {
                    bail!("{name} cannot be baked: {why}")
                }
                FromAgent::Pulled { result: Err(why), .. } => say(format!("  left out: {why}")),
                _ => bail!("the agent did not say whether it has pulled {name}"),
            }
        }
        say("Removing the builder's keys, users and ids from its disk");
        match ask(&mut connection, ToAgent::Scrub { has_more_disks }, SCRUB_TIMEOUT)
            .await
            .context("cleaning the disk")?
        {
            FromAgent::Ready => Ok(pulled),
            FromAgent::NotReady { cause, .. } => bail!("no image is made, since the disk cannot be cleaned: {cause}"),
            _ => bail!("the agent did not say whether the disk is clean"),
        }
    }
}

/// The builder's own task hears of its end too, and says more about it.
async fn ask(connection: &mut Connection, request: ToAgent, patience: Duration) -> anyhow::Result<FromAgent> {
    connection.send(request).await?;
    let answer = async {
        loop {
            match connection.next().await? {
                Frame::Message(FromAgent::Preempting | FromAgent::GoingDown { .. } | FromAgent::Sick { .. }) => {}
                Frame::Message(answer) => return Ok(answer),
                Frame::Log { .. } => bail!("the agent sent a job's log"),
            }
        }
    };
    timeout(patience, answer).await.with_context(|| format!("not done in {} minutes", patience.as_secs() / 60))?
}
