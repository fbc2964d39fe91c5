//! Puts together what a builder is told. The runner token and Google's credentials are not in it.

use std::{collections::BTreeMap, time::Duration};

use spotrunner_cloud::{Bucket, CacheOwner};
use spotrunner_job::{Assignment, Refusal, RunnerIdentity};
use spotrunner_job_setup as job_setup;
use spotrunner_job_setup::SecretSource;
use spotrunner_status::ProblemKind;
use spotrunner_store::JobHost;
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::{attempt::Host, loss::forgotten, opening, supervisor::Supervisor};

pub const RUNNER_IS_GONE: &str =
    "the runner that took it has been removed from the config, or given another token or executor";
const SIGNING_TIMEOUT: Duration = Duration::from_secs(30);
/// Covers a builder's clock and an upload that begins at the last moment.
const URL_MARGIN: Duration = Duration::from_secs(600);

impl Supervisor<'_> {
    pub(super) async fn assignment(&mut self, host: &Host) -> Result<Assignment, Refusal> {
        let runner = host.runner.as_ref().ok_or(Refusal::system(RUNNER_IS_GONE))?;
        let (services, record) = (self.journal.services, &self.journal.record);
        let slot = record.host.as_ref().map(JobHost::slot).unwrap_or_default();
        let mut assignment = Assignment {
            settings: runner.job.clone(),
            identity: RunnerIdentity {
                manager_id: services.identity.manager_id.clone(),
                runner_name: runner.name.clone(),
                short_token: runner.short_token.clone(),
                gitlab_url: self.job.receipt.server.url.clone(),
                concurrent_id: slot.in_runner,
                concurrent_project_id: slot.in_project,
                working_directory: services.working_directory.clone(),
                executor: runner.executor().into(),
                has_own_host: matches!(record.host, Some(JobHost::Vm { .. })) && host.slot.is_none(),
                builder_slot: host.slot,
            },
            gitlab_chain: services.gitlab.chain(&self.job.receipt.server),
            tls: self.job.receipt.server.read_tls().map_err(|cause| Refusal::system(format!("{cause:#}")))?,
            log_style: record.style.unwrap_or_default(),
            log_bytes_used: record.cursor.note_end(),
            may_move: self.may_move(),
            sizing: self.sizing(runner),
            ..Default::default()
        };
        // The limit that the manager enforces is the one in force when the job was taken.
        assignment.settings.output_limit_bytes = self.job.receipt.output_limit_bytes;
        assignment.time_left = self.deadline - Instant::now();
        host.link.adapt(&mut assignment);
        let (key, shared) = (self.job.key, services.clone());
        let servers = runner.secret_servers.clone();
        let completing = services.reader.read(key, async move {
            assignment.payload = opening::payload(&shared, key)?;
            let source = SecretSource { servers, read_earlier: shared.store.secrets(key) };
            let needs = job_setup::complete(&mut assignment, source).await?;
            if let Some(Err(error)) = needs.new_secrets.as_ref().map(|it| shared.store.put_secrets(key, it)) {
                warn!(%error, "Cannot keep the job's secrets, so they are read again if it moves");
            }
            Ok::<_, Refusal>((assignment, needs))
        });
        let (mut assignment, needs) = completing.await?;
        self.images = needs.images;
        let (hold, warning) = self.hold_under(runner);
        assignment.hold = hold;
        assignment.warnings.extend(warning);
        if let Some(bucket) = &runner.bucket {
            self.sign_cache_urls(&mut assignment, needs.cache_keys, bucket).await;
        }
        assignment.time_left = self.deadline - Instant::now();
        Ok(assignment)
    }

    /// The loop holds a rerun back for the builders that it knows, but it may have lost one's record.
    pub(super) async fn check_earlier_script(&self) -> Result<(), Refusal> {
        let (earlier, mut backoff) = (self.journal.record.left_behind.as_ref(), self.journal.services.backoff(500, 10));
        loop {
            match self.still_runs(earlier).await {
                Ok(false) => return Ok(()),
                Ok(true) => return Err(Refusal::system(forgotten(earlier))),
                Err(_) => backoff.wait().await,
            }
        }
    }

    /// A cache that cannot be reached slows a job down, and does not fail it.
    async fn sign_cache_urls(&self, assignment: &mut Assignment, keys: BTreeMap<String, bool>, bucket: &Bucket) {
        let mut urls = Default::default();
        if !keys.is_empty() {
            let owner = CacheOwner {
                bucket,
                short_token: &assignment.identity.short_token,
                project_id: self.job.ticket.project_id,
            };
            let signing = self.journal.services.signer.sign(&owner, keys, assignment.time_left + URL_MARGIN);
            let (problems, pool) = (&self.journal.services.health.problems, self.job.receipt.runner.as_str());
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
