//! The loop's picture of the jobs in flight, and finding each a host.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tracing::error;

use super::{
    Manager,
    event::{HostRequest, JobNews, Offered, Wait},
    job::{self, TakenJob},
};
use crate::{
    job::Ticket,
    pool::WaitingJob,
    store::{Claim, JobHost, JobKey, JobRecord, LossKind, Slot, StoreError, Table},
};

/// After this a result that GitLab will not take stops counting, so that one outage does not stall other runners.
const REPORTING_ALLOWANCE: Duration = Duration::from_secs(10);

pub struct Job {
    pub taken: Arc<TakenJob>,
    pub lane: String,
    pub fingerprint: String,
    pub needs: WaitingJob,
    pub stage: Stage,
    slot: Option<Slot>,
}

pub enum Stage {
    /// Its supervisor has yet to ask for a host.
    Taken {
        has_host: bool,
    },
    Waiting(HostRequest),
    Running,
    Reporting {
        since: Instant,
    },
}

impl Job {
    /// Whether it counts towards `concurrent` and `limit`.
    pub fn is_counted(&self) -> bool {
        !matches!(self.stage, Stage::Reporting { since } if since.elapsed() > REPORTING_ALLOWANCE)
    }

    /// It will need a builder that the planner does not know of yet.
    pub fn is_unplanned(&self) -> bool {
        match &self.stage {
            Stage::Taken { has_host } => !has_host,
            Stage::Waiting(request) => request.is_rerun,
            _ => false,
        }
    }

    /// Ends the wait.
    pub fn offer(&mut self, offered: Offered) {
        if let Stage::Waiting(request) = std::mem::replace(&mut self.stage, Stage::Running) {
            // A supervisor that has given up says so next, which frees what it was offered.
            let _ = request.reply.send(offered);
        }
    }
}

impl Manager {
    pub(super) fn resume_jobs(&mut self) -> Result<(), StoreError> {
        for key in self.services.store.job_keys()? {
            self.last_key = self.last_key.max(key);
            let record: Option<JobRecord> = self.services.store.get(Table::Jobs, &key.to_string())?;
            let stored = match self.services.store.payload(key) {
                Err(StoreError::Io(error)) if error.kind() != std::io::ErrorKind::InvalidData => {
                    return Err(error.into());
                }
                stored => stored.ok(),
            };
            match stored.and_then(|(receipt, payload)| Some((receipt, Ticket::read(payload.expose().as_bytes())?))) {
                Some((receipt, ticket)) => {
                    self.admit(TakenJob::new(key, receipt, ticket, None), record.and_then(|record| record.host));
                }
                None => {
                    error!("A job was cut off while it was being stored. GitLab will fail it for lack of updates");
                    self.services.store.remove_job(key, None)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn admit(&mut self, taken: TakenJob, host: Option<JobHost>) {
        let lane = self.lane_of(&taken.receipt.runner, &taken.receipt.token_fingerprint);
        let runner = self.lanes.get(&lane).map(|lane| lane.runner.clone());
        let taken = Arc::new(taken);
        let job = Job {
            taken: taken.clone(),
            lane,
            fingerprint: taken.receipt.token_fingerprint.clone(),
            needs: WaitingJob {
                project: taken.ticket.project_id,
                protected: taken.ticket.protected,
                deadline: taken.deadline(),
            },
            stage: Stage::Taken { has_host: host.is_some() },
            slot: if let Some(JobHost::Local { slot }) = host { Some(slot) } else { None },
        };
        self.jobs.insert(taken.key, job);
        self.tasks.spawn(job::supervise(self.services.clone(), self.events.clone(), taken, runner));
    }

    pub(super) fn job_news(&mut self, key: JobKey, news: JobNews) {
        match news {
            JobNews::NeedsHost(request) => self.needs_host(key, request),
            JobNews::Pulled(images) => self.note_images(key, images),
            JobNews::LeftItsFolders => _ = self.jobs.entry(key).and_modify(|job| job.slot = None),
            JobNews::Vacated => {
                self.release_builders_of(key);
                self.jobs
                    .entry(key)
                    .and_modify(|job| (job.stage, job.slot) = (Stage::Reporting { since: Instant::now() }, None));
            }
            JobNews::Reported => {
                self.release_builders_of(key);
                self.jobs.remove(&key);
            }
        }
    }

    fn needs_host(&mut self, key: JobKey, request: HostRequest) {
        let Some(job) = self.jobs.get_mut(&key) else { return };
        let (claim, is_resuming) = (Claim { job: key, attempt: request.attempt }, request.is_resuming);
        (job.stage, job.slot) = (Stage::Waiting(request), None);
        let runner = self.lanes.get(&job.lane).map(|lane| lane.runner.clone());
        let mut lease = None;
        for builder in
            self.builders.values().filter(|builder| builder.record.claim.is_some_and(|other| other.job == key))
        {
            if builder.record.claim == Some(claim) {
                lease = builder.lease(runner.clone());
            } else {
                builder.fate.lose(LossKind::Broken, "was given up by its job", self.services.now());
            }
        }
        match lease {
            Some(lease) => job.offer(Offered::Vm(lease)),
            None if is_resuming => job.offer(Offered::BuilderIsGone),
            None => {}
        }
    }

    /// The waiting jobs that may be given a host now, oldest first.
    pub(super) fn placeable_jobs(&self) -> Vec<JobKey> {
        let is_running = |job: &&Job| matches!(job.stage, Stage::Running | Stage::Taken { has_host: true });
        let running = self.jobs.values().filter(is_running).count();
        let may_still_run = |key: JobKey| self.builders.values().any(|builder| builder.may_be_running(key));
        let is_placeable = |(key, job): &(&JobKey, &Job)| match &job.stage {
            Stage::Waiting(request) => !(request.reply.is_closed() || request.is_rerun && may_still_run(**key)),
            _ => false,
        };
        // A request that looked held can bring a job after all. That job waits here for its turn.
        let turns = (self.settings.concurrent as usize).saturating_sub(running);
        let mut placeable = self.jobs.iter().filter(is_placeable);
        let keys = placeable.by_ref().take(turns).map(|(key, _)| *key).collect();
        for (_, job) in placeable {
            if let Stage::Waiting(request) = &job.stage {
                request.explain(Wait::Turn);
            }
        }
        keys
    }

    /// Serves the jobs that need no pool.
    pub(super) fn place_locally(&mut self, placeable: &[JobKey]) {
        for key in placeable {
            let job = &self.jobs[key];
            let (slot, offered) = match self.lanes.get(&job.lane) {
                Some(lane) if lane.runner.pool.is_some() => continue,
                Some(lane) => {
                    let slot = self.free_slot(job);
                    (Some(slot), Offered::Local(slot, lane.runner.clone()))
                }
                None => (None, Offered::RunnerIsGone),
            };
            self.jobs.entry(*key).and_modify(|job| {
                job.slot = slot;
                job.offer(offered);
            });
        }
    }

    fn free_slot(&self, job: &Job) -> Slot {
        let neighbours = || self.jobs.values().filter(|other| other.lane == job.lane);
        let lowest_free =
            |taken: std::collections::BTreeSet<u32>| (0..).find(|id| !taken.contains(id)).unwrap_or_default();
        let of_project = neighbours().filter(|other| other.needs.project == job.needs.project);
        Slot {
            in_runner: lowest_free(neighbours().filter_map(|other| Some(other.slot?.in_runner)).collect()),
            in_project: lowest_free(of_project.filter_map(|other| Some(other.slot?.in_project)).collect()),
        }
    }
}
