//! gitlab-runner's metrics, with its labels and buckets, so that dashboards and alerts made for it go on working.

use prometheus::{HistogramVec, IntCounterVec, exponential_buckets};

use crate::{Gauges, family::Namespace};

const RUNNER: [&str; 3] = ["runner", "runner_name", "system_id"];
const ASKER: [&str; 2] = ["runner", "system_id"];
const TARGET: [&str; 4] = ["target_zone", "target_region", "target_project", "target_machine_type"];
const JOB_BUCKETS: [f64; 10] = [30.0, 60.0, 300.0, 600.0, 1800.0, 3600.0, 7200.0, 10800.0, 18000.0, 36000.0];
const QUEUE_BUCKETS: [f64; 10] = [1.0, 3.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0, 1800.0, 3600.0];
const CALL_BUCKETS: [f64; 9] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];
const MACHINE_BUCKETS: [f64; 10] = [1.0, 3.0, 5.0, 10.0, 30.0, 50.0, 60.0, 80.0, 90.0, 120.0];

pub struct GitLabRunner {
    pub jobs: Gauges,
    pub jobs_total: IntCounterVec,
    pub failed_jobs: IntCounterVec,
    pub job_duration: HistogramVec,
    pub queue_duration: HistogramVec,
    pub queue_size: Gauges,
    pub queue_depth: Gauges,
    pub limit: Gauges,
    pub concurrent: Gauges,
    pub requests: Gauges,
    pub requests_hard_limit: Gauges,
    pub requests_adaptive_limit: Gauges,
    pub requests_used_limit: Gauges,
    pub api_statuses: IntCounterVec,
    pub api_duration: HistogramVec,
    pub errors: IntCounterVec,
    pub config_loaded: IntCounterVec,
    pub config_loading_errors: IntCounterVec,
    pub config_saved: IntCounterVec,
    pub config_saving_errors: IntCounterVec,
    pub feeds: IntCounterVec,
    pub health_check_failures: IntCounterVec,
    pub processing_failures: IntCounterVec,
    pub machine_states: Gauges,
    pub machine_actions: IntCounterVec,
    pub machine_creation: HistogramVec,
    pub machine_failed_creation: HistogramVec,
    pub machine_removal: HistogramVec,
}

impl GitLabRunner {
    /// The `mode` of a job that runs as shell scripts.
    pub const MODE: &str = "traditional";
    pub const EXECUTOR: &str = "docker+machine";

    pub(crate) fn new(namespace: &Namespace<'_>) -> Self {
        let runner = |more: &[&'static str]| [&RUNNER, more].concat();
        let call = |status| ["runner", "system_id", "endpoint", status, "method"];
        let machine = |name: &str, help, buckets: &[f64]| {
            namespace.histogram(&format!("autoscaling_machine_{name}_duration_seconds"), help, &["executor"], buckets)
        };
        let unlabelled = |name, help| {
            let counter: IntCounterVec = namespace.counter(name, help, &[]);
            counter.with_label_values::<&str>(&[]);
            counter
        };
        let version = ["name", "version", "revision", "branch", "go_version", "built_at", "os", "architecture"];
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        namespace
            .gauge("version_info", "Always 1. The name is spotrunner.", &version)
            .with_label_values(&["spotrunner", env!("CARGO_PKG_VERSION"), "", "", "", "", "linux", architecture])
            .set(1);
        Self {
            jobs: namespace.gauges("jobs", "Jobs in flight.", &runner(&["state", "stage", "executor_stage"])),
            jobs_total: namespace.counter("jobs_total", "Jobs taken.", &RUNNER),
            failed_jobs: namespace.counter(
                "failed_jobs_total",
                "Jobs that did not succeed.",
                &["runner", "runner_name", "failure_reason", "mode"],
            ),
            job_duration: namespace.histogram(
                "job_duration_seconds",
                "From taking a job to its end.",
                &runner(&["mode"]),
                &JOB_BUCKETS,
            ),
            queue_duration: namespace.histogram(
                "job_queue_duration_seconds",
                "How long jobs waited in GitLab's queue.",
                &runner(&["project_jobs_running"]),
                &QUEUE_BUCKETS,
            ),
            queue_size: namespace.gauges("job_queue_size", "The length of GitLab's queue at the last job.", &RUNNER),
            queue_depth: namespace.gauges("job_queue_depth", "How far GitLab searched it for that job.", &RUNNER),
            limit: namespace.gauges("limit", "The runner's limit; 0 for none.", &RUNNER),
            concurrent: namespace.gauges("concurrent", "The value of concurrent.", &[]),
            requests: namespace.gauges("request_concurrency", "Open job requests.", &ASKER),
            requests_hard_limit: namespace.gauges(
                "request_concurrency_hard_limit",
                "The value of request_concurrency.",
                &ASKER,
            ),
            requests_adaptive_limit: namespace.gauges(
                "request_concurrency_adaptive_limit",
                "How many requests may be open now: 1 while the queue is empty.",
                &ASKER,
            ),
            requests_used_limit: namespace.gauges("request_concurrency_used_limit", "The same number.", &ASKER),
            api_statuses: namespace.counter("api_request_statuses_total", "GitLab's answers.", &call("status")),
            api_duration: namespace.histogram(
                "api_request_duration_seconds",
                "How long GitLab took to answer.",
                &call("status_class"),
                &CALL_BUCKETS,
            ),
            errors: namespace.counter("errors_total", "Warnings and errors logged.", &["level"]),
            config_loaded: unlabelled("configuration_loaded_total", "Loads of the config."),
            config_loading_errors: unlabelled("configuration_loading_error_total", "Reloads that were rejected."),
            config_saved: unlabelled("configuration_saved_total", "Rotated tokens written to the config."),
            config_saving_errors: unlabelled("configuration_saving_error_total", "Failures to write them."),
            feeds: namespace.counter("worker_feeds_total", "Job requests made.", &RUNNER),
            health_check_failures: namespace.counter(
                "worker_health_check_failures_total",
                "Job requests whose token GitLab rejected.",
                &RUNNER,
            ),
            processing_failures: namespace.counter(
                "worker_processing_failures_total",
                "Failed jobs (job_failure) and failed job requests (other).",
                &runner(&["failure_type"]),
            ),
            machine_states: namespace.gauges(
                "autoscaling_machine_states",
                "Builders by state. None is ever acquired.",
                &[&["executor", "state"][..], &TARGET].concat(),
            ),
            machine_actions: namespace.counter(
                "autoscaling_actions_total",
                "Builders created, creation-failed, used and removed.",
                &[&["executor", "action"][..], &TARGET].concat(),
            ),
            machine_creation: machine(
                "creation",
                "From ordering a VM until it is ready.",
                &exponential_buckets(30.0, 1.25, 10).expect("the buckets grow"),
            ),
            machine_failed_creation: machine(
                "failed_creation",
                "From ordering a VM until that failed.",
                &MACHINE_BUCKETS,
            ),
            machine_removal: machine("removal", "From giving a builder up until it is gone.", &MACHINE_BUCKETS),
        }
    }
}
