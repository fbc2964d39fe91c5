//! Pools, builders and jobs, as an operator is shown them.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use chrono::{DateTime, Utc};
use spotrunner_pool::Hold;
use spotrunner_protocol::Progress;
use spotrunner_status as status;
use spotrunner_status::{BuilderCounts, Drain, DrainState, JobCounts, JobState, Sample, Source, Target};

use super::{AdminError, View};
use crate::{
    builders::TrackedBuilder,
    event::Wait,
    jobs::{Standing, TrackedJob},
    runners::{Queueing, RunnerState, Timetable},
    taken_job::TakenJob,
};

pub struct Snapshot {
    pub status: status::Status,
    pub builders: Vec<status::Builder>,
    pub jobs: Vec<status::Job>,
    pub activity: Arc<VecDeque<Sample>>,
    /// In the order of `jobs`.
    taken: Vec<Arc<TakenJob>>,
    /// Each pool's GitLab.
    servers: BTreeMap<String, String>,
    /// Without their next change, whose search is left to the caller's thread.
    pub(crate) pools: Vec<(status::Pool, Option<Arc<Timetable>>)>,
}

impl Snapshot {
    pub fn pools(&self) -> Vec<status::Pool> {
        self.first_pools(usize::MAX)
    }

    pub fn first_pools(&self, most: usize) -> Vec<status::Pool> {
        self.pools.iter().take(most).map(|entry| self.completed(entry)).collect()
    }

    pub fn pool(&self, id: &str) -> Result<status::Pool, AdminError> {
        let missing = || AdminError::no_such_pool(id, self.pools.iter().map(|(pool, _)| pool.id.as_str()));
        self.pools.iter().find(|(pool, _)| pool.id == id).map(|entry| self.completed(entry)).ok_or_else(missing)
    }

    pub fn builder(&self, name: &str) -> Result<status::Builder, AdminError> {
        let builder = self.builders.iter().find(|builder| builder.name == name);
        builder.cloned().ok_or_else(|| AdminError::NoSuchBuilder(name.into()))
    }

    /// With how far its present attempt has come. Of two GitLabs' jobs with one id, the later.
    pub fn job(&self, id: u64) -> Option<(&status::Job, Progress)> {
        let (job, taken) = self.jobs.iter().zip(&self.taken).rfind(|(job, _)| job.id == id)?;
        Some((job, taken.progress.borrow().clone()))
    }

    /// For a past job. `project` is its path, if GitLab gave one.
    pub fn log_url(&self, pool: &str, project: &str, id: u64) -> Option<String> {
        let server = self.servers.get(pool).filter(|_| project.contains('/'))?;
        Some(format!("{}/{project}/-/jobs/{id}", server.trim_end_matches('/')))
    }

    pub fn timetable(&self, id: &str) -> Option<&Timetable> {
        self.pools.iter().find(|(pool, _)| pool.id == id)?.1.as_deref()
    }

    fn completed(&self, (pool, timetable): &(status::Pool, Option<Arc<Timetable>>)) -> status::Pool {
        let next_change = timetable.as_ref().and_then(|timetable| timetable.next_change(self.status.now));
        status::Pool { next_change, ..pool.clone() }
    }
}

type Counts = (JobCounts, BuilderCounts);

