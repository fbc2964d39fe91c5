//! The table of jobs in flight. Each has a `task`, which asks for a host and says when it is done with it.

mod placing;
mod resuming;
mod task;
mod tracked;

use std::{collections::BTreeMap, sync::Arc};

use spotrunner_pool::{ProjectId, RunnerId, WaitingJob};
use spotrunner_store::{JobHost, JobKey};
pub use task::clear_away;
use tokio::time::Instant;
pub use tracked::{Standing, TrackedJob};

use crate::{
    Services,
    event::{HostRequest, Lease, Offered},
    runners::Runners,
    taken_job::TakenJob,
    tasks::Tasks,
};

pub struct Jobs {
    services: Arc<Services>,
    by_key: BTreeMap<JobKey, TrackedJob>,
    last_key: u64,
}

impl Jobs {
    pub fn new(services: Arc<Services>) -> Self {
        Self { last_key: services.now().timestamp_micros().unsigned_abs(), services, by_key: BTreeMap::new() }
    }

    pub fn get(&self, key: JobKey) -> Option<&TrackedJob> {
        self.by_key.get(&key)
    }

    /// Oldest first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &TrackedJob> {
        self.by_key.values()
    }

    /// How many count towards `concurrent`.
    pub fn counted(&self) -> u32 {
        self.iter().filter(|job| job.is_counted()).count() as u32
    }

    pub fn new_key(&mut self) -> JobKey {
        self.last_key += 1;
        JobKey(self.last_key)
    }

    /// Keeps a key that the store still names from going to a new job.
    pub fn reserve_key(&mut self, key: JobKey) {
        self.last_key = self.last_key.max(key.0);
    }

    pub fn admit(
        &mut self,
        last_id: &RunnerId,
        taken: TakenJob,
        host: Option<JobHost>,
        runners: &Runners,
        tasks: &mut Tasks,
    ) {
        let runner_id = runners.owner_of_job(last_id, &taken);
        let (taken, runner) = (Arc::new(taken), runners.config(&runner_id));
        let job = TrackedJob {
            taken: taken.clone(),
            runner_id,
            task: tasks.spawn(|events| task::supervise(self.services.clone(), events, taken.clone(), runner)),
            needs: WaitingJob {
                project: ProjectId(taken.ticket.project_id),
                protected: taken.ticket.protected,
                deadline: taken.deadline(),
                avoids: None,
                fit: Default::default(),
            },
            standing: Standing::Taken { has_host: host.is_some() },
            slot: host.as_ref().map(JobHost::slot),
        };
        self.by_key.insert(taken.key, job);
    }

    /// After a reload.
    pub fn relabel(&mut self, runners: &Runners, new_ids: &BTreeMap<RunnerId, RunnerId>) {
        for job in self.by_key.values_mut() {
            job.runner_id = runners.owner_of_job(new_ids.get(&job.runner_id).unwrap_or(&job.runner_id), &job.taken);
        }
    }

    /// `lease` is for the builder that the attempt had before a restart.
    pub fn await_host(&mut self, key: JobKey, request: HostRequest, lease: Option<Lease>, runners: &Runners) {
        let Some(job) = self.by_key.get_mut(&key) else { return };
        let is_resuming = request.is_resuming;
        (job.standing, job.slot) = (Standing::Waiting(request), job.slot.filter(|_| lease.is_some()));
        match lease {
            Some(lease) if let Some(slot) = job.slot => job.offer(Offered::Vm(slot, lease.into())),
            // The restart came before the job's own record had its host.
            Some(lease) => self.place_on_builder(key, lease, runners),
            None if is_resuming => job.offer(Offered::BuilderIsGone),
            None => {}
        }
    }

    pub fn free_slot(&mut self, key: JobKey) {
        self.by_key.entry(key).and_modify(|job| job.slot = None);
    }

    pub fn begin_reporting(&mut self, key: JobKey) {
        let standing = Standing::Reporting { since: Instant::now() };
        self.by_key.entry(key).and_modify(|job| (job.standing, job.slot) = (standing, None));
    }

    pub fn remove(&mut self, key: JobKey) {
        self.by_key.remove(&key);
    }

    pub fn abort_tasks(&self) {
        self.iter().for_each(|job| job.task.abort());
    }
}
