//! What goes wrong for jobs while every part of the manager works: each is a problem, and clears by itself.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use spotrunner_sandbox::gitlab::GitLabFault;

use super::Api;
use crate::{
    harness::{Endpoint, FakeJob, World, wait_until, wait_until_within},
    scene::assert_has,
};

impl Api {
    /// Its message and its fix.
    #[track_caller]
    fn tells(&self, kind: &str, parts: &[&str]) {
        assert_has(&self.problem(kind).to_string(), parts);
    }

    #[track_caller]
    fn becomes_healthy(&self) {
        self.until("/status", |status| status["problems"] == json!([]));
    }
}

#[test]
fn a_long_queue_names_the_limit_and_ends_with_the_queue() {
    let world = World::new();
    let manager =
        world.start(&world.pool(&[], "IdleTime = 600").replace("[runners.machine]", "limit = 1\n[runners.machine]"));
    let api = Api::of(&world, &manager);
    let first = world.begin(world.held_job("first"));
    let late = world.held_job("second").with(json!({ "job_info": { "time_in_queue_seconds": 420 } }));
    let second = world.enqueue(late);
    assert_has(&world.output_of("status"), &["spotrunner is healthy", "its `limit` allows (1)"]);
    world.release("first");
    world.prints(second, "started");

    api.tells("long_queue", &["up to 7m 0s", "behind `limit` = 1", "Raise `limit` in"]);
    assert_has(&world.output_of("status"), &["with problems", "(longest 7m 0s) in GitLab's queue"]);
    assert_has(&world.output_of("pools"), &["Median wait in test: 7m 0s"]);
    assert_eq!([manager.metric("problems", "long_queue"), manager.metric("queue_wait_seconds", "")], [1.0, 420.0]);
    assert_eq!(manager.get("/readyz").0, 200);
    world.release("second");
    [first, second].into_iter().for_each(|id| drop(world.succeeded(id)));
    api.becomes_healthy();
}

#[test]
fn a_missing_bucket_is_an_error_and_a_problem_until_the_name_is_corrected() {
    let world = World::new();
    let config = world.runner("shell") + &world.bucket("");
    let config = format!("{}{config}", crate::scene::LISTEN);
    let manager = world.start(&config.replace("\"caches\"", "\"no-such-caches\""));
    let api = Api::of(&world, &manager);
    let run = || world.succeeded(world.enqueue(FakeJob::new(["echo kept >out"]).cache("key", &["out"]))).log();
    for _ in 0..3 {
        let log = run();
        assert!(log.matches("the bucket does not exist").count() == 2 && !log.contains("no such cache"), "{log}");
    }
    api.tells("cache", &["last 3 jobs could not restore or save", "no-such-caches", "Correct BucketName"]);
    let counts = [("cache_restores_total", "error"), ("cache_restores_total", "miss"), ("cache_saves_total", "error")];
    assert_eq!(counts.map(|(name, result)| manager.metric(name, result)), [3.0, 0.0, 3.0]);

    world.write_config(&config);
    api.becomes_healthy();
    assert_has(&run(), &[" B to the bucket"]);
    wait_until("the save to count", || manager.metric("cache_saves_total", "saved") == 1.0);
}

#[test]
fn jobs_that_the_configs_hook_fails_before_their_script_are_a_problem_until_one_starts() {
    let world = World::new();
    let hook = format!("pre_get_sources_script = 'test -e {:?}'\n", world.path("mended"));
    let manager = world.start(&format!("{}{}{hook}", crate::scene::LISTEN, world.runner("shell")));
    let api = Api::of(&world, &manager);
    let ids = ["web/shop"; 3].map(|project| world.run(world.job_of(project)).id);
    api.tells(
        "jobs_not_starting",
        &["The last 3 jobs did not reach their script", &format!("Job {}", ids[2]), "pre_get_sources_script"],
    );
    assert_eq!(manager.metric("jobs_failed_before_script_total", ""), 3.0);
    std::fs::write(world.path("mended"), "").unwrap();
    world.run(FakeJob::new(["false"]));
    api.becomes_healthy();
}

