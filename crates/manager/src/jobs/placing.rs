//! Which waiting jobs may have a host, and their slots.

use std::collections::BTreeMap;

use spotrunner_pool::RunnerId;
use spotrunner_store::{JobKey, Slot};

use super::{Jobs, Standing, TrackedJob};
use crate::{
    event::{Lease, Offered, Wait},
    runners::Runners,
};

/// One runner's jobs that want a host, oldest first.
#[derive(Default)]
pub struct Queue {
    /// They may be given one now.
    pub placeable: Vec<JobKey>,
    /// They will run again once their builder has stopped, so another should be ready by then.
    pub standing_by: Vec<JobKey>,
}

impl Jobs {
    /// Whether some job has to wait for another to end.
    pub fn exceed(&self, concurrent: u32) -> bool {
        self.census.all.running as usize + self.census.wanting.len() > concurrent as usize
    }

    pub fn queues(&self, concurrent: u32, may_still_run: impl Fn(JobKey) -> bool) -> BTreeMap<RunnerId, Queue> {
        let mut queues = BTreeMap::<&RunnerId, Queue>::new();
        // A request that looked held can bring a job after all. That job waits here for its turn.
        let mut turns = concurrent.saturating_sub(self.census.all.running);
        for (key, job) in self.census.wanting.iter().map(|key| (*key, &self.by_key[key])) {
            let queue = queues.entry(&job.runner_id).or_default();
            match job.request() {
                None => queue.standing_by.push(key),
                Some(request) if request.reply.is_closed() => {}
                Some(request) if request.is_rerun && may_still_run(key) => queue.standing_by.push(key),
                Some(request) if turns == 0 => request.explain(Wait::Turn),
                Some(_) => {
                    turns -= 1;
                    queue.placeable.push(key);
                }
            }
        }
        queues.into_iter().map(|(id, queue)| (id.clone(), queue)).collect()
    }

    /// Has the jobs whose runner has come back choose their size, and ask again.
    pub fn return_runners(&mut self, runners: &Runners) {
        let lacks_runner = |key: &JobKey| self.by_key[key].request().is_some_and(|request| request.lacks_runner);
        for key in Vec::from_iter(self.census.wanting.iter().copied().filter(lacks_runner)) {
            if let Some(runner) = runners.config(&self.by_key[&key].runner_id) {
                self.change(key, |job| {
                    job.offer(Offered::RunnerIsBack(runner));
                    job.standing = Standing::Taken { has_host: false };
                });
            }
        }
    }

    pub fn place_on_builder(&mut self, key: JobKey, lease: Lease, runners: &Runners) {
        let Some(slot) = self.by_key.get(&key).map(|job| self.lowest_slot(job, runners)) else { return };
        self.change(key, |job| {
            job.slot = Some(slot);
            job.offer(Offered::Vm(slot, lease.into()));
        });
    }

    /// For a job whose runner has no pool.
    pub fn place_locally(&mut self, key: JobKey, runners: &Runners) {
        let job = &self.by_key[&key];
        let (slot, offered) = match runners.config(&job.runner_id) {
            Some(runner) => {
                let slot = self.lowest_slot(job, runners);
                (Some(slot), Offered::Local(slot, runner))
            }
            None => (None, Offered::RunnerIsGone),
        };
        self.change(key, |job| {
            job.slot = slot;
            job.offer(offered);
        });
    }

    /// Folders and volumes are named by the short token and the slot, and several runners may have one short token.
    fn lowest_slot(&self, job: &TrackedJob, runners: &Runners) -> Slot {
        let config = runners.config(&job.runner_id);
        let has_its_token = |id: &RunnerId| {
            runners.get(id).zip(config.as_ref()).is_none_or(|(it, own)| it.config.short_token == own.short_token)
        };
        self.census.slots.lowest_free(job, config.as_ref().map_or(0, |config| config.first_slot), has_its_token)
    }
}
