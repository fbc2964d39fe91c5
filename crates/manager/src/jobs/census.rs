//! Counts of the jobs, kept up with each change so that no decision has to look at them all.

use std::collections::{BTreeMap, BTreeSet};

use spotrunner_pool::RunnerId;
use spotrunner_store::JobKey;

use super::{Standing, TrackedJob, slots::Slots};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub total: u32,
    /// Towards `concurrent` and `limit`.
    pub counted: u32,
    /// They will need a builder that the planner does not know of yet.
    pub unplanned: u32,
    pub running: u32,
}

#[derive(Debug, Default, PartialEq)]
pub struct Census {
    pub all: Counts,
    by_runner: BTreeMap<RunnerId, Counts>,
    /// Those that wait for a host, or need one standing by.
    pub wanting: BTreeSet<JobKey>,
    pub(super) slots: Slots,
}

impl Census {
    pub fn of(&self, runner: &RunnerId) -> Counts {
        self.by_runner.get(runner).copied().unwrap_or_default()
    }

    pub fn runners(&self) -> impl Iterator<Item = &RunnerId> {
        self.by_runner.keys()
    }

    pub(super) fn add(&mut self, job: &TrackedJob) {
        self.count(job, 1);
        self.slots.add(job);
        if job.needs_standby || job.request().is_some() {
            self.wanting.insert(job.taken.key);
        }
    }

    pub(super) fn remove(&mut self, job: &TrackedJob) {
        self.count(job, -1);
        self.slots.remove(job);
        self.wanting.remove(&job.taken.key);
        if self.of(&job.runner_id).total == 0 {
            self.by_runner.remove(&job.runner_id);
        }
    }

    fn count(&mut self, job: &TrackedJob, step: i32) {
        for counts in [&mut self.all, self.by_runner.entry(job.runner_id.clone()).or_default()] {
            for (count, applies) in [
                (&mut counts.total, true),
                (&mut counts.counted, !matches!(job.standing, Standing::Reporting { is_late: true, .. })),
                (&mut counts.unplanned, matches!(job.standing, Standing::Taken { has_host: false })),
                (&mut counts.running, matches!(job.standing, Standing::Running | Standing::Taken { has_host: true })),
            ] {
                *count = count.saturating_add_signed(step * i32::from(applies));
            }
        }
    }
}
