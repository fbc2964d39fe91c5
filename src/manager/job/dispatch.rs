//! Puts together what a builder is told. The runner token and Google's credentials are not in it.

use std::time::Duration;

use tokio::time::{Instant, timeout};
use tracing::warn;

use super::{attempt::Host, supervisor::Supervisor};
use crate::{
    briefing,
    cloud::{Bucket, CacheOwner},
    gitlab::Server,
    job::Failure,
    protocol::{Assignment, Seat},
    status::ProblemKind,
    store::{JobHost, Slot},
};

pub const RUNNER_IS_GONE: &str = "the runner that took it has been removed from the config";
const SIGNING_TIMEOUT: Duration = Duration::from_secs(30);
/// Covers a builder's clock and an upload that begins at the last moment.
const URL_MARGIN: Duration = Duration::from_secs(600);

impl Supervisor<'_> {
    pub(super) async fn assignment(&mut self, host: &Host) -> Result<Assignment, (Failure, String)> {
        let (services, record) = (self.journal.services, &self.journal.record);
        let system_failure = |cause: anyhow::Error| (Failure::System, format!("{cause:#}"));
        let runner = host.runner.as_ref().ok_or((Failure::System, RUNNER_IS_GONE.into()))?;
        let (_, payload) =
            services.store.payload::<Server>(self.job.key).map_err(|error| system_failure(error.into()))?;
        let slot = if let Some(JobHost::Local { slot }) = record.host { slot } else { Slot::default() };
        let mut assignment = Assignment {
            payload,
            settings: runner.job.clone(),
            seat: Seat {
                manager_id: services.identity.manager_id.clone(),
                runner_name: runner.name.clone(),
                short_token: runner.short_token.clone(),
                gitlab_url: self.job.receipt.server.url.clone(),
                concurrent_id: slot.in_runner,
                concurrent_project_id: slot.in_project,
                working_directory: services.working_directory.clone(),
            },
            tls: self.job.receipt.server.read_tls().map_err(system_failure)?,
            log_style: record.style.unwrap_or_default(),
            log_bytes_used: record.cursor.note_end(),
            ..Default::default()
        };
        // The limit that the manager enforces is the one in force when the job was taken.
        assignment.settings.output_limit_bytes = self.job.receipt.output_limit_bytes;
        assignment.time_left = self.deadline - Instant::now();
        host.link.adapt(&mut assignment);
        self.images = briefing::complete(&mut assignment).await.map_err(|refusal| (refusal.reason, refusal.message))?;
        if let Some(bucket) = &runner.bucket {
            self.sign_cache_urls(&mut assignment, bucket).await;
        }
        assignment.time_left = self.deadline - Instant::now();
        Ok(assignment)
    }

    /// A cache that cannot be reached slows a job down, and does not fail it.
    async fn sign_cache_urls(&self, assignment: &mut Assignment, bucket: &Bucket) {
        let keys = assignment.cache_keys();
        let mut urls = Default::default();
        if !keys.is_empty() {
            let owner = CacheOwner {
                bucket,
                short_token: &assignment.seat.short_token,
                project_id: self.job.ticket.project_id,
            };
            let signing = self.journal.services.signer.sign(&owner, keys, assignment.time_left + URL_MARGIN);
            let (problems, pool) = (&self.journal.services.health.problems, &self.job.receipt.runner);
            match timeout(SIGNING_TIMEOUT, signing).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(signed) => {
                    urls = signed;
                    problems.clear(ProblemKind::Cache, pool);
                }
                Err(error) => {
                    warn!(error = format!("{error:#}"), "Cannot sign cache URLs, so the job runs without its cache");
                    problems.raise(ProblemKind::Cache.about(
                        pool,
                        format!("Jobs run without their cache, since its URLs cannot be signed: {error:#}"),
                        "Correct the key in [runners.cache]; `spotrunner doctor` tries it on the bucket",
                    ));
                }
            }
        }
        assignment.cache_urls = Some(urls);
    }
}