#[test]
fn a_log_that_gitlab_does_not_take_is_a_problem_until_it_does() {
    let world = World::new();
    let manager = world.start(&format!("{}{}", crate::scene::LISTEN, world.runner("shell")));
    let api = Api::of(&world, &manager);
    world.gitlab.fail(Endpoint::Trace, GitLabFault::Status(502), usize::MAX);
    let id = world.enqueue(world.held_job("job"));
    wait_until_within(Duration::from_secs(180), "the log to be late", || {
        manager.metric("undelivered_jobs", "log") == 1.0
    });
    api.tells("log_undelivered", &["502", "proxy"]);
    world.gitlab.heal();
    world.release("job");
    assert_eq!(world.succeeded(id).lines_equal_to("started"), 1);
    api.becomes_healthy();
}

#[test]
fn standard_vms_are_a_problem_and_a_used_up_on_demand_limit_is_not_advised() {
    let world = World::new();
    world.google.compute.change(|conditions| conditions.sold_out = vec!["SPOT".into()]);
    let manager = world.start(&world.pool(&[], "[runners.spotrunner]\non_demand_limit = 1"));
    let api = Api::of(&world, &manager);
    let ids = [world.begin(world.held_job("job")), world.enqueue(FakeJob::new(["true"]))];
    api.tells("standard_vms", &["1 of on_demand_limit = 1"]);
    api.tells("no_vm", &["raise on_demand_limit = 1, which is used up"]);
    assert_eq!((manager.metric("standard_builders", ""), manager.get("/readyz").0), (1.0, 200));
    assert_has(&world.output_of("pools"), &["test has 1 standard VM for want of Spot"]);
    world.google.compute.change(|conditions| conditions.sold_out.clear());
    world.release("job");
    ids.into_iter().for_each(|id| drop(world.succeeded(id)));
    api.until("/status", |status| !status["problems"].to_string().contains("standard_vms"));
}

#[test]
fn an_override_keeps_within_the_most_vms_and_is_a_problem_after_a_day() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600").replace("concurrent = 4", "concurrent = 2"));
    manager.becomes_ready(true);
    assert_eq!(world.json_of("check")["most_vms"], 2);
    assert_has(&world.output_of("scale test 5"), &["allows it only 2 VMs"]);
    manager.has_builders("idle", 2);
    assert_has(&world.output_of("status"), &["is healthy", "test keeps 5 idle, by override until cleared"]);
    manager.stop(Signal::SIGTERM);
    let earlier = Value::from((chrono::Utc::now() - chrono::TimeDelta::hours(25)).to_rfc3339());
    let age = "UPDATE facts SET record = json_set(record, '$.scales.test.since', ?) WHERE key = 'overrides'";
    assert_eq!(
        rusqlite::Connection::open(world.path("state/state.db")).unwrap().execute(age, [earlier.as_str()]),
        Ok(1)
    );

    let manager = world.restart();
    let api = Api::of(&world, &manager);
    api.tells("old_override", &["to 5 for 1d 1h", "spotrunner scale test --clear"]);
    assert!(manager.metric("override_age_seconds", "") >= 25.0 * 3600.0);
    world.output_of("scale test --clear");
    api.becomes_healthy();
    assert_eq!(world.google.compute.most_vms(), 2);
}

#[test]
fn a_job_that_reuse_keeps_off_an_idle_builder_is_told_so() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600\n[runners.spotrunner]\nreuse = 'same-project'"));
    world.passes_a_job();
    manager.has_builders("idle", 1);
    world.google.compute.change(|conditions| conditions.boot_time = Duration::from_secs(600));
    let id = world.enqueue(world.job_of("web/other"));
    wait_until("the job to be told", || world.gitlab.job(id).log().contains("`reuse` keeps this job off"));
    Api::of(&world, &manager).until("/jobs", |jobs| jobs.to_string().contains("`reuse` keeps this job off"));
}
