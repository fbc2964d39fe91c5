//! What `--boot` tries on a builder once it is ready.

mod cache;
mod disk;
mod job;
mod network;
pub mod preemption;

pub use cache::TrialCache;
use job::Job;
pub use job::Jobs;
use url::Url;

use super::report::{Finding, Status};

const MAKE_COMMIT: &str = "git init --quiet probe && cd probe && git -c user.name=doctor -c user.email=doctor@localhost commit --quiet --allow-empty --message probe";

impl Jobs<'_> {
    pub async fn try_all(
        &mut self,
        download: Option<&Url>,
        cache: Option<&TrialCache<'_>>,
        tell: &mut dyn FnMut(Finding),
    ) {
        let first = self.try_git().await;
        let has_failed = first.status == Status::Failed;
        tell(first);
        if has_failed {
            return;
        }
        if self.has_docker() {
            tell(self.try_service().await);
        }
        self.try_network(download).await.into_iter().for_each(&mut *tell);
        match cache {
            Some(cache) => tell(cache.try_on(self).await),
            None if download.is_some() => {}
            None => {
                tell(Finding::warning("download", "not tried, since the runner has no bucket for caches").fix(
                    "Name a file of some megabytes with --download URL. A wrong MTU shows only in large transfers",
                ))
            }
        }
        tell(self.try_disk().await);
    }

    async fn try_git(&mut self) -> Finding {
        let script = [MAKE_COMMIT, "say git git --version"].map(String::from).into();
        let ran = self.run(Job { script, ..Default::default() }).await;
        let (image, fix) = match self.runner.job.docker {
            Some(_) => {
                (self.image(), "helper_image needs sh and git. Check the rest of [runners.docker] against the log")
            }
            None => {
                ("the builder's shell".into(), "The template's image needs git, and the shell that the runner names")
            }
        };
        match ran.said("git") {
            Ok(git) => ran.timed(Finding::ok("job", format!("the agent and {git} work in {image}"))),
            Err(cause) => {
                ran.with_log(Finding::failed("job", format!("a trial job in {image} failed: {cause}"))).fix(fix)
            }
        }
    }
}
