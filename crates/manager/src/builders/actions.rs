//! Counts what happens to builders in gitlab-runner's metrics.

use prometheus::HistogramVec;
use spotrunner_cloud::region_of;
use spotrunner_metrics::GitLabRunner;
use spotrunner_pool::Placement;
use spotrunner_store::BuilderRecord;

use crate::Services;

/// gitlab-runner's `action` label.
#[derive(Clone, Copy)]
pub enum Action {
    Created,
    CreationFailed,
    Used,
    Removed,
}

impl Services {
    pub(super) fn count_action(&self, record: &BuilderRecord, action: Action) {
        let gitlab_runner = &self.metrics.gitlab_runner;
        let observe = |durations: &HistogramVec, since| {
            durations.with_label_values(&[GitLabRunner::EXECUTOR]).observe(self.since(since).as_secs_f64());
        };
        let name = match action {
            Action::Created => {
                observe(&gitlab_runner.machine_creation, record.created_at);
                "created"
            }
            Action::CreationFailed => {
                observe(&gitlab_runner.machine_failed_creation, record.created_at);
                "creation-failed"
            }
            Action::Used => "used",
            Action::Removed => {
                record.end.iter().for_each(|end| observe(&gitlab_runner.machine_removal, end.at));
                "removed"
            }
        };
        gitlab_runner
            .machine_actions
            .with_label_values(&machine_labels(name, &record.project, &record.placement))
            .inc();
    }
}

pub fn machine_labels<'a>(what: &'a str, project: &'a str, placement: &'a Placement) -> [&'a str; 6] {
    [GitLabRunner::EXECUTOR, what, &placement.zone, region_of(&placement.zone), project, &placement.machine_type]
}
