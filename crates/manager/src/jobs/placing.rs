//! Which waiting jobs may have a host, and their slots.

use spotrunner_store::{JobKey, Slot};

use super::{Jobs, Standing, TrackedJob};
use crate::{
    event::{Lease, Offered, Wait},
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

    /// Has the jobs whose runner has come back choose their size, and ask again.
    pub fn return_runners(&mut self, runners: &Runners) {
        for job in self.by_key.values_mut().filter(|job| job.request().is_some_and(|request| request.lacks_runner)) {
            if let Some(runner) = runners.config(&job.runner_id) {
                job.offer(Offered::RunnerIsBack(runner));
                job.standing = Standing::Taken { has_host: false };
            }
        }
    }

    pub fn place_on_builder(&mut self, key: JobKey, lease: Lease, runners: &Runners) {
        let Some(slot) = self.by_key.get(&key).map(|job| self.lowest_slot(job, runners)) else { return };
        self.by_key.entry(key).and_modify(|job| {
            job.slot = Some(slot);
            job.offer(Offered::Vm(slot, lease.into()));
        });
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
        let config = runners.config(&job.runner_id);
        let has_its_token =
            |id| runners.get(id).zip(config.as_ref()).is_none_or(|(it, own)| it.config.short_token == own.short_token);
        let (mut in_runner, mut in_project) = (Vec::new(), Vec::new());
        for (other, slot) in self.by_key.values().filter_map(|other| Some((other, other.slot?))) {
            if other.runner_id == job.runner_id || has_its_token(&other.runner_id) {
                in_runner.push(slot.in_runner);
                if other.needs.project == job.needs.project
                    || other.taken.ticket.project_path == job.taken.ticket.project_path
                {
                    in_project.push(slot.in_project);
                }
            }
        }
        let first = config.map_or(0, |config| config.first_slot);
        Slot { in_runner: lowest_free(first, &in_runner), in_project: lowest_free(first, &in_project) }
    }
}

/// Without sorting, since a burst asks this of thousands.
fn lowest_free(first: u32, taken: &[u32]) -> u32 {
    let mut is_taken = vec![false; taken.len()];
    for offset in taken.iter().filter_map(|id| id.checked_sub(first)) {
        is_taken.get_mut(offset as usize).into_iter().for_each(|it| *it = true);
    }
    first + is_taken.iter().take_while(|it| **it).count() as u32
}
