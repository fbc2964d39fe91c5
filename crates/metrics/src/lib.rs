//! Every Prometheus metric. No label grows with the number of jobs or builders.

mod family;
mod gitlab_runner;

use std::sync::Arc;

use family::Families;
pub use family::{Description, Gauges};
pub use gitlab_runner::GitLabRunner;
use prometheus::{CounterVec, HistogramVec, IntCounterVec, IntGaugeVec, TextEncoder};

const WAIT_BUCKETS: [f64; 12] = [0.1, 0.5, 1.0, 3.0, 10.0, 20.0, 30.0, 45.0, 60.0, 120.0, 300.0, 600.0];

#[derive(Clone)]
pub struct Metrics {
    families: Arc<Families>,
    pub ready: Gauges,
    pub problems: Gauges,
    pub draining: Gauges,
    pub jobs: Gauges,
    pub longest_wait: Gauges,
    pub queue_wait: Gauges,
    pub early_failures: IntCounterVec,
    pub undelivered: Gauges,
    pub jobs_finished: IntCounterVec,
    pub job_restarts: IntCounterVec,
    pub out_of_memory: IntCounterVec,
    pub job_wait: HistogramVec,
    pub builders: Gauges,
    pub standard_builders: Gauges,
    pub override_age: Gauges,
    pub idle_target: Gauges,
    pub vm_seconds: CounterVec,
    pub oldest_delete: Gauges,
    pub strays: IntGaugeVec,
    pub boot_time: HistogramVec,
    pub boot_phase: HistogramVec,
    pub builder_faults: IntCounterVec,
    pub cache_restores: IntCounterVec,
    pub cache_saves: IntCounterVec,
    pub cache_bytes: IntCounterVec,
    pub api_calls: IntCounterVec,
    pub gitlab_runner: Arc<GitLabRunner>,
}

impl Default for Metrics {
    fn default() -> Self {
        let families = Arc::new(Families::default());
        let own = families.named("spotrunner");
        let pool = ["pool"];
        Self {
            ready: own.gauges("ready", "1 while /readyz answers 200.", &[]),
            problems: own.gauges("problems", "Standing problems, which `spotrunner status` explains.", &["kind"]),
            draining: own.gauges("draining", "1 while the pool, or the whole manager, is drained or draining.", &pool),
            jobs: own.gauges("jobs", "Jobs taken and not yet reported: waiting, running, reporting.", &["pool", "state"]),
            longest_wait: own.gauges("longest_wait_seconds", "How long the oldest waiting job has waited here.", &pool),
            queue_wait: own.gauges(
                "queue_wait_seconds",
                "The median time in GitLab's queue of the last hour's jobs, at most the latest 100.",
                &pool,
            ),
            early_failures: own.counter(
                "jobs_failed_before_script_total",
                "Jobs that failed before their script began, unless they were canceled or refused.",
                &pool,
            ),
            undelivered: own.gauges(
                "undelivered_jobs",
                "Jobs of which GitLab has not taken a part for over a minute: log, result.",
                &["part"],
            ),
            jobs_finished: own.counter(
                "jobs_finished_total",
                "Jobs by how they ended: success, canceled, or GitLab's failure reason.",
                &["pool", "result"],
            ),
            job_restarts: own.counter(
                "job_restarts_total",
                "Jobs that went on to another builder: a move before the script, or a rerun.",
                &["pool", "kind"],
            ),
            out_of_memory: own.counter(
                "job_out_of_memory_total",
                "Attempts in which the kernel killed a process, at the limit of a container or of the machine.",
                &["pool", "limit"],
            ),
            job_wait: own.histogram(
                "job_wait_seconds",
                "From taking a job until it has its first builder.",
                &pool,
                &WAIT_BUCKETS,
            ),
            builders: own.gauges(
                "builders",
                "Builders by state: booting, idle, busy, unreachable, deleting, delete_stuck.",
                &["pool", "state"],
            ),
            standard_builders: own.gauges("standard_builders", "Standard VMs that stand in for Spot ones.", &pool),
            override_age: own.gauges("override_age_seconds", "How long `scale` has overridden the idle count.", &pool),
            idle_target: own.gauges("idle_target", "How many idle builders the pool aims for.", &pool),
            vm_seconds: own.counter("vm_seconds_total", "Time that builders spent in each state.", &["pool", "state"]),
            oldest_delete: own.gauges("oldest_delete_seconds", "The age of the oldest unfinished delete.", &pool),
            strays: own.gauge("stray_builders", "VMs with this manager's id that its store lacks.", &["project"]),
            boot_time: own.histogram(
                "boot_seconds",
                "From ordering a VM until it is ready for a job.",
                &pool,
                &WAIT_BUCKETS,
            ),
            boot_phase: own.histogram(
                "boot_phase_seconds",
                "The phases of a boot: create, port, agent, prepare.",
                &["pool", "phase"],
                &WAIT_BUCKETS,
            ),
            builder_faults: own.counter(
                "builder_faults_total",
                "Builders lost (preempted, vanished, silent, broken) or never had (boot_failed, sold_out, over_quota, rejected).",
                &["pool", "cause"],
            ),
            cache_restores: own.counter(
                "cache_restores_total",
                "Caches that jobs asked for: hit, miss, error.",
                &["pool", "result"],
            ),
            cache_saves: own.counter("cache_saves_total", "Caches that jobs made: saved, error.", &["pool", "result"]),
            cache_bytes: own.counter(
                "cache_bytes_total",
                "Bytes between builders and the cache bucket: download, upload.",
                &["pool", "direction"],
            ),
            api_calls: own.counter(
                "api_calls_total",
                "Calls to GitLab and Compute Engine.",
                &["api", "method", "result"],
            ),
            gitlab_runner: Arc::new(GitLabRunner::new(&families.named("gitlab_runner"))),
            families: families.clone(),
        }
    }
}

impl Metrics {
    /// Adds the process's own use, under Prometheus's usual names and under ours.
    pub fn with_process(self) -> Self {
        ["", "spotrunner"].into_iter().for_each(|prefix| self.families.named(prefix).process());
        self
    }

    /// Prometheus's text format.
    pub fn render(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.families.gather())
    }

    pub fn descriptions(&self) -> Vec<Description> {
        self.families.descriptions()
    }
}
