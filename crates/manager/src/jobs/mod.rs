//! The table of jobs in flight. Each has a `task`, which asks for a host and says when it is done with it.

mod census;
mod placing;
mod resuming;
mod slots;
mod task;
mod tracked;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use census::Census;
pub use placing::Queue;
use spotrunner_pool::{BuilderName, ProjectId, RunnerId, WaitingJob};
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

/// After this a result that GitLab will not take stops counting, so that one outage does not stall other runners.
const REPORTING_ALLOWANCE: Duration = Duration::from_secs(10);

pub struct Jobs {
    services: Arc<Services>,
    by_key: BTreeMap<JobKey, TrackedJob>,
    census: Census,
    last_key: u64,
}

impl Jobs {
    pub fn new(services: Arc<Services>) -> Self {
        let last_key = services.now().timestamp_micros().unsigned_abs();
        Self { last_key, services, by_key: BTreeMap::new(), census: Census::default() }
    }

    pub fn get(&self, key: JobKey) -> Option<&TrackedJob> {
        self.by_key.get(&key)
    }

    /// Oldest first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &TrackedJob> {
        self.by_key.values()
    }

    pub fn census(&self) -> &Census {
        &self.census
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
            size: None,
            standing: Standing::Taken { has_host: host.is_some() },
            needs_standby: false,
            expected_by: None,
            slot: host.as_ref().map(JobHost::slot),
        };
        self.census.add(&job);
        self.by_key.insert(taken.key, job);
    }

    /// After a reload.
    pub fn relabel(&mut self, runners: &Runners, new_ids: &BTreeMap<RunnerId, RunnerId>) {
        for job in self.by_key.values_mut() {
            self.census.remove(job);
            job.runner_id = runners.owner_of_job(new_ids.get(&job.runner_id).unwrap_or(&job.runner_id), &job.taken);
            self.census.add(job);
        }
    }

    /// `lease` is for the builder that the attempt had before a restart.
    pub fn await_host(&mut self, key: JobKey, request: HostRequest, lease: Option<Lease>, runners: &Runners) {
        let is_resuming = request.is_resuming;
        self.change(key, |job| {
            (job.size, job.needs_standby, job.expected_by) = (request.size.clone(), false, None);
            (job.standing, job.slot) = (Standing::Waiting(request), job.slot.filter(|_| lease.is_some()));
        });
        match (lease, self.get(key).and_then(|job| job.slot)) {
            (Some(lease), Some(slot)) => self.change(key, |job| job.offer(Offered::Vm(slot, lease.into()))),
            // The restart came before the job's own record had its host.
            (Some(lease), None) => self.place_on_builder(key, lease, runners),
            (None, _) if is_resuming => self.change(key, |job| job.offer(Offered::BuilderIsGone)),
            (None, _) => {}
        }
    }

    pub fn set_standby(&mut self, key: JobKey, is_needed: bool) {
        self.change(key, |job| job.needs_standby = is_needed);
    }

    pub fn expect_on(&mut self, key: JobKey, builder: BuilderName) {
        self.change(key, |job| job.expected_by = Some(builder));
    }

    pub fn free_slot(&mut self, key: JobKey) {
        self.change(key, |job| job.slot = None);
    }

    pub fn begin_reporting(&mut self, key: JobKey) {
        let standing = Standing::Reporting { since: Instant::now(), is_late: false };
        self.change(key, |job| (job.standing, job.slot, job.needs_standby) = (standing, None, false));
    }

    pub fn note_late_results(&mut self) {
        for job in self.by_key.values_mut() {
            if let Standing::Reporting { since, is_late: false } = job.standing
                && since.elapsed() > REPORTING_ALLOWANCE
            {
                self.census.remove(job);
                job.standing = Standing::Reporting { since, is_late: true };
                self.census.add(job);
            }
        }
    }

    pub fn remove(&mut self, key: JobKey) {
        self.by_key.remove(&key).iter().for_each(|job| self.census.remove(job));
    }

    fn change(&mut self, key: JobKey, change: impl FnOnce(&mut TrackedJob)) {
        if let Some(job) = self.by_key.get_mut(&key) {
            self.census.remove(job);
            change(job);
            self.census.add(job);
        }
    }

    pub fn abort_tasks(&self) {
        self.iter().for_each(|job| job.task.abort());
    }
}
