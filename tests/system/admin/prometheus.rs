//! The metrics, the alerts and the dashboard, against a real Prometheus.

use std::{
    fs::{self, File},
    net::TcpStream,
    process::Command,
    time::Duration,
};

use serde_json::{Value, json};

use super::{exchange, free_address};
use crate::{
    harness::{FakeJob, Manager, World, wait_for, wait_until},
    scene::{ZONE, assert_has},
};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

#[track_caller]
fn promtool(arguments: &[&str], input: impl Into<std::process::Stdio>) {
    let output = Command::new("promtool").args(arguments).stdin(input).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

struct Prometheus {
    address: String,
    _process: Manager,
}

impl Prometheus {
    fn scraping(world: &World, target: &str) -> Self {
        let job = json!({ "job_name": "spotrunner", "static_configs": [{ "targets": [target] }] });
        let rules = format!("{DEPLOY}/prometheus/alerts.yml");
        let config = json!({ "global": { "scrape_interval": "1s" }, "scrape_configs": [job], "rule_files": [rules] });
        fs::write(world.path("prometheus.yml"), config.to_string()).unwrap();
        let (mut command, address) = (Command::new("prometheus"), free_address());
        command
            .current_dir(world.path(""))
            .env_clear()
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
        let process =
            Manager::spawn(command.arg(format!("--web.listen-address={address}")), world.path("prometheus.log"));
        wait_until("Prometheus to start", || {
            TcpStream::connect(&address).is_ok() && exchange(&address, "GET /-/ready", &[], "").status == 200
        });
        Self { address, _process: process }
    }

    #[track_caller]
    fn ask(&self, path: &str, parameters: &[(&str, &str)]) -> Value {
        let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        let mut answer = exchange(&self.address, &format!("GET /api/v1/{path}?{query}"), &[], "").json();
        assert_eq!(answer["status"], "success", "{parameters:?}: {answer}");
        answer["data"].take()
    }

    /// The first series, once the query has one.
    #[track_caller]
    fn finds(&self, query: &str) -> Value {
        wait_for(query, || self.ask("query", &[("query", query)])["result"].get(0).cloned())
    }
}

#[test]
fn the_alerts_pass_their_own_tests_and_each_says_what_to_do() {
    let (rules, tests) = (format!("{DEPLOY}/prometheus/alerts.yml"), format!("{DEPLOY}/prometheus/alerts.test.yml"));
    promtool(&["test", "rules", &tests], std::process::Stdio::null());
    let [rules, tests] = [rules, tests].map(|path| fs::read_to_string(path).unwrap());
    for rule in rules.split("- alert: ").skip(1) {
        assert_has(rule, &["action: "]);
        assert_has(&tests, &[&format!("alertname: {}\n", rule.lines().next().unwrap())]);
    }
}

#[test]
fn a_real_scrape_has_gitlab_runners_series_and_all_that_the_dashboard_and_alerts_ask_for() {
    let world = World::new();
    let config = world.pool(&[], "IdleTime = 600").replace("name = \"test\"", "name = \"test \\\"one\\\"\\n\"");
    let manager = world.start(&(config + &world.bucket("")));
    let prometheus = Prometheus::scraping(&world, &manager.address());
    prometheus.finds("spotrunner_ready == 1");

    let cached = |job: FakeJob| job.cache("key", &["out"]);
    let queue = json!({ "job_info": { "queue_size": 7, "queue_depth": 2, "project_jobs_running_on_instance_runners_count": "5+" } });
    let first = world.succeeded(world.enqueue(cached(FakeJob::new(["mkdir out; seq 9999 >out/file"])))).id;
    manager.has_builders("idle", 1);
    world.google.compute.preempt(&world.vm_of(first).name, Duration::ZERO);
    // Until the manager has heard, it would give the next job to the VM that is gone.
    prometheus.finds("gitlab_runner_autoscaling_actions_total{action='removed'} == 1");
    world.run(FakeJob::new(["false"]));
    let held = world.begin(cached(world.held_job("job")).with(queue));
    let running = prometheus.finds(r#"gitlab_runner_jobs{state="running", stage="step_script"} == 1"#)["metric"].take();
    assert_eq!((&running["runner_name"], &running["runner"]), (&json!("test \"one\"\n"), &json!("firstRunn")));
    let machine = format!(r#"executor="docker+machine", target_zone="{ZONE}", target_region="europe-north1""#);
    prometheus.finds(&format!(r#"gitlab_runner_autoscaling_machine_states{{state="used", {machine}}} == 1"#));
    world.release("job");
    world.succeeded(held);

    for query in [
        "gitlab_runner_jobs_total{system_id=~'[sr]_.+'} == 3",
        "sum(gitlab_runner_jobs) == 0",
        "gitlab_runner_failed_jobs_total{failure_reason='script_failure'} == 1",
        "gitlab_runner_job_duration_seconds_bucket{le='36000'} == 3",
        "gitlab_runner_job_queue_duration_seconds_count{project_jobs_running='5+'} == 1",
        "gitlab_runner_job_queue_size == 7",
        "gitlab_runner_concurrent == 4",
        "gitlab_runner_limit == 0",
        "gitlab_runner_api_request_statuses_total{endpoint='request_job', status='201', method='post'} == 3",
        "gitlab_runner_api_request_duration_seconds_count{endpoint='patch_trace', status_class='2xx', runner='firstRunn'}",
        "gitlab_runner_errors_total{level='warning'} >= 2",
        "gitlab_runner_version_info{name='spotrunner'} == 1",
        "gitlab_runner_configuration_loaded_total == 1",
        "gitlab_runner_autoscaling_actions_total{action='used'} == 3",
        "gitlab_runner_autoscaling_machine_creation_duration_seconds_count >= 2",
        "process_resident_memory_bytes > 1e6",
        "spotrunner_builder_faults_total{cause='preempted'} == 1",
        "spotrunner_cache_restores_total{result='miss'} == 1",
        "spotrunner_cache_restores_total{result='hit'} == 1",
        "spotrunner_cache_bytes_total{direction='download'} > 5000",
        "spotrunner_cache_bytes_total{direction='upload'} > 5000",
        "spotrunner_vm_seconds_total{state='busy'} > 0",
        "count(spotrunner_boot_phase_seconds_count) >= 4",
    ] {
        prometheus.finds(query);
    }

    let text = manager.get("/metrics").1;
    assert!(world.google.compute.all_vms_ever().iter().all(|vm| !text.contains(&vm.name)));
    fs::write(world.path("metrics"), &text).unwrap();
    promtool(&["check", "metrics"], File::open(world.path("metrics")).unwrap());

    let dashboard: Value =
        serde_json::from_slice(&fs::read(format!("{DEPLOY}/grafana/spotrunner.json")).unwrap()).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    for target in list(&dashboard["panels"]).iter().flat_map(|panel| list(&panel["targets"])) {
        let values = [("$instance", ".+"), ("$pool", "test-one"), ("$__rate_interval", "10m"), ("$__range", "1d")];
        let query = target["expr"].as_str().unwrap().to_owned();
        prometheus.finds(&values.iter().fold(query, |query, (name, value)| query.replace(name, value)));
    }
    for variable in list(&dashboard["templating"]["list"]).iter().filter(|variable| variable["type"] == "query") {
        let inside = variable["query"].as_str().unwrap().trim_start_matches("label_values(").trim_end_matches(')');
        let (series, label) = inside.rsplit_once(", ").unwrap();
        assert!(prometheus.finds(&series.replace("$instance", ".+"))["metric"][label].is_string());
    }
    // The alerts' own tests feed them series by name, so only this shows that the names are real.
    let selector = regex::Regex::new(r"(spotrunner|gitlab_runner)_\w+(\{[^}]*\})?").unwrap();
    for rule in list(&prometheus.ask("rules", &[])["groups"][0]["rules"]) {
        selector.find_iter(rule["query"].as_str().unwrap()).for_each(|series| _ = prometheus.finds(series.as_str()));
    }
}
