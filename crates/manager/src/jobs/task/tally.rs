//! What a job leaves in the manager's log, metrics and history.

use spotrunner_job::{Failure, Outcome};
use spotrunner_link::printable;
use spotrunner_metrics::GitLabRunner;
use spotrunner_pool::BuilderName;
use spotrunner_protocol::{CacheUse, JobStage, Progress};
use spotrunner_store::JobHost;
use tracing::{info, warn};

use super::{attempt::Ending, supervisor::Supervisor};
use crate::{
    event::{AttemptNews, JobNews},
    runners::{Blame, FalseStart},
};

/// A builder's figures are not trusted, and one false one must not wrap a counter round.
const MOST_CACHE_BYTES: u64 = 1 << 40;

impl Supervisor<'_> {
    /// `ending` is `None` if GitLab has ended the job.
    pub(super) async fn tally_attempt(&self, progress: &Progress, ending: Option<&Ending>) {
        if progress.caches != CacheUse::default() {
            self.tally_caches(progress.caches);
            self.tell(JobNews::Attempt(AttemptNews::UsedCaches(progress.caches))).await;
        }
        if let Some(start) = ending.and_then(|ending| self.false_start(progress, ending)) {
            self.tally_false_start(start).await;
        }
    }

    pub(super) async fn tally_unplaced(&self, cause: &str) {
        let (job, project) = (self.job.ticket.id, self.job.ticket.project_id);
        if !self.journal.record.script_granted {
            let start = FalseStart { job, project, blame: Blame::Wait, cause: cause.into(), moves: false };
            self.tally_false_start(start.into()).await;
        }
    }

    async fn tally_false_start(&self, start: Box<FalseStart>) {
        let pool = [self.job.receipt.runner.as_str()];
        self.journal.services.metrics.early_failures.with_label_values(&pool).inc_by((!start.moves).into());
        self.tell(JobNews::Attempt(AttemptNews::FalseStart(self.builder(), start))).await;
    }

    /// Stored with the change that ends the attempt.
    pub(super) fn note_attempt(&mut self, ending: String, progress: Progress) {
        let now = self.journal.services.now();
        self.journal.record.entry.iter_mut().for_each(|entry| entry.end_attempt(&ending, &progress, now));
    }

    pub(super) fn builder(&self) -> Option<BuilderName> {
        builder_name(self.journal.record.host.as_ref()).map(Into::into)
    }

    fn false_start(&self, progress: &Progress, ending: &Ending) -> Option<Box<FalseStart>> {
        // The last stage is the cleaning up.
        let stages = progress.spent.iter().map(|(stage, _)| *stage);
        let stage = stages.take_while(|stage| stage.precedes_script()).last().unwrap_or_default();
        let (reason, cause, moves) = match ending {
            _ if self.journal.record.script_granted => return None,
            Ending::Setback(Outcome::Failed { reason, .. }, cause) => (*reason, printable(cause), self.may_move()),
            Ending::Finished(Outcome::Failed { reason, .. }) | Ending::Failed(reason, _) => {
                (*reason, format!("{} in {stage}", reason.gitlab_name(&self.job.ticket.failure_reasons)), false)
            }
            _ => return None,
        };
        let settings = self.last_runner.as_ref().or(self.journal.runner).map(|runner| &runner.job);
        let has_hook =
            settings.is_some_and(|it| it.pre_get_sources_script.is_some() || it.post_get_sources_script.is_some());
        let (blame, cause) = match reason {
            Failure::Canceled | Failure::Configuration => return None,
            // A registry or a server of secrets that the job has named.
            Failure::ExternalDependency if stage == JobStage::PrepareExecutor => (Blame::Unknown, cause),
            Failure::System | Failure::ExternalDependency => (Blame::Runner, cause),
            Failure::Script if stage == JobStage::GetSources && has_hook => (
                Blame::Runner,
                format!("{cause}, where the config's pre_get_sources_script or post_get_sources_script runs"),
            ),
            _ => (Blame::Unknown, cause),
        };
        Some(FalseStart { job: self.job.ticket.id, project: self.job.ticket.project_id, blame, cause, moves }.into())
    }

    fn tally_caches(&self, used: CacheUse) {
        let (metrics, pool) = (&self.journal.services.metrics, self.job.receipt.runner.as_str());
        for (result, count) in [("saved", used.saves), ("error", used.save_errors)] {
            metrics.cache_saves.with_label_values(&[pool, result]).inc_by(count.into());
        }
        for (result, count) in [("hit", used.hits), ("miss", used.misses), ("error", used.errors)] {
            metrics.cache_restores.with_label_values(&[pool, result]).inc_by(count.into());
        }
        for (direction, bytes) in [("download", used.bytes_downloaded), ("upload", used.bytes_uploaded)] {
            metrics.cache_bytes.with_label_values(&[pool, direction]).inc_by(bytes.min(MOST_CACHE_BYTES));
        }
    }

    pub(super) fn tally_outcome(&self, outcome: &Outcome) {
        let services = self.journal.services;
        let (result, failure_reason) = match outcome {
            Outcome::Success => ("success", None),
            Outcome::Failed { reason: Failure::Canceled, .. } => ("canceled", Some("job_canceled")),
            Outcome::Failed { reason, .. } => {
                let name = reason.gitlab_name(&self.job.ticket.failure_reasons);
                (name, Some(name))
            }
        };
        let took = services.since(self.job.receipt.taken_at).as_secs_f64();
        let (seconds, builder) = (format!("{took:.1}"), builder_name(self.journal.record.host.as_ref()));
        match outcome {
            Outcome::Success => info!(builder, seconds, "Job succeeded"),
            Outcome::Failed { exit_code, .. } => warn!(builder, seconds, reason = result, exit_code, "Job failed"),
        }
        services.metrics.jobs_finished.with_label_values(&[&self.job.receipt.runner, result]).inc();
        let Some([token, name, system_id]) = self.journal.runner.map(|runner| services.labels_of(runner)) else {
            return;
        };
        let gitlab_runner = &services.metrics.gitlab_runner;
        gitlab_runner.job_duration.with_label_values(&[token, name, system_id, GitLabRunner::MODE]).observe(took);
        if let Some(reason) = failure_reason {
            gitlab_runner.failed_jobs.with_label_values(&[token, name, reason, GitLabRunner::MODE]).inc();
            gitlab_runner.processing_failures.with_label_values(&[token, name, system_id, "job_failure"]).inc();
        }
    }
}

pub(super) fn builder_name(host: Option<&JobHost>) -> Option<&str> {
    match host? {
        JobHost::Vm { name, .. } => Some(name),
        JobHost::Local { .. } => None,
    }
}
