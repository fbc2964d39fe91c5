//! Every Prometheus metric. No label grows with the number of jobs or builders.

use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder, core::Collector,
};

const WAIT_BUCKETS: [f64; 12] = [0.1, 0.5, 1.0, 3.0, 10.0, 20.0, 30.0, 45.0, 60.0, 120.0, 300.0, 600.0];

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    pub jobs: IntGaugeVec,
    pub jobs_finished: IntCounterVec,
    pub job_restarts: IntCounterVec,
    pub job_wait: HistogramVec,
    pub builders: IntGaugeVec,
    pub strays: IntGaugeVec,
    pub boot_time: HistogramVec,
    pub builder_faults: IntCounterVec,
    pub api_calls: IntCounterVec,
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        let options = |name: &str, help: &str| Opts::new(name, help).namespace("spotrunner");
        let gauge = |name, help, labels| registered(&registry, IntGaugeVec::new(options(name, help), labels));
        let counter = |name, help, labels| registered(&registry, IntCounterVec::new(options(name, help), labels));
        let histogram = |name, help| {
            let options = HistogramOpts::from(options(name, help)).buckets(WAIT_BUCKETS.to_vec());
            registered(&registry, HistogramVec::new(options, &["pool"]))
        };
        Self {
            jobs: gauge("jobs", "Jobs taken and not yet reported.", &["pool", "state"]),
            jobs_finished: counter("jobs_finished_total", "Jobs by how they ended.", &["pool", "result"]),
            job_restarts: counter("job_restarts_total", "Jobs that went on to another builder.", &["pool", "kind"]),
            job_wait: histogram("job_wait_seconds", "From taking a job until it has its first builder."),
            builders: gauge("builders", "Builders by state.", &["pool", "state"]),
            strays: gauge("stray_builders", "VMs with this manager's id that its store lacks.", &["project"]),
            boot_time: histogram("boot_seconds", "From ordering a VM until it is ready for a job."),
            builder_faults: counter("builder_faults_total", "Builders lost or never had.", &["pool", "cause"]),
            api_calls: counter("api_calls_total", "Calls to GitLab and Google.", &["api", "method", "result"]),
            registry,
        }
    }
}

impl Metrics {
    /// Prometheus's text format.
    pub fn render(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

fn registered<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("the metric's name and labels are well-formed");
    registry.register(Box::new(metric.clone())).expect("the metric's name is unique");
    metric
}
