//! What a job leaves in the manager's log and metrics.

use spotrunner_job::{Failure, Outcome};
use spotrunner_metrics::GitLabRunner;
use spotrunner_store::JobHost;
use tracing::{info, warn};

use super::supervisor::Supervisor;

/// A builder's figures are not trusted, and one false one must not wrap a counter round.
const MOST_CACHE_BYTES: u64 = 1 << 40;

impl Supervisor<'_> {
    pub(super) fn tally_attempt(&self) {
        let (metrics, pool) = (&self.journal.services.metrics, self.job.receipt.runner.as_str());
        let used = self.job.progress.send_replace(Default::default()).caches;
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
