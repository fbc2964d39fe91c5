//! The loop's picture of the jobs in flight, and finding each a host.

use std::{sync::Arc, time::Duration};

use spotrunner_pool::WaitingJob;
use spotrunner_store::{Claim, JobHost, JobKey, LossKind, Setback, Slot};
use tokio::{task::AbortHandle, time::Instant};

use crate::{
    Manager,
    event::{BuilderNews, HostRequest, JobNews, Offered, Wait},
    job,
    job::TakenJob,
};

/// After this a result that GitLab will not take stops counting, so that one outage does not stall other runners.
const REPORTING_ALLOWANCE: Duration = Duration::from_secs(10);

pub struct Job {
    pub taken: Arc<TakenJob>,
    pub lane: String,
    pub task: AbortHandle,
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
    pub(crate) fn admit(&mut self, last_lane: String, taken: TakenJob, host: Option<JobHost>) {
        // It is stored, so the next start has it.
        if self.is_leaving() {
            return;
        }
        let lane = self.lane_of_job(&last_lane, &taken);
        let runner = self.lanes.get(&lane).map(|lane| lane.runner.clone());
        let taken = Arc::new(taken);
        let job = Job {
            taken: taken.clone(),
            lane,
            task: self.tasks.spawn(job::supervise(self.services.clone(), self.events.clone(), taken.clone(), runner)),
            needs: WaitingJob {
                project: taken.ticket.project_id,
                protected: taken.ticket.protected,
                deadline: taken.deadline(),
                avoids: None,
            },
            stage: Stage::Taken { has_host: host.is_some() },
            slot: if let Some(JobHost::Local { slot }) = host { Some(slot) } else { None },
        };
        self.jobs.insert(taken.key, job);
    }

    pub(crate) fn job_news(&mut self, key: JobKey, news: JobNews) {
        match news {
            JobNews::NeedsHost(request) => self.needs_host(key, request),
            JobNews::Pulled(images) => self.note_images(key, images),
            JobNews::Blames(Setback { builder, cause }) => {
                self.builder_news(
                    &builder,
                    BuilderNews::Unfit(format!("it failed a job that another could run: {cause}")),
                );
            }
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
        let avoided = request.avoids.clone();
        (job.stage, job.slot) = (Stage::Waiting(request), None);
        let runner = self.lanes.get(&job.lane).map(|lane| lane.runner.clone());
        let mut lease = None;
        for builder in
            self.builders.values_mut().filter(|builder| builder.record.claim.is_some_and(|other| other.job == key))
        {
            if builder.record.claim == Some(claim) {
                lease = builder.lease(runner.clone());
            } else if avoided.as_ref() == Some(&builder.record.name) {
                builder.release(Some(job.taken.ticket.id));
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
    pub(crate) fn placeable_jobs(&self) -> Vec<JobKey> {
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
    pub(crate) fn place_locally(&mut self, placeable: &[JobKey]) {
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

    /// Folders and volumes are named by the short token and the slot, and several runners may have one short token.
    fn free_slot(&self, job: &Job) -> Slot {
        let short_token = |job: &Job| self.lanes.get(&job.lane).map(|lane| &lane.runner.short_token);
        let may_clash =
            |other: &&Job| other.slot.is_some() && short_token(other).is_none_or(|it| Some(it) == short_token(job));
        let neighbours = || self.jobs.values().filter(may_clash);
        let lowest_free =
            |taken: std::collections::BTreeSet<u32>| (0..).find(|id| !taken.contains(id)).unwrap_or_default();
        let path = &job.taken.ticket.project_path;
        let of_project = neighbours()
            .filter(|other| other.needs.project == job.needs.project || other.taken.ticket.project_path == *path);
        Slot {
            in_runner: lowest_free(neighbours().filter_map(|other| Some(other.slot?.in_runner)).collect()),
            in_project: lowest_free(of_project.filter_map(|other| Some(other.slot?.in_project)).collect()),
        }
    }
}
