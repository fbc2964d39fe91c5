//! The loop's picture as metrics.

use prometheus::HistogramVec;
use spotrunner_config::Runner;
use spotrunner_metrics::{Gauges, GitLabRunner};
use spotrunner_pool::Placement;
use spotrunner_protocol::JobStage;
use spotrunner_status::{BuilderState, DrainState, JobState, Pool, ProblemKind, word};
use spotrunner_store::BuilderRecord;

use crate::{
    Manager, Picture, Services,
    jobs::{Job, Stage},
    lanes::Lane,
};

const FAULTS: [&str; 8] =
    ["preempted", "vanished", "silent", "broken", "boot_failed", "sold_out", "over_quota", "rejected"];
const MACHINE_STATES: [&str; 6] = ["acquired", "creating", "idle", "used", "removing", "stuck-on-removing"];

/// gitlab-runner's `action` label.
#[derive(Clone, Copy)]
pub enum Action {
    Created,
    CreationFailed,
    Used,
    Removed,
}

impl Services {
    /// gitlab-runner's labels `runner`, `runner_name` and `system_id`.
    pub(crate) fn labels_of<'a>(&'a self, runner: &'a Runner) -> [&'a str; 3] {
        [&runner.short_token, &runner.name, &self.identity.system_id]
    }

    pub(crate) fn count_action(&self, record: &BuilderRecord, action: Action) {
        let stock = &self.metrics.stock;
        let observe = |durations: &HistogramVec, since| {
            durations.with_label_values(&[GitLabRunner::EXECUTOR]).observe(self.since(since).as_secs_f64());
        };
        let name = match action {
            Action::Created => {
                observe(&stock.machine_creation, record.created_at);
                "created"
            }
            Action::CreationFailed => {
                observe(&stock.machine_failed_creation, record.created_at);
                "creation-failed"
            }
            Action::Used => "used",
            Action::Removed => {
                record.loss.iter().for_each(|loss| observe(&stock.machine_removal, loss.at));
                "removed"
            }
        };
        stock.machine_actions.with_label_values(&machine_labels(name, &record.project, &record.placement)).inc();
    }
}

impl Manager {
    pub(crate) fn report(&self, picture: &Picture) {
        self.report_own(picture);
        self.report_as_gitlab_runner();
        self.lanes.values().for_each(|lane| self.start_counters(lane));
    }

    fn report_own(&self, Picture { status, pools, jobs, .. }: &Picture) {
        let metrics = &self.services.metrics;
        let pools = || pools.iter().map(|(pool, _)| pool);
        let by_pool = |gauges: &Gauges, value: &dyn Fn(&Pool) -> Option<i64>| {
            gauges.show(pools().filter_map(|pool| Some(([&pool.id], value(pool)?))));
        };
        metrics.ready.set(status.ready.into());
        let problems = status.problems.iter().map(|problem| (problem.kind, 1));
        let problems = problems.chain(ProblemKind::ALL.map(|kind| (kind, 0)));
        metrics.problems.show(problems.map(|(kind, count)| ([word(kind)], count)));
        by_pool(&metrics.draining, &|pool| Some((pool.drain.state != DrainState::Serving).into()));
        by_pool(&metrics.idle_target, &|pool| Some(pool.target.as_ref()?.idle_count.into()));
        by_pool(&metrics.longest_wait, &|pool| {
            let oldest = jobs.iter().find(|job| job.pool == pool.id && job.state == JobState::Waiting);
            Some(oldest.map_or(0, |job| (status.now - job.taken_at).num_seconds()))
        });
        by_pool(&metrics.oldest_delete, &|pool| {
            let members = self.builders.values().filter(|builder| builder.record.pool == pool.id);
            let ages = members.filter_map(|builder| Some((status.now - builder.fate.loss()?.at).num_seconds()));
            pool.target.as_ref().map(|_| ages.max().unwrap_or(0))
        });

        let job_states = [JobState::Waiting, JobState::Running, JobState::Reporting];
        let zeroes = pools().flat_map(|pool| job_states.map(|state| (&pool.id, state, 0)));
        let jobs = zeroes.chain(jobs.iter().map(|job| (&job.pool, job.state, 1)));
        metrics.jobs.show(jobs.map(|(pool, state, count)| ([pool.clone(), word(state)], count)));
        let zeroes = pools().filter(|pool| pool.target.is_some());
        let zeroes = zeroes.flat_map(|pool| BuilderState::ALL.map(|state| ([pool.id.as_str(), state.label()], 0)));
        let builders = self.builders.values().map(|it| ([it.record.pool.as_str(), it.shown_state().label()], 1));
        metrics.builders.show(zeroes.chain(builders));
    }

