//! Which waiting jobs may have a host, and the slots of those that run on the manager's own.

use std::collections::BTreeSet;

use spotrunner_store::{JobKey, Slot};

use super::{Jobs, Standing, TrackedJob};
use crate::{
    event::{Offered, Wait},
    runners::Runners,
};

impl Jobs {
    /// The waiting jobs that may be given a host now, oldest first.
    pub fn placeable(&self, concurrent: u32, may_still_run: impl Fn(JobKey) -> bool) -> Vec<JobKey> {
        let is_running =
            |job: &&TrackedJob| matches!(job.standing, Standing::Running | Standing::Taken { has_host: true });
        let running = self.by_key.values().filter(is_running).count();
        let is_placeable = |(key, job): &(&JobKey, &TrackedJob)| match &job.standing {
            Standing::Waiting(request) => !(request.reply.is_closed() || request.is_rerun && may_still_run(**key)),
            _ => false,
        };
        // A request that looked held can bring a job after all. That job waits here for its turn.
        let turns = (concurrent as usize).saturating_sub(running);
        let mut placeable = self.by_key.iter().filter(is_placeable);
        let keys = placeable.by_ref().take(turns).map(|(key, _)| *key).collect();
        for (_, job) in placeable {
            if let Standing::Waiting(request) = &job.standing {
                request.explain(Wait::Turn);
            }
        }
        keys
    }

    /// Serves the jobs that need no pool.
    pub fn place_locally(&mut self, placeable: &[JobKey], runners: &Runners) {
        for key in placeable {
            let job = &self.by_key[key];
            let (slot, offered) = match runners.get(&job.runner_id) {
                Some(runner) if runner.config.pool.is_some() => continue,
                Some(runner) => {
                    let slot = self.lowest_slot(job, runners);
                    (Some(slot), Offered::Local(slot, runner.config.clone()))
                }
                None => (None, Offered::RunnerIsGone),
            };
            self.by_key.entry(*key).and_modify(|job| {
                job.slot = slot;
                job.offer(offered);
            });
        }
    }

    /// Folders and volumes are named by the short token and the slot, and several runners may have one short token.
    fn lowest_slot(&self, job: &TrackedJob, runners: &Runners) -> Slot {
        let short_token = |job: &TrackedJob| runners.get(&job.runner_id).map(|runner| &runner.config.short_token);
        let may_clash = |other: &&TrackedJob| {
            other.slot.is_some() && short_token(other).is_none_or(|it| Some(it) == short_token(job))
        };
        let neighbours = || self.by_key.values().filter(may_clash);
        let lowest_free = |taken: BTreeSet<u32>| (0..).find(|id| !taken.contains(id)).unwrap_or_default();
        let path = &job.taken.ticket.project_path;
        let of_project = neighbours()
            .filter(|other| other.needs.project == job.needs.project || other.taken.ticket.project_path == *path);
        Slot {
            in_runner: lowest_free(neighbours().filter_map(|other| Some(other.slot?.in_runner)).collect()),
            in_project: lowest_free(of_project.filter_map(|other| Some(other.slot?.in_project)).collect()),
        }
    }
}
