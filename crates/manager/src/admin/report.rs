//! Sets the gauges from a snapshot.

use spotrunner_config::Runner;
use spotrunner_metrics::Gauges;
use spotrunner_protocol::JobStage;
use spotrunner_status::{BuilderState, DrainState, JobState, Pool, ProblemKind, word};

use super::{Snapshot, View};
use crate::{
    builders::machine_labels,
    jobs::{Standing, TrackedJob},
    runners::RunnerState,
};

const FAULTS: [&str; 8] =
    ["preempted", "vanished", "silent", "broken", "boot_failed", "sold_out", "over_quota", "rejected"];
const MACHINE_STATES: [&str; 6] = ["acquired", "creating", "idle", "used", "removing", "stuck-on-removing"];

impl View<'_> {
    pub fn report(&self, snapshot: &Snapshot) {
        self.report_own(snapshot);
        self.report_as_gitlab_runner();
        self.runners.iter().for_each(|runner| self.start_counters(runner));
    }

    fn report_own(&self, Snapshot { status, pools, jobs, .. }: &Snapshot) {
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
        let with_pool = self.runners.iter().filter(|runner| runner.config.pool.is_some());
        metrics.idle_target.show(with_pool.map(|runner| ([runner.config.id.as_str()], runner.idle_target.into())));
        by_pool(&metrics.longest_wait, &|pool| {
            let oldest = jobs.iter().find(|job| job.pool == pool.id && job.state == JobState::Waiting);
            Some(oldest.map_or(0, |job| (status.now - job.taken_at).num_seconds()))
        });
        by_pool(&metrics.queue_wait, &|pool| Some(pool.recent_waits.in_queue.map_or(0, |it| it.median_seconds.into())));
        by_pool(&metrics.standard_builders, &|pool| pool.target.as_ref().map(|_| pool.standard_builders.into()));
        by_pool(&metrics.override_age, &|pool| {
            let since = pool.scale.filter(|_| pool.drain.since.is_none()).and_then(|it| it.since).unwrap_or(status.now);
            pool.target.as_ref().map(|_| (status.now - since).num_seconds())
        });
        metrics
            .undelivered
            .show([(["log"], self.late_logs().count() as i64), (["result"], self.late_results() as i64)]);
        by_pool(&metrics.oldest_delete, &|pool| {
            let members = self.builders.iter().filter(|builder| builder.record.pool.as_str() == pool.id);
            let ages = members.filter_map(|builder| Some((status.now - builder.record.end.as_ref()?.at).num_seconds()));
            pool.target.as_ref().map(|_| ages.max().unwrap_or(0))
        });

        let job_states = [JobState::Waiting, JobState::Running, JobState::Reporting];
        let zeroes = pools().flat_map(|pool| job_states.map(|state| (&pool.id, state, 0)));
        let jobs = zeroes.chain(jobs.iter().map(|job| (&job.pool, job.state, 1)));
        metrics.jobs.show(jobs.map(|(pool, state, count)| ([pool.clone(), word(state)], count)));
        let zeroes = pools().filter(|pool| pool.target.is_some());
        let zeroes = zeroes.flat_map(|pool| BuilderState::ALL.map(|state| ([pool.id.as_str(), state.label()], 0)));
        let builders = self.builders.iter().map(|it| ([it.record.pool.as_str(), it.state().for_operator().label()], 1));
        metrics.builders.show(zeroes.chain(builders));
    }

    fn report_as_gitlab_runner(&self) {
        let (services, gitlab_runner) = (&self.services, &self.services.metrics.gitlab_runner);
        let by_runner = |gauges: &Gauges, value: fn(&RunnerState) -> Option<u32>| {
            let sample = |runner| Some((value(runner)?.into(), runner));
            let samples = self.runners.iter().filter_map(sample);
            gauges.show(samples.map(|(value, runner)| (services.labels_of(&runner.config), value)));
        };
        let by_asker = |gauges: &Gauges, value: fn(&RunnerState) -> u32| {
            let system_id = &services.identity.system_id;
            gauges.show(
                self.runners.iter().map(|runner| ([&runner.config.short_token, system_id], value(runner).into())),
            );
        };
        gitlab_runner.concurrent.set(self.concurrent.into());
        by_runner(&gitlab_runner.limit, |runner| Some(runner.config.limit.unwrap_or(0)));
        by_runner(&gitlab_runner.queue_size, |runner| Some(runner.poller.queue?.size));
        by_runner(&gitlab_runner.queue_depth, |runner| Some(runner.poller.queue?.depth));
        by_asker(&gitlab_runner.requests, |runner| runner.poller.open());
        by_asker(&gitlab_runner.requests_hard_limit, |runner| runner.config.request_concurrency);
        by_asker(&gitlab_runner.requests_adaptive_limit, |runner| runner.poller.most_open(&runner.config));
        by_asker(&gitlab_runner.requests_used_limit, |runner| runner.poller.most_open(&runner.config));

        let idle = self.runners.iter().map(|runner| (&runner.config, ["idle"; 3].map(String::from), 0));
        let jobs = self.jobs.iter().filter_map(|job| {
            let runner = &self.runners.get(&job.runner_id)?.config;
            Some((runner, gitlab_runner_stages(job, runner)?, 1))
        });
        gitlab_runner.jobs.show(idle.chain(jobs).map(|(runner, [state, stage, executor_stage], count)| {
            let [token, name, system_id] = services.labels_of(runner).map(String::from);
            ([token, name, system_id, state, stage, executor_stage], count)
        }));

        let pools = self.runners.iter().filter_map(|runner| runner.config.pool.as_ref());
        let places = pools.flat_map(|pool| pool.policy.placements.iter().map(|it| (&pool.shape.project, it)));
        let zeroes =
            places.flat_map(|(project, it)| MACHINE_STATES.map(|state| (machine_labels(state, project, it), 0)));
        let machines = self.builders.iter().map(|builder| {
            let state = match builder.state().for_operator() {
                BuilderState::Booting => "creating",
                BuilderState::Idle | BuilderState::Unreachable => "idle",
                BuilderState::Busy => "used",
                BuilderState::Deleting => "removing",
                BuilderState::DeleteStuck => "stuck-on-removing",
            };
            (machine_labels(state, &builder.record.project, &builder.record.placement), 1)
        });
        gitlab_runner.machine_states.show(zeroes.chain(machines));
    }

    /// `increase()` misses the first event of a series that was not there before, at zero.
    fn start_counters(&self, runner: &RunnerState) {
        let (metrics, id) = (&self.services.metrics, runner.config.id.as_str());
        let start = |counters: &prometheus::IntCounterVec, values: &[&str]| {
            values.iter().for_each(|value| _ = counters.with_label_values(&[id, value]));
        };
        metrics.gitlab_runner.jobs_total.with_label_values(&self.services.labels_of(&runner.config));
        metrics.job_wait.with_label_values(&[id]);
        start(&metrics.jobs_finished, &["success", "script_failure", "runner_system_failure"]);
        start(&metrics.job_restarts, &["move", "rerun"]);
        start(&metrics.out_of_memory, &["container", "machine"]);
        start(&metrics.cache_restores, &["hit", "miss", "error"]);
        start(&metrics.cache_saves, &["saved", "error"]);
        metrics.early_failures.with_label_values(&[id]);
        start(&metrics.cache_bytes, &["download", "upload"]);
        if runner.config.pool.is_some() {
            metrics.boot_time.with_label_values(&[id]);
            start(&metrics.builder_faults, &FAULTS);
        }
    }
}

/// gitlab-runner's `state`, `stage` and `executor_stage`; `None` once the job has ended.
fn gitlab_runner_stages(job: &TrackedJob, runner: &Runner) -> Option<[String; 3]> {
    let (stage, in_docker) = (job.taken.progress.borrow().stage, runner.job.docker.is_some());
    let (state, stage, executor_stage) = match (&job.standing, stage) {
        (Standing::Reporting { .. }, _) => return None,
        (Standing::Waiting(_), _) if runner.pool.is_some() => {
            ("pending", JobStage::PrepareExecutor, "docker_machine_use_machine")
        }
        (Standing::Waiting(_), _) | (_, JobStage::PrepareExecutor) => {
            ("pending", JobStage::PrepareExecutor, if in_docker { "docker_prepare" } else { "prepare" })
        }
        _ => ("running", stage, if in_docker { "docker_run" } else { "prepare" }),
    };
    Some([state.into(), word(stage), executor_stage.into()])
}