    fn report_as_gitlab_runner(&self) {
        let (services, stock) = (&self.services, &self.services.metrics.stock);
        let by_runner = |gauges: &Gauges, value: fn(&Lane) -> Option<u32>| {
            let sample = |lane| Some((value(lane)?.into(), lane));
            let samples = self.lanes.values().filter_map(sample);
            gauges.show(samples.map(|(value, lane)| (services.labels_of(&lane.runner), value)));
        };
        let by_asker = |gauges: &Gauges, value: fn(&Lane) -> u32| {
            let system_id = &services.identity.system_id;
            gauges.show(self.lanes.values().map(|lane| ([&lane.runner.short_token, system_id], value(lane).into())));
        };
        stock.concurrent.set(self.settings.concurrent.into());
        by_runner(&stock.limit, |lane| Some(lane.runner.limit.unwrap_or(0)));
        by_runner(&stock.queue_size, |lane| Some(lane.poller.queue?.size));
        by_runner(&stock.queue_depth, |lane| Some(lane.poller.queue?.depth));
        by_asker(&stock.requests, |lane| lane.poller.open());
        by_asker(&stock.requests_hard_limit, |lane| lane.runner.request_concurrency);
        by_asker(&stock.requests_adaptive_limit, |lane| lane.poller.most_open(&lane.runner));
        by_asker(&stock.requests_used_limit, |lane| lane.poller.most_open(&lane.runner));

        let idle = self.lanes.values().map(|lane| (&lane.runner, ["idle"; 3].map(String::from), 0));
        let jobs = self.jobs.values().filter_map(|job| {
            let runner = &self.lanes.get(&job.lane)?.runner;
            Some((runner, stock_stages(job, runner)?, 1))
        });
        stock.jobs.show(idle.chain(jobs).map(|(runner, [state, stage, executor_stage], count)| {
            let [token, name, system_id] = services.labels_of(runner).map(String::from);
            ([token, name, system_id, state, stage, executor_stage], count)
        }));

        let pools = self.lanes.values().filter_map(|lane| lane.runner.pool.as_ref());
        let places = pools.flat_map(|pool| pool.policy.placements.iter().map(|it| (&pool.shape.project, it)));
        let zeroes =
            places.flat_map(|(project, it)| MACHINE_STATES.map(|state| (machine_labels(state, project, it), 0)));
        let machines = self.builders.values().map(|builder| {
            let state = match builder.shown_state() {
                BuilderState::Booting => "creating",
                BuilderState::Idle | BuilderState::Unreachable => "idle",
                BuilderState::Busy => "used",
                BuilderState::Deleting => "removing",
                BuilderState::DeleteStuck => "stuck-on-removing",
            };
            (machine_labels(state, &builder.record.project, &builder.record.placement), 1)
        });
        stock.machine_states.show(zeroes.chain(machines));
    }

    /// `increase()` misses the first event of a series that was not there before, at zero.
    fn start_counters(&self, lane: &Lane) {
        let (metrics, id) = (&self.services.metrics, lane.runner.id.as_str());
        let start = |counters: &prometheus::IntCounterVec, values: &[&str]| {
            values.iter().for_each(|value| _ = counters.with_label_values(&[id, value]));
        };
        metrics.stock.jobs_total.with_label_values(&self.services.labels_of(&lane.runner));
        metrics.job_wait.with_label_values(&[id]);
        start(&metrics.jobs_finished, &["success", "script_failure", "runner_system_failure"]);
        start(&metrics.job_restarts, &["move", "rerun"]);
        start(&metrics.cache_restores, &["hit", "miss", "error"]);
        start(&metrics.cache_bytes, &["download", "upload"]);
        if lane.runner.pool.is_some() {
            metrics.boot_time.with_label_values(&[id]);
            start(&metrics.builder_faults, &FAULTS);
        }
    }
}

fn machine_labels<'a>(what: &'a str, project: &'a str, placement: &'a Placement) -> [&'a str; 6] {
    let region = placement.zone.rsplit_once('-').map_or("", |(region, _)| region);
    [GitLabRunner::EXECUTOR, what, &placement.zone, region, project, &placement.machine_type]
}

/// gitlab-runner's `state`, `stage` and `executor_stage`; `None` once the job has ended.
fn stock_stages(job: &Job, runner: &Runner) -> Option<[String; 3]> {
    let (stage, in_docker) = (job.taken.progress.borrow().stage, runner.job.docker.is_some());
    let (state, stage, executor_stage) = match (&job.stage, stage) {
        (Stage::Reporting { .. }, _) => return None,
        (Stage::Waiting(_), _) if runner.pool.is_some() => {
            ("pending", JobStage::PrepareExecutor, "docker_machine_use_machine")
        }
        (Stage::Waiting(_), _) | (_, JobStage::PrepareExecutor) => {
            ("pending", JobStage::PrepareExecutor, if in_docker { "docker_prepare" } else { "prepare" })
        }
        _ => ("running", stage, if in_docker { "docker_run" } else { "prepare" }),
    };
    Some([state.into(), word(stage), executor_stage.into()])
}