impl View<'_> {
    pub fn snapshot(&self) -> Snapshot {
        let now = self.services.now();
        let (mut all, mut by_pool) = (Counts::default(), BTreeMap::<&str, Counts>::new());
        for job in self.jobs.iter() {
            *all.0.of(job.shown_state()) += 1;
            *by_pool.entry(&job.runner_id).or_default().0.of(job.shown_state()) += 1;
        }
        for builder in self.builders.iter() {
            *all.1.of(builder.state().for_operator()) += 1;
            *by_pool.entry(&builder.record.pool).or_default().1.of(builder.state().for_operator()) += 1;
        }
        let counts_of = |id: &str| by_pool.get(id).copied().unwrap_or_default();
        let placed =
            self.builders.iter().flat_map(|builder| builder.running().map(|it| (it.claim.job, &builder.record.name)));
        let hosts: BTreeMap<_, _> = placed.collect();
        let jobs = self.jobs.iter().map(|job| {
            self.describe_job(
                job,
                hosts.get(&job.taken.key).map(ToString::to_string),
                counts_of(&job.runner_id).1.booting,
            )
        });
        let is_full = self.jobs.census().all.counted >= self.concurrent;
        let pools = self.runners.iter().map(|runner| {
            (self.describe_pool(runner, counts_of(&runner.config.id), is_full, now), runner.timetable.clone())
        });
        let not_ready_because = self.readiness().err();
        let status = status::Status {
            version: env!("CARGO_PKG_VERSION").into(),
            manager_id: self.services.identity.manager_id.clone(),
            system_id: self.services.identity.system_id.clone(),
            started_at: self.started_at,
            now,
            ready: not_ready_because.is_none(),
            not_ready_because,
            drain: drain(self.overrides.drained_since, all, self.runners.hopeful_requests()),
            jobs: all.0,
            builders: all.1,
            recent_waits: Queueing::recent(self.runners.iter().map(|runner| &runner.queueing)),
            time_zone: self.zone.into(),
            config: self.services.health.configuration(),
            problems: self.problems(),
        };
        Snapshot {
            status,
            builders: self.builders.iter().map(|builder| self.describe_builder(builder)).collect(),
            jobs: jobs.collect(),
            taken: self.jobs.iter().map(|job| job.taken.clone()).collect(),
            servers: self.runners.iter().map(|it| (it.config.id.to_string(), it.config.server.public_url())).collect(),
            activity: self.activity.samples.clone(),
            pools: pools.collect(),
        }
    }

    fn describe_pool(&self, runner: &RunnerState, counts: Counts, is_full: bool, now: DateTime<Utc>) -> status::Pool {
        let (config, (jobs, builders)) = (&runner.config, counts);
        let (drained_since, scale) = (self.overrides.drain_of(&config.id), self.overrides.scales.get(&config.id));
        let is_emptying = self.overrides.is_emptying(runner);
        let target = config.pool.as_ref().map(|pool| {
            let (idle, period) = (pool.policy.schedule.at(now), pool.policy.schedule.period_at(now));
            let in_use = if pool.policy.idle_counts_slots { jobs.running } else { builders.busy };
            let (idle_count, source) = match (is_emptying, scale, period) {
                (true, ..) => (0, Source::Drain),
                (_, Some(scale), _) => (scale.idle_count, Source::Override),
                (.., Some(_)) => (idle.target(in_use), Source::Schedule),
                _ => (idle.target(in_use), Source::Config),
            };
            let period = period.filter(|_| source == Source::Schedule).map(|period| period.text().into());
            let counts_slots = pool.policy.idle_counts_slots;
            Target { idle_count, counts_slots, idle_time_seconds: idle.time.as_secs(), source, period }
        });
        let held_back_by =
            runner.hold.as_ref().filter(|_| !is_emptying || jobs.waiting > 0).map(|hold| in_words(hold, runner));
        let not_taking_jobs_because = match config.limit {
            _ if self.is_stopping => Some("the manager is stopping".into()),
            _ if runner.is_retired => Some("the runner has left the config".into()),
            _ if self.overrides.drained_since.is_some() => Some("the manager is drained".into()),
            _ if drained_since.is_some() => Some("the pool is drained".into()),
            _ if !self.disk_has_room => Some("the state folder's disk is full or failing".into()),
            _ if runner.poller.problem.is_some() => runner.poller.problem.clone(),
            _ if is_full => Some(format!("the manager has as many jobs as `concurrent` allows ({})", self.concurrent)),
            Some(limit) if jobs.waiting + jobs.running >= limit => {
                Some(format!("it has as many jobs as its `limit` allows ({limit})"))
            }
            _ => held_back_by.clone().filter(|_| runner.room == 0),
        };
        status::Pool {
            id: config.id.to_string(),
            name: config.name.clone(),
            executor: config.executor().into(),
            limit: config.limit,
            min_builders: config.pool.as_ref().map_or(0, |pool| pool.policy.min_builders),
            jobs_per_builder: config.pool.as_ref().map(|pool| pool.policy.slots),
            drain: drain(drained_since, counts, runner.poller.hopeful()),
            builders,
            standard_builders: self.stand_ins(runner),
            most_vms: config.pool.as_ref().map(|pool| pool.policy.most_vms(self.concurrent)),
            jobs,
            recent_waits: Queueing::recent([&runner.queueing].into_iter()),
            stalled: !is_emptying && (self.stall(runner).is_some() || !self.disk_has_room),
            target,
            scale: scale.copied(),
            next_change: None,
            held_back_by,
            not_taking_jobs_because,
            baked_image: runner.bake().and_then(|bake| Some(bake.as_ref().ok()?.name.clone())),
            no_baked_image_because: runner.bake().and_then(|bake| bake.as_ref().err().cloned()),
        }
    }

    fn describe_builder(&self, builder: &TrackedBuilder) -> status::Builder {
        let record = &builder.record;
        let jobs: Vec<_> =
            builder.running().filter_map(|it| Some(self.jobs.get(it.claim.job)?.taken.ticket.id)).collect();
        let closed = self.runners.get(&record.pool).and_then(|runner| runner.closed.get(&record.name));
        let closed = closed.map(|why| format!("it {why}, and is replaced once it is empty"));
        let pool = self.runners.get(&record.pool).and_then(|runner| runner.config.pool.as_ref());
        let has_sizes = !record.placement.is_default() || pool.is_some_and(|pool| pool.policy.sizes.has_choice());
        status::Builder {
            name: record.name.to_string(),
            pool: record.pool.to_string(),
            state: builder.state().for_operator(),
            project: record.project.clone(),
            zone: record.placement.zone.clone(),
            machine_type: record.placement.machine_type.clone(),
            size: has_sizes.then(|| record.placement.size().into()),
            spot: record.placement.spot,
            address: record.access.as_ref().map(|access| access.address.clone()),
            created_at: record.created_at,
            ends_at: record.created_at + record.life,
            uses: record.uses,
            job: jobs.first().copied(),
            jobs,
            held: builder.holds().map(|(job, until)| status::Hold { job, until }).collect(),
            slots: record.slots,
            draining: self.overrides.drained_builders.contains(&record.name)
                || self.overrides.drain_of(&record.pool).is_some(),
            reason: record
                .end
                .as_ref()
                .map(|end| format!("it {}", end.cause))
                .or_else(|| record.unfit.clone())
                .or(closed),
        }
    }

    fn describe_job(&self, job: &TrackedJob, builder: Option<String>, booting: u32) -> status::Job {
        let (ticket, state) = (&job.taken.ticket, job.shown_state());
        status::Job {
            id: ticket.id,
            url: ticket.project_url.as_ref().map(|project| format!("{project}/-/jobs/{}", ticket.id)),
            name: ticket.name.clone(),
            project: ticket.project_path.clone(),
            reference: ticket.reference.clone(),
            pool: job.runner_id.to_string(),
            state,
            stage: (state == JobState::Running).then(|| status::word(job.taken.progress.borrow().stage)),
            builder,
            waiting_because: (state == JobState::Waiting).then(|| self.why_waiting(job, booting)),
            queued_seconds: ticket.queued_for.map(|span| span.as_secs()),
            taken_at: job.taken.receipt.taken_at,
            times_out_at: job.taken.deadline(),
        }
    }

    fn why_waiting(&self, job: &TrackedJob, booting: u32) -> String {
        let Standing::Waiting(request) = &job.standing else { return "it has just been taken".into() };
        let (runner, wait) = (self.runners.get(&job.runner_id), request.why_waiting.borrow().clone());
        let shortage = runner.zip(request.size.as_ref()).and_then(|(runner, size)| runner.shortages.get(&size.name));
        match runner.and_then(|runner| Some(in_words(runner.hold.as_ref()?, runner))) {
            _ if request.is_rerun && self.builders.may_be_running(job.taken.key) => {
                "its last builder must stop before it runs again".into()
            }
            _ if wait == Some(Wait::Turn) => format!("`concurrent` = {} jobs are running", self.concurrent),
            _ if let Some(shortage) = shortage => shortage.to_string(),
            _ if let Some(wait @ (Wait::Emptying { .. } | Wait::Barred)) = &wait => wait.cause().unwrap_or_default(),
            Some(hold) if booting == 0 => hold,
            Some(hold) => format!("builders are booting ({booting}), and {hold}"),
            None if booting == 0 => "a builder is cleaning up or being replaced".into(),
            None => "its builder is booting".into(),
        }
    }
}

/// Only in an autoscaler's file can a pool's limit be another than the runner's `limit`.
fn in_words(hold: &Hold, RunnerState { config, configured_pool, .. }: &RunnerState) -> String {
    let own = configured_pool.as_ref().filter(|pool| pool.executor.is_autoscaler()).and_then(|pool| pool.policy.limit);
    match hold {
        Hold::Limit(most) if own == Some(*most) && config.limit != own => {
            format!("the pool has max_instances = {most}")
        }
        hold => hold.to_string(),
    }
}

fn drain(since: Option<DateTime<Utc>>, (jobs, builders): Counts, open_requests: u32) -> Drain {
    let state = match since {
        None => DrainState::Serving,
        Some(_) if jobs.total() + builders.total() + open_requests > 0 => DrainState::Draining,
        Some(_) => DrainState::Drained,
    };
    Drain { state, since }
}
